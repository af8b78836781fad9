"""The entropy-regularised Bellman operator, `T v = temperature * logsumexp(q / temperature)`."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.bellman.bounds import Bounds
from jaxdp.bellman.operator import Bellman, Start
from jaxdp.core.reductions import one_hot, roundoff, top, total
from jaxdp.linear import System
from jaxdp.models.base import MDP


def _logits(table: Array, temperature: Array) -> tuple[Array, Array]:
    """`(table - max) / temperature`, and that max."""
    available = table > -jnp.inf
    highest = lax.stop_gradient(top(table))
    # Masking comes after the division: the derivative of -inf / temperature is NaN.
    scaled = jnp.where(available, table - highest[None], 0) / temperature
    return jnp.where(available, scaled, -jnp.inf), highest


def log_softmax(table: Array, temperature: Array) -> Array:
    """The logarithm of the policy proportional to `exp(table / temperature)`, `[A, S]`."""
    logits, _ = _logits(table, temperature)
    return logits - jnp.log(total(jnp.exp(logits)))[None]


class SoftBellman(Bellman):
    """Pays `temperature` times the policy's entropy in every state that is not terminal.

    The operator is still monotone and still a contraction by gamma, so the same bounds hold.
    """

    is_soft = True

    def __init__(self, mdp: MDP, gamma: Array, active: Array, temperature: Array) -> None:
        super().__init__(mdp, gamma, active)
        self.temperature = temperature

    def best(self, table: Array, terminal: Array) -> Array:
        logits, highest = _logits(table, self.temperature)
        bonus = self.temperature * jnp.log(total(jnp.exp(logits)))
        return highest + jnp.where(terminal, 0, bonus)

    def greedy(self, table: Array, margin: Array | float = 0.0) -> Array:
        return jnp.exp(log_softmax(table, self.temperature))

    def backup(self, value: Array) -> Array:
        return self.best(self.q(value), self.mdp.terminal)

    def system(self, policy: Array) -> System:
        system = super().system(policy)
        entropy = -total(policy * jnp.log(jnp.where(policy > 0, policy, 1)))
        bonus = jnp.where(self.mdp.terminal, 0, self.temperature * entropy)
        return system._replace(rewards=system.rewards + bonus)

    def _logsumexp_error(self) -> Array:
        actions = self.mdp.num_actions
        return (4 * actions + 16 if actions > 1 else 0) * roundoff(self.gamma) * self.temperature

    def rounding(self, value: Array) -> Array:
        has_choice = total(self.mdp.available.astype(jnp.int32)) > 1
        return super().rounding(value) + jnp.where(has_choice, self._logsumexp_error(), 0)[None]

    def bounds(self) -> Bounds:
        bounds = super().bounds()
        return bounds._replace(
            step_cost=bounds.step_cost - self.temperature * (1e-6 + math.log(self.mdp.num_actions)),
            absolute_noise=bounds.absolute_noise + self._logsumexp_error(),
        )

    def first_policy(self, start: Start) -> Array:
        policy = super().first_policy(start)
        if policy.ndim == 1:
            return one_hot(policy, self.mdp.num_actions).astype(self.mdp.dtype)
        return policy

    def choose(self, value: Array, margin: Array) -> Array:
        return self.greedy(self.q(value))

    def publish(self, value: Array, policy: Array) -> tuple[Array, Array]:
        return value, policy.T


def operator_for(
    mdp: MDP, gamma: Array, temperature: Array | None, active: Array | bool = True
) -> Bellman:
    """The soft operator if there is a temperature, and else the plain one."""
    if temperature is None:
        return Bellman(mdp, gamma, jnp.asarray(active))
    return SoftBellman(mdp, gamma, jnp.asarray(active), temperature)
