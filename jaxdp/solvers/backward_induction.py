"""The finite horizon: planning, and evaluating a policy, from the last decision back."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.certificate import statewise, ties
from jaxdp.certificate.stall import NEGLIGIBLE
from jaxdp.core.checks import Checks, Input, check_memory, is_traced, on_device
from jaxdp.core.control import when
from jaxdp.core.discount import Discount
from jaxdp.core.reductions import UNROLL, is_single, near_best, norm, peak, top
from jaxdp.core.solution import Solution, Status, fail
from jaxdp.episodes import graph
from jaxdp.models.rewarded import rewarded
from jaxdp.models.robust import refuse
from jaxdp.models.sparse import SparseMDP
from jaxdp.solvers.arguments import check_rule, check_values
from jaxdp.solvers.harness import report
from jaxdp.solvers.periods import Models, Periods
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.bounds import Bounds, round_up
from jaxdp.textbook.chain import Chain, follow
from jaxdp.textbook.rules import ActionRule, Maximum
from jaxdp.textbook.stop import POLICY_LOSS, Tolerance
from jaxdp.unstable import on_demand
from jaxdp.unstable.compiling import compiled

_COPIES = 2
"""The values are stacked by the loop, and then joined to the final value."""


def backward_induction(
    mdp: Models,
    horizon: int,
    gamma: Input = 1.0,
    *,
    final_value: Input = None,
    temperature: Input = None,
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
    return run(mdp, horizon, gamma, final_value, temperature)


def run(
    models: Models,
    horizon: int,
    gamma: Input,
    final: Input,
    temperature: Input,
    policy: Input = None,
) -> Solution:
    """Check a call, and find the optimal values, or those of `policy` if there is one."""
    checks, periods = Checks(), Periods.of(models, horizon).for_solvers()
    if policy is not None:
        periods = periods.following(checks, policy)
        if temperature is not None and not periods.is_linear:
            refuse("Evaluation with a temperature")
    horizon, dtype = periods.horizon, periods.dtype
    size = periods.num_states * (1 + (1 if temperature is None else periods.num_actions))
    check_memory(f"a horizon of {horizon:,}", _COPIES * horizon * size * dtype.itemsize)
    discount = Discount.of(checks, gamma, dtype)
    rule = check_rule(checks, temperature, dtype)
    is_forbidden = None
    if final is not None:
        final = check_values(checks, "final_value", final, periods)
        if periods.is_linear and (is_traced(final) or (final == -np.inf).any()):
            is_forbidden = final == -np.inf
    problem = _Problem(periods, discount, rule, checks.valid)
    solution, values, valid, is_unproven = _plan(problem, final, is_forbidden)
    periods.explain(models, valid)

    inputs = problem, values, solution.policy, is_unproven, _Verdict.of(solution)
    inputs = lax.stop_gradient(inputs) if is_traced(inputs) else inputs
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs[-1])
    verdict = on_demand.call(_judge, inputs, like, periods.num_states * dtype.itemsize)
    shown = solution.policy if policy is None else on_device(_as_given(periods))
    return report(dataclasses.replace(solution, policy=shown, **verdict._asdict()))


def _as_given(periods: Periods) -> Any:
    policies: Any = periods.policies
    given = policies[0] if periods.is_checked or len(policies) != periods.horizon else policies
    return given.copy()  # Or JAX could adopt the caller's own array.


class _Problem(NamedTuple):
    periods: Periods
    discount: Discount
    rule: ActionRule
    valid: Array

    def bellman(self, t: Array) -> Bellman:
        """Period t's equation. Under a given policy its model has one action."""
        mdp, policy, valid = self.periods.at(t)
        mdp = mdp.for_solvers()
        if policy is None:
            return Bellman(mdp, self.discount, self.rule, valid)
        # Picking a policy's lists reads those of all actions, which pays only over many sweeps.
        is_listed = isinstance(mdp, SparseMDP) and mdp.num_actions <= UNROLL
        chain = Chain(mdp, policy) if is_listed else follow(mdp, policy)
        if not isinstance(self.rule, Maximum):  # The policy's entropy is part of its reward.
            bonus = self.rule.bonus(self.rule.conform(policy, mdp), mdp.terminal)
            error = chain.reward_error + self.rule.rounding(mdp.num_actions)
            chain = rewarded(chain, (chain.rewards[0] + bonus)[None], error, valid)
        return Bellman(chain, self.discount, Maximum(), valid)


