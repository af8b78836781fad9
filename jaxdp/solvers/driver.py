"""What every fixed-point solver does around its method."""

import dataclasses
import functools
from typing import NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.bellman.episodes.analysis import analyse, free_actions, is_near_one
from jaxdp.bellman.episodes.cycles import may_gain_forever
from jaxdp.bellman.episodes.operator import EpisodicBellman
from jaxdp.bellman.operator import Bellman, Start
from jaxdp.bellman.soft import operator_for
from jaxdp.core.checks import Checks, Input, check_count, is_traced
from jaxdp.core.lanes import select, when
from jaxdp.core.solution import Solution, Status
from jaxdp.models.base import MDP
from jaxdp.models.chain import follow
from jaxdp.solvers import arguments, implicit
from jaxdp.solvers.finish import fail, finish
from jaxdp.solvers.loop import Method, Stop, iterate, unused


class Options(TypedDict, total=False):
    """The keyword arguments that the fixed-point solvers share.

    Attributes:
        tol: the most that `max|value - V*|` may be. By default float64 aims at
            `1e-6 * min(1, max|reward|, max|value|)`, and float32 at its rounding floor.
        max_iterations: by default enough for any gamma that is not very near 1.
        init: values `[S]` to start from, or an earlier `Solution`.
        history: how many iterations to record in `Solution.history`.
        temperature: the weight of the policy's entropy. The policy is then `[S, A]`.
        max_gamma: a promise that a traced gamma is at most this. If that is well below 1, the code
            for gamma 1 is not compiled. A lane that breaks the promise is `INVALID_INPUT`.
    """

    tol: Input
    max_iterations: Input
    init: Input | Solution
    history: int | None
    temperature: Input
    max_gamma: float


class _Problem(NamedTuple):
    """The traced arguments of a call."""

    mdp: MDP
    policy: Array | None
    """The policy to evaluate, or None to optimise."""
    gamma: Array
    temperature: Array | None
    start: Start
    stop: Stop
    valid: Array

    @property
    def subject(self) -> MDP:
        """The model to solve. Evaluating a policy is solving a model with one action."""
        return self.mdp if self.policy is None else follow(self.mdp, self.policy)


class _Shape(NamedTuple):
    """What is known of a call while tracing, and decides which code is compiled."""

    discounted: bool
    episodic: bool
    may_gain: bool
    may_cycle: bool
    rows: int


def run(
    method: Method,
    mdp: MDP,
    gamma: Input,
    checks: Checks,
    *,
    policy: Array | None = None,
    init_policy: Array | None = None,
    **options: Unpack[Options],
) -> Solution:
    """Check the shared arguments, run the method in one compiled call, and report a failure."""
    if unknown := options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; the options are {known}")
    dtype = mdp.dtype
    gamma = checks.fraction("gamma", gamma, dtype)
    ceiling = checks.fraction("max_gamma", float(options.get("max_gamma", 1.0)), dtype)
    checks.require(gamma <= ceiling, lambda: f"gamma is {gamma}, above max_gamma, {ceiling}")
    temperature = options.get("temperature")
    if temperature is not None:
        temperature = checks.positive("temperature", temperature, dtype)
        checks.require(
            gamma < 1, lambda: "a temperature needs gamma below 1, except in backward_induction"
        )
    stop = arguments.check_stop(checks, options.get("tol"), options.get("max_iterations"), dtype)
    start = Start(arguments.check_init(checks, options.get("init"), mdp), init_policy)

    highest = ceiling if is_traced(gamma) else gamma
    episodic = temperature is None and bool(is_near_one(highest) | _may_retry(highest, stop))
    shape = _Shape(
        discounted=is_traced(gamma) or not (episodic and is_near_one(gamma)),
        episodic=episodic,
        may_gain=episodic and mdp.may_gain(),
        may_cycle=episodic and may_gain_forever(mdp),
        rows=check_count("history", options.get("history") or 0, least=0),
    )
    problem = _Problem(mdp, policy, gamma, temperature, start, stop, checks.valid)
    solution = _solve(method, problem, shape)
    return arguments.report(solution, mdp, limited=stop.max_iterations is not None)


