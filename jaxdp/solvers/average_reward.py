"""The best reward per step in the long run, and where a policy spends that run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.average import relative, robust, search
from jaxdp.average.classes import closed_classes
from jaxdp.average.durations import Clock, Timed, find_bias, lend_time
from jaxdp.average.evaluation import Value, evaluate
from jaxdp.average.search import Found, Task
from jaxdp.core.checks import Checks, Input, as_array, check_shape, is_traced, namespace, on_device
from jaxdp.core.control import select, when
from jaxdp.core.reductions import norm, peak
from jaxdp.core.solution import Solution, Status, fail
from jaxdp.fast.choice import SMALL_STATES
from jaxdp.models import capabilities
from jaxdp.models.discounted import refuse_discounts, without_discounts
from jaxdp.models.risk import RiskSensitiveMDP
from jaxdp.solvers import arguments, harness, implicit
from jaxdp.solvers.harness import Point
from jaxdp.textbook.chain import Solved, System, follow
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import Mean
from jaxdp.textbook.stop import ACCURACY
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.on_demand import Branches, Rarity


def average_reward(
    mdp: MDP,
    *,
    policy: Input = None,
    durations: Input = None,
    init: Input | Solution = None,
    tol: Input = None,
    max_iterations: Input = None,
) -> Solution:
    """Solve `g(s) + h(s) = max_a r(s, a) + E[h(s')]` by policy iteration (Howard, 1960).

    The best gain g may differ between states. The maximum is then over the actions that lead to
    the highest gains. Periodic chains and chains that mix slowly need no special care. A large
    model is first swept, which is enough if it mixes well.

    Args:
        mdp: the model. After an end, reward is 0 forever. A robust or interval model needs the same
            best gain in all states, or the status is `UNEQUAL_GAINS`.
        policy: a policy to evaluate, in any form that `evaluate_policy` takes.
        durations: `[S, A]` or `[S]`, how long each action takes on average. The gains are then
            rewards per unit of time, or any other ratio of two averages. A duration may be 0,
            unless a policy can stay forever among such steps.
        init: a bias `[S]` to start from, or an earlier `Solution`.
        tol: the most that any gain may be off. The default is as for the discounted solvers, with
            the gains in place of the values.
        max_iterations: a limit on the improvements.

    Returns:
        A solution with `gains[S]`, `error_bound` on those gains, and `gain`, their mean under the
        model's start. `value` is the bias of the returned policy: its expected total reward in
        excess of the gains.

    >>> round(float(jaxdp.average_reward(jaxdp.envs.forest()).gain), 6)
    3.24
    """
    checks = arguments.check_model(mdp)
    refuse_discounts(mdp, "average_reward", "The average reward discounts nothing")
    capabilities.refuse_dead_ends(mdp, "average_reward")
    if policy is not None:
        policy = arguments.check_policy(checks, "policy", policy, mdp)
    if durations is not None:
        mdp.next_state_rule.require_mean("average_reward with durations")
        durations = _check_durations(checks, durations, mdp)
    init = arguments.check_init(checks, init, mdp)
    limits = arguments.check_stop(checks, tol, max_iterations, mdp.dtype)
    problem = _Problem(
        capabilities.for_solvers(mdp), policy, durations, init, *limits, checks.valid
    )
    if durations is not None and (is_traced(durations) or not durations.all()):
        problem = _check_time_passes(checks, problem)
    solution = harness.run(_AverageReward(), problem)
    if policy is not None:
        solution = dataclasses.replace(solution, policy=on_device(policy.T))
    return harness.report(solution, is_limited=max_iterations is not None)


def stationary_distribution(mdp: MDP, policy: Input, *, start: Input = None) -> Array:
    """The long-run share of steps that a policy spends in each state, `[S]`.

    Summed against the policy's rewards it gives the gain. It is 0 in transient and terminal states,
    so it sums to less than 1 by the chance of ending. A lane with bad traced input is NaN.

    Args:
        mdp: the model.
        policy: in any form that `evaluate_policy` takes.
        start: a distribution `[S]` or one state; by default the model's. It matters only if the
            chain has several closed classes, or can end.

    >>> print(jaxdp.stationary_distribution(jaxdp.envs.forest(), [0, 0, 0]))
    [0.1  0.09 0.81]
    """
    checks = arguments.check_model(mdp)
    mdp.next_state_rule.require_mean("stationary_distribution")
    policy = arguments.check_policy(checks, "policy", policy, mdp)
    start = arguments.check_start(checks, start, mdp)
    shares = _shares(capabilities.for_solvers(without_discounts(mdp)), policy, start, checks.valid)
    if not is_traced(shares) and np.isnan(shares).any():
        remedy = "" if mdp.dtype == np.float64 else " Use float64."
        harness.warn(
            "The stationary distribution is NaN, as its linear solve failed: the chain takes too "
            f"long to move between some of its states.{remedy}"
        )
    return shares


@compiled
def _shares(mdp: MDP, policy: Array, start: Array, valid: Array) -> Array:
    return _differentiable_shares(mdp, policy, start, valid & mdp.valid)


@compiled
def _weigh_gain(mdp: MDP, policy: Array, start: Array, valid: Array, *, smooth: bool) -> Array:
    """The gain is linear in the rewards, and the shares are its coefficients."""
    chain = follow(mdp, policy)

    def gain(rewards: Array) -> Array:
        return (
            start * _evaluate(chain, rewards, valid, with_bias=False, smooth=smooth).gains
        ).sum()

    # The shares must add up to the gain of a reward of 1, which is 1 unless the chain may end.
    may_end = (chain.ending > 0).any()
    lasting, shares = jax.value_and_grad(gain)(jnp.full_like(start, may_end))
    is_whole = abs(shares.sum() - jnp.where(may_end, lasting, 1)) <= ACCURACY[mdp.dtype.name]
    shares -= lax.stop_gradient(jnp.minimum(shares, 0))  # Rounding must not make a share negative.
    return shares * jnp.where(valid & is_whole, 1, jnp.nan)


@jax.custom_jvp
def _differentiable_shares(*arguments: Any) -> Array:
    return _weigh_gain(*arguments, smooth=False)


_differentiable_shares.defjvp(
    functools.partial(jax.jvp, functools.partial(_weigh_gain, smooth=True))
)


def _evaluate(chain: MDP, rewards: Array, active: Array, **options: Any) -> Value:
    """A chain's value, by linear solves that can be differentiated, and give NaN if they fail."""

    def solve(system: System, steps: Array) -> Solved:
        x = implicit.solve_linear(system, system.rewards, active, steps=steps)
        return Solved(x, active, jnp.int32(0))

    return evaluate(chain, closed_classes(chain, active), rewards, solve, **options)[0]


