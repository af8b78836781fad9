"""The second step of a call: run the algorithm, and read a solution off its last iterate."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.certificate import ties
from jaxdp.certificate.stall import Stall
from jaxdp.core.control import pack, select
from jaxdp.core.reductions import near_best, norm, peaks
from jaxdp.core.solution import Solution, Status, unused
from jaxdp.episodes.policies import best_actions, ending_policy
from jaxdp.fast.choice import Method
from jaxdp.fast.equation import FastBellman, finite_guess
from jaxdp.solvers.history import Record, Recorded
from jaxdp.solvers.problem import Needs, Problem, Progress
from jaxdp.textbook import loop
from jaxdp.textbook.algorithms import Algorithm, Iterate
from jaxdp.textbook.bounds import Bounds
from jaxdp.textbook.loop import Run, Schedule
from jaxdp.textbook.stop import Accurate, Notes, Tolerance
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.on_demand import Branches, Rarity

_WILD = 1024
"""A guess that is this many times larger than V* can be would only waste precision."""


def iterate(branches: Branches, method: Method, problem: Problem, history_rows: int) -> Progress:
    """Run the method's algorithm, and if that gives up, its fallback."""
    progress = _run_algorithm(method, problem, history_rows=history_rows)
    if branches.held is None:  # These reach the host together with the needs, in one wait.
        jax.copy_to_host_async((progress.solution.status, progress.solution.converged))
    if method.fallback is None:
        return progress
    go_on = lambda: _run_fallback(method, problem, progress)  # noqa: E731
    return branches.when(Rarity.RARE, progress.needs.fallback, go_on, progress)


def limit_guess(guess: Array, bellman: FastBellman) -> Array:
    """A caller's guess, finite and within reach of V*, which is at most `|T 0|` a step."""
    guess = finite_guess(guess, bellman.mdp)
    size = norm(bellman.read_q(bellman.rule.best, None))
    limit = jnp.where(size > 0, _WILD * size * bellman.horizon, 0)
    return jnp.clip(guess.astype(size.dtype), -limit, limit)


def first_value(algorithm: Algorithm, problem: Problem, bellman: FastBellman) -> Array | None:
    """The caller's guess, or the algorithm's, which needs a discount. None stands for 0."""
    if problem.start.value is not None:
        return limit_guess(problem.start.value, bellman)
    guess = algorithm.guess(bellman)
    return None if guess is None else jnp.where(problem.is_near_one, 0, guess)


def _stop_rule(problem: Problem, bounds: Bounds) -> Accurate:
    tolerance = Tolerance(problem.tol, bounds.reward_size)
    return Accurate(bounds, tolerance, Stall(bounds, tolerance))


@compiled
def _run_algorithm(method: Method, problem: Problem, *, history_rows: int) -> Progress:
    algorithm, bellman = method.algorithm, problem.bellman()
    stop = _stop_rule(problem, Bounds.of(bellman))
    value, policy, offset = first_value(algorithm, problem, bellman), problem.start.policy, None
    is_warm = problem.start.value is not None
    if value is not None and is_warm and algorithm.is_synchronous and not history_rows:
        # With no end, only the differences between values matter, and the bound extrapolates the
        # rest. Taking the common part off a guess keeps its rounding as small as a cold start's.
        depth, height = peaks(-value, value)
        can_end = stop.bounds.has_end | problem.is_near_one
        offset = jnp.where(can_end, 0, jnp.clip(0, -depth, height))
        value -= offset
    start = Iterate(value, None if policy is None else problem.rule.conform(policy, bellman.mdp))
    if history_rows:
        algorithm = Recorded(algorithm, Record.empty(bellman, history_rows))
    run = loop.iterate(algorithm, bellman, start, stop, problem.max_iterations, method.schedule)
    progress = _read_off(method, problem, bellman, stop.bounds, run)
    if offset is None:
        return progress
    # A run that was cut short returns the iterate that it would have reached from the whole guess.
    rest = jnp.where(progress.needs.more_iterations, offset * problem.discount.gamma**run.sweeps, 0)
    return progress._replace(iterate=run.value + rest)


