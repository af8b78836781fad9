"""What a gamma at or near 1 adds to a call: a changed model before the run, and a policy that ends.

The mathematics is in `jaxdp.episodes`. Under `vmap`, lanes with a smaller gamma pass through here
unchanged.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdp.certificate import ties
from jaxdp.core.control import select, when
from jaxdp.core.reductions import anywhere
from jaxdp.core.solution import Solution, Status, fail, with_status
from jaxdp.episodes import analysis, cycles, policies
from jaxdp.episodes.analysis import Episodes
from jaxdp.episodes.cycles import Cycles
from jaxdp.fast.choice import LARGE_STATES
from jaxdp.models.ordered import Ordered
from jaxdp.solvers.iterating import first_value, limit_guess
from jaxdp.solvers.problem import Problem, Progress
from jaxdp.textbook.algorithms import Algorithm, Iterate, ModifiedPolicyIteration, PolicyIteration
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.on_demand import Branches, Rarity

_FEWEST_SWEEPS = 512
"""Finding the quickest policy may take as many sweeps as the value did, and this many more."""


def prepare(branches: Branches, algorithm: Algorithm, problem: Problem, may_gain: bool) -> Problem:
    """The first step of a call: the problem with its `episodes`, and a start that leads to V*."""
    if not branches.includes(Rarity.RAREST, True if problem.near_one is None else problem.near_one):
        return problem
    rarely = functools.partial(branches.when, Rarity.RAREST)
    found, may_pay = _find_cycles(problem)
    pays: Any = may_gain and may_pay
    found = rarely(pays, functools.partial(_classify_cycles, problem, found, pays), found)
    episodes = _analyse(problem, found)
    episodes = rarely(pays, functools.partial(_stop_gains, problem, found, episodes), episodes)
    problem = problem._replace(episodes=episodes)

    follows_policies = isinstance(algorithm, PolicyIteration | ModifiedPolicyIteration)
    if problem.start.value is None and not follows_policies and not may_gain:
        return problem  # With no gains, backups from 0 fall to V*.
    needs_policy = isinstance(algorithm, PolicyIteration)
    is_unsound = _is_start_unsound(algorithm, problem)
    if not branches.includes(Rarity.RAREST, needs_policy or is_unsound):
        return problem
    return problem._replace(start=_find_sound_start(algorithm, problem, is_unsound))


def _gamma_flags(problem: Problem) -> tuple[Array, Array]:
    """Whether gamma is near 1 in this lane, and whether it is 1."""
    near = problem.is_valid & (True if problem.near_one is None else problem.near_one)
    return near, near & (problem.discount.complement == 0)


@compiled
def _find_cycles(problem: Problem) -> tuple[Cycles, Array]:
    """The actions that can be taken forever, and whether some of them pay."""
    near, undiscounted = _gamma_flags(problem)
    found, pays = cycles.endless_actions(problem.subject, near)
    return found, pays & undiscounted


@compiled
def _classify_cycles(problem: Problem, found: Cycles, active: Array) -> Cycles:
    return cycles.classify(problem.subject, found, active)


@compiled
def _analyse(problem: Problem, found: Cycles) -> Episodes:
    near, undiscounted = _gamma_flags(problem)
    episodes = analysis.analyse(problem.subject, found, undiscounted, near)
    if problem.policy is None:
        return episodes
    # A policy that never ends is no fault of a model that can.
    may_rest = cycles.endless_actions(problem.mdp, undiscounted)[0].free.any()
    return episodes._replace(has_end=problem.mdp.has_end | episodes.has_even_cycle | may_rest)


@compiled
def _stop_gains(problem: Problem, found: Cycles, episodes: Episodes) -> Episodes:
    return analysis.with_gains(problem.subject, found, episodes)


@compiled
def _is_start_unsound(algorithm: Algorithm, problem: Problem) -> Array:
    """Whether the algorithm could miss V* from this start."""
    bellman: Any = problem.bellman(problem.is_near_one)
    assert problem.episodes is not None
    if isinstance(algorithm, PolicyIteration):  # Its first policy must be known to end.
        return bellman.active
    guess = None if problem.start.value is None else limit_guess(problem.start.value, bellman)
    rising = isinstance(algorithm, ModifiedPolicyIteration)
    return bellman.active & ~policies.is_sound_start(
        bellman, problem.episodes, guess, rising=rising
    )


@compiled
def _find_sound_start(algorithm: Algorithm, problem: Problem, is_unsound: Array) -> Iterate:
    """Where the start is unsound, a policy that ends or else that policy's value."""
    bellman: Any = problem.bellman(is_unsound)
    episodes, given = problem.episodes, problem.start
    assert episodes is not None
    value, policy = first_value(algorithm, problem, bellman), given.policy
    if policy is None:
        policy = bellman.greedy(bellman.q(value))
        if given.value is None:
            policy = select(is_unsound, episodes.safe, policy)
    elif policy.ndim == 2:
        policy = jnp.pad(policy, ((0, 1), (0, 0)))  # It never stops.
    start = Iterate(jnp.zeros_like(bellman.mdp.start) if value is None else value, policy)
    needs_policy = isinstance(algorithm, PolicyIteration)
    if not needs_policy or given.value is not None or given.policy is not None:
        start = when(is_unsound, lambda: policies.start_from(bellman, episodes, policy), start)
    return start if needs_policy else Iterate(start.value)


