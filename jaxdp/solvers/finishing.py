"""The rare stages that sharpen a result: a finer bound, a bound for each state, and exact ties."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.bellman.equation import Bellman
from jaxdp.certificate import enclosure, statewise, ties
from jaxdp.certificate.bounds import Bounds, Ranges, rounded_up
from jaxdp.certificate.stop import NEGLIGIBLE, Tolerance
from jaxdp.core.lanes import select, when
from jaxdp.core.reductions import near_best, norm, peak, peaks
from jaxdp.core.solution import Solution, Status, judged
from jaxdp.solvers.problem import Problem, Progress


def _updated(solution: Solution, holds: Array, **fields: Array) -> Solution:
    status = jnp.where(holds, Status.CONVERGED, solution.status)
    return judged(dataclasses.replace(solution, **fields), status)


def _policy(
    bellman: Bellman, value: Array, advantages: Array, rounding: Array, most: Array
) -> Array:
    tied = ties.tied(advantages, rounding, ties.own_margin(value), jnp.fmax(most, 0))
    return bellman.rule.greedy(advantages, tied)


@jax.jit
def sharpen(problem: Problem, progress: Progress) -> Progress:
    """The loop's bound assumes the worst of rounding. This one follows the differences of values."""
    bellman, value, at_floor = problem.bellman(), progress.iterate, progress.at_floor
    bounds = Bounds.of(bellman)
    tolerance = Tolerance(problem.tol, bounds.reward_size)
    advantages, rounding = bellman.advantages(value), bellman.rounding(value)
    low, high = (bellman.best(advantages + sign * rounding) for sign in (-1, 1))
    fall, rise, depth, height = peaks(-low, high, -value, value)
    ranges = bounds.widen(Ranges(-fall, rise, -depth, height), 0)
    best = bounds.estimate(ranges)
    reached = best.bound <= tolerance.target(best.scale)
    shift, bound, smallest, scale, horizon = bounds.estimate(ranges, at_floor | reached)

    # The policy earns something in the same interval, less what its ties lose.
    allowed = tolerance.allowed(smallest - bound, scale)
    for_ties = jnp.fmin(NEGLIGIBLE * allowed, 2 * bound)
    policy = _policy(bellman, value, advantages, rounding, for_ties / horizon)
    holds = reached
    if problem.tol is None:
        loss = jnp.maximum(bound, rounded_up((ranges.high - ranges.low) * horizon)) + for_ties
        holds |= at_floor & (loss <= allowed) & ~problem.is_episodic
    holds &= bound < jnp.inf

    fields = {"value": value + shift, "policy": policy.T, "error_bound": bound}
    unproven = ~holds & (at_floor | problem.is_episodic) & (scale < jnp.inf)
    is_long = unproven & ~(horizon <= statewise.SHORT_HORIZON)
    pending = progress.pending._replace(tightening=unproven, enclosing=is_long)
    solution = _updated(progress.solution, holds, **fields)
    return Progress(solution, solution.value, horizon, at_floor, pending)


@functools.partial(jax.jit, static_argnames="may_enclose")
def certify(problem: Problem, progress: Progress, may_enclose: bool) -> Progress:
    """Hold each state to its own scale, where one bound for all of them was too large."""
    bellman, solution = problem.bellman(progress.pending.tightening), progress.solution
    value, bounds = solution.value, Bounds.of(bellman)
    tolerance = Tolerance(problem.tol, bounds.reward_size)
    advantages, rounding = bellman.advantages(value), bellman.rounding(value)
    most = NEGLIGIBLE * tolerance.allowed(abs(value), norm(value)) / progress.horizon
    policy = _policy(bellman, value, advantages, rounding, most)
    policy = select(problem.is_episodic, solution.policy.T, policy)

    shortfall = peak(-bellman.rule.earned(advantages - rounding, policy, bellman.mdp.terminal))
    shortfall = jnp.maximum(shortfall, 0)
    below = rounded_up(shortfall * bounds.horizon(shortfall, norm(value)))
    errors = statewise.Errors(*(jnp.full_like(value, x) for x in (below, solution.error_bound, 0)))
    if may_enclose:
        is_long = progress.pending.enclosing
        long = problem.bellman(is_long)
        enclosed = when(is_long, lambda: enclosure.enclose(long, value, policy), errors)
        errors = jax.tree.map(jnp.minimum, errors, enclosed)
    errors, holds = statewise.tighten(bellman, value, policy, errors, tolerance)

    bound = jnp.minimum(solution.error_bound, peak(errors.bound))
    holds = (holds & progress.at_floor) | (bound <= tolerance.target(norm(value)))
    solution = _updated(solution, holds & (bound < jnp.inf), policy=policy.T, error_bound=bound)
    return progress._replace(solution=solution)


@jax.jit
def settle(problem: Problem, progress: Progress) -> Progress:
    """Tell ties from near ties, so that all algorithms return the same policy."""
    bellman, solution = problem.bellman(progress.pending.settling), progress.solution
    value = ties.settled(bellman, solution.value, solution.sweeps)
    advantages = bellman.advantages(value)
    margin = ties.settled_margin(bellman, value, solution.error_bound, progress.horizon)
    policy = bellman.rule.greedy(advantages, near_best(advantages, margin))
    return progress._replace(solution=dataclasses.replace(solution, policy=policy.T), iterate=value)