class _Value(NamedTuple):
    """A value with its `-inf` kept apart, where it spoils no mean and hides no overflow."""

    finite: Array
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


class _Verdict(NamedTuple):
    status: Array
    converged: Array
    error_bound: Array

    @classmethod
    def of(cls, solution: Solution) -> "_Verdict":
        return cls(solution.status, solution.converged, solution.error_bound)

    @classmethod
    def given(cls, holds: Array, bound: Array) -> "_Verdict":
        holds &= bound < jnp.inf
        status = jnp.where(holds, Status.CONVERGED, Status.PRECISION_LIMIT)
        return cls(status.astype(jnp.int32), holds, bound)


def _least_reward(value: Array, steps: Array) -> Array:
    """A lower bound on the largest reward, bonus or final value, that takes no pass over them."""
    return abs(value) / (2 * steps + 1)


@jax.custom_jvp
def _moving_with(value: Array, other: Array) -> Array:
    """`value`, with the derivative of `other`, which is computed for derivatives alone."""
    return value


_moving_with.defjvp(lambda primals, tangents: (_moving_with(*primals), tangents[1]))


def _decide(bellman: Bellman, later: _Value, steps: Array) -> tuple[_Value, Array]:
    """One period's value and policy. It passes over the action values once for each."""
    q, is_lost = bellman.q(later.finite), None
    if later.is_lost is not None:
        safe = jnp.where(later.barred(bellman), -jnp.inf, q)
        is_lost = top(safe) == -jnp.inf
        q = jnp.where(is_lost[None] & bellman.mdp.available, 0, safe)
    frozen, fixed, ahead = lax.stop_gradient((bellman, q, later.finite))
    highest, least = abs(top(fixed)), _least_reward(ahead, steps)
    most = NEGLIGIBLE * Tolerance(None, least).allowed(highest, least) / steps
    margin = jnp.minimum(ties.own_margin(highest + abs(ahead)), most)
    policy = bellman.rule.greedy(q, near_best(fixed, margin))
    # At a tie the derivative is that of the chosen action.
    value = _moving_with(frozen.best(fixed), bellman.rule.earned(q, policy, bellman.mdp.terminal))
    return _Value(_Value(value, is_lost).filled(value, 0), is_lost), policy


