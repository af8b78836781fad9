"""The Bellman equation, `v = T v`, where `(T v)(s) = max_a r(s, a) + gamma E[v(s')]`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp import linear
from jaxdp.bellman.rules import Maximum, Rule
from jaxdp.core.discount import Discount
from jaxdp.core.lanes import repeat
from jaxdp.core.reductions import anywhere, least_scale, peaks, roundoff, top, total
from jaxdp.linear import System
from jaxdp.models.base import MDP, model
from jaxdp.models.chain import follow

TIE_ROUNDINGS = 16
"""Action values this many roundings apart are tied: a backup and its inputs round as often."""
MOST_ANSWERS = 100
"""Nature's policy iteration takes a handful of steps. If it is cut short, the bound says so."""


def finite_guess(guess: Array, mdp: MDP) -> Array:
    """A caller's guess at the value, with 0 where it is not finite or the state is terminal."""
    return jnp.where(jnp.isfinite(guess) & ~mdp.terminal, guess, 0)


class _NonlinearSystem(System):
    """A policy's equation where nature chooses the transitions. It can only be swept."""

    def sweep(self, x: Array) -> Array:
        return self.rewards - self.chain.rewards[0] + self.chain.q(x, self.discount.gamma)[0]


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
    most_steps: Array | None = None
    """An upper bound on every policy's expected length of an episode, if one is known."""

    @property
    def horizon(self) -> Array:
        """The most discounted steps that any policy can expect to take."""
        steps = 1 / self.discount.complement
        return steps if self.most_steps is None else jnp.minimum(steps, self.most_steps)

    def q(self, value: Array | None) -> Array:
        """`r + gamma E[value(s')]`, `[A, S]`. None stands for a value of 0, and costs no pass."""
        return self.mdp.rewards if value is None else self.mdp.q(value, self.discount.gamma)

    def read_q(self, read: Callable[..., Any], value: Array | None, *own: Array) -> Any:
        """`read(q(value), terminal, *own)`, for which a large model never holds all of `q`."""
        return self.mdp.read_q(read, value, self.discount.gamma, self.mdp.terminal, *own)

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

    def at(self, value: Array) -> "Bellman":
        """The equation with the transitions that hold at this value. Most models have no others."""
        if self.mdp.is_linear:
            return self
        return dataclasses.replace(self, mdp=self.mdp.at(value, self.discount.gamma))

    def system(self, policy: Array) -> System:
        """The equation that a policy's value satisfies. To solve it, take it `at` a value."""
        chain = follow(self.mdp, policy)
        bonus = self.rule.bonus(policy, self.mdp.terminal)
        kind = System if chain.is_linear else _NonlinearSystem
        return kind(chain, self.discount, chain.rewards[0] + bonus)

    def evaluate(self, policy: Array, guess: Array, enough: Array | float) -> tuple[Array, Array]:
        """A policy's value, to a residual of `enough`, and the sweeps that took."""
        system = self.system(policy)
        if not self.mdp.is_linear:
            return self._against_nature(system, guess, enough)
        solved = linear.solve(system, guess, enough=enough, active=self.active)
        return jnp.where(self.mdp.terminal, 0, solved.x), solved.sweeps

    def _against_nature(
        self, system: System, guess: Array, enough: Array | float
    ) -> tuple[Array, Array]:
        """Policy iteration for nature. If both sides changed at once, they could cycle."""
        chain = Bellman(system.chain, self.discount, Maximum(), self.active)
        bonus, only = system.rewards - system.chain.rewards[0], jnp.zeros(len(guess), jnp.int32)

        def answer(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            value, sweeps, active = state
            fixed = chain.at(value).mdp
            linearised = System(fixed, self.discount, fixed.rewards[0] + bonus)
            solved = linear.solve(linearised, value, enough=enough, active=active)
            new = jnp.where(active & ~fixed.terminal, solved.x, jnp.where(active, 0, value))
            left, residual = linearised.residual(new), chain.advantages(new)[0] + bonus
            noise = 2 * chain.noise(only, new, left) + enough + chain.rounding(new)[0]
            return new, sweeps + solved.sweeps + 1, active & (abs(residual - left) > noise).any()

        start = guess, jnp.int32(0), jnp.asarray(self.active)
        return repeat(lambda n, state: state[2] & (n < MOST_ANSWERS), answer, start)[:2]

    def improve(self, policy: Array, value: Array, least_gain: Array | float) -> Improvement:
        """Switch action wherever that gains more than the noise in the policy's computed value.

        So ties cannot make policy iteration cycle.
        """
        advantages = self.advantages(value)
        change = self.best(advantages)
        kept = self.rule.earned(advantages, policy, self.mdp.terminal)
        noise = self.noise(policy, value, kept)
        greedy = self.rule.greedy(advantages, advantages >= (top(advantages) - noise / 2)[None])
        if greedy.shape != policy.shape:  # A first policy may be of the other kind.
            return Improvement(greedy, change)
        switch = change - kept > jnp.maximum(2 * noise, least_gain)
        switch = switch if policy.ndim == 1 else switch[None]
        return Improvement(jnp.where(switch, greedy, policy), change)

    def repair(self, policy: Array, fallback: Array) -> Array:
        """A policy whose value is finite, given one that is. With a contraction all are."""
        return policy

    def noise(self, policy: Array, value: Array, residual: Array) -> Array:
        """`[S]`, how far a policy's equations are from holding, at each state's own scale."""
        floor = least_scale(value)
        scale = self.at(value).system(policy).magnitude(value) / 2 + floor
        largest, share = peaks(abs(residual), abs(residual) / scale)
        return jnp.minimum(largest, share * scale) + roundoff(value) * scale

    # Advantages are q - value, arranged so that nothing as large as the value is ever rounded.

    @property
    def leak(self) -> Array:
        """`[A, S]`, the share of a state's value that one step loses to discounting or ending."""
        return self.discount.leak(self.mdp.ending)

    @jax.jit
    def advantages(self, value: Array) -> Array:
        """`q(value) - value`, `[A, S]`."""
        here = self.at(value)
        drift = self.discount.gamma * here.mdp.drift(value)
        return here.mdp.rewards + drift - here.leak * value[None]

    @jax.jit
    def rounding(self, value: Array) -> Array:
        """A bound on the error in each of `advantages(value)`, `[A, S]`."""
        here = self.at(value)
        mdp = here.mdp
        size = jnp.where(mdp.available, abs(mdp.rewards), 0)
        size += self.discount.gamma * mdp.drift(value, jnp.abs) + here.leak * abs(value)[None]
        # A product too small to represent becomes 0, unless there was nothing to lose.
        underflow = jnp.where((size > 0) | anywhere(value != 0), jnp.finfo(value.dtype).tiny, 0)
        has_choice = (total(mdp.available.astype(jnp.int32)) > 1) & ~mdp.terminal
        return (
            mdp.relative_error * (size + underflow / roundoff(value))
            + mdp.reward_errors
            + self.mdp.choice_error(value, self.discount.gamma)
            + (has_choice * self.rule.rounding(mdp.num_actions)).astype(value.dtype)[None]
        )

    def raised(self, value: Array, excess: Array, slack: Array, width: Array) -> Array:
        """`value`, raised by `slack` beyond `T value` wherever it may be below that.

        `excess[A, S]` is at least the advantages. A state may be raised by `width` instead.
        """
        most = self.best(excess)
        return jnp.where(most > 0, value + most + slack, value)
