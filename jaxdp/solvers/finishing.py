"""The rare stages that sharpen a result: a finer bound, a bound for each state, and exact ties."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.certificate import enclosure, statewise, ties
from jaxdp.certificate.bounds import Ranges, rounded_up
from jaxdp.certificate.statewise import Errors
from jaxdp.certificate.stop import NEGLIGIBLE, Tolerance
from jaxdp.core.reductions import near_best, norm, peak, peaks
from jaxdp.core.solution import Solution, Status, judged
from jaxdp.solvers.problem import (
    CUT_SHORT,
    ENCLOSE,
    FORECAST,
    SETTLE,
    TIGHTEN,
    Problem,
    Progress,
    flags,
)


def _updated(solution: Solution, holds: Array, **fields: Any) -> Solution:
    status = jnp.where(holds, Status.CONVERGED, solution.status)
    return judged(dataclasses.replace(solution, **fields), status)


@jax.jit
def sharpen(problem: Problem, progress: Progress) -> Progress:
    """The loop's bound assumes the worst of rounding. This one follows differences of values."""
    bellman, value, at_floor = problem.bellman(), progress.iterate, ~progress.needs(CUT_SHORT)
    bounds = progress.bounds
    tolerance = Tolerance(problem.tol, bounds.reward_size)
    advantages, rounding = bellman.advantages(value), bellman.rounding(value)
    low, high = (bellman.best(advantages + sign * rounding) for sign in (-1, 1))
    fall, rise, depth, height = peaks(-low, high, -value, value)
    ranges = bounds.widen(Ranges(-fall, rise, -depth, height), 0)
    best = bounds.estimate(ranges)
    reached = best.bound <= tolerance.target(best.scale)
    # A shift moves every state by about its bound, which a state that is far smaller cannot bear.
    helps = (best.bound <= tolerance.allowed(best.smallest, best.scale)) | (
        best.bound <= NEGLIGIBLE * abs(best.shift)
    )
    shift, bound, smallest, scale, horizon = bounds.estimate(ranges, reached | (at_floor & helps))

    # The policy earns something in the same interval, less what its ties lose.
    share = NEGLIGIBLE * tolerance.allowed(abs(value + shift), scale)
    for_ties = jnp.fmin(share, 2 * bound)
    tied = ties.tied(advantages, rounding, ties.own_margin(value), jnp.fmax(for_ties / horizon, 0))
    policy = bellman.rule.greedy(advantages, tied)
    holds, contracts = reached, bounds.longest < jnp.inf
    if problem.tol is None:
        earned = bellman.rule.earned(advantages - rounding, policy, bellman.mdp.terminal)
        width = ranges.high - jnp.minimum(ranges.low, -peak(-earned))
        loss = jnp.maximum(bound, rounded_up(width * horizon))
        holds |= at_floor & (loss <= tolerance.allowed(smallest - bound, scale)) & contracts
    holds &= bound < jnp.inf

    fields = {"value": value + shift, "policy": policy.T, "error_bound": bound}
    unproven = ~holds & (at_floor | problem.is_near_one) & (scale < jnp.inf)
    is_long = unproven & ~(horizon <= statewise.SHORT_HORIZON)
    encloses = is_long | (unproven & problem.is_near_one)
    stages = {TIGHTEN: unproven, ENCLOSE: encloses, FORECAST: is_long & ~problem.is_near_one}
    solution = _updated(progress.solution, holds, **fields)
    return Progress(solution, solution.value, bounds, horizon, progress.pending | flags(stages))


def _judged(problem: Problem, progress: Progress, errors: Errors, holds: Array) -> Solution:
    solution = progress.solution
    bound, largest = peaks(errors.bound, abs(solution.value))
    bound = jnp.minimum(solution.error_bound, bound)
    holds = (holds & ~progress.needs(CUT_SHORT)) | (
        bound <= _tolerance(problem, progress).target(largest)
    )
    return _updated(solution, holds & (bound + largest < jnp.inf), error_bound=bound)


def _tolerance(problem: Problem, progress: Progress) -> Tolerance:
    return Tolerance(problem.tol, progress.bounds.reward_size)


@jax.jit
def forecast(problem: Problem, progress: Progress) -> Array:
    """A guess at each state's error, by a linear solve."""
    bellman, solution = problem.bellman(progress.needs(FORECAST)), progress.solution
    return enclosure.forecast(bellman, solution.value, solution.policy.T)


@jax.jit
def enclose(problem: Problem, progress: Progress, guess: Array) -> tuple[Progress, Errors]:
    """Bound each state's error where there is no short horizon to do it by."""
    bellman, solution = problem.bellman(progress.needs(ENCLOSE)), progress.solution
    errors = enclosure.enclose(bellman, solution.value, solution.policy.T, guess)
    off, allowed = errors.beside(_tolerance(problem, progress), norm(solution.value))
    solution = _judged(problem, progress, errors, peak(off - allowed) <= 0)
    pending = progress.pending & ~TIGHTEN | flags({TIGHTEN: ~solution.converged})
    return progress._replace(solution=solution, pending=pending), errors


@jax.jit
def tighten(problem: Problem, progress: Progress, known: Errors) -> Solution:
    """Hold each state to its own scale, where one bound for all of them was too large."""
    bellman, solution = problem.bellman(progress.needs(TIGHTEN)), progress.solution
    value, policy, bounds = solution.value, solution.policy.T, progress.bounds
    low = bellman.advantages(value) - bellman.rounding(value)
    shortfall, largest = peaks(-bellman.rule.earned(low, policy, bellman.mdp.terminal), abs(value))
    shortfall = jnp.maximum(shortfall, 0)
    below = rounded_up(shortfall * bounds.horizon(shortfall, largest))
    errors = known.joined(Errors(below, solution.error_bound, known.scale))
    errors, holds = statewise.tighten(bellman, value, policy, errors, _tolerance(problem, progress))
    return _judged(problem, progress, errors, holds)


@jax.jit
def settle(problem: Problem, progress: Progress) -> Progress:
    """Tell ties from near ties, so that all algorithms return the same policy."""
    bellman, solution = problem.bellman(progress.needs(SETTLE)), progress.solution
    value = ties.settled(bellman, solution.value, solution.sweeps)
    advantages = bellman.advantages(value)
    margin = ties.settled_margin(bellman, value, solution.error_bound, progress.horizon)
    policy = bellman.rule.greedy(advantages, near_best(advantages, margin))
    return progress._replace(solution=dataclasses.replace(solution, policy=policy.T), iterate=value)
