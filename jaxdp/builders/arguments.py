"""The arguments that the constructors share."""

from typing import Any

import jax
import numpy as np

from jaxdp.core.checks import Checks, Input, as_array, check_shape, is_traced, namespace
from jaxdp.models.capabilities import has_dead_ends
from jaxdp.textbook.model import MDP

_CHOICE = (
    "Pass pay_terminal=True to pay a terminal state's reward in one last step, or "
    "pay_terminal=False to leave the state worth 0"
)


def check_model(mdp: Any) -> Checks:
    """Begin the checks of a call on this model."""
    if not isinstance(mdp, MDP):
        hint = "its .mdp" if hasattr(mdp, "mdp") else "a model such as jaxdp.dense_mdp(...)"
        hint += ". A function from the period to a model needs a horizon" if callable(mdp) else ""
        raise ValueError(f"mdp must be a jaxdp model, found {type(mdp).__name__}; pass {hint}")
    if mdp.start.ndim != 1:
        raise ValueError(
            f"mdp is a batch of {mdp.start.shape[:-1]} models; solve it under jax.vmap"
        )
    return Checks()


def choices(mdp: MDP) -> tuple[Input, Input]:
    """The model's `terminal` and `available`, in NumPy wherever they are concrete.

    A dead end counts as a terminal state here, since a caller's table may hold anything for it.
    """
    with jax.ensure_compile_time_eval():
        terminal = as_array("terminal", mdp.terminal)
        available = as_array("available", mdp.available)
    if not has_dead_ends(mdp):
        return terminal, available
    is_dead = ~available.any(0)
    return terminal | is_dead, available | is_dead[None]


def check_not_empty(name: str, shape: tuple[int, ...]) -> None:
    """Require at least one state, action and successor."""
    if 0 in shape:
        raise ValueError(f"{name} needs at least one state and one action, found shape {shape}")


def check_switch(name: str, setting: Any) -> bool:
    """Require True or False."""
    if not isinstance(setting, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, and not traced; found {setting!r}")
    return bool(setting)


def check_rewards(
    rewards: Input, dtype: np.dtype, shape: tuple[int, ...], label: str | None = None
) -> Input:
    """Rewards `[]`, `[S]` or `[S, A]`, or if it has a `label`, of the transitions' whole shape."""
    rewards = as_array("rewards", rewards)
    allowed: dict[str, Any] = {"[]": (), "[S]": shape[:1], "[S, A]": shape[:2]}
    check_shape("rewards", rewards, allowed | ({label: shape} if label else {}))
    return as_array("rewards", rewards, dtype)


def by_row(rewards: Input, shape: tuple[int, ...]) -> Input:
    """Rewards `[]` or `[S]` as `[S, A]`. Others stay as they are."""
    if rewards.ndim >= 2:
        return rewards
    return namespace(rewards).broadcast_to(rewards.reshape(-1, 1), shape[:2])


def pays_terminal(checks: Checks, pay_terminal: Any, rewards: Input, terminal: Input) -> bool:
    """Whether terminal states pay their rewards. Refuses to drop one unasked.

    With rewards by state, the textbooks disagree on whether the last state's is paid.
    """
    if pay_terminal is not None:
        if check_switch("pay_terminal", pay_terminal) and rewards.ndim > 2:
            raise ValueError(
                "pay_terminal=True needs rewards [S] or [S, A]; with a reward for each transition, "
                "add a terminal state's reward to the transitions that enter it"
            )
        return bool(pay_terminal)
    if rewards.ndim != 1 or not (is_traced(terminal) or terminal.any()):
        return False
    if is_traced(rewards):
        raise ValueError(
            f"rewards [S] are traced, so it is unknown whether terminal states have any. {_CHOICE}"
        )
    if (rewards != rewards[0]).any():  # One reward for all is the cost of a step.
        checks.require(
            ~terminal | (rewards == 0),
            lambda s: f"rewards gives terminal state {s} the reward {rewards[s]}. {_CHOICE}",
        )
    return False
