"""When a run ends: its error bound has met the target, or rounding has ended all progress."""

from typing import Any, NamedTuple, Protocol

import chex
import jax.numpy as jnp
from jax import Array

from jaxdp.core.control import Packed, pack
from jaxdp.core.reductions import is_single, peaks, roundoff
from jaxdp.textbook.algorithms import Step
from jaxdp.textbook.bounds import Bounds, Estimate, Ranges

ACCURACY = {"float64": 1e-6, "float32": 1e-3}
"""With no `tol`, the share of its own scale by which a state's value or policy may be off."""
POLICY_LOSS = 3
"""What the greedy policy may lose, in error bounds. Its value and V* lie in one interval, which is
two bounds wide, and taking the first of tied actions may cost one more."""


class Tolerance(NamedTuple):
    """The caller's `tol`. The default is a share of the least of 1, `max|r|` and `max|v|`."""

    tol: Array | None
    reward_size: Array

    def unit(self, scale: Array) -> Array:
        """The scale that a state worth about 0 is held to, given the largest value."""
        return jnp.minimum(1, jnp.minimum(self.reward_size, scale))

    def target(self, scale: Array) -> Array:
        """The bound that ends a run.

        Float32 has no digits to spare. Its target is out of reach, so it runs until it stalls, and
        is then judged by `allowed`.
        """
        if self.tol is not None:
            return self.tol
        share = roundoff(scale) if is_single(scale) else ACCURACY["float64"] / POLICY_LOSS
        return share * self.unit(scale)

    def allowed(self, own: Array, scale: Array) -> Array:
        """The error that still counts as converged in a state of size `own`, if the run stalls."""
        if self.tol is not None:
            return jnp.broadcast_to(self.tol, own.shape)
        return ACCURACY[scale.dtype.name] * jnp.maximum(own, self.unit(scale))


class StopRule(Protocol):
    """Watches a run. Its notes are a pytree, which the loop carries."""

    def first(self) -> Any:
        """The notes before any step."""

    def update(self, notes: Any, step: Step, sweeps: Array) -> Any:
        """The notes after a step, which brought the run to this many sweeps."""

    def is_met(self, notes: Any) -> Array:
        """Whether the run is over."""

    def goal(self, notes: Any) -> Array | float:
        """About how small a change would end it."""


class Never:
    """Leaves the end to the algorithm, as policy iteration can."""

    def first(self) -> None:
        return None

    def update(self, notes: None, step: Step, sweeps: Array) -> None:
        return None

    def is_met(self, notes: None) -> Array:
        return jnp.bool_(False)

    def goal(self, notes: None) -> float:
        return 0.0


class Reading(NamedTuple):
    """What one test of the stop has measured."""

    ranges: Ranges
    """As computed, before they are widened."""
    noise: Array
    """The most that rounding can have moved the change."""
    horizon: Array
    relative: Array
    """The largest change beside its own state's value."""
    estimate: Estimate
    moved: Array
    """The most that the last sweep added to a value."""
    sweeps: Array


class StallTest(Protocol):
    """Tells when more sweeps cannot lower the bound, because all that is left is rounding.

    That is so once the change is as small as the values' last digits, or has long stopped falling.
    It decides only when to stop, and never what the bound is. `certificate.stall` has the details.
    """

    def first(self) -> Any:
        """What it knows before any step. It has a flag `stalled`."""

    def update(self, old: Any, reading: Reading) -> Any:
        """What it knows after one more test."""


class Notes(NamedTuple):
    """What `Accurate` knows of a run."""

    estimate: Estimate
    reached: Array
    """Whether the bound has met the target."""
    moved: Array
    goal: Array
    stall: Any


class Accurate(NamedTuple):
    """Stops when the error bound is small enough, or can become no smaller."""

    bounds: Bounds
    tolerance: Tolerance
    stall_test: StallTest

    def first(self) -> Packed[Notes]:
        size = self.tolerance.reward_size
        unknown, zero = jnp.full_like(size, jnp.inf), jnp.zeros_like(size)
        estimate = Estimate(shift=zero, bound=unknown, smallest=zero, scale=size, horizon=unknown)
        goal = self.tolerance.target(size) / self.bounds.longest
        return pack(Notes(estimate, jnp.bool_(False), unknown, goal, self.stall_test.first()))

    def update(self, notes: Packed[Notes], step: Step, sweeps: Array) -> Packed[Notes]:
        old = notes.unpack()
        ranges, relative, moved = _measure(step, self.tolerance.unit(old.estimate.scale))
        noise = self.bounds.noise(ranges.scale + moved)
        estimate = self.bounds.estimate(self.bounds.widen(ranges, noise))
        target = self.tolerance.target(estimate.scale)
        reached = estimate.bound <= target

        horizon = self.bounds.horizon(ranges.residual, ranges.scale)
        reading = Reading(ranges, noise, horizon, relative, estimate, moved, sweeps)
        goal = jnp.maximum(target / horizon, roundoff(target) * ranges.scale)
        return pack(
            Notes(estimate, reached, moved, goal, self.stall_test.update(old.stall, reading))
        )

    def is_met(self, notes: Packed[Notes]) -> Array:
        known = notes.unpack()
        return known.reached | known.stall.stalled

    def goal(self, notes: Packed[Notes]) -> Array:
        return notes.unpack().goal


def _measure(step: Step, unit: Array) -> tuple[Ranges, Array, Array]:
    """The `ranges`, `relative` and `moved` of a `Reading`, in one pass over the states."""
    value, change = step.iterate.value, step.change
    chex.assert_equal_shape([value, change])
    moved = change if step.moved is None else step.moved
    own_size = abs(value) + abs(change) + unit + jnp.finfo(value.dtype).tiny
    relative, fall, rise, depth, height, moved = peaks(
        abs(change) / own_size, -change, change, -value, value, abs(moved), checked=1
    )
    # If anything overflowed, `relative` is infinite, and the value must then have no finite bound.
    height = jnp.where(relative < jnp.inf, height, jnp.inf)
    return Ranges(-fall, rise, -depth, height), relative, moved