@compiled
def _run_fallback(method: Method, problem: Problem, progress: Progress) -> Progress:
    """Go on by policy iteration, from the last value and its greedy policy."""
    bellman: Any = problem.bellman(progress.needs.fallback)
    stop, before = _stop_rule(problem, progress.bounds), progress.solution
    policy = before.policy.T
    if problem.episodes is not None:
        weights = best_actions(bellman, progress.iterate, 0)
        policy = select(
            problem.is_near_one, ending_policy(bellman, problem.episodes, weights), policy
        )
    assert method.fallback is not None
    algorithm: Algorithm = dataclasses.replace(
        method.fallback, residual=stop.goal(stop.first()) / 4
    )
    method = Method(algorithm, Schedule())
    if before.history is not None:
        algorithm = Recorded(algorithm, Record(before.history, before.iterations))
    limit = None if problem.max_iterations is None else problem.max_iterations - before.iterations
    run = loop.iterate(algorithm, bellman, Iterate(before.value, policy), stop, limit)
    run = run._replace(
        iterations=before.iterations + run.iterations, sweeps=before.sweeps + run.sweeps
    )
    return _read_off(method, problem, bellman, stop.bounds, run)


def _read_off(
    method: Method, problem: Problem, bellman: FastBellman, bounds: Bounds, run: Run
) -> Progress:
    """The solution at the end of a run, and what it still needs."""
    notes: Notes = run.notes.unpack()
    valid, falls_short = problem.is_valid, bellman.active & ~notes.reached
    is_final = notes.stall.is_noisy | (method.fallback is None)
    stalled = notes.stall.stalled | (run.is_last & is_final)
    gives_up = falls_short & ~stalled & run.is_last
    if problem.max_iterations is not None:
        gives_up &= run.iterations < problem.max_iterations
    policy, is_in_doubt = _greedy_policy(method.algorithm, bellman, run, notes)
    failure = jnp.where(stalled, Status.PRECISION_LIMIT, Status.MAX_ITERATIONS)
    failure = jnp.where(valid, failure, Status.INVALID_INPUT)  # Such a lane took no step.
    solution = Solution(
        value=jnp.where(valid, run.value + notes.estimate.shift, jnp.nan),
        policy=jnp.where(valid, policy, 0 * unused(policy)).T,
        status=jnp.where(notes.reached, Status.CONVERGED, failure).astype(jnp.int32),
        converged=notes.reached,
        error_bound=notes.estimate.bound,
        residual=jnp.where(valid, notes.moved, jnp.nan),
        iterations=run.iterations,
        sweeps=run.sweeps,
        history=run.memory.history if isinstance(run.memory, Record) else None,
    )
    # With no horizon, only each state's own bound can be finite.
    has_horizon = (bounds.longest < jnp.inf) | (bounds.step_cost > 0)
    needs = Needs(
        fallback=gives_up,
        finer_bound=falls_short & ~gives_up & has_horizon,
        exact_ties=is_in_doubt,
        enclosure=falls_short & ~has_horizon,
        more_iterations=falls_short & ~stalled & ~gives_up & ~notes.stall.is_noisy,
    )
    return Progress(solution, run.value, bounds, notes.estimate.horizon, pack(needs))


def _greedy_policy(
    algorithm: Algorithm, bellman: FastBellman, run: Run, notes: Notes
) -> tuple[Array, Array | bool]:
    """The policy for the last value, and whether an earlier action might tie with it under V*."""
    bound = notes.estimate.bound
    if algorithm.is_exact:  # Its value is at rounding already, so there is nothing to settle.
        q = bellman.q(run.value)
        margin = ties.settled_margin(bellman, run.value, bound, notes.estimate.horizon)
        return bellman.rule.greedy(q, near_best(q, margin)), False
    if ties.can_settle(bellman):  # On a large model one more pass would show in the time.
        q = bellman.q(run.value)
        policy = bellman.greedy(q)
        return policy, notes.reached & ties.is_in_doubt(q, policy, bound)
    if run.policy is None:
        return bellman.read_q(lambda q, _: bellman.greedy(q), run.value), False
    return run.policy, False
