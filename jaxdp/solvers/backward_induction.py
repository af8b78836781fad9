"""The finite horizon: planning, and evaluating a policy, from the last decision back."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.builders.arguments import check_switch
from jaxdp.certificate import statewise, ties
from jaxdp.certificate.stall import NEGLIGIBLE
from jaxdp.certificate.statewise import Errors
from jaxdp.core.checks import Checks, Input, check_memory, is_traced, on_device
from jaxdp.core.control import when
from jaxdp.core.discount import Discount
from jaxdp.core.reductions import (
    UNROLL,
    is_single,
    larger,
    near_best,
    norm,
    peak,
    peaks,
    top,
)
from jaxdp.core.solution import Solution, Status, fail, with_status
from jaxdp.episodes import graph
from jaxdp.models import capabilities
from jaxdp.models.barred import DeadEnds, find_dead_ends
from jaxdp.models.rewarded import rewarded, with_bonus
from jaxdp.models.sparse import SparseMDP
from jaxdp.solvers import harness
from jaxdp.solvers.arguments import check_rule, check_values
from jaxdp.solvers.harness import Point
from jaxdp.solvers.periods import Models, Periods
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.bounds import Bounds, round_up
from jaxdp.textbook.chain import Chain, follow
from jaxdp.textbook.rules import ActionRule, LogSumExp, Maximum, Mean
from jaxdp.textbook.stop import ACCURACY, POLICY_LOSS, Tolerance
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.fusion import once
from jaxdp.unstable.on_demand import Branches, Rarity

_ROWS_A_COPY = 3
"""Copying a row takes about as long as multiplying this many."""


def backward_induction(
    mdp: Models,
    horizon: int,
    gamma: Input = 1.0,
    *,
    final_value: Input = None,
    temperature: Input = None,
    all_periods: bool = True,
) -> Solution:
    """Plan a fixed number of decisions: `V[t] = max_a r + gamma E[V[t + 1]]`, from the last back.

    The only error is rounding, which `error_bound` covers.

    Args:
        mdp: the model, which needs no end, even at gamma 1. Or a function from the period, a
            traced integer from 0, to that period's model. Only one is held at a time.
        horizon: the number of decisions.
        gamma: the discount, in [0, 1].
        final_value: `[S]`, paid in the state reached after the last decision; by default 0. It is
            `-inf` for a state that must not be ended in, and so is the value wherever that risk
            cannot be avoided. The last period's terminal states stay worth 0.
        temperature: the weight of the policy's entropy.
        all_periods: if False, only the first decision's `value[S]` and `policy[S]` are returned, in
            memory that does not grow with the horizon.

    Returns:
        A solution with `value[horizon + 1, S]` and `policy[horizon, S]`, or `[horizon, S, A]` with
        a temperature. Index 0 is the first decision.

    >>> plan = jaxdp.backward_induction(jaxdp.envs.gridworld(4, 4), horizon=3)
    >>> plan.value[:, 0].tolist()
    [-3.0, -2.0, -1.0, 0.0]
    >>> dearer = lambda t: jaxdp.envs.gridworld(4, 4, rewards=-1.0 - t)
    >>> jaxdp.backward_induction(dearer, horizon=3).value[:, 0].tolist()
    [-6.0, -5.0, -3.0, 0.0]
    """
    return run(mdp, horizon, gamma, final_value, temperature, all_periods)


def run(
    models: Models,
    horizon: int,
    gamma: Input,
    final: Input,
    temperature: Input,
    all_periods: bool,
    policy: Input = None,
) -> Solution:
    """Check a call, and find the optimal values, or those of `policy` if there is one."""
    checks, periods = Checks(), Periods.of(models, horizon).for_solvers()
    if policy is not None:
        periods = periods.following(checks, policy)
        if temperature is not None:
            periods.next_state_rule.require_mean("Evaluation with a temperature")
    if check_switch("all_periods", all_periods):
        # The loop stacks the periods, and they are copied once more to join the final value.
        size = periods.num_states * (1 + (1 if temperature is None else periods.num_actions))
        check_memory(
            f"a horizon of {periods.horizon:,}, unless all_periods=False,",
            2 * periods.horizon * size * periods.dtype.itemsize,
        )
    discount = Discount.of(checks, gamma, periods.dtype)
    rule, is_forbidden = check_rule(checks, temperature, periods.dtype), None
    if final is None and periods.has_dead_ends:
        final = np.zeros(periods.num_states)
    if final is not None:
        final = check_values(checks, "final_value", final, periods)
        if isinstance(periods.next_state_rule, Mean) and (
            periods.has_dead_ends or is_traced(final) or final.min() == -np.inf
        ):
            is_forbidden = final == -np.inf
    problem = _Problem(periods, discount, rule, _Value(final, is_forbidden), checks.valid)
    solution = harness.run(_FiniteHorizon(all_periods), problem)
    harness.report(solution, takes_tol=False, if_invalid=lambda: periods.explain(models))
    if policy is None:
        return solution
    return dataclasses.replace(solution, policy=on_device(periods.policy_as_given(all_periods)))


class _Value(NamedTuple):
    """A value with its `-inf` kept apart, where it spoils no mean and hides no overflow."""

    finite: Any
    is_lost: Array | None
    """The states that are worth `-inf`, if there can be any. `finite` is 0 there."""

    def barred(self, bellman: Bellman) -> Array:
        """`[A, S]`, the actions that risk a lost state."""
        is_lost: Any = self.is_lost
        mdp, gamma = lax.stop_gradient((bellman.mdp, bellman.discount.gamma))
        none = jnp.zeros((mdp.num_actions, mdp.num_states), bool)
        return when(is_lost.any() & (gamma > 0), lambda: graph.leads_to(mdp, is_lost), none)

    def filled(self, array: Array, fill: float) -> Array:
        """An array like `finite`, with `fill` in the lost states."""
        return array if self.is_lost is None else jnp.where(self.is_lost, fill, array)

    def q(self, bellman: Bellman) -> tuple[Array, Array | None]:
        """The action values one period earlier, and the states that are lost there."""
        q = bellman.q(self.finite)
        q = once(q) if isinstance(bellman.rule, LogSumExp) else q  # That rule reads it many times.
        if self.is_lost is None:
            return q, None
        safe = jnp.where(self.barred(bellman), -jnp.inf, q)
        is_lost = top(safe) == -jnp.inf
        available = bellman.mdp.available
        if capabilities.has_dead_ends(bellman.mdp):
            available |= find_dead_ends(bellman.mdp)[None]
        return jnp.where(is_lost[None] & available, 0, safe), is_lost


class _Problem(NamedTuple):
    periods: Periods
    discount: Discount
    rule: ActionRule
    final: _Value
    """As the caller gave it. `last` is what it comes to."""
    valid: Array

    @property
    def policy_shape(self) -> tuple[int, ...]:
        """Of one period's policy. That of an evaluation is its chain's only action."""
        size = self.periods.num_states, self.periods.num_actions
        return size[: self.rule.policy_ndim if self.periods.policies is None else 1]

    @property
    def last(self) -> _Value:
        """The value after the last decision."""
        periods, (final, is_forbidden) = self.periods, self.final
        if final is None:
            return _Value(jnp.zeros(periods.num_states, periods.dtype), None)
        terminal = periods.model(max(periods.horizon - 1, 0)).terminal
        is_lost = None if is_forbidden is None else is_forbidden & ~terminal
        return _Value(jnp.where(terminal, 0, self.final.filled(final, 0)), is_lost)

    def bellman(self, t: Array) -> Bellman:
        """Period t's equation. Under a given policy its model has one action."""
        mdp, policy, valid = self.periods.at(t)
        mdp = capabilities.for_solvers(mdp)
        if policy is None:
            return Bellman(mdp, self.discount, self.rule, valid)
        mdp = with_bonus(mdp, self.rule, policy)
        # A policy's rows serve one backup, so storing them pays only if that skips many others.
        is_dear = policy.ndim == 2 or mdp.num_actions <= (
            UNROLL if isinstance(mdp, SparseMDP) else _ROWS_A_COPY
        )
        is_dear &= isinstance(mdp.next_state_rule, Mean)
        chain = Chain(mdp, policy) if is_dear else follow(mdp, policy)
        if is_dear and policy.ndim == 2:
            chain = rewarded(chain, *once((chain.rewards, chain.reward_errors)), chain.valid)
        if self.periods.has_dead_ends:  # A mix of no actions would pay 0.
            chain = DeadEnds(chain, find_dead_ends(mdp)[None], mdp.terminal)
        return Bellman(chain, self.discount, Maximum(), valid)


