"""The stage of every call: run the algorithm, and read a solution off its last step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.algorithms.base import Algorithm, Machine, Start
from jaxdp.algorithms.loop import Run, iterate
from jaxdp.bellman.equation import Bellman, finite_guess
from jaxdp.certificate import ties
from jaxdp.certificate.bounds import Bounds
from jaxdp.certificate.stop import Accurate, Notes, Tolerance
from jaxdp.core.lanes import select
from jaxdp.core.reductions import near_best, norm, peaks
from jaxdp.core.solution import Solution, Status, unused
from jaxdp.core.sweeping import FIXED_SWEEPS
from jaxdp.episodes.policies import best_actions, ending_policy
from jaxdp.solvers.problem import (
    CUT_SHORT,
    ENCLOSE,
    SETTLE,
    SHARPEN,
    SUCCEED,
    Problem,
    Progress,
    flags,
)

_WILD = 1024
"""A guess that is this many times larger than V* can be would only waste precision."""
_LONG_ROWS = 32
"""With more multiply-adds than this for each state, a test costs little beside a sweep."""
_FEW_STATES = 256
"""Values cross a smaller model in a few dozen sweeps, so the first tests come sooner."""


def _stop(problem: Problem, bellman: Bellman, bounds: Bounds, platform: str) -> Accurate:
    states = bellman.mdp.num_states
    if platform != "cpu":
        intervals = FIXED_SWEEPS, FIXED_SWEEPS
    elif bellman.mdp.work > _LONG_ROWS * states:
        intervals = 1, 32
    else:
        intervals = 8 if states <= _FEW_STATES else 16, 64
    return Accurate(bounds, Tolerance(problem.tol, bounds.reward_size), intervals)


def tamed(guess: Array, bellman: Bellman) -> Array:
    """A caller's guess, finite and within reach of V*, which is at most `|T 0|` a step."""
    guess = finite_guess(guess, bellman.mdp)
    size = norm(bellman.read_q(bellman.rule.best, None))
    limit = jnp.where(size > 0, _WILD * size * bellman.horizon, 0)
    return jnp.clip(guess.astype(size.dtype), -limit, limit)


def first_value(
    algorithm: Algorithm, problem: Problem, bellman: Bellman, start: Start
) -> Array | None:
    """The caller's guess or the algorithm's, which needs a contraction. None stands for 0."""
    if start.value is not None:
        return tamed(start.value, bellman)
    guess = algorithm.guess(bellman)
    return None if guess is None else jnp.where(problem.is_near_one, 0, guess)


def suited(algorithm: Algorithm, problem: Problem, machine: Machine) -> Algorithm:
    """`algorithm.suited`, which reads nothing but shapes."""
    if type(algorithm).suited is Algorithm.suited:
        return algorithm
    leaves, structure = jax.tree.flatten((algorithm, problem))
    facts, kind = jax.tree.flatten(machine)
    shapes = tuple((np.shape(x), jnp.result_type(x)) for x in leaves)
    return _suited(structure, shapes, kind, tuple(facts)) or algorithm


@functools.lru_cache(maxsize=256)
def _suited(structure: Any, shapes: Any, kind: Any, facts: Any) -> Algorithm | None:
    choice = []

    def choose(algorithm: Algorithm, problem: Problem) -> None:
        chosen = algorithm.suited(problem.bellman(), kind.unflatten(facts))
        choice.append(None if chosen is algorithm else chosen)

    jax.eval_shape(choose, *structure.unflatten(jax.ShapeDtypeStruct(*x) for x in shapes))
    return choice[0]


@functools.partial(jax.jit, static_argnames=("rows", "platform"))
def run(algorithm: Algorithm, problem: Problem, start: Start, rows: int, platform: str) -> Progress:
    """Run an algorithm from a start, recording this many rows of history."""
    bellman = problem.bellman()
    stop = _stop(problem, bellman, Bounds.of(bellman), platform)
    value = first_value(algorithm, problem, bellman, start)
    offset = None
    if value is not None and start.value is not None and algorithm.is_synchronous and not rows:
        # With no end, only the differences between values matter, and the bound extrapolates the
        # rest. Taking the common part off a guess keeps its rounding as small as a cold start's.
        depth, height = peaks(-value, value)
        offset = jnp.where(
            stop.bounds.has_end | problem.is_near_one, 0, jnp.clip(0, -depth, height)
        )
        value -= offset
    policy = None if start.policy is None else problem.rule.conform(start.policy, bellman.mdp)
    first = jnp.zeros_like(bellman.mdp.start) if value is None else value
    end, _ = iterate(
        algorithm,
        bellman,
        stop,
        Start(value, policy),
        Run.first(bellman, first, stop, rows),
        problem.max_iterations,
    )
    return _progress(algorithm, problem, bellman, stop, end, offset)


