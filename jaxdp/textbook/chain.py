"""A model under a fixed policy is a Markov chain, and its value solves a linear equation."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.cancellation import sum_rewards
from jaxdp.core.discount import Discount
from jaxdp.core.pytrees import model
from jaxdp.core.reductions import full_precision, pick, roundoff, top, total
from jaxdp.textbook.model import MDP, View


def follow(mdp: MDP, policy: Array) -> MDP:
    """The chain that takes actions `[S]`, or draws them with probabilities `[A, S]`.

    A chain is a model with one action, so evaluating a policy is solving a model.
    """
    chex.assert_shape(policy, (mdp.num_actions, mdp.num_states)[-policy.ndim :])
    stored = mdp.restrict(policy) if policy.ndim == 1 else mdp.blend(policy)
    return mdp.next_state_rule.mix(Chain(mdp, policy)) if stored is None else stored


@model
class Chain(View):
    """Follows a policy by computing every action and keeping the policy's share."""

    policy: Array

    def _mix(self, table: Array) -> Array:
        if self.policy.ndim == 1:
            return pick(table, self.policy)[None]
        return total(self.policy * table)[None]

    @jax.jit
    def _mixed_rewards(self) -> tuple[Array, Array]:
        """The mean reward of a random policy, `[S]`, and its error where the actions cancel."""
        terms = self.policy * jnp.where(self.mdp.available, self.mdp.rewards, 0)
        return sum_rewards(terms, total, lambda x: x[None], len(terms))

    @property
    def rewards(self) -> Array:
        is_random = self.policy.ndim == 2
        return self._mixed_rewards()[0][None] if is_random else self._mix(self.mdp.rewards)

    @property
    def ending(self) -> Array:
        return jnp.where(self.terminal[None], 1, self._mix(self.mdp.ending))

    def expect(self, value: Array) -> Array:
        return self._mix(self.mdp.expect(value))

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        return self._mix(self.mdp.drift(value, through))

    @property
    def num_actions(self) -> int:
        return 1

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        successors, chances = self.mdp.successors_of(state)
        if self.policy.ndim == 1:
            return successors[self.policy[state]][None], chances[self.policy[state]][None]
        return successors.reshape(1, -1), (self.policy[:, state, None] * chances).reshape(1, -1)

    def largest(self, value: Array) -> Array:
        table = self.mdp.largest(value)
        if self.policy.ndim == 1:
            return self._mix(table)
        return top(jnp.where(self.policy > 0, table, -jnp.inf))[None]

    def restrict(self, action: Array) -> MDP:
        return self

    # A random policy is one more sum in every expectation, with its own rounding.

    @property
    def row_length(self) -> int:
        return self.mdp.row_length + (self.mdp.num_actions if self.policy.ndim == 2 else 0)

    @property
    def relative_error(self) -> Array | float:
        mixing = self.row_length - self.mdp.row_length
        return self.mdp.relative_error + 2 * mixing * roundoff(self.start)

    @property
    def reward_error(self) -> Array:
        mixing = 0 if self.policy.ndim == 1 else self._mixed_rewards()[1].max()
        return self.mdp.reward_error + mixing

    @property
    def row_errors(self) -> Array | None:
        if self.policy.ndim == 1:
            return None if self.mdp.row_errors is None else self._mix(self.mdp.row_errors)
        return self._mix(self.mdp.reward_errors) + self._mixed_rewards()[1][None]


class System(NamedTuple):
    """The equation `x = rewards + gamma P x`, with P the transitions of a chain."""

    chain: MDP
    discount: Discount
    rewards: Array

    @property
    def leak(self) -> Array:
        """`[S]`, the share of a state's value that one step loses to discounting or ending."""
        return self.discount.leak(self.chain.ending[0])

    def carry(self, x: Array) -> Array:
        """`gamma P x`."""
        return self.chain.next_state_rule.look_ahead(self.chain, x, self.discount.gamma)

    def sweep(self, x: Array) -> Array:
        """One sweep of policy evaluation."""
        return self.rewards + self.carry(x)

    def apply(self, x: Array) -> Array:
        """`x - gamma P x`, by `drift`, so that no two large and nearly equal numbers cancel."""
        return self.leak * x - self.discount.gamma * self.chain.drift(x)[0]

    def residual(self, x: Array) -> Array:
        """What one sweep would add to `x`."""
        return self.rewards - self.apply(x)

    def matrix(self) -> Array:
        """`gamma P`."""
        return jax.vmap(self.carry)(jnp.eye(self.chain.num_states, dtype=self.chain.dtype)).T


class Solved(NamedTuple):
    """The outcome of a linear solve."""

    x: Array
    ok: Array
    """Whether it is as accurate as was asked."""
    sweeps: Array
    """The work done, in passes over the states."""


def invert(moves: Array, leak: Array) -> Array:
    """`(I - moves)^-1`, given what each row of `moves` lacks of 1, by Gauss-Jordan elimination.

    Each pivot is the sum of the ways out of its state (Grassmann, Taksar and Heyman, 1985). Nothing
    is ever subtracted, so every entry is right to a few roundings, however long the horizon is.
    """
    size = len(leak)
    chex.assert_shape(moves, (size, size))
    index = jnp.arange(size + 1, dtype=jnp.int32)

    def eliminate_state(k: Array, m: Array) -> Array:
        is_pivot = index == k
        row, column = (lax.dynamic_index_in_dim(m, k, axis, keepdims=False) for axis in (0, 1))
        row = (jnp.where(is_pivot, 1, row) / jnp.where(index > k, row, 0).sum())[None]
        others = jnp.where(is_pivot[None], 0, m) + column[:, None] * row
        return jnp.where(is_pivot[:size, None], row, others)

    return lax.fori_loop(0, size, eliminate_state, jnp.column_stack([moves, leak]))[:, :size]


def eliminate(system: System, moves: Array, *, transpose: bool = False) -> Solved:
    """Solve a small system, or the one with P transposed, given its matrix `gamma P`."""
    b, inverse = system.rewards, invert(moves, system.leak)
    if transpose:
        x = jnp.matmul(b, inverse, precision=full_precision(b))
        return Solved(x, jnp.isfinite(x).all(), jnp.int32(1))
    # The first pass solves the system. The second solves for the residual that rounding left,
    # unless episodes are so long that the rounding of that residual would grow beyond the answer.
    may_refine = inverse.sum(1).max() * roundoff(b) < 1

    def correct(n: Array, x: Array) -> Array:
        step = jnp.matmul(inverse, system.residual(x), precision=full_precision(b))
        return jnp.where((n == 0) | may_refine, x + step, x)

    x = lax.fori_loop(0, 2, correct, jnp.zeros_like(b))
    return Solved(x, jnp.isfinite(x).all(), jnp.int32(2))
