"""The third step of a call: prove what the loop's own bound could not, and settle the policy.

A float64 run that reached its target needs none of this. Each branch below is taken only if the
one before it left something to do.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.certificate import enclosure, statewise, ties
from jaxdp.certificate.stall import NEGLIGIBLE
from jaxdp.certificate.statewise import Errors
from jaxdp.core.checks import is_traced
from jaxdp.core.reductions import is_single, near_best, norm, peak, peaks, top
from jaxdp.core.solution import Solution, Status, with_status
from jaxdp.fast.choice import SHORT_HORIZON, Method
from jaxdp.solvers import undiscounted
from jaxdp.solvers.harness import reads_proof
from jaxdp.solvers.problem import Problem, Progress
from jaxdp.textbook.bounds import Ranges, round_up
from jaxdp.textbook.rules import Maximum, Mean
from jaxdp.textbook.stop import ACCURACY, Tolerance
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.on_demand import Branches, Rarity


def certify(
    branches: Branches,
    method: Method,
    problem: Problem,
    progress: Progress,
    may_be_long: bool,
    may_gain: bool,
) -> Solution:
    """The final solution."""

    def improve(rarity: Rarity, flag: Any, step: Callable[..., Progress]) -> Progress:
        return branches.when(rarity, flag, functools.partial(step, problem, progress), progress)

    # Float32 nearly always ends by stalling, so there the finer bound is no rarity.
    rarity = Rarity.COMMON if is_single(progress.iterate) else Rarity.OCCASIONAL
    progress = improve(rarity, progress.needs.finer_bound, _sharpen_bound)
    picks_actions = problem.policy is None and problem.rule.policy_ndim == 1
    if picks_actions and branches.wanted.policy and not method.algorithm.is_exact:
        progress = improve(Rarity.OCCASIONAL, progress.needs.exact_ties, _settle_ties)
    # Beside infinite values the others are NaN unless they are proven, so they need the proof too.
    needs_proof = reads_proof(branches.wanted) or may_gain
    if problem.episodes is not None and (needs_proof or branches.wanted.policy):
        progress = undiscounted.choose_policy(branches, problem, progress)
    solution = progress.solution
    if needs_proof:
        solution = _bound_each_state(branches, problem, progress, may_be_long)
    return solution if problem.episodes is None else undiscounted.restore(problem, solution)


def _bound_each_state(
    branches: Branches, problem: Problem, progress: Progress, may_be_long: bool
) -> Solution:
    """The solution, with each state's own bound if one for all of them did not do."""
    needs, value = progress.needs, progress.solution.value
    if not branches.includes(Rarity.UNUSUAL, needs.enclosure | needs.own_bounds):
        return progress.solution
    fill: Any = jnp.full if is_traced(value) else np.full  # NumPy compiles nothing.
    zero, unknown = (fill(value.shape, x, value.dtype) for x in (0, np.inf))
    errors = Errors(unknown, unknown, zero)
    if may_be_long:
        forecast = functools.partial(_forecast_errors, problem, progress)
        guess = branches.when(Rarity.RARE, needs.forecast, forecast, zero)
        enclose = functools.partial(_enclose, problem, progress, guess)
        progress, errors = branches.when(Rarity.RARE, needs.enclosure, enclose, (progress, errors))
    tighten = functools.partial(_tighten, problem, progress, errors)
    return branches.when(Rarity.UNUSUAL, progress.needs.own_bounds, tighten, progress.solution)


def _update(solution: Solution, is_proven: Array, **fields: Any) -> Solution:
    status = jnp.where(is_proven, Status.CONVERGED, solution.status)
    return with_status(dataclasses.replace(solution, **fields), status)


def _tolerance(problem: Problem, progress: Progress) -> Tolerance:
    return Tolerance(problem.tol, progress.bounds.reward_size)


