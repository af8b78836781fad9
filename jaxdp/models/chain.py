"""A model under a fixed policy: a Markov chain, which is a model with one action."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxdp.core.reductions import pick, roundoff, top, total
from jaxdp.models.base import MDP, View, model
from jaxdp.models.rows import mean_reward


def follow(mdp: MDP, policy: Array) -> MDP:
    """The chain that takes actions `[S]`, or draws them with probabilities `[A, S]`."""
    stored = mdp.restrict(policy) if policy.ndim == 1 or not mdp.is_linear else None
    return Chain(mdp, policy) if stored is None else stored


@model
class Chain(View):
    """Follows a policy by computing every action and keeping the policy's share."""

    policy: Array

    def _mix(self, table: Array) -> Array:
        if self.policy.ndim == 1:
            return pick(table, self.policy)[None]
        return total(self.policy * table)[None]

    def _mean_reward(self) -> tuple[Array, Array]:
        rewards = jnp.where(self.mdp.available, self.mdp.rewards, 0)
        return mean_reward(self._mix(rewards), self._mix(abs(rewards)), self.row_length)

    @property
    def num_actions(self) -> int:
        return 1

    @property
    def row_length(self) -> int:
        return self.mdp.row_length + (self.mdp.num_actions if self.policy.ndim == 2 else 0)

    @property
    def relative_error(self) -> Array | float:
        mixing = self.row_length - self.mdp.row_length
        return self.mdp.relative_error + 2 * mixing * roundoff(self.start)

    @property
    def rewards(self) -> Array:
        return self._mix(self.mdp.rewards) if self.policy.ndim == 1 else self._mean_reward()[0]

    @property
    def reward_error(self) -> Array:
        mixing = 0 if self.policy.ndim == 1 else self._mean_reward()[1].max()
        return self.mdp.reward_error + mixing

    @property
    def row_errors(self) -> Array | None:
        if self.policy.ndim == 1:
            return None if self.mdp.row_errors is None else self._mix(self.mdp.row_errors)
        return self._mix(self.mdp.reward_errors) + self._mean_reward()[1]

    @property
    def ending(self) -> Array:
        return jnp.where(self.terminal[None], 1, self._mix(self.mdp.ending))

    def expect(self, value: Array) -> Array:
        return self._mix(self.mdp.expect(value))

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        return self._mix(self.mdp.drift(value, through))

    def _weights_at(self, state: Array) -> Array:
        choice = self.policy[..., state]
        return choice if choice.ndim else jnp.arange(self.mdp.num_actions) == choice

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        successors, chances = self.mdp.successors_of(state)
        if self.policy.ndim == 1:
            return successors[self.policy[state]][None], chances[self.policy[state]][None]
        chances = self._weights_at(state)[:, None] * chances
        return successors.reshape(1, -1), chances.reshape(1, -1)

    def drift_at(self, state: Array, value: Array) -> Array:
        return total(self._weights_at(state) * self.mdp.drift_at(state, value))[None]

    def largest(self, value: Array) -> Array:
        table = self.mdp.largest(value)
        if self.policy.ndim == 1:
            return self._mix(table)
        return top(jnp.where(self.policy > 0, table, -jnp.inf))[None]

    def restrict(self, action: Array) -> MDP:
        return self
