"""Telling when rounding has ended all progress, so that more sweeps cannot lower the bound.

Float32 nearly always ends this way, and float64 does if the values are large or `tol` is tiny.
Stopping too soon gives up accuracy that was to be had, and stopping too late wastes thousands of
sweeps. A run has stalled if any of the four conditions in `Progress` holds.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.reductions import roundoff
from jaxdp.textbook.bounds import Bounds
from jaxdp.textbook.stop import Reading, Tolerance

NEGLIGIBLE = 1 / 8
"""A part of a bound that is below this share of the target is not worth more work."""
JITTER = 4
"""A value that changes by at most this many roundings, two last places, has stopped moving."""
_FEWEST_SWEEPS_TO_WAIT, _SHARE_TO_WAIT = 8, 1 / 8
"""Any run may go without progress for these sweeps, plus this share of those it has made."""
_HORIZONS_TO_WAIT, _LONGEST_NOISY_HORIZON = 2, 1000
"""A change of n last places stays the same until the true change has fallen by a whole place, which
can take about a horizon of sweeps. If the change is within rounding, the wait for that is
capped."""


class Watch(NamedTuple):
    """What the stall test remembers."""

    stalled: Array
    is_noisy: Array
    """Whether the last change may have been nothing but rounding."""
    lowest: Array
    lowest_relative: Array
    """The smallest change so far, in all and beside each state's own value."""
    progress_at: Array
    """The sweep at which either last fell."""


class Progress:
    """One reading, and the conditions under which it shows that the run has stalled."""

    def __init__(self, reading: Reading, tolerance: Tolerance) -> None:
        ranges, estimate = reading.ranges, reading.estimate
        self.reading, self.horizon, self.scale = reading, reading.horizon, ranges.scale
        self.target = tolerance.target(estimate.scale)
        # Values that are far larger than the answer bring their own, larger rounding along.
        self.is_near_answer = self.scale <= 2 * estimate.scale
        # The change behind the bound. If the estimate is shifted, only its spread counts.
        is_spread = (estimate.shift != 0) & self.is_near_answer
        self.change = jnp.where(is_spread, (ranges.high - ranges.low) / 2, ranges.residual)
        # Whether that is already negligible even for the smallest state.
        allowed = tolerance.allowed(estimate.smallest, estimate.scale)
        self.is_good = self.change * self.horizon <= NEGLIGIBLE * allowed
        # Whether no small value is still on its way, hidden by the rounding of a huge one.
        self.is_even = self.is_good | (reading.relative <= JITTER * roundoff(allowed))

    @property
    def is_at_floor(self) -> Array:
        """The change is below one rounding of the values, and no smaller state still moves."""
        floor = jnp.maximum(self.scale / 2, self.reading.estimate.scale / self.horizon)
        return (self.change <= roundoff(floor) * floor) & self.is_even

    @property
    def is_all_allowance(self) -> Array:
        """The change adds next to nothing to the bound. The rest is its allowance for rounding."""
        return (self.change * self.horizon <= NEGLIGIBLE * self.target) & self.is_near_answer

    def has_stopped_falling(self, idle_sweeps: Array) -> Array:
        """The change is small enough to be rounding that has piled up, and has long not fallen."""
        ranges, noise, sweeps = self.reading.ranges, self.reading.noise, self.reading.sweeps
        # With no horizon, rounding can circle a periodic chain for about as long as an episode.
        is_swinging = (ranges.high > 0) & (ranges.low < 0)
        episode = 1 + is_swinging * _SHARE_TO_WAIT * sweeps
        steps = jnp.where(self.horizon < jnp.inf, self.horizon, episode)
        capped = jnp.minimum(self.horizon, _LONGEST_NOISY_HORIZON)
        wait = _HORIZONS_TO_WAIT * jnp.where(self.change <= noise, capped, steps)
        # A run that has nothing more to gain need not wait for the next fall.
        is_jitter = self.change <= JITTER * roundoff(noise) * self.scale
        is_content = self.is_even & (is_jitter | ((self.change <= noise) & self.is_good))
        wait = jnp.where(is_content, 0, wait) + _FEWEST_SWEEPS_TO_WAIT + _SHARE_TO_WAIT * sweeps
        return (self.change <= noise * steps) & (idle_sweeps > wait)

    @property
    def has_overflowed(self) -> Array:
        """A value is infinite or NaN."""
        return ~(self.scale < jnp.inf)


class Stall(NamedTuple):
    """The stall test of `textbook.stop.Accurate`."""

    bounds: Bounds
    tolerance: Tolerance

    def first(self) -> Watch:
        no, zero = jnp.bool_(False), jnp.zeros_like(self.bounds.reward_size)
        return Watch(no, no, zero + jnp.inf, zero + jnp.inf, zero)

    def update(self, old: Watch, reading: Reading) -> Watch:
        now, relative = Progress(reading, self.tolerance), reading.relative
        has_fallen = (now.change < old.lowest) | (~now.is_even & (relative < old.lowest_relative))
        progress_at = jnp.where(has_fallen, reading.sweeps, old.progress_at)
        stalled = (
            now.is_at_floor
            | now.is_all_allowance
            | now.has_stopped_falling(reading.sweeps - progress_at)
            | now.has_overflowed
        )
        is_all_rounding = now.is_good | (relative <= JITTER * self.bounds.relative_noise)
        return Watch(
            stalled=stalled,
            is_noisy=(reading.moved < reading.noise) & is_all_rounding,
            lowest=jnp.minimum(now.change, old.lowest),
            lowest_relative=jnp.minimum(relative, old.lowest_relative),
            progress_at=progress_at,
        )
