"""The stages of gamma 1: transform the model before the run, and its solution back after it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.algorithms.base import Algorithm, Start
from jaxdp.certificate import ties
from jaxdp.core.lanes import select
from jaxdp.core.solution import Solution, Status, fail, judged
from jaxdp.episodes import analysis, cycles, policies
from jaxdp.episodes.analysis import Episodes
from jaxdp.episodes.cycles import Cycles
from jaxdp.solvers.problem import Problem, Progress
from jaxdp.solvers.running import tamed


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
def first_start(algorithm: Algorithm, problem: Problem, given: Start) -> tuple[Start, Array]:
    """The start as it would be below gamma 1, and whether `usable_start` has to replace it."""
    bellman: Any = problem.bellman()
    episodes, near = problem.episodes, problem.is_episodic
    assert episodes is not None
    guess = None if given.value is None else tamed(given.value, bellman)
    own = algorithm.guess(bellman) if guess is None else None
    value = guess if own is None else jnp.where(near, 0, own)
    if not algorithm.needs_policy:
        sound = policies.is_sound_start(
            bellman, episodes, guess, rising=algorithm.needs_rising_start
        )
        zero = jnp.zeros_like(bellman.mdp.start)
        return Start(zero if value is None else value, None), near & bellman.active & ~sound
    policy = given.policy
    if policy is None:
        policy = bellman.greedy(bellman.q(value))
        policy = policy if guess is not None else select(near, episodes.safe, policy)
    elif policy.ndim == 2:
        policy = jnp.pad(policy, ((0, 1), (0, 0)))
    return Start(jnp.zeros_like(bellman.mdp.start), policy), near & bellman.active


@jax.jit
def usable_start(problem: Problem, start: Start, is_warm: bool, active: Array) -> Start:
    """A policy that ends, and its value."""
    bellman: Any = problem.bellman(active)
    assert problem.episodes is not None
    policy = start.policy
    if policy is None:
        policy = select(is_warm, bellman.greedy(bellman.q(start.value)), problem.episodes.safe)
    value, policy = policies.usable(bellman, problem.episodes, policy)
    return Start(value, None if start.policy is None else policy)


@jax.jit
def choose(problem: Problem, progress: Progress) -> Progress:
    """Of the best policies, take the one that ends soonest."""
    bellman: Any = problem.bellman(problem.is_episodic)
    assert problem.episodes is not None
    solution, value = progress.solution, progress.iterate
    margin = ties.settled_margin(bellman, value, solution.error_bound, progress.horizon)
    margin = jnp.where(progress.pending.settling, margin, 0)
    policy = policies.quickest(bellman, problem.episodes, value, margin)
    policy = select(bellman.active, policy, solution.policy)
    return progress._replace(solution=dataclasses.replace(solution, policy=policy))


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
    loses, gains = (episodes.infinite < 0).any(), episodes.infinite > 0
    unproven = episodes.cancelling & (loses | ~solution.converged)
    unbounded = dataclasses.replace(solution, error_bound=jnp.full_like(value[0], jnp.inf))
    rest = jnp.where(gains | (solution.converged & ~unproven), value, jnp.nan)
    gaining = judged(dataclasses.replace(unbounded, value=rest), Status.UNBOUNDED)
    solution = select(unproven, judged(unbounded, Status.CANCELLING_CYCLE), solution)
    solution = select(gains.any(), gaining, solution)
    return fail(solution, ~problem.bellman().active, Status.INVALID_INPUT)