def _check_durations(checks: Checks, durations: Input, mdp: MDP) -> Input:
    """`[A, S]`. Those of unavailable actions and terminal states may be anything."""
    size = mdp.num_states, mdp.num_actions
    durations = as_array("durations", durations, mdp.dtype)
    check_shape("durations", durations, {"[S, A]": size, "[S]": size[:1]})
    terminal, available = arguments.choices(mdp)
    xp = namespace(durations, terminal, available)
    durations = xp.broadcast_to(durations.reshape(size[0], -1), size)
    is_used, is_time = available.T & ~terminal[:, None], (durations >= 0) & (durations < np.inf)
    checks.require(
        is_time | ~is_used,
        lambda s, a: (
            f"durations must be finite and at least 0, found {durations[s, a]} at state {s}, "
            f"action {a}"
        ),
    )
    longest = xp.where(is_used & is_time, durations, 0).max()
    return xp.where(is_used & is_time, durations, xp.where(longest > 0, longest, 1)).T


class _Problem(NamedTuple):
    mdp: MDP
    policy: Array | None
    durations: Array | None
    init: Array | None
    tol: Array | None
    max_iterations: Array | None
    valid: Array
    clock: Clock | None = None
    """Stands in for durations that may be 0."""

    @property
    def timed(self) -> Timed:
        """The model, or the chain of the given policy, with its durations."""
        shape = self.mdp.num_actions, self.mdp.num_states
        durations = jnp.ones(shape, self.mdp.dtype) if self.durations is None else self.durations
        timed = Timed(self.mdp, durations)
        return timed if self.policy is None else timed.follow(self.policy)

    @property
    def subject(self) -> tuple[MDP, Array | float]:
        """The model to solve, in which every step takes the same time, and that time."""
        mdp, durations = self.timed
        if self.durations is None:
            return mdp, 1.0
        paced = (self.clock or Clock(durations, jnp.zeros((), mdp.dtype))).pace(mdp)
        return paced, paced.tick


def _check_time_passes(checks: Checks, problem: _Problem) -> _Problem:
    """The problem with a clock. It is valid if every policy lets time pass."""
    clock, is_timeless = _lend_time(lax.stop_gradient(problem))
    checks.require(
        ~is_timeless,
        lambda s: (
            f"durations of 0 let a policy go on forever from state {s} while no time passes, so "
            "its reward per unit of time is not defined"
        ),
    )
    return problem._replace(clock=clock, valid=checks.valid)


@compiled
def _lend_time(problem: _Problem) -> tuple[Clock, Array]:
    return lend_time(problem.timed, problem.valid & problem.mdp.valid)


@compiled
def _pose(problem: _Problem) -> tuple[Task, Array | None]:
    mdp, tick = problem.subject
    init = None if problem.init is None else problem.init.astype(mdp.dtype) / tick
    return Task(mdp, problem.tol, problem.max_iterations, problem.valid & problem.mdp.valid), init


