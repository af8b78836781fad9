"""When a run ends: its bound has met the target, or rounding has ended all progress."""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxdp.certificate.bounds import Bounds, Estimate, Ranges
from jaxdp.core.reductions import is_single, peaks, roundoff, stacked

ACCURACY = {"float64": 1e-6, "float32": 1e-3}
"""With no `tol`, the share of its own scale by which a state's value or policy may be off."""
POLICY_LOSS = 3
"""In bounds: the greedy policy lies in an interval two bounds wide, and its ties cost one more."""
NEGLIGIBLE = 1 / 8
"""A part of a bound that is below this share of the target is not worth more sweeps."""
JITTER = 4
"""A value that changes by at most this many roundings, two last places, has stopped moving."""
FEWEST_SWEEPS_TO_WAIT, SHARE_TO_WAIT = 8, 1 / 8
"""A run has stalled once it has made no progress for these sweeps, plus this share of its own."""
HORIZONS_TO_WAIT, LONGEST_NOISY_HORIZON = 2, 1000
"""Rounded changes fall in steps, about a horizon apart. While the answer is poor, wait for them."""


class StopRule(Protocol):
    """Watches a run. Its notes are a pytree, which the loop carries."""

    def first(self) -> Any:
        """The notes before any step."""

    def update(self, notes: Any, value: Array, change: Array, moved: Array, sweeps: Array) -> Any:
        """The notes after a step, whose last sweep added `moved` to the value."""

    def is_met(self, notes: Any) -> Array:
        """Whether the run is over."""

    def goal(self, notes: Any) -> Array:
        """About how small a change would end it."""

    def interval(self, iterations: Array) -> Array | int:
        """The sweeps until the next test."""


class Never:
    """Leaves the end to the algorithm, and so compiles no test."""

    def first(self) -> None:
        return None

    def update(self, notes: None, value: Array, change: Array, moved: Array, sweeps: Array) -> None:
        return None

    def is_met(self, notes: None) -> Array:
        return jnp.bool_(False)

    def goal(self, notes: None) -> Array:
        return jnp.zeros(())

    def interval(self, iterations: Array) -> int:
        return 1


class Tolerance(NamedTuple):
    """The caller's `tol`, or the default."""

    tol: Array | None
    reward_size: Array

    def unit(self, scale: Array) -> Array:
        """The smallest scale that any state is held to, given the largest value."""
        return jnp.minimum(1, jnp.minimum(self.reward_size, scale))

    def target(self, scale: Array) -> Array:
        """The bound to aim for. Float32 has no digits to spare, so it aims at one rounding."""
        if self.tol is not None:
            return self.tol
        share = roundoff(scale) if is_single(scale) else ACCURACY["float64"] / POLICY_LOSS
        return share * self.unit(scale)

    def allowed(self, own: Array, scale: Array) -> Array:
        """The error that counts as converged in a state of size `own`, once progress has ended."""
        if self.tol is not None:
            return jnp.broadcast_to(self.tol, own.shape)
        return ACCURACY[scale.dtype.name] * jnp.maximum(own, self.unit(scale))


class Notes(NamedTuple):
    """What `Accurate` knows of a run."""

    estimate: Estimate
    residual: Array
    goal: Array
    reached: Array
    stalled: Array
    is_noisy: Array
    """Whether the last change may have been nothing but rounding."""
    lowest: Array
    lowest_relative: Array
    progress_at: Array
    """The smallest change so far, also beside each state's value, and the sweep of either."""

    def packed(self) -> Array:
        """As one vector. XLA compiles a kernel for each array that a loop carries."""
        return stacked(*(jnp.asarray(x, self.goal.dtype) for x in (*self.estimate, *self[1:])))

    @classmethod
    def of(cls, packed: Array) -> "Notes":
        """The inverse of `packed`."""
        split = len(Estimate._fields)
        notes = cls(Estimate(*packed[:split]), *packed[split:])
        flags = {name: getattr(notes, name) > 0 for name in ("reached", "stalled", "is_noisy")}
        return notes._replace(**flags)


