"""From the change that a backup makes to a bound on the error.

If `low <= T v - v <= high` in every state, the same amounts accrue at every later step, so

    low * horizon <= V* - v <= high * horizon,

where the horizon is the expected discounted number of steps (MacQueen, 1966; Porteus, 1971).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.reductions import is_single, peaks, roundoff
from jaxdp.models.base import MDP


class Reading(NamedTuple):
    """The four numbers about a value `v` that its error bound needs."""

    low: Array
    high: Array
    """The range of `T v - v`."""
    least: Array
    most: Array
    """The range of `v`."""

    @classmethod
    def of(cls, value: Array, change: Array) -> "Reading":
        """Take the ranges in one pass."""
        fall, rise, depth, height = peaks(-change, change, -value, value)
        return cls(-fall, rise, -depth, height)

    @property
    def residual(self) -> Array:
        """`max|T v - v|`."""
        return jnp.maximum(-self.low, self.high)

    @property
    def scale(self) -> Array:
        """`max|v|`."""
        return jnp.maximum(-self.least, self.most)


class Estimate(NamedTuple):
    """`V*` is within `bound` of `v + shift`, whose largest entry in size is `scale`."""

    shift: Array
    bound: Array
    scale: Array


class Bounds(NamedTuple):
    """What the bounds need to know of one problem."""

    gamma: Array
    has_end: Array
    reward_size: Array
    """The largest expected reward in size."""
    step_cost: Array
    """A cost that every action pays at least; not positive if there is none."""
    relative_noise: Array | float
    absolute_noise: Array

    @classmethod
    def of(cls, mdp: MDP, gamma: Array) -> "Bounds":
        """Read the constants off a model."""
        least, most = mdp.reward_range()
        highest, size = peaks(jnp.where(mdp.terminal, -jnp.inf, most), jnp.maximum(-least, most))
        relative = mdp.relative_error
        cost = -highest * (1 - relative) - mdp.reward_error
        return cls(gamma, mdp.has_end, size, cost, relative, mdp.reward_error)

    def noise(self, scale: Array) -> Array:
        """The most that rounding can move one backup between values of this size.

        The best action's reward is at most twice that size, so a huge penalty that is never taken
        adds nothing.
        """
        size = 3 * scale + jnp.minimum(self.reward_size, 2 * scale)
        underflow = jnp.where(self.reward_size + scale > 0, jnp.finfo(scale.dtype).tiny, 0)
        return self.relative_noise * (size + underflow / roundoff(scale)) + self.absolute_noise

    def horizon(self, reading: Reading) -> Array:
        """The most discounted steps that the greedy or the optimal policy can expect to take.

        Where every step costs c, an episode of n steps is worth at most -n c, so the value itself
        limits the length. That holds at gamma 1 too.
        """
        net_cost = self.step_cost - reading.residual
        by_cost = jnp.where(net_cost > 0, reading.scale / net_cost, jnp.inf)
        return jnp.minimum(1 / (1 - self.gamma), jnp.maximum(by_cost, 1))

    def widen(self, reading: Reading, noise: Array | float) -> Reading:
        """Allow for rounding in the change, and for the end of an episode, which changes by 0."""
        low, high = reading.low - noise, reading.high + noise
        return reading._replace(
            low=jnp.where(self.has_end, jnp.minimum(low, 0), low),
            high=jnp.where(self.has_end, jnp.maximum(high, 0), high),
        )

    def as_it_stands(self, reading: Reading) -> Estimate:
        """The bound on the value itself, from a widened reading."""
        bound = reading.residual * self.horizon(reading) * (1 + 16 * roundoff(reading.low))
        return Estimate(jnp.zeros_like(bound), jnp.where(bound >= 0, bound, jnp.inf), reading.scale)

    def extrapolated(self, reading: Reading) -> Estimate:
        """The best bound from a widened reading.

        If all states move the same way, the middle of the interval for V* is a better answer than
        the value itself. On a model that mixes well the interval closes in tens of sweeps.
        """
        plain = self.as_it_stands(reading)
        shift = (reading.low + reading.high) / 2 / (1 - self.gamma)
        scale = jnp.maximum(-(reading.least + shift), reading.most + shift)
        unit = roundoff(shift)
        bound = (reading.high - reading.low) / 2 / (1 - self.gamma) * (1 + 16 * unit)
        bound += 8 * unit * abs(shift) + 2 * unit * scale
        better = ((reading.low > 0) | (reading.high < 0)) & (bound < plain.bound)
        shifted = Estimate(shift, bound, scale)
        return Estimate(*(jnp.where(better, a, b) for a, b in zip(shifted, plain, strict=True)))

    def target(self, tol: Array | None, scale: Array) -> Array:
        """The bound to aim for. Float32 has no digits to spare, so by default it aims at 0."""
        if tol is not None:
            return tol
        if is_single(scale):
            return jnp.zeros_like(scale)
        return 1e-6 * jnp.minimum(1, jnp.minimum(self.reward_size, scale))

    def acceptable(self, tol: Array | None, scale: Array) -> Array:
        """The bound that counts as converged once rounding has stopped all progress."""
        if tol is not None:
            return tol
        return (1e-3 if is_single(scale) else 1e-6) * scale