@dataclasses.dataclass(frozen=True)
class _FiniteHorizon(harness.Criterion):
    all_periods: bool

    def __call__(self, branches: Branches, problem: _Problem) -> Solution:
        solution, sizes, is_unproven = _plan(problem, all_periods=self.all_periods)
        if not harness.reads_proof(branches.wanted):
            return solution
        again = functools.partial(_plan_with_errors, problem, sizes, all_periods=self.all_periods)
        rarity = Rarity.COMMON if is_single(solution.value) else Rarity.OCCASIONAL
        return branches.when(rarity, is_unproven, again, solution)

    def shapes(self, problem: _Problem) -> Solution:
        periods, value, policy = problem.periods, problem.policy_shape[:1], problem.policy_shape
        if self.all_periods:
            value, policy = (periods.horizon + 1, *value), (periods.horizon, *policy)
        return harness.solution_shapes(value, policy, periods.dtype)

    def has_derivative(self, result: Solution) -> Array:
        """Every valid result has its own, since it comes from a fixed number of backups."""
        return ~jnp.isnan(result.value.ravel()[-1])

    def differentiate(
        self, result: Solution, problem_at: Callable[[Point], Any], point: Point, direction: Point
    ) -> dict[str, Array]:
        if self.all_periods:
            return _differentiate(result, problem_at, point, direction)
        plan = harness.run(_FiniteHorizon(all_periods=True), problem_at(point))
        slopes = _differentiate(plan, problem_at, point, direction)
        return {name: x[0] for name, x in slopes.items() if len(x)}