def _may_retry(gamma: Input, stop: Stop) -> Input:
    """Whether float32 may need the length of the episodes, where `1 / (1 - gamma)` is too loose."""
    return gamma.dtype == jnp.float32 and stop.tol is None and gamma > 0.991


@functools.partial(jax.jit, static_argnames="shape")
def _solve(method: Method, problem: _Problem, shape: _Shape) -> Solution:
    valid = problem.valid & problem.mdp.valid
    problem = problem._replace(gamma=jnp.where(valid, problem.gamma, 0), valid=valid)
    solution = _forward(*lax.stop_gradient((method, problem)), shape)
    solution = implicit.attach(
        solution, problem.subject, problem.gamma, problem.temperature, episodic=shape.episodic
    )
    return solution if problem.policy is None else _showing(solution, problem.policy.T)


def _showing(solution: Solution, policy: Array) -> Solution:
    """A chain's solution, with the evaluated policy in place of the chain's only action."""
    history = solution.history
    if history is not None:
        filled = ~jnp.isnan(history.residual).reshape((-1,) + (1,) * policy.ndim)
        rows = jnp.where(filled, policy[None], unused(policy)[None])
        history = dataclasses.replace(history, policy=rows)
    return dataclasses.replace(solution, policy=policy, history=history)


def _forward(method: Method, problem: _Problem, shape: _Shape) -> Solution:
    if problem.start.value is not None:
        guess = problem.start.value.astype(problem.mdp.dtype)
        guess = jnp.where(jnp.isfinite(guess), guess, 0)
        problem = problem._replace(start=problem.start._replace(value=guess))
    if not shape.episodic:
        solution = _discounted(method, problem, shape, problem.valid)
    elif not shape.discounted:
        solution = _episodic(method, problem, shape, problem.valid)
    else:
        near_one = is_near_one(problem.gamma)
        solution = _discounted(method, problem, shape, problem.valid & ~near_one)
        needed = near_one
        if problem.gamma.dtype == jnp.float32:
            fell_short = solution.status == Status.PRECISION_LIMIT
            needed |= fell_short & _may_retry(problem.gamma, problem.stop)
        solution = when(needed, lambda: _episodic(method, problem, shape, needed), solution)
    return fail(solution, ~problem.valid, Status.INVALID_INPUT)


def _run(method: Method, bellman: Bellman, problem: _Problem, shape: _Shape) -> Solution:
    bounds = bellman.bounds()
    last, history = iterate(method, bellman, bounds, problem.start, problem.stop, shape.rows)
    return finish(bellman, bounds, last, problem.stop, history)


def _discounted(method: Method, problem: _Problem, shape: _Shape, active: Array) -> Solution:
    bellman = operator_for(problem.subject, problem.gamma, problem.temperature, active)
    return _run(method, bellman, problem, shape)


def _episodic(method: Method, problem: _Problem, shape: _Shape, active: Array) -> Solution:
    mdp, gamma = problem.subject, problem.gamma
    rules, cycles, has_end = analyse(
        mdp, gamma, active, may_gain=shape.may_gain, may_cycle=shape.may_cycle
    )
    if problem.policy is not None:  # A policy that never ends is no fault of a model that can.
        has_end = problem.mdp.has_end | rules.sticky | free_actions(problem.mdp, active).any()
    endless = (gamma == 1) & ~has_end
    bellman = EpisodicBellman(mdp, gamma, active & ~endless & ~cycles.gaining, rules)
    solution = _run(method, bellman, problem, shape)

    # The certificate covers only the states that can end. The others are -inf if no cycle cancels.
    unproven = cycles.cancelling & (rules.doomed.any() | ~solution.converged)
    doubtful = dataclasses.replace(
        solution,
        status=jnp.int32(Status.CANCELLING_CYCLE),
        converged=jnp.bool_(False),
        error_bound=jnp.full_like(solution.error_bound, jnp.inf),
    )
    solution = fail(select(unproven, doubtful, solution), cycles.gaining, Status.UNBOUNDED)
    return fail(solution, endless, Status.INVALID_INPUT)