class Accurate(NamedTuple):
    """Stops when the error bound is small enough, or can become no smaller."""

    bounds: Bounds
    tolerance: Tolerance
    intervals: tuple[int, int]
    """The fewest and the most sweeps between two tests."""

    def first(self) -> Array:
        size, no = self.tolerance.reward_size, jnp.bool_(False)
        unknown, zero = jnp.full_like(size, jnp.inf), jnp.zeros_like(size)
        estimate = Estimate(zero, unknown, zero, size, unknown)
        goal = self.tolerance.target(size) / self.bounds.longest
        return Notes(estimate, unknown, goal, no, no, no, unknown, unknown, zero).packed()

    def is_met(self, notes: Array) -> Array:
        return Notes.of(notes).reached | Notes.of(notes).stalled

    def goal(self, notes: Array) -> Array:
        return Notes.of(notes).goal

    def interval(self, iterations: Array) -> Array | int:
        fewest, most = self.intervals
        # A run overshoots by half an interval on average: an eighth of its length.
        return most if fewest == most else jnp.clip(iterations // 4, fewest, most)

    def update(
        self, notes: Array, value: Array, change: Array, moved: Array, sweeps: Array
    ) -> Array:
        old, unit, bounds, tolerance = Notes.of(notes), roundoff(value), self.bounds, self.tolerance
        # A huge value's rounding must not hide that a small one is still on its way.
        own = abs(value) + abs(change) + tolerance.unit(old.estimate.scale)
        own += jnp.finfo(value.dtype).tiny
        relative, fall, rise, depth, height, residual = peaks(
            abs(change) / own, -change, change, -value, value, abs(moved), checked=1
        )
        height = jnp.where(relative < jnp.inf, height, jnp.inf)
        ranges = Ranges(-fall, rise, -depth, height)
        noise = bounds.noise(ranges.scale + residual)
        estimate = bounds.estimate(bounds.widen(ranges, noise))
        target = tolerance.target(estimate.scale)

        # Progress is the fall of the quantity behind the bound. A value far larger than the answer
        # brings its own rounding along, so then the whole change has to fall.
        by_span = (estimate.shift != 0) & (ranges.scale <= 2 * estimate.scale)
        size = jnp.where(by_span, (rise + fall) / 2, ranges.residual)
        horizon = bounds.horizon(ranges.residual, ranges.scale)
        allowed = NEGLIGIBLE * tolerance.allowed(estimate.smallest, estimate.scale)
        is_good = size * horizon <= allowed
        is_even = is_good | (relative <= JITTER * unit)
        progress = (size < old.lowest) | (~is_even & (relative < old.lowest_relative))
        progress_at = jnp.where(progress, sweeps, old.progress_at)

        is_quiet = is_even & ((size <= JITTER * unit * ranges.scale) | ((size <= noise) & is_good))
        # With no horizon, rounding can circle a periodic chain for about as long as an episode.
        is_swinging = (rise > 0) & (fall > 0)
        steps = jnp.where(horizon < jnp.inf, horizon, 1 + is_swinging * SHARE_TO_WAIT * sweeps)
        wait = jnp.where(size <= noise, jnp.minimum(horizon, LONGEST_NOISY_HORIZON), steps)
        wait = jnp.where(is_quiet, 0, HORIZONS_TO_WAIT * wait)
        wait += FEWEST_SWEEPS_TO_WAIT + SHARE_TO_WAIT * sweeps
        may_be_noise = size <= noise * steps
        at_floor = size <= unit * jnp.maximum(ranges.scale / 2, estimate.scale / horizon)
        stalled = (
            (at_floor & is_even)
            | ((size * horizon <= NEGLIGIBLE * target) & (ranges.scale <= 2 * estimate.scale))
            | (may_be_noise & (sweeps - progress_at > wait))
            | ~(ranges.scale < jnp.inf)
        )
        lowest = jnp.minimum(size, old.lowest), jnp.minimum(relative, old.lowest_relative)
        goal = jnp.maximum(target / horizon, unit * ranges.scale)
        flags = (
            estimate.bound <= target,
            stalled,
            (residual < noise) & (is_good | (relative <= 4 * bounds.relative_noise)),
        )
        return Notes(estimate, residual, goal, *flags, *lowest, progress_at).packed()