def _decide(bellman: Bellman, later: _Value, horizon: int) -> tuple[_Value, Array]:
    """One period's value and policy."""
    q, is_lost = later.q(bellman)
    # A tie may cost its state a little in every period. The largest reward, which the tolerance
    # depends on, is at least the share of a value that falls to each period.
    highest, least_reward = abs(top(q)), abs(later.finite) / (2 * horizon + 1)
    most = (
        NEGLIGIBLE * Tolerance(None, least_reward).allowed(highest, least_reward) / max(horizon, 1)
    )
    margin = jnp.minimum(ties.own_margin(highest + abs(later.finite)), most)
    value = _Value(bellman.best(q), is_lost)
    return _Value(value.filled(value.finite, 0), is_lost), bellman.rule.greedy(
        q, near_best(q, margin)
    )


class _Reached(NamedTuple):
    """How far back the induction has come."""

    period: Array
    value: _Value
    next_value: Array
    policy: Array
    valid: Array
    notes: Any


def _induct(
    problem: _Problem, note: Callable[..., Any], notes: Any, all_periods: bool
) -> tuple[Solution, _Reached]:
    """Go through the periods from the last to the first, and keep notes of each on the way.

    `note(notes, bellman, value, policy, later)` gives the new notes. The solution has no bound yet.
    """
    periods, last = problem.periods, problem.last
    horizon, shape = periods.horizon, problem.policy_shape

    def go_back(later: _Reached, _: None) -> tuple[_Reached, Any]:
        # A counter, unlike a period read from an array, leaves XLA's kernels vectorised.
        period = later.period - 1
        bellman = problem.bellman(period)
        value, policy = _decide(bellman, later.value, horizon)
        notes = note(later.notes, bellman, value, policy, later.value)
        valid = later.valid & bellman.active
        row = (value.filled(value.finite, -jnp.inf), policy.T) if all_periods else None
        return _Reached(period, value, later.value.finite, policy.T, valid, notes), row

    no_policy = jnp.zeros(shape, np.int32 if len(shape) == 1 else periods.dtype)
    end = _Reached(jnp.int32(horizon), last, last.finite, no_policy, problem.valid, notes)
    first, rows = lax.scan(go_back, end, length=horizon, reverse=True)
    value, policy = first.value.filled(first.value.finite, -jnp.inf), first.policy
    if all_periods:
        value = jnp.concatenate([rows[0], last.filled(last.finite, -jnp.inf)[None]])
        policy = rows[1]
    valid, moved = first.valid, norm(first.value.finite - first.next_value)
    status = jnp.where(valid, Status.PRECISION_LIMIT, Status.INVALID_INPUT).astype(jnp.int32)
    unknown, count = jnp.array(jnp.inf, periods.dtype), jnp.int32(horizon)
    fields = status, jnp.bool_(False), unknown, moved, count, count
    return Solution(value, policy, *fields), first


