"""The Bellman equation, `v = T v`, where `(T v)(s) = max_a r(s, a) + gamma E[v(s')]`."""

import dataclasses
from typing import NamedTuple, Self

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.discount import Discount
from jaxdp.core.pytrees import model
from jaxdp.core.reductions import least_scale, norm, peaks, roundoff, top, total
from jaxdp.textbook.chain import Solved, System, eliminate, follow
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import ActionRule

TIE_ROUNDINGS = 16
"""Two action values tie if they are this many roundings apart, which is about how often each was
rounded on its way."""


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
    rule: ActionRule
    active: Array
    """False if the answer is not needed, as for invalid input. No loop then runs for it."""
    most_steps: Array | None = None
    """An upper bound on every policy's expected length of an episode, if one is known."""

    @property
    def horizon(self) -> Array:
        """The most discounted steps that any policy can expect to take: `1 / (1 - gamma)`."""
        steps = 1 / self.discount.complement
        return steps if self.most_steps is None else jnp.minimum(steps, self.most_steps)

    def q(self, value: Array | None) -> Array:
        """`r + gamma E[value(s')]`, `[A, S]`. None stands for a value of 0, and costs nothing."""
        return self.mdp.rewards if value is None else self.mdp.q(value, self.discount.gamma)

    def best(self, q: Array) -> Array:
        """The maximum over actions, or whatever the rule puts in its place."""
        return self.rule.best(q, self.mdp.terminal)

    def backup(self, value: Array, times: Array | int = 1) -> Array:
        """`T value`, that many times over."""
        chex.assert_shape(value, (self.mdp.num_states,))
        return lax.fori_loop(0, times, lambda _, v: self.best(self.q(v)), value)

    def ties(self, q: Array) -> Array:
        """`[A, S]`, the actions that are best up to the rounding of their state's own values."""
        highest = top(q)
        return q >= (highest - TIE_ROUNDINGS * roundoff(q) * abs(highest))[None]

    def greedy(self, q: Array) -> Array:
        """The policy that attains `best`. Among tied actions it takes the first."""
        return self.rule.greedy(q, self.ties(q))

    # Policy evaluation.

    def system(self, policy: Array) -> System:
        """The equation that a policy's value satisfies."""
        chain = follow(self.mdp, policy)
        bonus = self.rule.bonus(policy, self.mdp.terminal)
        return System(chain, self.discount, chain.rewards[0] + bonus)

    def solve(self, system: System, guess: Array, enough: Array | float) -> Solved:
        """Solve a linear system. An iterative solver would use the guess, and stop at `enough`."""
        return eliminate(system, system.matrix())

    def evaluate(self, policy: Array, guess: Array, enough: Array | float) -> tuple[Array, Array]:
        """A policy's value, to a residual of `enough`, and the sweeps that took."""
        solved = self.mdp.next_state_rule.evaluate(self, self.system(policy), guess, enough)
        return jnp.where(self.mdp.terminal, 0, solved.x), solved.sweeps

    def linearise(self, value: Array) -> Self:
        """The equation with the transitions that hold at this value. Most models have no others."""
        mdp = self.mdp.next_state_rule.linearise(self.mdp, value, self.discount.gamma)
        return dataclasses.replace(self, mdp=mdp)

    # Policy improvement.

    def improve(self, policy: Array, value: Array, least_gain: Array | float) -> Improvement:
        """Make a policy greedy for its value, wherever that gains more than rounding could explain.

        A policy that changed on a tie could change back, and policy iteration would never end.
        """
        chex.assert_shape(value, (self.mdp.num_states,))
        advantages = self.advantages(value)
        change = self.best(advantages)
        if self.mdp.num_actions == 1 and policy.ndim == self.rule.policy_ndim:
            return Improvement(policy, change)
        kept = self.rule.earned(advantages, policy, self.mdp.terminal)  # 0 for an exact value.
        doubt = self.uncertainty(policy, value, kept)
        greedy = self.rule.greedy(advantages, advantages >= (top(advantages) - doubt / 2)[None])
        if greedy.shape != policy.shape:  # A random first policy gives way to actions at once.
            return Improvement(greedy, change)
        switch = change - kept > jnp.maximum(2 * doubt, least_gain)
        switch = switch if policy.ndim == 1 else switch[None]
        return Improvement(jnp.where(switch, greedy, policy), change)

    def uncertainty(self, policy: Array, value: Array, residual: Array) -> Array:
        """`[S]`, how wrong an advantage may be, judging by the residual of the policy's equation.

        The worst residual counts for every state, but in proportion to that state's own size, so
        that a huge value in one state does not hide an improvement in another.
        """
        system = self.linearise(value).system(policy)
        terms = abs(system.rewards) + abs(value) + system.carry(abs(value))
        size = terms / 2 + least_scale(value)
        largest, share = peaks(abs(residual), abs(residual) / size)
        return jnp.minimum(largest, share * size) + roundoff(value) * size

    # Near the answer, `q` and `v` are large and nearly equal, so `q - v` would be mostly rounding.
    # Written as `r + gamma E[v(s') - v(s)] - leak v(s)`, it has no term as large as the value,
    # provided that the model's `drift` subtracts before it averages, as the stored kinds do.

    @property
    def leak(self) -> Array:
        """`[A, S]`, the share of a state's value that one step loses to discounting or ending."""
        return self.discount.leak(self.mdp.ending)

    @jax.jit
    def advantages(self, value: Array) -> Array:
        """`q(value) - value`, `[A, S]`."""
        here = self.linearise(value)
        drift = self.discount.gamma * here.mdp.drift(value)
        return here.mdp.rewards + drift - here.leak * value[None]

    @jax.jit
    def rounding(self, value: Array) -> Array:
        """A bound on the error in each of `advantages(value)`, `[A, S]`.

        The loop does without it. It serves the finer bounds that are found after a run has stalled.
        """
        here, gamma = self.linearise(value), self.discount.gamma
        mdp, largest = here.mdp, norm(value)
        size = jnp.where(mdp.available, abs(mdp.rewards), 0)
        size += gamma * mdp.drift(value, jnp.abs) + here.leak * abs(value)[None]
        # A probability or a product that is too small to represent is off by up to `tiny`.
        tiny = jnp.finfo(value.dtype).tiny * (1 + 2 * largest)
        underflow = jnp.where((size > 0) | (largest > 0), tiny, 0)
        has_choice = (total(mdp.available.astype(jnp.int32)) > 1) & ~mdp.terminal
        return (
            mdp.relative_error * (size + underflow / roundoff(value))
            + mdp.reward_errors
            + self.mdp.next_state_rule.rounding(self.mdp, value, gamma)
            + jnp.where(has_choice, self.rule.rounding(mdp.num_actions), 0).astype(value.dtype)[
                None
            ]
        )
