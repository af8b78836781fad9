"""The Bellman equation, `v = T v`, where `(T v)(s) = max_a r(s, a) + gamma E[v(s')]`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp import linear
from jaxdp.bellman.rules import Rule
from jaxdp.core.discount import Discount
from jaxdp.core.reductions import anywhere, norm, peaks, roundoff, top, total
from jaxdp.linear import System
from jaxdp.models.base import MDP, model
from jaxdp.models.chain import follow

TIE_ROUNDINGS = 16
"""Action values this many roundings apart are tied: a backup and its inputs round about as often."""


class Improvement(NamedTuple):
    """The outcome of one policy improvement."""

    policy: Array
    change: Array
    """`T v - v`."""


@model
class Bellman:
    """One model, discount and rule over actions: all that an algorithm sees."""

    mdp: MDP
    discount: Discount
    rule: Rule
    active: Array
    """False in a lane whose result is not needed. Such a lane keeps no loop running."""

    def q(self, value: Array | None) -> Array:
        """`r + gamma E[value(s')]`, `[A, S]`. None stands for a value of 0, and costs no pass."""
        return self.mdp.rewards if value is None else self.mdp.q(value, self.discount.gamma)

    def best(self, q: Array) -> Array:
        """The maximum over actions, or whatever the rule puts in its place."""
        return self.rule.best(q, self.mdp.terminal)

    def backup(self, value: Array, times: Array | int = 1) -> Array:
        """`T value`, that many times over."""
        return self.rule.backups(self.mdp, value, self.discount.gamma, times)

    def relax(self, value: Array, passes: Array | int) -> Array:
        """As `backup`, but in place where the model can, which gains on values below the answer."""
        return self.rule.relax(self.mdp, value, self.discount.gamma, passes)

    def ties(self, q: Array) -> Array:
        """`[A, S]`, the actions that are best up to the rounding of their state's own values."""
        highest = top(q)
        return q >= (highest - TIE_ROUNDINGS * roundoff(q) * abs(highest))[None]

    def greedy(self, q: Array) -> Array:
        """The policy that attains `best`. Among tied actions it takes the first."""
        return self.rule.greedy(q, self.ties(q))

    def system(self, policy: Array) -> System:
        """The linear equation that a policy's value satisfies."""
        chain = follow(self.mdp, policy)
        bonus = self.rule.bonus(policy, self.mdp.terminal)
        return System(chain, self.discount, chain.rewards[0] + bonus)

    def evaluate(self, policy: Array, guess: Array, enough: Array | float) -> tuple[Array, Array]:
        """A policy's value, to a residual of `enough`, and the sweeps that took."""
        solved = linear.solve(self.system(policy), guess, enough=enough, active=self.active)
        return jnp.where(self.mdp.terminal, 0, solved.x), solved.sweeps

    def improve(self, policy: Array, value: Array, least_gain: Array | float) -> Improvement:
        """Switch action wherever that gains more than the noise in the policy's computed value.

        So ties cannot make policy iteration cycle.
        """
        advantages = self.advantages(value)
        change, kept = (
            self.best(advantages),
            self.rule.earned(advantages, policy, self.mdp.terminal),
        )
        noise = self.noise(policy, value, kept)
        greedy = self.rule.greedy(advantages, advantages >= (top(advantages) - noise / 2)[None])
        if greedy.shape != policy.shape:  # A first policy may be of the other kind.
            return Improvement(greedy, change)
        switch = change - kept > jnp.maximum(2 * noise, least_gain)
        switch = switch if policy.ndim == 1 else switch[None]
        return Improvement(jnp.where(switch, greedy, policy), change)

    def noise(self, policy: Array, value: Array, residual: Array) -> Array:
        """`[S]`, how far a policy's equations are from holding, at each state's own scale."""
        floor = jnp.clip(norm(value), jnp.finfo(value.dtype).tiny, 1)
        scale = self.system(policy).magnitude(value) / 2 + floor
        largest, share = peaks(abs(residual), abs(residual) / scale)
        return jnp.minimum(largest, share * scale) + roundoff(value) * scale

    # Advantages are q - value, arranged so that nothing as large as the value is ever rounded.

    @property
    def leak(self) -> Array:
        """`[A, S]`, the share of a state's value that one step loses to discounting or ending."""
        return self.discount.leak(self.mdp.ending)

    def advantages(self, value: Array) -> Array:
        """`q(value) - value`, `[A, S]`."""
        drift = self.discount.gamma * self.mdp.drift(value)
        return self.mdp.rewards + drift - self.leak * value[None]

    def rounding(self, value: Array) -> Array:
        """A bound on the error in each of `advantages(value)`, `[A, S]`."""
        mdp = self.mdp
        size = jnp.where(mdp.available, abs(mdp.rewards), 0)
        size += self.discount.gamma * mdp.drift(value, jnp.abs) + self.leak * abs(value)[None]
        # A product too small to represent becomes 0, unless there was nothing to lose.
        underflow = jnp.where((size > 0) | anywhere(value != 0), jnp.finfo(value.dtype).tiny, 0)
        has_choice = (total(mdp.available.astype(jnp.int32)) > 1) & ~mdp.terminal
        return (
            mdp.relative_error * (size + underflow / roundoff(value))
            + mdp.reward_errors
            + (has_choice * self.rule.rounding(mdp.num_actions)).astype(value.dtype)[None]
        )

    def raised(self, value: Array, excess: Array, slack: Array, width: Array) -> Array:
        """`value`, raised by `slack` beyond `T value` wherever it may be below that.

        `excess[A, S]` is at least the advantages. A state may be raised by `width` instead.
        """
        most = self.best(excess)
        return jnp.where(most > 0, value + most + slack, value)
