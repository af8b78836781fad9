"""The three classic algorithms. Each is a start and a step, and `loop.iterate` runs them all."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.pytrees import model
from jaxdp.core.reductions import anywhere
from jaxdp.textbook.bellman import Bellman

MOST_ITERATIONS = 2**30
"""Counts are 32-bit integers."""


class Iterate(NamedTuple):
    """Where an algorithm stands."""

    value: Any
    """`[S]`. At the start it may be None, which stands for 0."""
    policy: Any = None
    """The policy to go on with, if the algorithm keeps one."""
    memory: Any = None
    """Whatever else its next step needs."""


class Pace(NamedTuple):
    """What the loop tells a step."""

    sweeps: Array | int
    """How many passes over the states to make before the stop is tested again."""
    sweeps_so_far: Array
    """How many it has asked for so far."""
    goal: Array | float
    """The loop will stop once `T v - v` is about this small."""


class Step(NamedTuple):
    """The outcome of one step."""

    iterate: Iterate
    change: Array
    """`T v - v` for the new value, or a vector within whose range that lies. If episodes can end,
    the range is taken to include 0. The error bound rests on this alone, so an algorithm that
    reports it truly cannot make the answer wrong."""
    sweeps: Array | int
    """The passes over the states that it made."""
    moved: Array | None = None
    """What its last sweep added to the value, if that is not `change`."""
    is_last: Array | bool = False
    """Whether the algorithm sees no use in another step."""


class Algorithm(abc.ABC):
    """A start and a step. It is a pytree, so its settings may be traced."""

    is_sweeping: ClassVar[bool] = False
    """Whether each sweep counts as an iteration. Otherwise each step does."""
    is_synchronous: ClassVar[bool] = False
    """Whether each sweep reads only old values. A constant added to them then shrinks by gamma."""
    is_exact: ClassVar[bool] = False
    """Whether each step solves an equation, down to rounding."""

    def guess(self, bellman: Bellman) -> Array | None:
        """The value to start from if the caller gives none."""
        return None

    def start(self, bellman: Bellman, given: Iterate) -> Iterate:
        """The first iterate, with the policy and the memory that the steps need."""
        return Iterate(given.value)

    @abc.abstractmethod
    def step(self, bellman: Bellman, old: Iterate, pace: Pace) -> Step:
        """Get nearer to the answer."""

    def limit(self, bellman: Bellman) -> Array | int:
        """The default for `max_iterations`, which is meant never to be reached."""
        # Each sweep shrinks the error by gamma, and all of a float's range is less than e^800.
        enough = jnp.minimum(1000 + 800 / bellman.discount.complement, MOST_ITERATIONS)
        # Where that would take days, allow a million sweeps, or several crossings of the states.
        fixed = max(10**6, min(16 * bellman.mdp.num_states, MOST_ITERATIONS))
        return jnp.where(bellman.discount.complement < 5e-8, fixed, enough).astype(jnp.int32)


@model
class ValueIteration(Algorithm):
    """`v <- T v` (Bellman, 1957)."""

    is_sweeping = True
    is_synchronous = True

    def step(self, bellman: Bellman, old: Iterate, pace: Pace) -> Step:
        previous = bellman.backup(old.value, pace.sweeps - 1)
        value = bellman.backup(previous)
        moved = value - previous
        # `T value - value` is `T value - T previous`. In each state that lies between the smallest
        # and the largest entry of `gamma * moved`, where the end of an episode counts as an entry
        # of 0. So one more backup is not needed to bound it.
        return Step(Iterate(value), bellman.discount.gamma * moved, pace.sweeps, moved)


@model
class PolicyIteration(Algorithm):
    """Find the policy's value, make the policy greedy for it, and repeat (Howard, 1960)."""

    residual: Array | float = 0.0
    """How well each policy is evaluated. At 0 it is exactly."""
    least_gain: Array | float = 0.0
    """The smallest advantage for which an action is changed."""

    is_exact = True

    def start(self, bellman: Bellman, given: Iterate) -> Iterate:
        if given.policy is None:
            return Iterate(given.value, bellman.greedy(bellman.q(given.value)))
        return given

    def step(self, bellman: Bellman, old: Iterate, pace: Pace) -> Step:
        value, sweeps = bellman.evaluate(old.policy, old.value, self.residual)
        better, change = bellman.improve(old.policy, value, self.least_gain)
        is_stable = better.shape == old.policy.shape and ~anywhere(better != old.policy)
        return Step(Iterate(value, better), change, sweeps + 1, is_last=is_stable)

    def limit(self, bellman: Bellman) -> int:
        # No natural model is known to need as many improvements as it has state-action pairs.
        return min(1000 + bellman.mdp.num_states * bellman.mdp.num_actions, MOST_ITERATIONS)


@model
class ModifiedPolicyIteration(Algorithm):
    """Make the policy greedy, sweep under it k times, and repeat (Puterman and Shin, 1978).

    Finding the greedy policy also finds `T v`, which is the first sweep under that policy. It is
    kept as the memory.
    """

    evaluation_sweeps: Array

    is_synchronous = True

    def start(self, bellman: Bellman, given: Iterate) -> Iterate:
        q = bellman.q(given.value)
        return Iterate(given.value, bellman.greedy(q), bellman.best(q))

    def step(self, bellman: Bellman, old: Iterate, pace: Pace) -> Step:
        system = bellman.system(old.policy)
        value = lax.fori_loop(1, self.evaluation_sweeps, lambda _, v: system.sweep(v), old.memory)
        new = self.start(bellman, Iterate(value))
        return Step(new, new.memory - value, self.evaluation_sweeps)

    def limit(self, bellman: Bellman) -> Array:
        # A discount promises one sweep's progress for each improvement, and no more. With none,
        # there is no promise, and the limit is only on the work.
        sweeps, is_discounted = super().limit(bellman), bellman.discount.complement > 0
        return jnp.where(is_discounted, sweeps, sweeps // self.evaluation_sweeps + 1000)
