"""From a method's last state to a `Solution`: the final bound, the status and the policy."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.bellman.bounds import Bounds, Estimate, Reading
from jaxdp.bellman.operator import Bellman
from jaxdp.core.lanes import repeat, select, when
from jaxdp.core.reductions import first_best, is_single, norm, roundoff
from jaxdp.core.solution import History, Solution, Status
from jaxdp.solvers.loop import Run, Stop, unused

TIE_BREAK_WORK = 2**26
"""Multiply-adds that may go into telling a tie from a near tie."""


def finish(
    bellman: Bellman, bounds: Bounds, run: Run, stop: Stop, history: History | None
) -> Solution:
    """Conclude a run. The loop's bound assumes the worst of rounding; this one is sharper."""
    state = run.state
    short = bellman.active & ~run.reached
    at_floor = run.stalled | (state.residual < bounds.noise(state.reading.scale))

    def sharpen() -> tuple[Array, Estimate]:
        value = _calm(bellman, bounds, run, stop, short)
        low, high = bellman.change_range(value)
        reading = bounds.widen(Reading.of(value, value)._replace(low=low, high=high), 0)
        best = bounds.extrapolated(reading)
        # A run that was cut short returns its iterate untouched.
        is_final = at_floor | (best.bound <= bounds.target(stop.tol, best.scale))
        return value, select(is_final, best, bounds.as_it_stands(reading))

    value, (shift, bound, scale) = when(short, sharpen, (state.value, run.estimate))

    def conclude() -> tuple[Array, Array]:
        guide, margin = _guide(bellman, bounds, run, value, Estimate(shift, bound, scale))
        return bellman.conclude(guide, margin, short)

    if state.policy is None or bellman.is_episodic or _can_break_ties(bellman):
        policy, certified = conclude()
    else:  # On a large model, one more pass would be a good part of the whole run.
        policy, certified = when(short, conclude, (state.policy, jnp.full_like(bound, jnp.inf)))
    value += shift
    bound = jnp.where(shift == 0, jnp.minimum(bound, certified), bound)

    target = bounds.target(stop.tol, scale)
    allowed = jnp.where(at_floor, bounds.acceptable(stop.tol, scale), target)
    converged = run.reached | ((bound <= allowed) & (bound < jnp.inf))
    failure = jnp.where(run.stalled, Status.PRECISION_LIMIT, Status.MAX_ITERATIONS)
    value, policy = bellman.publish(value, policy)
    return Solution(
        value=value,
        policy=policy,
        status=jnp.where(converged, Status.CONVERGED, failure).astype(jnp.int32),
        converged=converged,
        error_bound=bound,
        residual=state.residual,
        iterations=run.iterations,
        sweeps=state.sweeps,
        history=history,
    )


def fail(solution: Solution, flag: Array, status: Status) -> Solution:
    """Where `flag` holds, replace a solution by one with this status and no numbers."""
    blank = jax.tree.map(unused, solution)
    failed = dataclasses.replace(
        blank,
        policy=0 * blank.policy,  # Actions become 0, a valid index. Probabilities stay NaN.
        status=jnp.int32(status),
        converged=jnp.bool_(False),
        error_bound=jnp.full_like(solution.error_bound, jnp.inf),
        iterations=jnp.int32(0),
        sweeps=jnp.int32(0),
    )
    return select(flag, failed, solution)


def _settle(bellman: Bellman, value: Array, budget: Array, active: Array) -> Array:
    """Sweep towards the rounding floor. Damping stops rounding errors circling a periodic chain."""

    def sweeps(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        new = lax.fori_loop(0, 8, lambda _, v: v + 0.875 * bellman.change(v), state[0])
        return new, norm(new - state[0]) > roundoff(new) * norm(new)

    return repeat(lambda n, state: state[1] & (8 * n < budget), sweeps, (value, active))[0]


def _calm(bellman: Bellman, bounds: Bounds, run: Run, stop: Stop, active: Array) -> Array:
    """The last value, rid of any oscillation that would spoil its bound."""
    reading, value = run.state.reading, run.state.value
    if stop.tol is None and not is_single(value):  # Float64 has digits to spare: compile nothing.
        return value
    swinging = (reading.low < 0) & (reading.high > 0)
    swinging &= run.lowest > 4 * roundoff(value) * reading.scale
    spoils = run.lowest * bounds.horizon(reading) > bounds.acceptable(stop.tol, reading.scale) / 4
    return _settle(bellman, value, run.state.sweeps + 256, active & run.stalled & swinging & spoils)


def _can_break_ties(bellman: Bellman) -> bool:
    return (
        not bellman.is_soft
        and bellman.mdp.num_actions > 1
        and 64 * bellman.mdp.work <= TIE_BREAK_WORK
    )


def _guide(
    bellman: Bellman, bounds: Bounds, run: Run, value: Array, estimate: Estimate
) -> tuple[Array, Array]:
    """The value from which to read the policy, and the margin within which actions tie.

    Two actions that tie under V* can differ by twice the bound under the value, and which is ahead
    would depend on the solver. A margin that wide would cost the policy up to a horizon times the
    bound. So where it matters, and is cheap, a copy of the value is taken down to rounding.
    """
    unit = roundoff(value) * estimate.scale
    horizon = bounds.horizon(run.state.reading)
    affordable = jnp.where(horizon < jnp.inf, estimate.bound * jnp.minimum(3 / horizon, 2), 0)
    margin = jnp.fmin(16 * unit, affordable)
    if not _can_break_ties(bellman):
        return value, margin
    advantages = bellman.advantages(value)
    in_doubt = (first_best(advantages, margin) != first_best(advantages, 2 * estimate.bound)).any()
    in_doubt &= run.reached & (affordable > 16 * unit)
    budget = jnp.minimum(TIE_BREAK_WORK // bellman.mdp.work, 4 * run.state.sweeps + 256)

    def settled() -> tuple[Array, Array]:
        exact = _settle(bellman, value + estimate.shift, budget, in_doubt)
        return exact, jnp.minimum(16 * unit * horizon, affordable)

    return when(in_doubt, settled, (value, margin))