@dataclasses.dataclass(frozen=True)
class _AverageReward(harness.Criterion):
    def __call__(self, branches: Branches, problem: _Problem) -> Solution:
        task, init = _pose(problem)
        if task.mdp.num_states <= SMALL_STATES or task.max_iterations is not None:
            return _read_off(problem, _improve(branches, task, init))
        swept = relative.search(task, init, needs_bias=task.tol is None or branches.wanted.value)
        task = task._replace(active=task.active & ~swept.holds)
        if not branches.includes(Rarity.OCCASIONAL, task.active):
            return _read_off(problem, swept)
        return _read_off(problem, select(task.active, _improve(branches, task, init, swept), swept))

    def shapes(self, problem: _Problem) -> Solution:
        states = (problem.mdp.num_states,)
        like = harness.solution_shapes(states, states, problem.mdp.dtype)
        return dataclasses.replace(like, gain=like.residual, gains=like.value)

    def differentiate(
        self, result: Solution, problem_at: Callable[[Point], Any], point: Point, direction: Point
    ) -> dict[str, Array]:
        """The derivative of the returned policy's evaluation."""

        def evaluate_policy(point: Point, bias: Array = result.value) -> dict[str, Array]:
            problem = problem_at(point)
            mdp, durations = problem.timed
            mdp = mdp.next_state_rule.linearise(mdp, bias, jnp.ones((), mdp.dtype))
            chain, durations = Timed(mdp, durations).follow(result.policy)
            times = None if problem.durations is None else durations[0]
            value = _evaluate(
                chain, chain.rewards[0], result.converged, durations=times, smooth=True
            )
            gains, bias = (jnp.where(chain.terminal, 0, x) for x in (value.gains, value.bias))
            return {"gain": _mean(problem.mdp.start, gains), "gains": gains, "value": bias}

        slopes = jax.jvp(evaluate_policy, (point,), (direction,))[1]
        if not isinstance(problem_at(point).mdp, RiskSensitiveMDP):
            return slopes
        # Here the probabilities move with the bias, and so does the long-run mean that centres it.
        return jax.jvp(evaluate_policy, (point, result.value), (direction, slopes["value"]))[1]


def _improve(
    branches: Branches, task: Task, init: Array | None, swept: Found | None = None
) -> Found:
    """Policy iteration, and then a finer bound and a finer bias if they are needed.

    If sweeps came first, it costs nothing where they were enough.
    """
    is_mean = isinstance(task.mdp.next_state_rule, Mean)

    def iterate() -> Found:
        if not is_mean:
            return robust.search(task, init)
        sweeps_first = init is None and task.mdp.num_states > SMALL_STATES
        return search.search(task, search.first_policy(task, init, sweeps_first=sweeps_first))

    found = (
        iterate()
        if swept is None
        else branches.when(Rarity.OCCASIONAL, task.active, iterate, swept)
    )
    if is_mean:
        is_loose = task.active & ~found.holds & ~found.is_cut
        sharpen = functools.partial(search.sharpen, task._replace(active=is_loose), found)
        found = branches.when(Rarity.RARE, is_loose, sharpen, found)
    is_rough = task.active & found.holds & ~found.has_accurate_bias(task)
    refine = functools.partial(search.refine_bias, task._replace(active=is_rough), found)
    found = branches.when(Rarity.UNUSUAL, is_rough, refine, found)
    return found._replace(holds=found.holds & found.has_accurate_bias(task))


@compiled
def _read_off(problem: _Problem, found: Found) -> Solution:
    gains = jnp.where(problem.mdp.terminal, 0, found.gains)
    bias, valid = found.value.bias * problem.subject[1], problem.valid & problem.mdp.valid
    if problem.clock is not None:
        has_lent = valid & (problem.timed.durations == 0).any()
        bias = when(has_lent, lambda: find_bias(problem.timed, found.policy, gains, has_lent), bias)
        found = found._replace(holds=found.holds & (~has_lent | (norm(bias) < jnp.inf)))
    failure = jnp.where(found.is_cut, Status.MAX_ITERATIONS, Status.PRECISION_LIMIT)
    if not isinstance(problem.mdp.next_state_rule, Mean):
        failure = jnp.where(robust.are_unequal(found), Status.UNEQUAL_GAINS, failure)
    solution = Solution(
        value=bias,
        policy=found.policy,
        status=jnp.where(found.holds, Status.CONVERGED, failure).astype(jnp.int32),
        converged=found.holds,
        error_bound=peak(found.errors),
        residual=peak(found.high - found.low),
        iterations=found.iterations,
        sweeps=found.sweeps,
        gain=_mean(problem.mdp.start, gains),
        gains=gains,
    )
    return fail(solution, ~valid, Status.INVALID_INPUT)


def _mean(start: Array, gains: Array) -> Array:
    """`start @ gains`, with no rounding if the gains are all the same."""
    likeliest = gains[jnp.argmax(lax.optimization_barrier(start))]  # XLA folds it slowly.
    return likeliest + (start * (gains - likeliest)).sum()
