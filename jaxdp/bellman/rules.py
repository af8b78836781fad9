"""Rules over actions: how a table of action values `[A, S]` becomes a value and a policy.

A policy is actions `[S]` or probabilities `[A, S]`.
"""

import abc
import math
from typing import final

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.reductions import first, one_hot, pick, roundoff, top, total
from jaxdp.models.base import MDP, model


class Rule(abc.ABC):
    """Monotone, and moved by a constant as its table is. The error bounds need no more."""

    @abc.abstractmethod
    def best(self, table: Array, terminal: Array) -> Array:
        """The most that a policy can earn from this table, `[S]`."""

    @abc.abstractmethod
    def greedy(self, table: Array, tied: Array) -> Array:
        """The policy that earns `best`, given which actions count as tied for the highest."""

    @abc.abstractmethod
    def bonus(self, policy: Array, terminal: Array) -> Array | float:
        """What the rule pays for a policy in each state, on top of the rewards."""

    @abc.abstractmethod
    def largest_bonus(self, num_actions: int) -> Array | float:
        """The most that `bonus` can be."""

    @abc.abstractmethod
    def rounding(self, num_actions: int) -> Array | float:
        """The most that rounding can move `best`, beyond the rounding of the table."""

    def conform(self, policy: Array, mdp: MDP) -> Array:
        """A caller's policy, in a form that this rule takes."""
        return policy

    def earned(self, table: Array, policy: Array, terminal: Array) -> Array:
        """What a policy earns from this table, `[S]`."""
        if policy.ndim == 1:
            return pick(table, policy)
        return total(policy * jnp.where(policy > 0, table, 0)) + self.bonus(policy, terminal)

    def backups(self, mdp: MDP, value: Array, gamma: Array, count: Array | int) -> Array:
        """`count` backups in a row."""
        return lax.fori_loop(0, count, lambda _, v: self.best(mdp.q(v, gamma), mdp.terminal), value)

    def relax(self, mdp: MDP, value: Array, gamma: Array, count: Array | int) -> Array:
        """`count` passes of backups, in whichever order gets nearest to the answer."""
        return self.backups(mdp, value, gamma, count)


@final
@model
class Maximum(Rule):
    """Take the best action. Models may have kernels of their own for this rule."""

    def best(self, table: Array, terminal: Array) -> Array:
        return top(table)

    def greedy(self, table: Array, tied: Array) -> Array:
        return first(tied)

    def bonus(self, policy: Array, terminal: Array) -> float:
        return 0.0

    def largest_bonus(self, num_actions: int) -> float:
        return 0.0

    def rounding(self, num_actions: int) -> float:
        return 0.0

    def backups(self, mdp: MDP, value: Array, gamma: Array, count: Array | int) -> Array:
        return mdp.backups(value, gamma, count)

    def relax(self, mdp: MDP, value: Array, gamma: Array, count: Array | int) -> Array:
        return mdp.relax(value, gamma, count)


@model
class LogSumExp(Rule):
    """Pay `temperature` times the policy's entropy in every state that is not terminal."""

    temperature: Array

    def _logits(self, table: Array) -> tuple[Array, Array]:
        """`(table - max) / temperature`, and that max."""
        available = table > -jnp.inf
        highest = lax.stop_gradient(top(table))
        # Masking comes after the division: the derivative of -inf / temperature is NaN.
        scaled = jnp.where(available, table - highest[None], 0) / self.temperature
        return jnp.where(available, scaled, -jnp.inf), highest

    def log_policy(self, table: Array) -> Array:
        """The logarithm of the policy proportional to `exp(table / temperature)`, `[A, S]`."""
        logits, _ = self._logits(table)
        return logits - jnp.log(total(jnp.exp(logits)))[None]

    def best(self, table: Array, terminal: Array) -> Array:
        logits, highest = self._logits(table)
        return highest + jnp.where(terminal, 0, self.temperature * jnp.log(total(jnp.exp(logits))))

    def greedy(self, table: Array, tied: Array) -> Array:
        return jnp.exp(self.log_policy(table))

    def bonus(self, policy: Array, terminal: Array) -> Array:
        entropy = -total(policy * jnp.log(jnp.where(policy > 0, policy, 1)))
        return jnp.where(terminal, 0, self.temperature * entropy)

    def largest_bonus(self, num_actions: int) -> Array:
        return self.temperature * math.log(num_actions)

    def rounding(self, num_actions: int) -> Array:
        # Four roundings for each term of the sum, and sixteen for the exponential and logarithm.
        roundings = 4 * num_actions + 16 if num_actions > 1 else 0
        return roundings * roundoff(self.temperature) * self.temperature

    def conform(self, policy: Array, mdp: MDP) -> Array:
        return policy if policy.ndim == 2 else one_hot(policy, mdp.num_actions).astype(mdp.dtype)
