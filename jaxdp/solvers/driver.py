"""What every fixed-point solver does around its algorithm: check the call, and run its stages."""

import dataclasses
import functools
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.algorithms.base import Algorithm, Machine, Start
from jaxdp.certificate.statewise import SHORT_HORIZON, Errors
from jaxdp.core.checks import Checks, Input, check_count, check_memory, is_traced
from jaxdp.core.discount import Discount
from jaxdp.core.solution import History, Solution
from jaxdp.episodes.analysis import is_near_one
from jaxdp.models.base import MDP
from jaxdp.solvers import arguments, finishing, implicit, running, undiscounted
from jaxdp.solvers.problem import (
    ENCLOSE,
    FORECAST,
    RACE,
    SETTLE,
    SHARPEN,
    SUCCEED,
    TIGHTEN,
    Problem,
    Progress,
)
from jaxdp.unstable import stages
from jaxdp.unstable.stages import Stages

_EPISODES = stages.ALL
"""Gamma 1 needs most of the other stages too, so they are all compiled with it."""


class Options(TypedDict, total=False):
    """The keyword arguments that the fixed-point solvers share.

    Attributes:
        tol: the most that `max|value - V*|` may be. By default each state's value and policy are
            right to a millionth of that state's own scale, or a thousandth in float32.
        max_iterations: by default enough for any gamma that is not very near 1.
        init: values `[S]` to start from, or an earlier `Solution`.
        history: how many iterations to record in `Solution.history`.
        temperature: the weight of the policy's entropy. The policy is then `[S, A]`.
        max_gamma: a promise that a traced gamma is at most this, which shortens compiling under
            `jit`. A lane that breaks the promise is `INVALID_INPUT`.
    """

    tol: Input
    max_iterations: Input
    init: Input | Solution
    history: int | None
    temperature: Input
    max_gamma: float


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is known of a call while tracing, which rules some stages out."""

    may_be_near_one: bool
    may_be_long: bool
    may_gain: bool
    rows: int
    like: Any
    """The flattened shapes of the solution."""

    def __call__(self, todo: Stages, algorithm: Any, problem: Problem, start: Start) -> Solution:
        """The stages of one call, in order."""
        lanes = todo.varies and todo.varies[1].mdp
        own_lanes = any(jax.tree.leaves(todo.varies and todo.varies[0]))
        machine = Machine(todo.platform == "cpu", lanes, own_lanes)
        algorithm = running.suited(algorithm, problem, machine)
        near_one = self.may_be_near_one and (problem.near_one is None or problem.near_one)
        if transforms := todo.include(_EPISODES, near_one):
            problem, start = self._transformed(todo, algorithm, problem, start)
        progress = running.run(algorithm, problem, start, self.rows, todo.platform)

        def then(stage: int, function: Any, *before: Any, **static: Any) -> Progress:
            compute = functools.partial(function, *before, problem, progress, **static)
            # Float32 nearly always ends at its rounding floor, so there that stage is not rare.
            rare = stages.NONE if (stage, problem.mdp.dtype) == (SHARPEN, np.float32) else stage
            return todo.when(rare, progress.needs(stage), compute, progress)

        if algorithm.successor(0.0) is not None:
            progress = then(SUCCEED, running.succeed, algorithm, platform=todo.platform)
        progress = then(SHARPEN, finishing.sharpen)
        chooses = problem.policy is None and progress.solution.policy.ndim == 1
        if chooses and todo.wanted.policy and not algorithm.is_exact:
            progress = then(SETTLE, finishing.settle)
        if transforms:
            choose = functools.partial(undiscounted.choose, problem, progress)
            is_read = todo.wanted.policy or progress.needs(ENCLOSE | TIGHTEN)
            progress = todo.when(_EPISODES, near_one & is_read, choose, progress)
            progress = then(RACE, undiscounted.race)
        solution = self._certified(todo, problem, progress)
        return undiscounted.restore(problem, solution) if transforms else solution

    def _certified(self, todo: Stages, problem: Problem, progress: Progress) -> Solution:
        """The solution, with each state's own bound if one for all of them did not do."""
        if not todo.include(TIGHTEN, progress.needs(ENCLOSE | TIGHTEN)):
            return progress.solution
        value = progress.solution.value
        fill: Any = jnp.full if is_traced(value) else np.full
        zero, unknown = (fill(value.shape, x, value.dtype) for x in (0, np.inf))
        errors = Errors(unknown, unknown, zero)
        if self.may_be_long:
            forecast = functools.partial(finishing.forecast, problem, progress)
            guess = todo.when(FORECAST | ENCLOSE, progress.needs(FORECAST), forecast, zero)
            enclose = functools.partial(finishing.enclose, problem, progress, guess)
            progress, errors = todo.when(
                ENCLOSE, progress.needs(ENCLOSE), enclose, (progress, errors)
            )
        tighten = functools.partial(finishing.tighten, problem, progress, errors)
        return todo.when(TIGHTEN, progress.needs(TIGHTEN), tighten, progress.solution)

    def _transformed(
        self, todo: Stages, algorithm: Algorithm, problem: Problem, given: Start
    ) -> tuple[Problem, Start]:
        when = functools.partial(todo.when, _EPISODES)
        plain, may_gain = undiscounted.survey(problem)
        may_gain = self.may_gain and may_gain
        cycles = when(may_gain, lambda: undiscounted.classify(problem, plain, may_gain), plain)
        finite = undiscounted.analyse(problem, cycles)
        episodes = when(may_gain, lambda: undiscounted.stop_gains(problem, cycles, finite), finite)
        problem = problem._replace(episodes=episodes)
        is_plain = given.value is None and not (
            algorithm.needs_policy or algorithm.needs_rising_start
        )
        if is_plain and not self.may_gain:  # With no gains, sweeps from 0 fall to V*.
            return problem, given
        unsound = undiscounted.is_unsound(algorithm, problem, given)
        if not todo.include(_EPISODES, algorithm.needs_policy or unsound):
            return problem, given
        return problem, undiscounted.sound_start(algorithm, problem, given, unsound)


