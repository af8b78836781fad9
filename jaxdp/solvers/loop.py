"""The one loop that runs every fixed-point solver, and its tests for stopping."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.bellman.bounds import Bounds, Estimate, Reading
from jaxdp.bellman.operator import Bellman, Start
from jaxdp.core.lanes import any_lane, per_lane, select
from jaxdp.core.reductions import norm, roundoff
from jaxdp.core.solution import History


class Iterate(NamedTuple):
    """A solver's state between iterations."""

    value: Array
    reading: Reading
    """Where `T value - value` lies, up to the rounding of one backup."""
    residual: Array
    sweeps: Array
    settled: Array
    """The method's own word that another step would change nothing."""
    memory: Any
    """Whatever else the method carries."""
    policy: Array | None = None
    """The first action within rounding of the best, if the method has it at hand."""

    @classmethod
    def first(cls, value: Array, memory: Any = None, policy: Array | None = None) -> "Iterate":
        """The state before any iteration, of which nothing is known."""
        unknown = jnp.array(jnp.inf, value.dtype)
        reading = Reading(-unknown, unknown, -unknown, unknown)
        return cls(value, reading, unknown, jnp.int32(0), jnp.bool_(False), memory, policy)


class Method(abc.ABC):
    """An algorithm: a first state and a step. It is a pytree, so its settings may be traced."""

    single_sweeps: ClassVar[bool] = False
    """Whether a step is one sweep that needs only the value. Then the stop is tested seldom."""

    @abc.abstractmethod
    def start(self, bellman: Bellman, start: Start) -> Iterate:
        """The state before the first iteration."""

    @abc.abstractmethod
    def step(self, bellman: Bellman, state: Iterate, target: Array) -> Iterate:
        """One iteration. The loop will stop once `max|T v - v|` is below about `target`."""

    def skip(self, bellman: Bellman, value: Array, count: Array) -> Array:
        """The value after `count` single sweeps. XLA drops their unused measurements."""
        target = jnp.zeros((), value.dtype)
        return lax.fori_loop(
            0, count, lambda _, v: self.step(bellman, Iterate.first(v), target).value, value
        )

    def limit(self, bellman: Bellman) -> Array:
        """The default for `max_iterations`: enough to cross the whole range of a float."""
        by_contraction = jnp.minimum(1000 + 800 / (1 - bellman.gamma), 2**30)
        cap = max(10**6, min(16 * bellman.mdp.num_states, 2**30))
        return jnp.where(1 - bellman.gamma < 5e-8, cap, by_contraction).astype(jnp.int32)


class Stop(NamedTuple):
    """The caller's limits."""

    tol: Array | None
    max_iterations: Array | None


class Run(NamedTuple):
    """A method's state, and what the loop has noted about it."""

    state: Iterate
    estimate: Estimate
    iterations: Array
    reached: Array
    stalled: Array
    lowest: Array
    lowest_at: Array
    """The smallest change so far, and the sweep that made it."""


def iterate(
    method: Method, bellman: Bellman, bounds: Bounds, start: Start, stop: Stop, rows: int
) -> tuple[Run, History | None]:
    """Step until the bound meets its target, rounding ends all progress, or the limit is hit."""
    limit = method.limit(bellman) if stop.max_iterations is None else stop.max_iterations

    def unfinished(run: Run) -> Array:
        return bellman.active & ~run.reached & ~run.stalled & (run.iterations < limit)

    def block(carry: tuple[Array, Run, History | None]) -> tuple[Array, Run, History | None]:
        count, run, history = carry
        live = unfinished(run)
        target = bounds.target(stop.tol, run.estimate.scale) / bounds.horizon(run.state.reading)
        length = _block_length(method, bellman, count)
        if stop.max_iterations is not None:
            length = jnp.minimum(length, stop.max_iterations - count)

        def step(i: Array, carry: tuple[Iterate, History]) -> tuple[Iterate, History]:
            state = method.step(bellman, carry[0], target)
            return state, _record(carry[1], count + i, bellman, state, live)

        # A finished lane tells its method so, which then keeps no inner loop running.
        state = run.state._replace(settled=~live)
        if history is not None and method.single_sweeps:
            state, history = lax.fori_loop(0, length, step, (state, history))
        elif history is not None:
            state, history = step(jnp.int32(0), (state, history))
        else:
            if method.single_sweeps:
                value = method.skip(bellman, state.value, length - 1)
                state = state._replace(value=value, sweeps=state.sweeps + length - 1)
            state = method.step(bellman, state, target)
        assessed = _assess(run, state, length, bounds, stop)
        # A finished lane keeps its results. Its method's memory is never read again.
        kept = run._replace(state=run.state._replace(memory=state.memory))
        return count + length, select(live, assessed, kept), history

    state = method.start(bellman, start)
    unknown, no = state.residual, jnp.bool_(False)
    count = jnp.int32(0)
    estimate = Estimate(jnp.zeros_like(unknown), unknown, unknown)
    run = Run(state, estimate, count, reached=no, stalled=no, lowest=unknown, lowest_at=count)
    carry = count, *per_lane(bellman.active, (run, _blank_history(rows, bellman, state)))
    if start.policy is not None and start.policy.ndim == 2:
        # Later policies may be deterministic, and a loop's carry has one shape.
        carry = block(carry)
    _, run, history = lax.while_loop(lambda carry: any_lane(unfinished(carry[1])), block, carry)
    return run, history


