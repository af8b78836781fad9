"""The two rules in a backup, `(T v)(s) = max_a r(s, a) + gamma E[v(s')]`.

The rule over actions is usually the maximum, and the rule over next states is usually the mean.
The error bound holds for any pair of rules with two properties: higher values never give a lower
result, and adding a constant to all values adds it to the result.

A policy is actions `[S]` or probabilities `[A, S]`.
"""

import abc
import dataclasses
import math
from typing import TYPE_CHECKING, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.pytrees import model
from jaxdp.core.reductions import first, one_hot, pick, roundoff, top, total

if TYPE_CHECKING:
    from jaxdp.textbook.bellman import Bellman
    from jaxdp.textbook.chain import Chain, Solved, System
    from jaxdp.textbook.model import MDP


class ActionRule(abc.ABC):
    """How a table of action values `[A, S]` becomes a value and a policy."""

    policy_ndim: ClassVar[int]
    """1 if its policies are actions, and 2 if they are probabilities."""

    @abc.abstractmethod
    def best(self, table: Array, terminal: Array) -> Array:
        """The most that a policy can earn from this table, `[S]`."""

    @abc.abstractmethod
    def greedy(self, table: Array, tied: Array) -> Array:
        """The policy that earns `best`, given which actions count as tied for the highest."""

    def bonus(self, policy: Array, terminal: Array) -> Array | float:
        """What the rule pays for a policy in each state, on top of the rewards."""
        return 0.0

    def largest_bonus(self, num_actions: int) -> Array | float:
        """The most that `bonus` can be."""
        return 0.0

    def rounding(self, num_actions: int) -> Array | float:
        """The most that rounding can move `best`, beyond the rounding of the table."""
        return 0.0

    def conform(self, policy: Array, mdp: "MDP") -> Array:
        """A caller's policy, as probabilities if this rule needs those."""
        if policy.ndim < self.policy_ndim:
            return one_hot(policy, mdp.num_actions).astype(mdp.dtype)
        return policy

    def earned(self, table: Array, policy: Array, terminal: Array) -> Array:
        """What a policy earns from this table, `[S]`."""
        if policy.ndim == 1:
            return pick(table, policy)
        return total(policy * jnp.where(policy > 0, table, 0)) + self.bonus(policy, terminal)


@model
class Maximum(ActionRule):
    """Take the best action, and among tied ones the first."""

    policy_ndim = 1

    def best(self, table: Array, terminal: Array) -> Array:
        return top(table)

    def greedy(self, table: Array, tied: Array) -> Array:
        return first(tied)


@model
class LogSumExp(ActionRule):
    """Soft control: pay `temperature` times the policy's entropy in each state that goes on.

    The best policy is then proportional to `exp(table / temperature)`, and it earns
    `temperature * log(sum(exp(table / temperature)))`.
    """

    temperature: Array

    policy_ndim = 2

    def _logits(self, table: Array) -> tuple[Array, Array]:
        """`(table - max) / temperature`, whose exponential cannot overflow, and that max."""
        available = table > -jnp.inf
        highest = lax.stop_gradient(top(table))
        # Masking comes after the division: the derivative of -inf / temperature is NaN.
        scaled = jnp.where(available, table - highest[None], 0) / self.temperature
        return jnp.where(available, scaled, -jnp.inf), highest

    def log_policy(self, table: Array) -> Array:
        """The logarithm of the best policy, `[A, S]`."""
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


class NextStateRule(abc.ABC):
    """How the values of the next states become an action's value.

    Any rule other than the mean is still a mean at each value, under probabilities that depend on
    that value. A robust model's are the worst of a set.
    """

    @abc.abstractmethod
    def linearise(self, mdp: "MDP", value: Array, gamma: Array) -> "MDP":
        """A model that takes means, and has the same `q` at this value."""

    @abc.abstractmethod
    def rounding(self, mdp: "MDP", value: Array, gamma: Array) -> Array | float:
        """`[A, S]`, how far rounding can put the `q` of that model from this one's."""

    @abc.abstractmethod
    def mix(self, chain: "Chain") -> "MDP":
        """A policy's chain, in which this rule is applied to each action before they are mixed."""

    @abc.abstractmethod
    def look_ahead(self, chain: "MDP", value: Array, gamma: Array) -> Array:
        """`[S]`, what the next states add to the rewards of a model with one action."""

    @abc.abstractmethod
    def evaluate(
        self, bellman: "Bellman", system: "System", guess: Array, enough: Array | float
    ) -> "Solved":
        """Solve a policy's equation, to a residual of `enough`."""

    @abc.abstractmethod
    def require_mean(self, what: str) -> None:
        """Raise an error unless this is the mean, on behalf of something that needs it."""


@dataclasses.dataclass(frozen=True)
class Mean(NextStateRule):
    """The expectation, under which a policy's equation is linear."""

    def linearise(self, mdp: "MDP", value: Array, gamma: Array) -> "MDP":
        return mdp

    def rounding(self, mdp: "MDP", value: Array, gamma: Array) -> float:
        return 0.0

    def mix(self, chain: "Chain") -> "MDP":
        return chain

    def look_ahead(self, chain: "MDP", value: Array, gamma: Array) -> Array:
        return gamma * chain.expect(value)[0]

    def evaluate(
        self, bellman: "Bellman", system: "System", guess: Array, enough: Array | float
    ) -> "Solved":
        return bellman.solve(system, guess, enough)

    def require_mean(self, what: str) -> None:
        pass
