"""The Bellman operator, `(T v)(s) = max_a r(s, a) + gamma E[v(s')]`."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp import linear
from jaxdp.bellman.bounds import Bounds
from jaxdp.core.reductions import first_best, norm, peaks, roundoff, top
from jaxdp.linear import System
from jaxdp.models.base import MDP
from jaxdp.models.chain import follow


class Start(NamedTuple):
    """Where a solver begins. The caller may give either part, both or neither."""

    value: Array | None
    policy: Array | None


class Improvement(NamedTuple):
    """The outcome of one policy improvement."""

    policy: Array
    change: Array
    """`T v - v`."""
    stable: Array


class Bellman:
    """One model at one discount: all that a solver sees.

    `SoftBellman` smooths the maximum, and `EpisodicBellman` handles gamma at or near 1. Solvers are
    written against this class and run on all three. Policies are actions `[S]` or probabilities
    `[A, S]`.
    """

    is_soft = False
    is_episodic = False

    def __init__(self, mdp: MDP, gamma: Array, active: Array) -> None:
        self.mdp = mdp
        self.gamma = gamma
        self.active = active
        """False in a lane whose result is discarded. Such a lane keeps no loop running."""

    def best(self, table: Array, terminal: Array) -> Array:
        """The maximum over actions."""
        return top(table)

    def greedy(self, table: Array, margin: Array | float = 0.0) -> Array:
        """The policy that attains `best`."""
        return first_best(table, margin)

    def q(self, value: Array) -> Array:
        """`r + gamma E[value(s')]`, `[A, S]`."""
        return self.mdp.q(value, self.gamma)

    def backup(self, value: Array) -> Array:
        """`T value`."""
        return self.mdp.backup(value, self.gamma)

    def backups(self, value: Array, count: Array, *, in_any_order: bool = False) -> Array:
        """`count` backups in a row, or as many passes in the order that suits the model."""
        if self.is_soft or self.is_episodic:
            return lax.fori_loop(0, count, lambda _, v: self.backup(v), value)
        return (self.mdp.relax if in_any_order else self.mdp.backups)(value, self.gamma, count)

    def evaluate(
        self, policy: Array, guess: Array, enough: Array, active: Array
    ) -> tuple[Array, Array]:
        """A greedy policy's value, to a residual of `enough`, and the sweeps that took."""
        solved = linear.solve(self.system(policy), guess, active=active, enough=enough)
        return self.pin(solved.x), solved.sweeps

    def system(self, policy: Array) -> System:
        """The linear equation that the policy's value satisfies."""
        chain = follow(self.mdp, policy)
        return System(chain, self.gamma, chain.rewards[0])

    def policy_backup(self, system: System, value: Array) -> Array:
        """One sweep of policy evaluation."""
        return system.rewards + system.carry(value)

    # Advantages are q - value, arranged so that nothing as large as the value is ever rounded.

    @property
    def leak(self) -> Array:
        """`[A, S]`, the share of a state's value that one step loses to discounting or ending."""
        return 1 - self.gamma + self.gamma * self.mdp.ending

    def advantages(self, value: Array) -> Array:
        """`q(value) - value`, `[A, S]`."""
        return self.mdp.rewards + self.gamma * self.mdp.drift(value) - self.leak * value[None]

    def advantages_at(self, state: Array, value: Array, rewards: Array, leak: Array) -> Array:
        """`advantages(value)[:, state]`, given the tables that do not depend on the value."""
        drift = self.mdp.drift_at(state, value)
        return rewards[:, state] + self.gamma * drift - leak[:, state] * value[state]

    def rounding(self, value: Array) -> Array:
        """A bound on the error in each of `advantages(value)`, `[A, S]`."""
        mdp = self.mdp
        size = jnp.where(mdp.available, abs(mdp.rewards), 0)
        size += mdp.drift(value, jnp.abs) + self.leak * abs(value)[None]
        # A product too small to represent becomes 0, unless there was nothing to lose.
        underflow = jnp.where((size > 0) | (value != 0).any(), jnp.finfo(value.dtype).tiny, 0)
        size += underflow / roundoff(value)
        return mdp.relative_error * size + jnp.where(mdp.rewards == 0, 0, mdp.reward_error)

    def change(self, value: Array) -> Array:
        """`T value - value`, accurately."""
        return self.best(self.advantages(value), self.mdp.terminal)

    def change_range(self, value: Array) -> tuple[Array, Array]:
        """Numbers between which every entry of the exact `T value - value` lies."""
        advantages, rounding = self.advantages(value), self.rounding(value)
        low, high = (self.best(advantages + sign * rounding, self.mdp.terminal) for sign in (-1, 1))
        fall, rise = peaks(-low, high)
        return -fall, rise

    def bounds(self) -> Bounds:
        """The constants that turn `T v - v` into a bound on `V* - v`."""
        return Bounds.of(self.mdp, self.gamma)

    def improve(
        self, system: System, policy: Array, value: Array, caution: float = 2
    ) -> Improvement:
        """Switch action wherever that gains more than the noise in the policy's computed value."""
        advantages, kept = self.advantages(value), system.residual(value)
        change = self.best(advantages, self.mdp.terminal)
        noise = norm(kept) + roundoff(value) * norm(value)
        switch = change - kept > caution * noise
        greedy = self.greedy(advantages, noise / 2)
        if greedy.shape != policy.shape:  # The first policy was of the other kind.
            return Improvement(greedy, change, jnp.bool_(False))
        switch = switch if policy.ndim == 1 else switch[None]
        return Improvement(jnp.where(switch, greedy, policy), change, ~switch.any())

    def choose(self, value: Array, margin: Array) -> Array:
        """The policy to return: the first action within `margin` of the best."""
        return first_best(self.advantages(value), margin)

    def ties(self, advantages: Array, rounding: Array, margin: Array) -> Array:
        """`[A, S]`, the actions within `margin` of the best, rounding allowed for."""
        return advantages + rounding >= (top(advantages - rounding) - margin)[None]

    # How a run begins and ends. Gamma 1 has more to do in each of these.

    def pin(self, value: Array) -> Array:
        """Make the value exactly 0 where it is known to be."""
        return jnp.where(self.mdp.terminal, 0, value)

    def first_value(self, start: Start, *, from_below: bool = False) -> Array:
        """The value from which sweeps begin."""
        if start.value is None:
            return jnp.zeros_like(self.mdp.start)
        # V* is at most |T 0| / (1 - gamma) in size. A guess far outside that only wastes precision.
        size = norm(self.backup(jnp.zeros_like(start.value)))
        limit = jnp.where(size > 0, 1024 * size / (1 - self.gamma), 0)
        return self.pin(jnp.clip(start.value, -limit, limit))

    def first_policy(self, start: Start) -> Array:
        """The policy that policy iteration evaluates first."""
        if start.policy is not None:
            return start.policy
        return self.greedy(self.q(self.first_value(start)))

    def repair(self, policy: Array, previous: Array) -> Array:
        """A policy whose value is finite, made from a new one and the one before it."""
        return policy

    def conclude(self, value: Array, margin: Array, certify: Array) -> tuple[Array, Array]:
        """The policy to return, and a bound on the error beyond that of `bounds()`."""
        return self.choose(value, margin), jnp.array(jnp.inf, value.dtype)

    def publish(self, value: Array, policy: Array) -> tuple[Array, Array]:
        """A value and a policy as users see them."""
        return value, policy