@compiled
def _sharpen_bound(problem: Problem, progress: Progress) -> Progress:
    """The loop's bound allows for rounding as large as the values. Advantages round far less."""
    bellman, value, bounds = problem.bellman(), progress.iterate, progress.bounds
    tolerance, has_stalled = _tolerance(problem, progress), ~progress.needs.more_iterations
    advantages, rounding = bellman.advantages(value), bellman.rounding(value)
    low, high = (bellman.best(advantages + sign * rounding) for sign in (-1, 1))
    fall, rise, depth, height = peaks(-low, high, -value, value)
    ranges = bounds.widen(Ranges(-fall, rise, -depth, height), 0)
    best = bounds.estimate(ranges)
    reached = best.bound <= tolerance.target(best.scale)
    # A shift moves every state by about its bound, which a state that is far smaller cannot bear.
    is_bearable = best.bound <= tolerance.allowed(best.smallest, best.scale)
    helps = is_bearable | (best.bound <= NEGLIGIBLE * abs(best.shift))
    shift, bound, smallest, scale, horizon = bounds.estimate(
        ranges, reached | (has_stalled & helps)
    )

    # The policy earns something in the same interval, less what its ties lose.
    share = NEGLIGIBLE * tolerance.allowed(abs(value + shift), scale)
    for_ties = jnp.fmin(share, 2 * bound)
    tied = ties.tied(advantages, rounding, ties.own_margin(value), jnp.fmax(for_ties / horizon, 0))
    policy = bellman.rule.greedy(advantages, tied)
    is_proven = reached
    if problem.tol is None:
        earned = bellman.rule.earned(advantages - rounding, policy, bellman.mdp.terminal)
        may_tie = ties.tied(advantages, rounding, 2 * ties.own_margin(value))
        shortfall, blur, change = peaks(
            -earned, top(jnp.where(may_tie, rounding, 0)), abs(bellman.best(advantages))
        )
        width = ranges.high - jnp.minimum(ranges.low, -shortfall)  # What one step may lose.
        loss = jnp.maximum(bound, round_up(width * horizon))
        is_small = (loss <= tolerance.allowed(smallest - bound, scale)) & (bounds.longest < jnp.inf)
        # Where every step costs c, a state worth -v is at most v / c steps from the end. So all
        # states are right to one share of their own values, whichever tied action is taken later.
        width += 2 * ties.own_margin(scale) + 4 * blur
        is_relative = width <= ACCURACY[value.dtype.name] * (bounds.step_cost - 2 * width)
        # If 0 is a fixed point, the only errors are those of fair gambles, each a few roundings of
        # its own stakes, which count towards the scale. Other rules can round a small value to 0.
        is_plain = isinstance(bellman.rule, Maximum) & isinstance(bellman.mdp.next_state_rule, Mean)
        is_zero = is_plain & (ranges.scale == 0) & (change == 0)
        is_proven |= has_stalled & (is_small | (is_relative & (shift == 0)) | is_zero)
    is_proven &= bound < jnp.inf

    fields = {"value": value + shift, "policy": policy.T, "error_bound": bound}
    solution = _update(progress.solution, is_proven, **fields)
    unproven = ~is_proven & (has_stalled | problem.is_near_one) & (scale < jnp.inf)
    is_long = unproven & ~(horizon <= SHORT_HORIZON)
    return progress._replace(solution=solution, iterate=solution.value, horizon=horizon).needing(
        own_bounds=unproven,
        enclosure=is_long | (unproven & problem.is_near_one),
        forecast=is_long & ~problem.is_near_one,
    )


@compiled
def _settle_ties(problem: Problem, progress: Progress) -> Progress:
    """Tell ties from near ties, so that all algorithms return the same policy."""
    bellman, solution = problem.bellman(progress.needs.exact_ties), progress.solution
    value = ties.settle(bellman, solution.value, solution.sweeps)
    advantages = bellman.advantages(value)
    margin = ties.settled_margin(bellman, value, solution.error_bound, progress.horizon)
    policy = bellman.rule.greedy(advantages, near_best(advantages, margin))
    return progress.with_policy(policy.T)._replace(iterate=value)


@compiled
def _forecast_errors(problem: Problem, progress: Progress) -> Array:
    """A guess at each state's error, by a linear solve."""
    bellman, solution = problem.bellman(progress.needs.forecast), progress.solution
    return enclosure.forecast(bellman, solution.value, solution.policy.T)


@compiled
def _enclose(problem: Problem, progress: Progress, guess: Array) -> tuple[Progress, Errors]:
    """Bound each state's error where there is no short horizon to do it by."""
    bellman, solution = problem.bellman(progress.needs.enclosure), progress.solution
    errors = enclosure.enclose(bellman, solution.value, solution.policy.T, guess)
    off, allowed = errors.beside(_tolerance(problem, progress), norm(solution.value))
    solution = _with_errors(problem, progress, errors, peak(off - allowed) <= 0)
    return progress._replace(solution=solution).needing(own_bounds=~solution.converged), errors


@compiled
def _tighten(problem: Problem, progress: Progress, known: Errors) -> Solution:
    """Hold each state to its own scale, where one bound for all of them was too large."""
    bellman, solution = problem.bellman(progress.needs.own_bounds), progress.solution
    value, policy, bounds = solution.value, solution.policy.T, progress.bounds
    low = bellman.advantages(value) - bellman.rounding(value)
    shortfall, largest = peaks(-bellman.rule.earned(low, policy, bellman.mdp.terminal), abs(value))
    shortfall = jnp.maximum(shortfall, 0)
    below = round_up(shortfall * bounds.horizon(shortfall, largest))
    errors = known.joined(Errors(below, solution.error_bound, known.scale))
    errors, holds = statewise.tighten(bellman, value, policy, errors, _tolerance(problem, progress))
    return _with_errors(problem, progress, errors, holds)


def _with_errors(
    problem: Problem, progress: Progress, errors: Errors, are_allowed: Array
) -> Solution:
    """The solution with the largest of these errors as its bound, and the status that follows."""
    solution = progress.solution
    bound, largest = peaks(errors.bound, abs(solution.value))
    bound = jnp.minimum(solution.error_bound, bound)
    reached = bound <= _tolerance(problem, progress).target(largest)
    is_proven = reached | (are_allowed & ~progress.needs.more_iterations)
    return _update(solution, is_proven & (bound + largest < jnp.inf), error_bound=bound)