def choose_policy(branches: Branches, problem: Problem, progress: Progress) -> Progress:
    """Of the best policies, take the one that ends soonest. One that never ends earns nothing."""
    needs = progress.needs
    is_read = branches.wanted.policy or needs.enclosure | needs.own_bounds
    is_needed = is_read if problem.near_one is None else problem.near_one & is_read
    by_sweeps = functools.partial(_choose_by_sweeps, problem, progress)
    progress = branches.when(Rarity.RAREST, is_needed, by_sweeps, progress)
    by_solves = functools.partial(_choose_by_solves, problem, progress)
    return branches.when(Rarity.RAREST, progress.needs.quickest_policy, by_solves, progress)


def _best_actions(bellman: Any, progress: Progress) -> Array:
    value, bound = progress.iterate, progress.solution.error_bound
    margin = ties.settled_margin(bellman, value, bound, progress.horizon)
    return policies.best_actions(bellman, value, jnp.where(progress.needs.exact_ties, margin, 0))


@compiled
def _choose_by_sweeps(problem: Problem, progress: Progress) -> Progress:
    solution, needs = progress.solution, progress.needs
    # Below gamma 1, the finer bound covers what its own policy earns, so that policy can stay.
    is_proven = needs.finer_bound & solution.converged & (problem.discount.complement > 0)
    # A large model takes the first tie, unless that stalls. Where every step costs, none does.
    if is_large := problem.mdp.num_states > LARGE_STATES:
        is_proven |= solution.converged & (progress.bounds.step_cost > 0)
    bellman: Any = problem.bellman(problem.is_near_one & ~is_proven)
    weights = _best_actions(bellman, progress)
    if is_large:
        policy, ends = policies.first_tie(bellman, weights)
    else:
        policy, ends = policies.quickest_by_sweeps(
            bellman, weights, _FEWEST_SWEEPS + solution.sweeps
        )
    is_open = bellman.active & ~ends
    # Without a forecast, a bound costs two backups for each step of an episode, or a pass in order.
    is_long = is_open | (is_large and not isinstance(problem.mdp, Ordered))
    return progress.with_policy(select(bellman.active, policy, solution.policy)).needing(
        quickest_policy=is_open, forecast=needs.forecast | (is_long & needs.enclosure)
    )


@compiled
def _choose_by_solves(problem: Problem, progress: Progress) -> Progress:
    bellman: Any = problem.bellman(progress.needs.quickest_policy)
    assert problem.episodes is not None
    weights = _best_actions(bellman, progress)
    return progress.with_policy(policies.quickest(bellman, problem.episodes, weights))


@compiled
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
    gaining = with_status(dataclasses.replace(unbounded, value=rest), Status.UNBOUNDED)
    solution = select(unproven, with_status(unbounded, Status.CANCELLING_CYCLE), solution)
    solution = select(anywhere(gains), gaining, solution)
    return fail(solution, ~problem.bellman().active, Status.INVALID_INPUT)