def _conclude(solution: Solution, is_proven: Array, bound: Array) -> Solution:
    status = jnp.where(is_proven & (bound < jnp.inf), Status.CONVERGED, Status.PRECISION_LIMIT)
    proven = with_status(dataclasses.replace(solution, error_bound=bound), status)
    return fail(proven, solution.status == Status.INVALID_INPUT, Status.INVALID_INPUT)


class _Sizes(NamedTuple):
    """The largest in size over all periods, or less. The final value counts as a reward."""

    reward: Array
    value: Array


@compiled
def _plan(problem: _Problem, *, all_periods: bool) -> tuple[Solution, _Sizes, Array]:
    """The solution with one bound for all states, and whether that leaves it unproven."""
    periods, last = problem.periods, problem.last.finite

    def note(notes: Any, bellman: Bellman, _: _Value, __: Array, later: _Value) -> Any:
        mdp, rule = bellman.mdp, bellman.rule
        size = jnp.where(jnp.isnan(later.finite), jnp.inf, abs(later.finite))
        new = *notes[:2], size
        if is_single(last):  # Float64 has digits to spare, and saves this pass over the rewards.
            least, most = mdp.reward_range()
            new = most + rule.largest_bonus(mdp.num_actions), -least, size
        # A mixed policy's errors are noted state by state, which saves finding the largest.
        errors = mdp.row_errors if mdp.num_actions == 1 else None
        error = mdp.reward_error if errors is None else errors[0]
        error = jnp.broadcast_to(error + rule.rounding(mdp.num_actions), last.shape)
        return jax.tree.map(
            larger, notes, (*new, error, jnp.asarray(mdp.relative_error, last.dtype))
        )

    notes = last, -last, abs(last), jnp.zeros_like(last), jnp.zeros((), last.dtype)
    solution, first = _induct(problem, note, notes, all_periods)
    gains, losses, values, errors, relative = first.notes
    values = jnp.maximum(values, abs(first.value.finite))
    gain, loss, scale, absolute = peaks(gains, losses, values, errors)
    # Some reward is at least the share of the largest value that falls to each period.
    sizes = _Sizes(jnp.maximum(jnp.maximum(gain, loss), scale / (periods.horizon + 1)), scale)
    steps = jnp.minimum(periods.horizon, 1 / problem.discount.complement)
    reward_size = sizes.reward if is_single(last) else 2 * scale
    noise = Bounds(steps, jnp.bool_(True), reward_size, 0 * scale, relative, absolute).noise
    bound, allowed = (
        round_up(noise(scale) * steps),
        Tolerance(None, sizes.reward).allowed(0 * scale, scale),
    )

    # Where rewards have one sign, nothing cancels, and each period's rounding is a share of the
    # state's own value. The policy may lose it twice over, and its ties take their own share.
    own_share = 2 * relative * periods.horizon / ACCURACY[scale.dtype.name]
    rest = POLICY_LOSS * noise(0 * scale) * steps
    is_one_signed = (jnp.minimum(gain, loss) <= 0) & isinstance(periods.next_state_rule, Mean)
    is_relative = (
        is_single(last) & is_one_signed & (rest <= (1 - 2 * NEGLIGIBLE - own_share) * allowed)
    )
    is_relative &= own_share <= 1 - 2 * NEGLIGIBLE
    solution = _conclude(solution, is_relative | (POLICY_LOSS * bound <= allowed), bound)
    return solution, sizes, (solution.status == Status.PRECISION_LIMIT) & (scale < jnp.inf)