def run(
    algorithm: Algorithm,
    mdp: MDP,
    gamma: Input,
    checks: Checks,
    *,
    policy: Array | None = None,
    init_policy: Array | None = None,
    most_steps: Input = None,
    **options: Unpack[Options],
) -> Solution:
    """Check the shared arguments, run the algorithm, and report a failure."""
    if unknown := options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; the options are {known}")
    dtype, has_temperature = mdp.dtype, options.get("temperature") is not None
    discount = Discount.of(checks, gamma, dtype)
    highest = _highest(checks, discount, options.get("max_gamma"))
    rule = arguments.check_rule(checks, options.get("temperature"), dtype)
    if has_temperature:
        text = "a temperature needs gamma below 1, except in backward_induction"
        checks.require(discount.complement > 0, lambda: text)
    if not mdp.is_linear:
        refusal = "robust and interval models need gamma below 1, except in backward_induction"
        checks.require(discount.complement > 0, lambda: refusal)
    limits = arguments.check_stop(checks, options.get("tol"), options.get("max_iterations"), dtype)
    start = Start(arguments.check_init(checks, options.get("init"), mdp), init_policy)
    rows = check_count("history", options.get("history") or 0, least=0)
    policy_shape = (mdp.num_states, mdp.num_actions) if has_temperature else (mdp.num_states,)
    row_size = mdp.num_states + int(np.prod(policy_shape))
    if rows:
        check_memory(f"a history of {rows:,} iterations", 2 * rows * row_size * dtype.itemsize)

    contracts = has_temperature or not mdp.is_linear or most_steps is not None
    episodic = not contracts and bool(is_near_one(highest))
    near_one = is_near_one(discount) if episodic and is_traced(discount) else None
    long = episodic or bool(highest.complement * SHORT_HORIZON < 1)
    plan = Plan(episodic, long, episodic and mdp.may_gain(), rows, _like(policy_shape, dtype, rows))
    facts = checks.valid, near_one, most_steps
    problem = Problem(mdp.for_solvers(), policy, discount, rule, *limits, *facts)
    solver = _differentiable if is_traced(problem, start) else _solve
    solution = solver(plan, algorithm, problem, start)
    return arguments.report(solution, mdp, limited=problem.max_iterations is not None)


def _highest(checks: Checks, discount: Discount, max_gamma: float | None) -> Discount:
    """The highest that gamma can be, as far as is known while tracing."""
    gamma = discount.gamma
    highest = Discount.none(gamma.dtype)
    if max_gamma is not None:
        checks.fraction("max_gamma", float(max_gamma), None)
        highest = Discount.of(checks, float(max_gamma), gamma.dtype)
        checks.require(
            gamma <= highest.gamma, lambda: f"gamma is {gamma}, above max_gamma, {max_gamma}"
        )
    return highest if is_traced(gamma) else discount


@functools.lru_cache(maxsize=64)
def _like(policy_shape: tuple[int, ...], dtype: np.dtype, rows: int) -> Any:
    real, whole = jax.ShapeDtypeStruct((), dtype), jax.ShapeDtypeStruct((), np.int32)
    value = real.update(shape=policy_shape[:1])
    policy = (whole if len(policy_shape) == 1 else real).update(shape=policy_shape)
    history = History(*(x.update(shape=(rows, *x.shape)) for x in (real, value, policy)))
    flag = whole.update(dtype=bool)
    fields: Any = value, policy, whole, flag, real, real, whole, whole, history if rows else None
    leaves, structure = jax.tree.flatten(Solution(*fields))
    return structure, tuple(leaves)


def _solve(plan: Plan, algorithm: Algorithm, problem: Problem, start: Start) -> Solution:
    vector_bytes = problem.mdp.num_states * problem.mdp.dtype.itemsize
    like = jax.tree.unflatten(*plan.like)
    return stages.call(plan, (algorithm, problem, start), like, vector_bytes)


_differentiable = jax.custom_jvp(_solve, nondiff_argnums=(0,))


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _derivative(plan: Plan, primals: Any, tangents: Any) -> tuple[Solution, Solution]:
    solution = _differentiable(plan, *primals)
    moved = implicit.tangents(solution, primals[1], tangents[1], tangents[2], plan.may_be_near_one)
    return solution, moved
