"""From the change that a backup makes to a bound on the error.

If `low <= T v - v <= high` in every state, the same amounts accrue at every later step, so

    low * horizon <= V* - v <= high * horizon,

where the horizon is the expected discounted number of steps (MacQueen, 1966; Porteus, 1971). The
greedy policy's own value lies in the same interval.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.bellman.equation import Bellman
from jaxdp.core.reductions import peaks, roundoff

BOUND_ROUNDINGS = 16
"""A bound is itself computed in floats, in fewer operations than this."""


def rounded_up(bound: Array) -> Array:
    """A computed bound, made safe. NaN becomes `inf`."""
    return jnp.where(bound >= 0, bound * (1 + BOUND_ROUNDINGS * roundoff(bound)), jnp.inf)


class Ranges(NamedTuple):
    """The four numbers about a value `v` that its error bound needs."""

    low: Array
    high: Array
    """The range of `T v - v`."""
    least: Array
    most: Array
    """The range of `v`."""

    @property
    def residual(self) -> Array:
        """`max|T v - v|`."""
        return jnp.maximum(-self.low, self.high)

    @property
    def scale(self) -> Array:
        """`max|v|`."""
        return jnp.maximum(-self.least, self.most)


class Estimate(NamedTuple):
    """`V*` is within `bound` of `v + shift`, whose entries in size are `smallest` to `scale`."""

    shift: Array
    bound: Array
    smallest: Array
    scale: Array
    horizon: Array


class Bounds(NamedTuple):
    """What the bounds need to know of one problem."""

    longest: Array
    """`1 / (1 - gamma)`, or less if every policy ends sooner."""
    has_end: Array
    reward_size: Array
    """The largest reward in size."""
    step_cost: Array
    """A cost that every action pays at least; not positive if there is none."""
    relative_noise: Array | float
    absolute_noise: Array

    @classmethod
    def of(cls, bellman: Bellman) -> "Bounds":
        """Read the constants off an equation."""
        mdp, rule = bellman.mdp, bellman.rule
        least, most = mdp.reward_range()
        highest, size = peaks(jnp.where(mdp.terminal, -jnp.inf, most), jnp.maximum(-least, most))
        relative, bonus = mdp.relative_error, rule.largest_bonus(mdp.num_actions)
        absolute = mdp.reward_error + rule.rounding(mdp.num_actions)
        cost = -highest * (1 - relative) - bonus - absolute
        size = jnp.maximum(size, bonus)
        return cls(
            bellman.horizon,
            mdp.has_end,
            size,
            cost,
            jnp.asarray(relative, mdp.dtype),
            absolute,
        )

    def noise(self, scale: Array) -> Array:
        """The most that rounding can move the change of one backup between values of this size.

        It adds up an old value, a mean of them, a new one and a reward. The best action's reward is
        at most twice their size, so a huge penalty that is never taken adds nothing.
        """
        size = 3 * scale + jnp.minimum(self.reward_size, 2 * scale)
        underflow = jnp.where(self.reward_size + scale > 0, jnp.finfo(scale.dtype).tiny, 0)
        return self.relative_noise * (size + underflow / roundoff(scale)) + self.absolute_noise

    def horizon(self, residual: Array, scale: Array) -> Array:
        """The most discounted steps that the greedy or the optimal policy can expect to take.

        Where every step costs c, an episode of n steps is worth at most -n c, so the value itself
        limits the length. That holds at gamma 1 too.
        """
        net_cost = self.step_cost - residual
        by_cost = jnp.where(net_cost > 0, scale / net_cost, jnp.inf)
        return jnp.minimum(self.longest, jnp.maximum(by_cost, 1))

    def widen(self, ranges: Ranges, noise: Array | float) -> Ranges:
        """Allow for rounding in the change, and for the end of an episode, which changes by 0."""
        low, high = ranges.low - noise, ranges.high + noise
        return ranges._replace(
            low=jnp.where(self.has_end, jnp.minimum(low, 0), low),
            high=jnp.where(self.has_end, jnp.maximum(high, 0), high),
        )

    def estimate(self, ranges: Ranges, may_shift: Array | bool = True) -> Estimate:
        """The best bound from widened ranges.

        If all states move the same way, the middle of the interval for V* is a better answer than
        the value itself. On a model that mixes well the interval closes in tens of sweeps.
        """
        horizon = self.horizon(ranges.residual, ranges.scale)
        plain = rounded_up(ranges.residual * horizon)
        shift = (ranges.low + ranges.high) / 2 * self.longest
        # Computing the shift and adding it round too.
        rounding = BOUND_ROUNDINGS / 2 * abs(shift) + 2 * (ranges.scale + abs(shift))
        half = rounded_up((ranges.high - ranges.low) / 2 * self.longest)
        shifted = half + roundoff(shift) * rounding
        shifts = may_shift & ((ranges.low > 0) | (ranges.high < 0)) & (shifted < plain)
        shift = jnp.where(shifts, shift, 0)
        least, most = ranges.least + shift, ranges.most + shift
        smallest, scale = jnp.maximum(jnp.maximum(least, -most), 0), jnp.maximum(-least, most)
        return Estimate(shift, jnp.where(shifts, shifted, plain), smallest, scale, horizon)