@compiled
def _plan_with_errors(problem: _Problem, sizes: _Sizes, *, all_periods: bool) -> Solution:
    """The same solution again, with each state's own error carried back beside its value."""
    tolerance, last = Tolerance(None, sizes.reward), abs(problem.last.finite)

    def note(notes: Any, bellman: Bellman, value: _Value, policy: Array, later: _Value) -> Any:
        errors, bound, excess = notes
        gaps = _bound_gaps(bellman, value.finite, later.finite)
        if value.is_lost is not None:
            gaps = jnp.where(later.barred(bellman)[None], -jnp.inf, gaps)
        errors = statewise.back_up_errors(bellman, value.finite, policy, gaps, later.finite, errors)
        errors = Errors(*(value.filled(x, 0) for x in errors))
        off, allowed = errors.beside(tolerance, sizes.value)
        return errors, jnp.maximum(bound, errors.bound), jnp.maximum(excess, off - allowed)

    zero = jnp.zeros_like(last)
    solution, first = _induct(problem, note, (Errors(zero, zero, last), zero, zero), all_periods)
    _, bound, excess = first.notes
    return _conclude(solution, peak(excess) <= 0, peak(bound))


def _bound_gaps(bellman: Bellman, value: Array, later: Array) -> Array:
    """Bounds on `q(later) - value`, each by the way of summing it that rounds less."""
    mdp, by_steps = bellman.mdp, statewise.gaps_by_steps(bellman, value, later)
    if not isinstance(mdp.next_state_rule, Mean):
        return by_steps
    gap = bellman.q(later) - value[None]
    size = jnp.where(mdp.available, abs(mdp.rewards), 0) + mdp.expect(abs(later)) + abs(value)[None]
    rounding = mdp.relative_error * size + bellman.rounding(jnp.zeros_like(value))
    return jnp.stack(
        [jnp.maximum(by_steps[0], gap - rounding), jnp.minimum(by_steps[1], gap + rounding)]
    )


def _differentiate(
    plan: Solution, problem_at: Callable[[Point], _Problem], point: Point, direction: Point
) -> dict[str, Array]:
    """Carry the derivative of the value back. At a tie it is that of the plan's own action."""
    problem = problem_at(point)
    is_soft, may_be_lost = len(problem.policy_shape) == 2, problem.final.is_lost is not None

    def go_back(slope: Array, period: Any) -> tuple[Array, Any]:
        t, later, action = period
        is_lost = later == -jnp.inf if may_be_lost else None

        def decide(point: Point, finite: Array) -> tuple[Array, Array | None]:
            bellman = problem_at(point).bellman(t)
            q, lost_now = _Value(finite, is_lost).q(bellman)
            value = (
                bellman.best(q) if is_soft else bellman.rule.earned(q, action, bellman.mdp.terminal)
            )
            return _Value(value, lost_now).filled(value, 0), bellman.greedy(
                q
            ).T if is_soft else None

        finite = _Value(later, is_lost).filled(later, 0)
        slopes = jax.jvp(decide, (point, finite), (direction, slope))[1]
        return slopes[0], slopes

    last = jax.jvp(lambda point: problem_at(point).last.finite, (point,), (direction,))[1]
    periods = problem.periods.times, plan.value[1:], plan.policy
    # With the checkpoint, a gradient computes each period's tables again and stores none.
    _, (value, policy) = lax.scan(
        jax.checkpoint(go_back, prevent_cse=False), last, periods, reverse=True
    )
    return {"value": jnp.concatenate([value, last[None]])} | ({"policy": policy} if is_soft else {})
