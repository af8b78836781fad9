"""A model stored as a full transition array."""

import dataclasses
from collections.abc import Callable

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
    on_device,
    precision,
)
from jaxdp.core.reductions import is_single, pick, roundoff
from jaxdp.models.base import MDP, Table, model
from jaxdp.models.rows import check_not_empty, check_rows, reward_shapes, spread_rewards


@model
class DenseMDP(Table):
    """See `dense_mdp`."""

    matrix: Array
    """`[S * A, S]`. XLA multiplies it three times as fast if it need not reshape it first."""
    most_nonzero: Array
    """The most entries of one row that are not 0. Adding the others rounds nothing."""

    @property
    def relative_error(self) -> Array:
        return ((2 * self.most_nonzero + 8) * roundoff(self.start)).astype(self.dtype)

    @property
    def transitions(self) -> Array:
        """`[S, A, S]`."""
        return self.matrix.reshape(self.num_states, self.num_actions, self.num_states)

    @property
    def _precision(self) -> lax.Precision | None:
        # A GPU would multiply float32 with a 10-bit mantissa. Float64 is exact anyway, and asking
        # for it would cost a CPU its fastest kernel.
        return lax.Precision.HIGHEST if is_single(self.matrix) else None

    @property
    def row_length(self) -> int:
        return self.num_states

    def expect(self, value: Array) -> Array:
        means = jnp.matmul(self.matrix, value, precision=self._precision)
        return means.reshape(self.num_states, -1).T

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        steps = through(value[None, :] - value[:, None])
        return jnp.einsum("sat,st->as", self.transitions, steps, precision=self._precision)

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        rows = self.transitions[state]
        return lax.broadcasted_iota(jnp.int32, rows.shape, 1), rows

    def drift_at(self, state: Array, value: Array) -> Array:
        steps = value - value[state]
        return jnp.matmul(self.transitions[state], steps, precision=self._precision)

    def largest(self, value: Array) -> Array:
        return jnp.where(self.transitions > 0, value[None, None], -jnp.inf).max(-1).T

    def restrict(self, action: Array) -> MDP:
        rows = self.matrix[jnp.arange(self.num_states) * self.num_actions + action]
        return dataclasses.replace(self, matrix=rows, rewards=pick(self.rewards, action)[None])


def dense_mdp(
    transitions: Input,
    rewards: Input,
    *,
    terminal: Input = None,
    action_mask: Input = None,
    start: Input = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model from a full transition array.

    Args:
        transitions: `[S, A, S]`, the probability of each next state. Rows are scaled to sum to 1.
        rewards: `[S]` (paid in the state left), `[S, A]` or `[S, A, S]`. `-inf` marks an action
            unavailable.
        terminal: boolean `[S]`, states worth exactly 0 whatever their rows hold.
        action_mask: boolean `[S, A]`, true where an action is available. Other rows are ignored.
        start: a distribution `[S]` or one state; by default state 0.
        max_states: larger models are refused.

    >>> jaxdp.dense_mdp([[[0.5, 0.5]], [[0.0, 1.0]]], [1.0, 0.0])
    DenseMDP(2 states, 1 actions, up to 2 successors, float64)
    """
    dtype = precision(transitions, rewards)
    transitions = as_array("transitions", transitions)
    check_shape("transitions", transitions, {"[S, A, S]": (None, None, None)})
    shape = num_states, num_actions, columns = transitions.shape
    if num_states != columns and num_actions == columns:
        raise ValueError(
            f"transitions must be [S, A, S], but shape {shape} looks like [A, S, S]: "
            "transpose it with np.transpose(transitions, (1, 0, 2))"
        )
    check_size(num_states, max_states)
    check_shape("transitions", transitions, {"[S, A, S]": (num_states, num_actions, num_states)})
    check_not_empty("transitions", shape)
    rewards = as_array("rewards", rewards, dtype)
    check_shape("rewards", rewards, reward_shapes("[S, A, S]", shape))

    checks = Checks()
    terminal = checks.flags("terminal", terminal, "[S]", shape[:1], default=False)
    mask = checks.flags("action_mask", action_mask, "[S, A]", shape[:2], default=True)
    start = checks.start(start, num_states, dtype)
    transitions = as_array("transitions", transitions, dtype)
    rewards = spread_rewards(rewards, shape)
    rows = check_rows(checks, "transitions", transitions, rewards, terminal, mask)
    return on_device(
        DenseMDP(
            start=start,
            terminal=terminal.copy(),
            rewards=rows.rewards.T,
            reward_error=rows.reward_error,
            valid=checks.valid,
            done=None,
            most_nonzero=(rows.probabilities != 0).sum(-1, dtype=jnp.int32).max(),
            matrix=rows.probabilities.reshape(-1, num_states),
        )
    )


def to_dense(mdp: MDP) -> tuple[np.ndarray, np.ndarray]:
    """A small model as the `transitions[S, A, S]` and `rewards[S, A]` of `jaxdp.reference`.

    A row sums to less than 1 by its chance of ending.
    """
    transitions, rewards = _dense_arrays(mdp)
    return np.asarray(transitions), np.asarray(rewards)


@jax.jit
def _dense_arrays(mdp: MDP) -> tuple[Array, Array]:
    return lax.map(mdp.expect, jnp.eye(mdp.num_states, dtype=mdp.dtype)).T, mdp.rewards.T
