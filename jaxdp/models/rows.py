"""Checking and scaling rows of transitions, for every model that stores them."""

from typing import Any, NamedTuple

import numpy as np
from jax import lax

from jaxdp.core.checks import Checks, Input, is_traced, namespace, sum_tolerance
from jaxdp.core.reductions import roundoff


class Rows(NamedTuple):
    """Checked rows, state-major as callers give them."""

    probabilities: Input
    """`[S, A, K]`. Each row sums to 1, or is all 0 if its action is ignored."""
    rewards: Input
    """`[S, A]`, `-inf` where unavailable."""
    reward_error: Input


def check_rows(
    checks: Checks,
    name: str,
    probabilities: Input,
    rewards: Input,
    terminal: Input,
    mask: Input,
    offset: int = 0,
) -> Rows:
    """Check the rows `[S, A, K]` of the argument `name`, scale them, and average their rewards.

    `rewards` is `[S, A, 1]` or `[S, A, K]`. The first row belongs to state `offset`.
    """
    xp = namespace(probabilities, rewards, terminal, mask)
    per_successor = rewards.shape[-1] > 1

    def at(s: int, a: int) -> str:
        return f"state {s + offset}, action {a}"

    barred = rewards == -np.inf
    if per_successor:
        barred = (barred & (probabilities > 0)).any(-1) | barred.all(-1)
    available = mask & ~(barred if per_successor else barred[..., 0])
    check_available(checks, available, terminal, offset)
    used = available & ~terminal[:, None]

    checks.require(
        (rewards < np.inf) | ~used[..., None],
        lambda s, a, k: f"rewards must be finite or -inf, found {rewards[s, a, k]} at {at(s, a)}",
    )
    checks.require(
        ((probabilities >= 0) & (probabilities < np.inf)) | ~used[..., None],
        lambda s, a, k: (
            f"{name} must be finite and not negative, found {probabilities[s, a, k]} at {at(s, a)}"
        ),
    )
    scaled = xp.where(used[..., None], probabilities, 0)
    mass = scaled.sum(-1)
    checks.require(
        (abs(mass - 1) <= sum_tolerance(scaled.shape[-1])) | ~used,
        lambda s, a: bad_sum(name, at(s, a), mass[s, a]),
    )
    # A row that misses 1 by 1e-6 would otherwise leak 1% of the value at gamma 0.9999.
    scaled /= xp.where(used & (mass > 0), mass, 1)[..., None]

    paid = xp.where(used[..., None] & xp.isfinite(rewards), rewards, 0)
    if per_successor:
        terms = scaled * paid
        length = (scaled != 0).sum(-1).astype(scaled.dtype)
        mean, error = mean_reward(terms.sum(-1), abs(terms).sum(-1), length)
    else:
        mean, error = paid[..., 0], np.zeros((), scaled.dtype)
    return Rows(scaled, mark_unavailable(mean, available), error)


def check_available(checks: Checks, available: Input, terminal: Input, offset: int = 0) -> None:
    """Require an action in every state that is not terminal."""
    checks.require(
        available.any(-1) | terminal,
        lambda s: (
            f"state {s + offset} has no available action: action_mask or rewards of -inf rule out "
            "all of them. Allow one, or mark the state terminal"
        ),
    )


def bad_sum(name: str, where: str, mass: Any, *, hint: bool = True) -> str:
    """The message for a row that does not sum to 1."""
    advice = ". Use action_mask for an unavailable action, and terminal for an end state"
    return f"{name} at {where} sum to {mass:.7g}, not 1{advice if hint and mass == 0 else ''}"


def mark_unavailable(rewards: Input, available: Input) -> Input:
    """Write `-inf` where unavailable, `[S, A]`. A terminal state with no action keeps them all."""
    keep = available | ~available.any(-1, keepdims=True)
    return namespace(rewards, available).where(keep, rewards, -np.inf)


def mean_reward(mean: Input, mean_size: Input, length: Input) -> tuple[Input, Input]:
    """Tidy `E[r]`, given `E[|r|]`, and bound the rounding that cancellation leaves in it.

    A fair gamble must come out as exactly 0: at gamma 1 the sign of a rounding error would decide
    between `-inf` and `UNBOUNDED`.
    """
    xp = namespace(mean, mean_size)
    noise = (2 * length + 2) * roundoff(mean)
    is_fair = abs(mean) <= noise * mean_size
    frozen = lax.stop_gradient(mean) if is_traced(mean) else mean
    mean = xp.where(is_fair, mean - frozen, mean)
    error = xp.max(2 * noise * xp.maximum(mean_size - abs(mean), 0))
    return mean, error.astype(mean.dtype)


def spread_rewards(rewards: Input, shape: tuple[int, ...]) -> Input:
    """Rewards `[]`, `[S]`, `[S, A]` or `[S, A, K]` as `[S, A, 1]` or `[S, A, K]`."""
    rewards = rewards.reshape(rewards.shape + (1,) * (3 - rewards.ndim))
    return namespace(rewards).broadcast_to(rewards, (*shape[:2], rewards.shape[-1]))


def reward_shapes(label: str, shape: tuple[int, ...]) -> dict[str, tuple[int | None, ...]]:
    """The shapes that rewards may have beside transitions of this shape."""
    return {"[]": (), "[S]": shape[:1], "[S, A]": shape[:2], label: shape}


def check_not_empty(name: str, shape: tuple[int, ...]) -> None:
    """Require at least one state, action and successor."""
    if 0 in shape:
        raise ValueError(f"{name} needs at least one state and one action, found shape {shape}")
