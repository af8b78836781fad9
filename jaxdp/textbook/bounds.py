"""From the change that a backup makes to a bound on the error.

Suppose that one backup changes every value by between `low` and `high`:

    low <= T v - v <= high.

A backup never turns higher values into lower ones, and a constant added to all values comes through
it times gamma. So the next backup changes every value by between `gamma low` and `gamma high`, the
one after that by between `gamma^2 low` and `gamma^2 high`, and so on. The backups lead to V*, so

    low * horizon <= V* - v <= high * horizon,

where the horizon is `1 + gamma + gamma^2 + ... = 1 / (1 - gamma)` (MacQueen, 1966; Porteus, 1971).
The value of the greedy policy lies in the same interval, by the same argument with its own backup.

Three refinements follow below. `widen` allows for rounding, and for episodes that end. `horizon`
finds a shorter horizon where every step has a cost. `estimate` moves to the middle of the interval.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.reductions import peaks, roundoff
from jaxdp.textbook.bellman import Bellman

BOUND_ROUNDINGS = 16
"""A bound is itself computed in floats, in fewer operations than this."""


def round_up(bound: Array) -> Array:
    """A computed bound, made safe against its own rounding. NaN becomes `inf`."""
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
    """V* is within `bound` of `v + shift` in every state, so a solver returns `v + shift`."""

    shift: Array
    bound: Array
    smallest: Array
    scale: Array
    """No entry of `v + shift` is smaller in size than `smallest`, or larger than `scale`."""
    horizon: Array


class Bounds(NamedTuple):
    """What the bound needs to know of one problem. None of it changes during a run."""

    longest: Array
    """The horizon `1 / (1 - gamma)`, or less if every policy ends sooner."""
    has_end: Array
    reward_size: Array
    """The largest expected reward in size."""
    step_cost: Array
    """A cost that every action pays at least; not positive if there is none."""
    relative_noise: Array | float
    absolute_noise: Array
    """The rounding of a backup: a share of the size of its terms, and a fixed amount."""

    @classmethod
    def of(cls, bellman: Bellman) -> "Bounds":
        """Read the constants off an equation."""
        mdp, rule = bellman.mdp, bellman.rule
        least, most = mdp.reward_range()
        highest, size = peaks(jnp.where(mdp.terminal, -jnp.inf, most), jnp.maximum(-least, most))
        relative, bonus = mdp.relative_error, rule.largest_bonus(mdp.num_actions)
        absolute = mdp.reward_error + rule.rounding(mdp.num_actions)
        return cls(
            longest=bellman.horizon,
            has_end=mdp.has_end,
            reward_size=jnp.maximum(size, bonus),
            step_cost=-highest * (1 - relative) - bonus - absolute,
            relative_noise=jnp.asarray(relative, mdp.dtype),
            absolute_noise=absolute,
        )

    def noise(self, scale: Array) -> Array:
        """The most that rounding can move the change of one backup between values of this size.

        That change adds up an old value, a mean of old values, a new value and a reward. The best
        action's reward is at most twice the size of the values, so a huge penalty that is never
        taken adds nothing.
        """
        size = 3 * scale + jnp.minimum(self.reward_size, 2 * scale)
        underflow = jnp.where(self.reward_size + scale > 0, jnp.finfo(scale.dtype).tiny, 0)
        return self.relative_noise * (size + underflow / roundoff(scale)) + self.absolute_noise

    def widen(self, ranges: Ranges, noise: Array | float) -> Ranges:
        """The range in which the true change lies, given the computed one.

        The end of an episode is one more state, which is worth 0 before and after every backup. So
        if the model can end, the range must include a change of 0.
        """
        low, high = ranges.low - noise, ranges.high + noise
        return ranges._replace(
            low=jnp.where(self.has_end, jnp.minimum(low, 0), low),
            high=jnp.where(self.has_end, jnp.maximum(high, 0), high),
        )

    def horizon(self, residual: Array, scale: Array) -> Array:
        """The most discounted steps that the greedy or the optimal policy can expect to take.

        Where every step costs c, an episode of n steps is worth at most -n c, so the size of the
        values limits the length. An error of `residual` in each step weakens that cost.
        """
        net_cost = self.step_cost - residual
        by_cost = jnp.where(net_cost > 0, scale / net_cost, jnp.inf)
        return jnp.minimum(self.longest, jnp.maximum(by_cost, 1))

    def estimate(self, ranges: Ranges, may_shift: Array | bool = True) -> Estimate:
        """The best bound from widened ranges.

        The plain bound is `max|T v - v|` times the horizon. But if all states move the same way,
        the interval for `V* - v` does not contain 0, and its middle is a better answer than v. On
        a model that mixes well, all states soon move alike, and the interval closes in tens of
        sweeps however long the horizon is.
        """
        horizon = self.horizon(ranges.residual, ranges.scale)
        plain = round_up(ranges.residual * horizon)
        middle = (ranges.low + ranges.high) / 2 * self.longest
        half_width = round_up((ranges.high - ranges.low) / 2 * self.longest)
        # Computing the middle takes up to eight roundings, and adding it to the value up to two.
        roundings = BOUND_ROUNDINGS / 2 * abs(middle) + 2 * (ranges.scale + abs(middle))
        shifted = half_width + roundoff(middle) * roundings
        shifts = may_shift & ((ranges.low > 0) | (ranges.high < 0)) & (shifted < plain)
        shift = jnp.where(shifts, middle, 0)
        least, most = ranges.least + shift, ranges.most + shift
        smallest, scale = jnp.maximum(jnp.maximum(least, -most), 0), jnp.maximum(-least, most)
        return Estimate(shift, jnp.where(shifts, shifted, plain), smallest, scale, horizon)
