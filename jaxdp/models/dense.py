"""A model stored as a full transition array."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.checks import Input, check_memory, is_traced, keep_possible
from jaxdp.core.pytrees import model
from jaxdp.core.reductions import full_precision, roundoff, top, total
from jaxdp.models import capabilities
from jaxdp.models.base import Table
from jaxdp.models.transitions import Outcomes, outcomes
from jaxdp.textbook.chain import Chain
from jaxdp.textbook.model import MDP
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.fusion import once

_MOST_BACKED_UP_IN_LANES = 8
"""With no more actions, gathering a policy's rows costs much of the backups that it saves."""


@model
class DenseMDP(Table):
    """See `dense_mdp`."""

    matrix: Array
    """`[S * A, S]`. XLA multiplies it three times as fast if it need not reshape it first."""
    most_nonzero: Array
    """The most entries of one row that are not 0. Adding the others rounds nothing."""
    payoffs: Array | None = dataclasses.field(default=None, kw_only=True)
    """`[S, A, S]`, each transition's reward, if they differ within a row."""

    saved_as = "dense"

    @property
    def relative_error(self) -> Array:
        return ((2 * self.most_nonzero + 8) * roundoff(self.start)).astype(self.dtype)

    @property
    def transitions(self) -> Array:
        """`[S, A, S]`."""
        return self.matrix.reshape(self.num_states, self.num_actions, self.num_states)

    @property
    def row_length(self) -> int:
        return self.num_states

    def expect(self, value: Array) -> Array:
        means = jnp.matmul(self.matrix, value, precision=full_precision(value))
        return means.reshape(self.num_states, -1).T

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        steps = through(value[None, :] - value[:, None])
        return jnp.einsum("sat,st->as", self.transitions, steps, precision=full_precision(value))

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        rows = self.transitions[state]
        return lax.broadcasted_iota(jnp.int32, rows.shape, 1), rows

    def drift_at(self, state: Array, value: Array) -> Array:
        steps = value - value[state]
        return jnp.matmul(self.transitions[state], steps, precision=full_precision(value))

    def largest(self, value: Array) -> Array:
        return jnp.where(self.transitions > 0, value[None, None], -jnp.inf).max(-1).T

    def backs_up_in_lanes(self, varies: Any) -> bool:
        # A shared matrix makes one product for all lanes, where each policy needs its own rows.
        return not varies.matrix or self.num_actions <= _MOST_BACKED_UP_IN_LANES

    def restrict(self, action: Array) -> MDP:
        if self.num_actions == 1:
            return self.for_solvers()
        rows = self.matrix[jnp.arange(self.num_states) * self.num_actions + action]
        return dataclasses.replace(
            self.for_solvers(),
            matrix=rows,
            **self.tables_for(action),
        )

    def blend(self, policy: Array) -> MDP:
        chain = Chain(self, policy)
        rewards, errors = once((chain.rewards, chain.reward_errors))
        # Each entry is one more sum, which rounds as that many more entries would.
        nonzero = jnp.minimum(self.num_actions * self.most_nonzero, self.num_states)
        return dataclasses.replace(
            self.for_solvers(),
            matrix=_blend_rows(policy, self.transitions),
            most_nonzero=nonzero + self.num_actions,
            rewards=rewards,
            reward_error=errors.max(),
            row_errors=errors,
            done=None if self.done is None else chain.ending,
        )

    def moves(self) -> Array:
        return self.matrix

    def outcomes_of(self, state: Array) -> Outcomes:
        payoffs = None if self.payoffs is None else self.payoffs[state]
        return outcomes(self, state, *self.successors_of(state), payoffs)

    def for_solvers(self) -> Self:
        return dataclasses.replace(self, payoffs=None)


@jax.custom_jvp
def _blend_rows(policy: Array, transitions: Array) -> Array:
    """`_product`, in which no product of two tiny chances becomes 0."""
    weights, rows = policy[..., None], transitions.transpose(1, 0, 2)
    is_possible = top((weights > 0) & (rows > 0)).astype(rows.dtype)
    return keep_possible(is_possible, total(weights * rows))


def _product(policy: Array, transitions: Array) -> Array:
    return jnp.einsum("as,sat->st", policy, transitions, precision=full_precision(policy))


_blend_rows.defjvps(
    lambda slope, _, __, transitions: _product(slope, transitions),
    lambda slope, _, policy, __: _product(policy, slope),
)


def to_dense(mdp: MDP) -> tuple[Input, Input]:
    """A small model as the `transitions[S, A, S]` and `rewards[S, A]` of `jaxdp.reference`.

    A row sums to less than 1 by its chance of ending, which `dense_mdp(..., may_end=True)` reads
    back. The arrays are NumPy's, or JAX's under a transformation such as `jit`, and
    there they are NaN if the model was built from bad input.
    """
    check_memory(
        f"to_dense of {mdp.num_states:,} states and {mdp.num_actions:,} actions",
        2 * mdp.num_states**2 * mdp.num_actions * mdp.dtype.itemsize,  # Transposing makes a copy.
    )
    arrays = _dense_arrays(capabilities.for_solvers(mdp))
    return arrays if is_traced(arrays) else (np.asarray(arrays[0]), np.asarray(arrays[1]))


@compiled
def _dense_arrays(mdp: MDP) -> tuple[Array, Array]:
    states = jnp.arange(mdp.num_states)
    columns = lax.map(lambda state: mdp.expect((states == state).astype(mdp.dtype)), states)
    rows = jnp.where(mdp.available.T[..., None], columns.T, 0)
    return jnp.where(mdp.valid, rows, jnp.nan), jnp.where(mdp.valid, mdp.rewards.T, jnp.nan)