@functools.partial(jax.jit, static_argnames="platform")
def succeed(algorithm: Algorithm, problem: Problem, progress: Progress, platform: str) -> Progress:
    """Go on with the algorithm's successor, from the last value and its greedy policy."""
    bellman: Any = problem.bellman(progress.needs(SUCCEED))
    stop, solution = _stop(problem, bellman, progress.bounds, platform), progress.solution
    successor = algorithm.successor(stop.goal(stop.first()))
    assert successor is not None
    policy = solution.policy.T
    if problem.episodes is not None:
        ending = ending_policy(
            bellman, problem.episodes, best_actions(bellman, progress.iterate, 0)
        )
        policy = select(problem.is_near_one, ending, policy)
    counts = {"iterations": solution.iterations, "sweeps": solution.sweeps}
    first = Run.first(bellman, solution.value, stop)._replace(**counts, history=solution.history)
    start = Start(None, problem.rule.conform(policy, bellman.mdp))
    end, _ = iterate(successor, bellman, stop, start, first, problem.max_iterations)
    return _progress(successor, problem, bellman, stop, end, None)


def _progress(
    algorithm: Algorithm, problem: Problem, bellman: Bellman, stop: Accurate, run: Run, offset: Any
) -> Progress:
    notes, valid = Notes.of(run.watch), problem.is_valid
    shift, bound = notes.estimate.shift, notes.estimate.bound
    has_successor = algorithm.successor(bound) is not None
    stalled = notes.stalled | (run.is_last & (notes.is_noisy | (not has_successor)))
    short = bellman.active & ~notes.reached
    hands_over = short & ~stalled & run.is_last
    if problem.max_iterations is not None:
        hands_over &= run.iterations < problem.max_iterations
    # A run that was cut short returns its iterate untouched.
    is_cut = short & ~stalled & ~hands_over & ~notes.is_noisy
    last = run.value
    if offset is not None:
        last += jnp.where(is_cut, offset * problem.discount.gamma**run.sweeps, 0)

    policy, in_doubt = run.policy, jnp.bool_(False)
    if algorithm.is_exact:  # Its value is at rounding already, so there is nothing to settle.
        q = bellman.q(run.value)
        margin = ties.settled_margin(bellman, run.value, bound, notes.estimate.horizon)
        policy = bellman.rule.greedy(q, near_best(q, margin))
    elif ties.can_settle(bellman):  # On a large model one more pass would show.
        q = bellman.q(run.value)
        policy = bellman.greedy(q)
        in_doubt = notes.reached & ties.is_in_doubt(q, policy, bound)
    elif policy is None:
        policy = bellman.read_q(lambda q, _: bellman.greedy(q), run.value)
    failure = jnp.where(stalled, Status.PRECISION_LIMIT, Status.MAX_ITERATIONS)
    failure = jnp.where(valid, failure, Status.INVALID_INPUT)  # Such a lane took no step.
    solution = Solution(
        value=jnp.where(valid, run.value + shift, jnp.nan),
        policy=jnp.where(valid, policy, 0 * unused(policy)).T,
        status=jnp.where(notes.reached, Status.CONVERGED, failure).astype(jnp.int32),
        converged=notes.reached,
        error_bound=bound,
        residual=jnp.where(valid, notes.residual, jnp.nan),
        iterations=run.iterations,
        sweeps=run.sweeps,
        history=run.history,
    )
    # With no horizon, only each state's own bound can be finite.
    has_horizon = (stop.bounds.longest < jnp.inf) | (stop.bounds.step_cost > 0)
    finer = {SHARPEN: short & ~hands_over & has_horizon, ENCLOSE: short & ~has_horizon}
    pending = flags({SUCCEED: hands_over, SETTLE: in_doubt, CUT_SHORT: is_cut, **finer})
    return Progress(solution, last, stop.bounds, notes.estimate.horizon, pending)
