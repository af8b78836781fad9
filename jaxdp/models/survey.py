"""One pass over every transition of a user's function, to check it and perhaps to store it."""

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.checks import Checks, is_traced
from jaxdp.models.rows import check_rows
from jaxdp.models.rule import BLOCK_ENTRIES, Rule
from jaxdp.models.sparse import Lists, check_lists

SHORTEN_ENTRIES = 2**20
"""A table with fewer transitions is not worth the pass that finds how short it could be."""


def _raw(rule: Rule, params: Any, numbers: Array, dtype: np.dtype) -> tuple[Array, ...]:
    """The arguments of `check_lists` for these states."""
    terminal, mask = rule.choices(params, numbers)
    actions = rule.all_actions(numbers)
    chances, successors, rewards = rule.rows(params, numbers, actions, mask & ~terminal[:, None])
    # An impossible event may well compute nonsense, such as the logarithm of a negative stock.
    rewards = jnp.where((chances == 0) & ~jnp.isfinite(rewards), 0, rewards)
    return successors, chances.astype(dtype), rewards.astype(dtype), terminal, mask


@functools.partial(jax.jit, static_argnames=("rule", "dtype"))
def _last_distinct(rule: Rule, params: Any, dtype: np.dtype) -> Array:
    """The last event that anywhere has another successor than the final event, or -1."""

    def compute(numbers: Array) -> Array:
        successors = _raw(rule, params, numbers, dtype)[0]
        events = jnp.arange(rule.num_events, dtype=jnp.int32)
        return jnp.where(successors != successors[..., -1:], events, -1).max((1, 2))

    return rule.in_blocks(compute, rule.num_actions).max()


def table_length(rule: Rule, params: Any, dtype: np.dtype) -> int:
    """How many successors to store for each state and action.

    An unbounded draw is usually cut off far into its tail, and all those events lead to one state,
    such as the empty shelf. They can share an entry.
    """
    if rule.num_transitions < SHORTEN_ENTRIES or is_traced(params):
        return rule.num_events
    last = _last_distinct(rule, params, dtype)
    return rule.num_events if is_traced(last) else int(last) + 2


def _shortened(lists: Lists, length: int) -> Lists:
    """Keep `length` entries, the last of which stands for all the events from there on."""
    if length == 0:
        return lists._replace(successors=None, probabilities=None)
    if length == len(lists.successors):
        return lists
    head, tail = jnp.split(lists.probabilities, [length - 1])
    merged = jnp.concatenate([head, tail.sum(0, keepdims=True)])
    # The rounding of that long sum must not leak more mass than a list of this length may.
    mass = merged.sum(0, keepdims=True)
    return lists._replace(
        successors=lists.successors[:length], probabilities=merged / jnp.where(mass > 0, mass, 1)
    )


@functools.partial(jax.jit, static_argnames=("rule", "dtype", "length"))
def survey(rule: Rule, params: Any, dtype: np.dtype, length: int) -> tuple[Lists, Array, Array]:
    """Every state's checked lists, whether it is terminal, and whether its block passed.

    `length` is the `table_length`, or 0 to store no transitions.
    """

    def compute(numbers: Array) -> tuple[Lists, Array, Array]:
        checks = Checks()
        successors, chances, rewards, terminal, mask = _raw(rule, params, numbers, dtype)
        lists = check_lists(
            checks, successors, chances, rewards, None, terminal, mask, rule.num_states
        )
        lists = lists._replace(reward_error=jnp.broadcast_to(lists.reward_error, numbers.shape))
        return _shortened(lists, length), terminal, jnp.broadcast_to(checks.valid, numbers.shape)

    lists, terminal, passed = rule.in_blocks(compute, rule.num_actions)
    return lists._replace(reward_error=lists.reward_error.max()), terminal, passed


def explain(rule: Rule, params: Any, dtype: np.dtype, begin: int) -> NoReturn:
    """Raise the fault in the block that begins with this state."""
    size = 1 + BLOCK_ENTRIES // (rule.num_actions * rule.num_events)
    numbers = jnp.arange(begin, min(begin + size, rule.num_states), dtype=jnp.int32)
    raw = _raw(rule, params, numbers, dtype)
    successors, chances, rewards, terminal, mask = map(np.asarray, raw)
    try:
        check_rows(Checks(), "probabilities", chances, rewards, terminal, mask, begin)
    except ValueError as error:
        text = str(error).replace("action_mask", "feasible")
        raise ValueError(f"step is invalid: {text}") from None
    is_barred = ((rewards == -np.inf) & (chances > 0)).any(-1)
    is_used = (mask & ~terminal[:, None] & ~is_barred)[..., None]
    for s, a, e in np.argwhere((successors < 0) & (chances > 0) & is_used)[:1]:
        found = rule.outcome(params, numbers[s], jnp.int32(a), jnp.int32(e))[1]
        vector = "" if isinstance(rule.states, int) else f" = {rule.state(numbers[s])}"
        raise ValueError(
            f"step returns next_state {found} at state {begin + s}{vector}, action {a}, event {e}, "
            f"which is outside states={rule.states}"
        )
    raise ValueError(f"step gives invalid transitions at or after state {begin}")