@compiled
def _plan(
    problem: _Problem, final: Array | None, is_forbidden: Array | None
) -> tuple[Solution, _Value, Array, Array]:
    """The solution, its values, the valid periods, and whether rounding leaves it unproven."""
    periods, complement = problem.periods, lax.stop_gradient(problem.discount.complement)
    horizon, steps = periods.horizon, jnp.minimum(periods.horizon, 1 / complement)
    last = _Value(jnp.zeros(periods.num_states, periods.dtype), None)
    if final is not None:
        terminal = periods.model(max(horizon - 1, 0)).terminal
        last = _Value(final, None if is_forbidden is None else is_forbidden & ~terminal)
        last = last._replace(finite=jnp.where(terminal, 0, last.filled(final, 0)))

    def period(later: _Value, t: Array) -> tuple[_Value, Any]:
        bellman = problem.bellman(t)
        value, policy = _decide(bellman, later, steps)
        mdp, rule = lax.stop_gradient((bellman.mdp, bellman.rule))
        noise = mdp.relative_error, mdp.reward_error + rule.rounding(mdp.num_actions)
        return value, (value, policy.T, bellman.active, noise)

    _, (values, policies, valid, noise) = lax.scan(
        jax.checkpoint(period, prevent_cse=False), last, periods.times, reverse=True
    )
    values = jax.tree.map(lambda x, end: jnp.concatenate([x, end[None]]), values, last)
    fixed = lax.stop_gradient(values.finite)
    scale = norm(fixed)
    relative, absolute = (x.max(initial=0).astype(scale.dtype) for x in noise)
    # `Bounds.noise` counts no reward as more than twice the size of the values.
    bounds = Bounds(steps, jnp.bool_(True), 2 * scale, 0 * scale, relative, absolute)
    bound = round_up(bounds.noise(scale) * steps)
    tolerance = Tolerance(None, _least_reward(scale, steps))
    holds = POLICY_LOSS * bound <= tolerance.allowed(0 * scale, scale)
    solution = Solution(
        value=values.filled(values.finite, -jnp.inf),
        policy=policies,
        **_Verdict.given(holds, bound)._asdict(),
        residual=norm(fixed[0] - fixed[min(1, horizon)]),
        iterations=jnp.int32(horizon),
        sweeps=jnp.int32(horizon),
    )
    is_valid = problem.valid & valid.all()
    is_unproven = is_valid & ~holds & (scale < jnp.inf)
    return fail(solution, ~is_valid, Status.INVALID_INPUT), values, valid, is_unproven


def _judge(
    todo: on_demand.Branches,
    problem: _Problem,
    values: _Value,
    policies: Array,
    is_unproven: Array,
    verdict: _Verdict,
) -> _Verdict:
    stage = on_demand.Rarity(int(not is_single(values.finite)))
    return todo.when(stage, is_unproven, lambda: _certify(problem, values, policies), verdict)


def _gaps(bellman: Bellman, value: Array, later: Array) -> Array:
    """Bounds on `q(later) - value`, each by the way of summing it that rounds less."""
    mdp, by_steps = bellman.mdp, statewise.gaps_by_steps(bellman, value, later)
    if not mdp.is_linear:
        return by_steps
    gap = bellman.q(later) - value[None]
    size = jnp.where(mdp.available, abs(mdp.rewards), 0) + mdp.expect(abs(later)) + abs(value)[None]
    rounding = mdp.relative_error * size + bellman.rounding(jnp.zeros_like(value))
    return jnp.stack(
        [jnp.maximum(by_steps[0], gap - rounding), jnp.minimum(by_steps[1], gap + rounding)]
    )


@compiled
def _certify(problem: _Problem, values: _Value, policies: Array) -> _Verdict:
    """Carry each state's own error back from the last decision."""
    times, largest, last = problem.periods.times, norm(values.finite), abs(values.finite[-1])
    sizes = lax.map(lambda t: Bounds.of(problem.bellman(t)).reward_size, times)
    tolerance = Tolerance(None, jnp.maximum(sizes.max(initial=0), peak(last)))

    def back_up(later: statewise.Errors, period: Any) -> tuple[statewise.Errors, Any]:
        t, value, next_value, policy = period
        bellman = problem.bellman(t)
        gaps = _gaps(bellman, value.finite, next_value.finite)
        if value.is_lost is not None:
            gaps = jnp.where(next_value.barred(bellman)[None], -jnp.inf, gaps)
        errors = statewise.back_up_errors(
            bellman, value.finite, policy.T, gaps, next_value.finite, later
        )
        errors = statewise.Errors(*(value.filled(x, 0) for x in errors))
        holds = jnp.less_equal(*errors.beside(tolerance, largest)).all()
        return errors, (holds, peak(errors.bound))

    now, ahead = (jax.tree.map(f, values) for f in (lambda x: x[:-1], lambda x: x[1:]))
    final = statewise.Errors(0 * last, 0 * last, last)
    _, (holds, bounds) = lax.scan(back_up, final, (times, now, ahead, policies), reverse=True)
    return _Verdict.given(holds.all(), bounds.max(initial=0))