def _block_length(method: Method, bellman: Bellman, count: Array) -> Array:
    """Iterations until the next test. A test costs as much as several sweeps of short rows."""
    if not method.single_sweeps:
        return jnp.int32(1)
    states = bellman.mdp.num_states
    if bellman.mdp.work > 32 * states:
        return jnp.clip(count // 8, 1, 32)
    return jnp.clip(count // 4, 8 if states <= 256 else 16, 64)


def _assess(old: Run, state: Iterate, length: Array, bounds: Bounds, stop: Stop) -> Run:
    """Bound the error, and judge whether rounding has ended all progress."""
    reading = state.reading
    unit = roundoff(state.value)
    noise = bounds.noise(reading.scale + state.residual)
    estimate = bounds.extrapolated(bounds.widen(reading, noise))
    reached = estimate.bound <= bounds.target(stop.tol, estimate.scale)

    # Progress is the fall of the quantity behind the bound. A value far larger than the answer
    # brings its own rounding along, so then the whole change has to fall.
    horizon = bounds.horizon(reading)
    by_span = (estimate.shift != 0) & (reading.scale <= 2 * estimate.scale)
    change = jnp.where(by_span, (reading.high - reading.low) / 2, reading.residual)
    lower = change < old.lowest
    lowest_at = jnp.where(lower, state.sweeps, old.lowest_at)

    # Rounded changes fall in steps, with about one horizon between two of them. That wait is
    # worth it only while the answer is not yet good.
    finite_horizon = jnp.where(horizon < jnp.inf, horizon, 1)
    is_good = change * horizon <= bounds.acceptable(None, estimate.scale) / 4
    is_quiet = (change <= 4 * unit * reading.scale) | ((change <= noise) & is_good)
    wait = jnp.where(change <= noise, jnp.minimum(horizon, 1000), horizon)
    wait = 8 + state.sweeps / 8 + jnp.where(is_quiet, 0, 2 * wait)
    stalled = (
        state.settled
        | (change <= unit * jnp.maximum(reading.scale / 2, estimate.scale / horizon))
        | ((change <= noise * finite_horizon) & (state.sweeps - lowest_at > wait))
        | ~(reading.scale < jnp.inf)
    )
    lowest = jnp.where(lower, change, old.lowest)
    return Run(state, estimate, old.iterations + length, reached, stalled, lowest, lowest_at)


def _row(bellman: Bellman, state: Iterate) -> History:
    margin = 4 * roundoff(state.value) * norm(state.value)
    policy = bellman.greedy(bellman.advantages(state.value), margin)
    return History(state.residual, *bellman.publish(state.value, policy))


def unused(like: Any, rows: tuple[int, ...] = ()) -> Array:
    """An array that marks entries like these as not filled in."""
    fill = {"f": jnp.nan, "b": False}.get(like.dtype.kind, -1)
    return jnp.full(rows + like.shape, fill, like.dtype)


def _blank_history(rows: int, bellman: Bellman, state: Iterate) -> History | None:
    if not rows:
        return None
    return jax.tree.map(lambda x: unused(x, (rows,)), jax.eval_shape(lambda: _row(bellman, state)))


def _record(
    history: History, index: Array, bellman: Bellman, state: Iterate, live: Array
) -> History:
    def write(rows: Array, row: Array) -> Array:
        return rows.at[index].set(jnp.where(live, row, unused(row)), mode="drop")

    return lax.cond(
        index < len(history.residual),
        lambda: jax.tree.map(write, history, _row(bellman, state)),
        lambda: history,
    )
