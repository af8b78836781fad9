"""A model stored as successor lists of one length."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    as_array,
    check_shape,
    check_size,
    is_traced,
    namespace,
    on_device,
    precision,
)
from jaxdp.core.reductions import pick, top, total
from jaxdp.models.base import MDP, Table, model
from jaxdp.models.rows import check_not_empty, check_rows, reward_shapes, spread_rewards

SMALL_TABLE = 2**10
"""With at most this many state-action pairs, compiling matters more than memory traffic."""


def gather(value: Array, index: Array) -> Array:
    """`value[index]` for indices that a constructor has checked."""
    return value.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _mean(
    term: Callable[[Array, Array], Array],
    successors: Array,
    probabilities: Array,
    value: Array,
    own: Array,
) -> Array:
    """`E[term(value(s'), own(s))]`, `[A, S]`."""

    def terms(k: int | slice | Array) -> Array:
        there = gather(value, successors[k])
        return probabilities[k] * term(there, jnp.broadcast_to(own, there.shape))

    length, actions, _ = successors.shape
    if successors[0].size <= SMALL_TABLE:
        return total(terms(slice(None)))
    if actions == 1 and length <= 4:
        return functools.reduce(jnp.add, map(terms, range(length)))
    # A loop keeps few streams of memory open, and stops XLA from repeating the gathers for each use
    # of the result.
    zero = jnp.zeros_like(probabilities[0])
    unroll = min(4, max(1, length // 2))
    return lax.fori_loop(0, length, lambda k, sum_: sum_ + terms(k), zero, unroll=unroll)


@model
class SparseMDP(Table):
    """See `sparse_mdp`. Successors come first so that each of the K gathers is one flat pass."""

    successors: Array
    """`[K, A, S]`."""
    probabilities: Array
    """`[K, A, S]`, 0 for a transition marked done."""

    @property
    def row_length(self) -> int:
        return self.successors.shape[-3]

    def _over_lists(self, rows: Callable[..., Array], value: Array) -> Array:
        """`rows(successors, probabilities, value, own value)`. A sharded model runs it in parts."""
        return rows(self.successors, self.probabilities, value, value)

    def expect(self, value: Array) -> Array:
        return self._over_lists(functools.partial(_mean, lambda there, _: there), value)

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        rows = functools.partial(_mean, lambda there, here: through(there - here))
        return self._over_lists(rows, value)

    def largest(self, value: Array) -> Array:
        def rows(successors: Array, probabilities: Array, value: Array, _: Array) -> Array:
            return top(jnp.where(probabilities > 0, gather(value, successors), -jnp.inf))

        return self._over_lists(rows, value)

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        return self.successors[..., state].T, self.probabilities[..., state].T

    def _lists_of(self, lists: Array, action: Array) -> Array:
        return jax.vmap(pick, (0, None))(lists, action)[:, None]

    def restrict(self, action: Array) -> MDP:
        return dataclasses.replace(
            self,
            successors=self._lists_of(self.successors, action),
            probabilities=self._lists_of(self.probabilities, action),
            rewards=pick(self.rewards, action)[None],
            done=None if self.done is None else pick(self.done, action)[None],
        )


class Lists(NamedTuple):
    """Checked successor lists for a run of states, in the layout of `SparseMDP`."""

    successors: Input
    probabilities: Input
    rewards: Input
    done: Input
    reward_error: Input


def check_lists(
    checks: Checks,
    next_states: Input,
    probabilities: Input,
    rewards: Input,
    done: Input,
    terminal: Input,
    mask: Input,
    num_states: int,
    offset: int = 0,
) -> Lists:
    """Check the lists `[n, A, K]` of the n states from `offset` on. `done` may be None."""
    rows = check_rows(checks, "probabilities", probabilities, rewards, terminal, mask, offset)
    onward, ended = rows.probabilities, None
    if done is not None:
        xp = namespace(onward, done)
        onward, ended = xp.where(done, 0, onward), xp.where(done, onward, 0).sum(-1).T
    exists = (next_states >= 0) & (next_states < num_states)
    if jnp.issubdtype(next_states.dtype, jnp.floating):
        exists &= next_states == next_states.round()
    checks.require(
        exists | (onward == 0),
        lambda s, a, k: (
            f"next_states must be states from 0 to {num_states - 1}, "
            f"found {next_states[s, a, k]} at state {s + offset}, action {a}"
        ),
    )
    successors = namespace(next_states).where(exists, next_states, 0).astype(np.int32)
    return Lists(successors.T, onward.T, rows.rewards.T, ended, rows.reward_error)


def assemble(check: Callable[[slice], Lists], num_states: int, row_entries: int) -> Lists:
    """Join the concrete lists of all states, checked in blocks to keep temporaries small."""
    block = max(1, 2**18 // row_entries)
    whole = None
    for begin in range(0, num_states, block):
        states = slice(begin, min(begin + block, num_states))
        part = check(states)
        if whole is None:
            rooms = {name: _room_for(getattr(part, name), num_states) for name in part._fields[:-1]}
            whole = Lists(**rooms, reward_error=np.array(part.reward_error))
        for target, source in zip(whole[:-1], part[:-1], strict=True):
            if target is not None:
                target[..., states] = source
        np.maximum(whole.reward_error, part.reward_error, out=whole.reward_error)
    assert whole is not None
    return whole


def _room_for(part: np.ndarray | None, num_states: int) -> np.ndarray | None:
    """An array like `part` for all states, aligned so that JAX on CPU adopts it without a copy."""
    if part is None:
        return None
    shape = (*part.shape[:-1], num_states)
    size = int(np.prod(shape)) * part.itemsize
    raw = np.empty(size + 64, np.uint8)
    skip = -raw.ctypes.data % 64
    return raw[skip : skip + size].view(part.dtype).reshape(shape)


def sparse_mdp(
    next_states: Input,
    probabilities: Input,
    rewards: Input,
    *,
    done: Input = None,
    terminal: Input = None,
    action_mask: Input = None,
    start: Input = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model from K successors for each state and action.

    Args:
        next_states: integers `[S, A, K]`. Repeated successors add up. One with probability 0 is
            ignored, so short lists may be padded with anything.
        probabilities: `[S, A, K]`. Rows are scaled to sum to 1.
        rewards: `[S]` (paid in the state left), `[S, A]` or `[S, A, K]`. `-inf` marks an action
            unavailable.
        done: boolean `[S, A, K]`, transitions after whose reward the episode ends.
        terminal: boolean `[S]`, states worth exactly 0 whatever their rows hold.
        action_mask: boolean `[S, A]`, true where an action is available. Other rows are ignored.
        start: a distribution `[S]` or one state; by default state 0.
        max_states: larger models are refused.

    >>> jaxdp.sparse_mdp([[[1]], [[0]]], [[[1.0]], [[1.0]]], [1.0, 0.0])
    SparseMDP(2 states, 1 actions, up to 1 successors, float64)
    """
    dtype = precision(probabilities, rewards)
    next_states = as_array("next_states", next_states)
    check_shape("next_states", next_states, {"[S, A, K]": (None, None, None)})
    shape = num_states, num_actions, length = next_states.shape
    check_size(num_states, max_states)
    check_not_empty("next_states", shape)
    probabilities = as_array("probabilities", probabilities)
    check_shape("probabilities", probabilities, {"[S, A, K]": shape})
    rewards = as_array("rewards", rewards, dtype)
    check_shape("rewards", rewards, reward_shapes("[S, A, K]", shape))
    rewards = spread_rewards(rewards, shape)

    checks = Checks()
    terminal = checks.flags("terminal", terminal, "[S]", shape[:1], default=False)
    mask = checks.flags("action_mask", action_mask, "[S, A]", shape[:2], default=True)
    if done is not None:
        done = checks.flags("done", done, "[S, A, K]", shape, default=False)
    start = checks.start(start, num_states, dtype)

    def check(states: slice) -> Lists:
        return check_lists(
            checks,
            next_states[states],
            as_array("probabilities", probabilities[states], dtype),
            rewards[states],
            None if done is None else done[states],
            terminal[states],
            mask[states],
            num_states,
            states.start,
        )

    if is_traced(next_states, probabilities, rewards, done, terminal, mask):
        lists = check(slice(0, num_states))
    else:
        lists = assemble(check, num_states, num_actions * length)
    return on_device(
        SparseMDP(start=start, terminal=terminal.copy(), valid=checks.valid, **lists._asdict())
    )
