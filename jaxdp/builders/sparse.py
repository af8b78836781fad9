"""A model from successor lists of one length."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.builders.arguments import (
    by_row,
    check_model,
    check_not_empty,
    check_rewards,
    pays_terminal,
)
from jaxdp.builders.dead_ends import end_rows, mark
from jaxdp.builders.rows import Given, Padded, Rows, Wording, check_rows, table_fields
from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    as_array,
    check_memory,
    check_shape,
    check_size,
    is_traced,
    namespace,
    on_device,
    precision,
)
from jaxdp.models.capabilities import outcomes_of_states
from jaxdp.models.discounted import refuse_discounts
from jaxdp.models.sparse import LIST_FIELDS, SparseMDP
from jaxdp.textbook.model import MDP
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.internals import fetch

_BLOCK_ENTRIES = 2**18
"""Concrete transitions checked at a time, so that the temporaries stay in the cache."""
_ALIGNMENT = 64
"""JAX on a CPU adopts an array without a copy if its address is a multiple of this."""


def sparse_mdp(
    next_states: Input,
    probabilities: Input,
    rewards: Input,
    *,
    done: Input = None,
    terminal: Input = None,
    pay_terminal: bool | None = None,
    action_mask: Input = None,
    dead_ends: bool = False,
    start: Input = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model from K successors for each state and action.

    Args:
        next_states: integers `[S, A, K]`. Repeated successors add up. One with probability 0 is
            ignored, so short lists may be padded with anything. A deterministic model may give
            `[S, A]`, and then `done` has that shape too.
        probabilities: `[S, A, K]`, or 1 for a deterministic model. Rows are scaled to sum to 1.
        rewards: `[S]` (paid in the state left), `[S, A]` or `[S, A, K]`. `-inf` marks an action
            unavailable.
        done: boolean `[S, A, K]`, transitions after whose reward the episode ends.
        terminal: boolean `[S]`, states worth exactly 0 whatever their rows hold.
        pay_terminal: True makes a terminal state take one last step, which pays its reward and is
            done. False leaves it worth 0. Required if `[S]` rewards would be lost, or are traced.
        action_mask: boolean `[S, A]`, true where an action is available. Other rows are ignored.
        dead_ends: as in `dense_mdp`.
        start: a distribution `[S]` or one state; by default state 0.
        max_states: larger models are refused.

    >>> jaxdp.sparse_mdp([[[1]], [[0]]], [[[1.0]], [[1.0]]], [1.0, 0.0])
    SparseMDP(2 states, 1 actions, up to 1 successors, float64)
    """
    dtype, checks = precision(probabilities, rewards), Checks()
    next_states = as_array("next_states", next_states)
    check_shape("next_states", next_states, {"[S, A, K]": (None,) * 3, "[S, A]": (None,) * 2})
    probabilities = as_array("probabilities", probabilities)
    if next_states.ndim == 2:  # Each action has one successor.
        check_shape("probabilities", probabilities, {"[]": (), "[S, A]": next_states.shape})
        xp = namespace(probabilities)
        probabilities = xp.broadcast_to(probabilities, next_states.shape)[..., None]
        if done is not None:
            done = checks.flags("done", done, "[S, A]", next_states.shape, default=False)[..., None]
        next_states = next_states[..., None]
    shape = num_states, num_actions, length = next_states.shape
    check_size(num_states, max_states)
    check_not_empty("next_states", shape)
    check_lists_size(shape, dtype)
    check_shape("probabilities", probabilities, {"[S, A, K]": shape})
    rewards = check_rewards(rewards, dtype, shape, "[S, A, K]")

    terminal = checks.flags("terminal", terminal, "[S]", shape[:1], default=False)
    mask = checks.flags("action_mask", action_mask, "[S, A]", shape[:2], default=True)
    if done is not None:
        done = checks.flags("done", done, "[S, A, K]", shape, default=False)
    start = checks.start(start, num_states, dtype)
    pays = pays_terminal(checks, pay_terminal, rewards, terminal)
    rewards = rewards[..., 0] if rewards.shape[2:] == (1,) else by_row(rewards, shape)
    given = Given(probabilities, rewards, terminal, mask, next_states, done)
    given, is_dead = end_rows(dead_ends, Padded(length), given)

    def check(states: slice, keep_payoffs: bool) -> dict[str, Any]:
        block = Given(*(None if x is None else x[states] for x in given))
        rows = check_rows(
            checks,
            Padded(length),
            block._replace(probabilities=as_array("probabilities", block.probabilities, dtype)),
            Wording().from_state(states.start),
            num_states=num_states,
            pay_terminal=pays,
            keep_payoffs=keep_payoffs,
            keep_barred=is_traced(rewards),
        )
        return list_fields(rows)

    if is_traced(given):
        fields = check(slice(0, num_states), False)
    else:
        fields = _assemble(check, num_states, max(1, _BLOCK_ENTRIES // (num_actions * length)))
    return mark(on_device(SparseMDP(**fields, start=start, valid=checks.valid)), is_dead)


def to_sparse(mdp: MDP) -> tuple[Input, Input, Input, Input]:
    """A model's `next_states`, `probabilities`, `rewards` and `done`, each `[S, A, K]`.

    Each transition has its own reward, and `sparse_mdp` takes the four back. A terminal state has
    one transition, which pays 0 and is done. An unavailable action pays `-inf`. The arrays are
    NumPy's, or JAX's under a transformation such as `jit`, where bad input makes the numbers NaN.

    >>> coin = jaxdp.sparse_mdp([[[0, 0]]], [[[0.5, 0.5]]], [[[1.0, 3.0]]])
    >>> next_states, probabilities, rewards, done = jaxdp.to_sparse(coin)
    >>> probabilities.tolist(), rewards.tolist()
    ([[[0.5, 0.5]]], [[[1.0, 3.0]]])
    """
    check_model(mdp)
    refuse_discounts(mdp, "to_sparse", "A list of transitions has no place for them")
    lists = fetch(_list_all, mdp, states_to_list(mdp))
    if is_traced(lists):
        return lists
    is_used = lists[1].any((0, 1))  # The last place is for the chance of ending, if there is any.
    return tuple(x if is_used[-1] else x[..., :-1] for x in lists)  # type: ignore[return-value]


def states_to_list(mdp: MDP) -> np.ndarray:
    """The numbers of all states. Refuses a model whose outcomes would not fit in memory."""
    states = np.arange(mdp.num_states, dtype=np.int32)
    check_lists_size(jax.eval_shape(outcomes_of_states, mdp, states).reward.shape, mdp.dtype)
    return states


@compiled
def _list_all(mdp: MDP, states: Input) -> tuple[Input, Input, Input, Input]:
    next_state, probability, reward, done = outcomes_of_states(mdp, states)
    reward = jnp.where(mdp.available.T[..., None], reward, -jnp.inf)
    probability = jnp.where(mdp.available.T[..., None], probability, 0)
    probability, reward = (jnp.where(mdp.valid, x, jnp.nan) for x in (probability, reward))
    return next_state, probability, reward, done


def check_lists_size(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse lists `[S, A, K]` that would not fit in memory beside those they are made from."""
    check_memory(
        "a model of {:,} states, {:,} actions and {:,} successors".format(*shape),
        2 * math.prod(shape) * (dtype.itemsize + np.dtype(np.int32).itemsize),
    )


def list_fields(rows: Rows) -> dict[str, Any]:
    """The fields of a `SparseMDP` that come from its rows, with states on the last axis."""
    lists = {name: getattr(rows, name) for name in LIST_FIELDS}
    return table_fields(rows) | {name: None if x is None else x.T for name, x in lists.items()}


def _assemble(
    check: Callable[[slice, bool], dict[str, Any]],
    num_states: int,
    block: int,
    keep_payoffs: bool = False,
) -> dict[str, Any]:
    """Check concrete lists a block of states at a time, and join their fields."""
    whole: dict[str, Any] = {}
    errors = []
    for begin in range(0, num_states, block):
        states = slice(begin, min(begin + block, num_states))
        part = check(states, keep_payoffs)
        errors.append(part.pop("reward_error"))
        if not whole:
            whole = {name: _room_for(x, num_states) for name, x in part.items()}
            whole["row_errors"] = None  # Only some blocks may have any.
            keep_payoffs = part["payoffs"] is not None
        elif part["payoffs"] is not None and not keep_payoffs:
            whole.clear()  # The earlier blocks' rewards are needed after all.
            return _assemble(check, num_states, block, keep_payoffs=True)
        if part["row_errors"] is not None and whole["row_errors"] is None:
            whole["row_errors"] = np.zeros_like(whole["rewards"])
        for name, x in part.items():
            if x is not None:
                whole[name][..., states] = x
    return whole | {"reward_error": np.max(errors)}


def _room_for(part: np.ndarray | None, num_states: int) -> np.ndarray | None:
    """An aligned array like `part`, for all states."""
    if part is None:
        return None
    shape = (*part.shape[:-1], num_states)
    size = math.prod(shape) * part.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % _ALIGNMENT
    return raw[skip : skip + size].view(part.dtype).reshape(shape)
