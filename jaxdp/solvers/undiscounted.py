"""The stages of gamma 1: transform the model before the run, and its solution back after it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.algorithms.base import Algorithm, Start
from jaxdp.certificate import ties
from jaxdp.core.lanes import select, when
from jaxdp.core.reductions import anywhere
from jaxdp.core.solution import Solution, Status, fail, judged
from jaxdp.episodes import analysis, cycles, policies
from jaxdp.episodes.analysis import Episodes
from jaxdp.episodes.cycles import Cycles
from jaxdp.models.ordered import Ordered
from jaxdp.solvers.problem import ENCLOSE, FORECAST, RACE, SETTLE, SHARPEN, Problem, Progress, flags
from jaxdp.solvers.running import first_value, tamed

MOST_RACED = 2**12
"""Beyond this many states, the quickest tie is sought only if the first one stalls."""
_FEWEST_SWEEPS = 512
"""The policy may take as many sweeps as the value did, and this many more."""


def _lanes(problem: Problem) -> tuple[Array, Array]:
    """Whether gamma is near 1 in this lane, and whether it is 1."""
    near = problem.is_valid & (True if problem.near_one is None else problem.near_one)
    return near, near & (problem.discount.complement == 0)


@jax.jit
def survey(problem: Problem) -> tuple[Cycles, Array]:
    """The actions that can be taken forever, and whether some of them pay."""
    near, undiscounted = _lanes(problem)
    found, may_gain = cycles.endless_actions(problem.subject, near)
    return found, may_gain & undiscounted


@jax.jit
def classify(problem: Problem, found: Cycles, active: Array) -> Cycles:
    """The same cycles, with those that gain or cancel marked."""
    return cycles.classify(problem.subject, found, active)


@jax.jit
def analyse(problem: Problem, found: Cycles) -> Episodes:
    """Which states can end."""
    near, undiscounted = _lanes(problem)
    episodes = analysis.analyse(problem.subject, found, undiscounted, near)
    if problem.policy is None:
        return episodes
    # A policy that never ends is no fault of a model that can.
    may_rest = cycles.endless_actions(problem.mdp, undiscounted)[0].free.any()
    return episodes._replace(has_end=problem.mdp.has_end | episodes.has_even_cycle | may_rest)


@jax.jit
def stop_gains(problem: Problem, found: Cycles, episodes: Episodes) -> Episodes:
    """Take out the states that are worth `inf`."""
    return analysis.with_gains(problem.subject, found, episodes)


@jax.jit
def is_unsound(algorithm: Algorithm, problem: Problem, given: Start) -> Array:
    """Whether an algorithm cannot begin from this start."""
    bellman: Any = problem.bellman(problem.is_near_one)
    assert problem.episodes is not None
    if algorithm.needs_policy:
        return bellman.active
    guess = None if given.value is None else tamed(given.value, bellman)
    rising = algorithm.needs_rising_start
    return bellman.active & ~policies.is_sound_start(
        bellman, problem.episodes, guess, rising=rising
    )


@jax.jit
def sound_start(algorithm: Algorithm, problem: Problem, given: Start, unsound: Array) -> Start:
    """Where the start is unsound, a policy that ends or else that policy's value."""
    bellman: Any = problem.bellman(unsound)
    episodes = problem.episodes
    assert episodes is not None
    value, policy = first_value(algorithm, problem, bellman, given), given.policy
    if policy is None:
        policy = bellman.greedy(bellman.q(value))
        if given.value is None:
            policy = select(unsound, episodes.safe, policy)
    elif policy.ndim == 2:
        policy = jnp.pad(policy, ((0, 1), (0, 0)))
    plain = Start(jnp.zeros_like(bellman.mdp.start) if value is None else value, policy)
    if not algorithm.needs_policy or given.value is not None or given.policy is not None:
        plain = when(unsound, lambda: policies.usable(bellman, episodes, policy), plain)
    return plain if algorithm.needs_policy else plain._replace(policy=None)


def _best_actions(bellman: Any, progress: Progress) -> Array:
    value, bound = progress.iterate, progress.solution.error_bound
    margin = ties.settled_margin(bellman, value, bound, progress.horizon)
    return policies.best_actions(bellman, value, jnp.where(progress.needs(SETTLE), margin, 0))


def _choosing(progress: Progress, policy: Array) -> Progress:
    return progress._replace(solution=dataclasses.replace(progress.solution, policy=policy))


@jax.jit
def choose(problem: Problem, progress: Progress) -> Progress:
    """Of the best policies, take the one that ends soonest. Long episodes are left to `race`."""
    # A discount that is felt has already shown the first ties to lose next to nothing.
    is_proven = progress.needs(SHARPEN) & progress.solution.converged
    is_proven &= problem.discount.complement > 0
    if is_large := problem.mdp.num_states > MOST_RACED:  # Where every step costs, no tie stalls.
        is_proven |= progress.solution.converged & (progress.bounds.step_cost > 0)
    bellman: Any = problem.bellman(problem.is_near_one & ~is_proven)
    weights = _best_actions(bellman, progress)
    if is_large:
        policy, ends = policies.first_tie(bellman, weights)
    else:
        most = _FEWEST_SWEEPS + progress.solution.sweeps
        policy, ends = policies.quickest_by_sweeps(bellman, weights, most)
    policy, races = select(bellman.active, policy, progress.solution.policy), bellman.active & ~ends
    # Without a forecast, a bound costs two backups for each step of an episode, or a pass in order.
    is_long = races | (is_large and not isinstance(problem.mdp, Ordered))
    pending = progress.pending | flags({RACE: races, FORECAST: is_long & progress.needs(ENCLOSE)})
    return _choosing(progress._replace(pending=pending), policy)


@jax.jit
def race(problem: Problem, progress: Progress) -> Progress:
    """`choose`, by linear solves."""
    bellman: Any = problem.bellman(progress.needs(RACE))
    assert problem.episodes is not None
    weights = _best_actions(bellman, progress)
    return _choosing(progress, policies.quickest(bellman, problem.episodes, weights))


@jax.jit
def restore(problem: Problem, solution: Solution) -> Solution:
    """The solution of the original model."""
    episodes, history = problem.episodes, solution.history
    assert episodes is not None
    value, policy = episodes.restore(solution.value, solution.policy)
    if history is not None:
        values, actions = episodes.restore(history.value, history.policy)
        history = dataclasses.replace(history, value=values, policy=actions)
    solution = dataclasses.replace(solution, value=value, policy=policy, history=history)

    # The bound covers only the states that can end. The others are -inf if no cycle cancels.
    loses, gains = anywhere(episodes.infinite < 0), episodes.infinite > 0
    unproven = episodes.cancelling & (loses | ~solution.converged)
    unbounded = dataclasses.replace(solution, error_bound=jnp.full_like(value[0], jnp.inf))
    rest = jnp.where(gains | (solution.converged & ~unproven), value, jnp.nan)
    gaining = judged(dataclasses.replace(unbounded, value=rest), Status.UNBOUNDED)
    solution = select(unproven, judged(unbounded, Status.CANCELLING_CYCLE), solution)
    solution = select(anywhere(gains), gaining, solution)
    return fail(solution, ~problem.bellman().active, Status.INVALID_INPUT)
