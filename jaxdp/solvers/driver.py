"""The discounted and the total reward: check the call, then prepare, iterate and certify."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import jax
import numpy as np
from jax import Array

from jaxdp.core.checks import Checks, Input, check_count, check_memory, is_traced
from jaxdp.core.discount import Discount
from jaxdp.core.solution import History, Solution
from jaxdp.fast import choice
from jaxdp.models import capabilities
from jaxdp.solvers import (
    arguments,
    certifying,
    dead_ends,
    harness,
    implicit,
    iterating,
    undiscounted,
)
from jaxdp.solvers.harness import Point
from jaxdp.solvers.problem import Problem
from jaxdp.textbook.algorithms import Algorithm, Iterate
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import Maximum, Mean
from jaxdp.unstable.on_demand import Branches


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
class DiscountedReward(harness.Criterion):
    """The criterion, with what is known of a call while tracing. That rules some branches out."""

    may_be_near_one: bool
    may_be_long: bool
    """Whether the horizon may be beyond `choice.SHORT_HORIZON`."""
    is_brief: bool
    """Whether it is surely within `choice.BRIEF_HORIZON`."""
    may_gain: bool
    """Whether gamma may be near 1 while a reward is positive."""
    history_rows: int

    def __call__(self, branches: Branches, problem: Problem) -> Solution:
        # An eager call keeps to the programs that serve every gamma, and skips what it can.
        if branches.held is not None:
            problem = self._specialise(problem)
        method = choice.choose(
            problem.mdp,
            problem.rule,
            problem.algorithm,
            is_brief=isinstance(problem.discount, choice.Brief),
            is_episodic=self.may_be_near_one and problem.near_one is None,
            has_tol=problem.tol is not None,
            lanes=branches.varies and branches.varies[0].mdp,
        )
        if self.may_be_near_one:
            problem = undiscounted.prepare(branches, method.algorithm, problem, self.may_gain)
        progress = iterating.iterate(branches, method, problem, self.history_rows)
        return certifying.certify(
            branches, method, problem, progress, self.may_be_long, self.may_gain
        )

    def _specialise(self, problem: Problem) -> Problem:
        discount = choice.Brief(*problem.discount) if self.is_brief else problem.discount
        chain = None if problem.policy is None else problem.subject
        return problem._replace(discount=discount, chain=chain)

    def shapes(self, problem: Problem) -> Solution:
        mdp, rows = problem.mdp, self.history_rows
        policy = (mdp.num_states, mdp.num_actions)[: problem.rule.policy_ndim]
        like = harness.solution_shapes(policy[:1], policy, mdp.dtype)
        if not rows:
            return like
        row: Any = History(like.residual, like.value, like.policy)
        history = jax.tree.map(lambda x: x.update(shape=(rows, *x.shape)), row)
        return dataclasses.replace(like, history=history)

    def differentiate(
        self, result: Solution, problem_at: Callable[[Point], Any], point: Point, direction: Point
    ) -> dict[str, Array]:
        def special_at(point: Point) -> Problem:
            return self._specialise(problem_at(point))

        return implicit.differentiate(result, special_at, point, direction, self.may_be_near_one)


def run(
    algorithm: Algorithm | choice.Method | None,
    mdp: MDP,
    gamma: Input,
    checks: Checks,
    options: Mapping[str, Any],
    *,
    policy: Array | None = None,
    init_policy: Array | None = None,
) -> Solution:
    """Check the shared arguments, solve, and report a failure.

    Args:
        algorithm: None to have one chosen.
        mdp: the model.
        gamma: the caller's discount.
        checks: those that the caller's other arguments have been through.
        options: the caller's `Options`.
        policy: a checked policy to evaluate, in place of optimising.
        init_policy: a checked policy to start from.
    """
    if unknown := options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; the options are {known}")
    discount = Discount.of(checks, gamma, mdp.dtype)
    if capabilities.has_dead_ends(mdp):
        safe, is_doomed = dead_ends.avoid(mdp, discount.gamma, policy)
        first = None if init_policy is None else dead_ends.make_safe(safe, init_policy)
        solution = run(algorithm, safe, gamma, checks, options, policy=policy, init_policy=first)
        return dead_ends.restore(solution, is_doomed)
    highest = _highest_gamma(checks, discount, options.get("max_gamma"))
    rule = arguments.check_rule(checks, options.get("temperature"), mdp.dtype)
    # Episodes are analysed on the graph of the transitions, and for the maximum alone.
    takes_one = isinstance(rule, Maximum) and isinstance(mdp.next_state_rule, Mean)
    if not takes_one:
        what = (
            "risk-sensitive, robust and interval models need"
            if isinstance(rule, Maximum)
            else "a temperature needs"
        )
        refusal = f"{what} gamma below 1, except in backward_induction"
        checks.require(discount.complement > 0, lambda: refusal)
    tol, limit = arguments.check_stop(
        checks, options.get("tol"), options.get("max_iterations"), mdp.dtype
    )
    start = Iterate(arguments.check_init(checks, options.get("init"), mdp), init_policy)
    rows = _check_history(options.get("history"), mdp, rule.policy_ndim)

    studied, most_steps = choice.study(mdp, discount, rule) if algorithm is None else (mdp, None)
    episodic = takes_one and most_steps is None and bool(highest.is_near_one)
    criterion = DiscountedReward(
        may_be_near_one=episodic,
        may_be_long=episodic or bool(highest.complement * choice.SHORT_HORIZON < 1),
        is_brief=choice.has_brief_horizon(highest),
        may_gain=episodic and capabilities.may_gain(mdp),
        history_rows=rows,
    )
    problem = Problem(
        mdp=capabilities.for_solvers(studied),
        policy=policy,
        discount=discount,
        rule=rule,
        algorithm=algorithm,
        start=start,
        tol=tol,
        max_iterations=limit,
        valid=checks.valid,
        near_one=discount.is_near_one if episodic and is_traced(discount) else None,
        most_steps=None if most_steps is None else np.asarray(most_steps, mdp.dtype),
    )
    solution = harness.run(criterion, problem)
    return harness.report(solution, is_limited=limit is not None, if_invalid=lambda: _no_end(mdp))


def _highest_gamma(checks: Checks, discount: Discount, max_gamma: float | None) -> Discount:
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


def _check_history(history: int | None, mdp: MDP, policy_ndim: int) -> int:
    if rows := check_count("history", history or 0, least=0):
        row = mdp.num_states * (1 + (mdp.num_actions if policy_ndim == 2 else 1))
        check_memory(f"a history of {rows:,} iterations", 2 * rows * row * mdp.dtype.itemsize)
    return rows


def _no_end(mdp: MDP) -> None:
    """Concrete input has passed all other checks, so this is why a valid model was refused."""
    if mdp.valid:
        raise ValueError(
            "gamma is 1, but the model has no end: no terminal state, no transition marked done, "
            "and no states that can keep reward 0 forever. Use gamma below 1, backward_induction "
            "or average_reward"
        )
