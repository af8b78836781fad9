"""The finite horizon."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.bellman.equation import Bellman
from jaxdp.certificate import statewise, ties
from jaxdp.certificate.bounds import Bounds, rounded_up
from jaxdp.certificate.stop import NEGLIGIBLE, POLICY_LOSS, Tolerance
from jaxdp.core import stages
from jaxdp.core.checks import Input, check_count, check_memory, is_traced
from jaxdp.core.discount import Discount
from jaxdp.core.reductions import is_single, near_best, norm, peak, roundoff, top
from jaxdp.core.solution import Solution, Status, fail
from jaxdp.models.base import MDP
from jaxdp.solvers.arguments import check_model, check_rule, check_values, report

_COPIES = 2
"""The values are stacked by the loop, and then joined to the final value."""


def backward_induction(
    mdp: MDP,
    horizon: int,
    gamma: Input = 1.0,
    *,
    final_value: Input = None,
    temperature: Input = None,
) -> Solution:
    """Plan a fixed number of decisions: `V[t] = max_a r + gamma E[V[t + 1]]`, from the last back.

    The only error is rounding, which `error_bound` covers.

    Args:
        mdp: the model. It needs no end, even at gamma 1.
        horizon: the number of decisions.
        gamma: the discount, in [0, 1].
        final_value: `[S]`, paid in the state reached after the last decision; by default 0.
        temperature: the weight of the policy's entropy.

    Returns:
        A solution with `value[horizon + 1, S]` and `policy[horizon, S]`, or `[horizon, S, A]` with
        a temperature. Index 0 is the first decision.

    >>> plan = jaxdp.backward_induction(jaxdp.envs.gridworld(4, 4), horizon=3)
    >>> plan.value[:, 0].tolist()
    [-3.0, -2.0, -1.0, 0.0]
    """
    checks = check_model(mdp)
    horizon = check_count("horizon", horizon, least=0)
    size = mdp.num_states * (1 + (1 if temperature is None else mdp.num_actions))
    check_memory(f"a horizon of {horizon:,}", _COPIES * horizon * size * mdp.dtype.itemsize)
    discount = Discount.of(checks, gamma, mdp.dtype)
    rule = check_rule(checks, temperature, mdp.dtype)
    if final_value is not None:
        final_value = check_values(checks, "final_value", final_value, mdp, finite=True)
    bellman = Bellman(mdp.for_solvers(), discount, rule, checks.valid)
    solution, is_unproven = _plan(bellman, final_value, horizon)

    inputs = bellman, solution.value, solution.policy, is_unproven, _Verdict.of(solution)
    inputs = lax.stop_gradient(inputs) if is_traced(inputs) else inputs
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs[-1])
    verdict = stages.call(_judge, inputs, like, mdp.num_states * mdp.dtype.itemsize)
    return report(dataclasses.replace(solution, **verdict._asdict()), mdp)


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


def _tolerance(bounds: Bounds, final: Array) -> Tolerance:
    return Tolerance(None, jnp.maximum(bounds.reward_size, norm(final)))


@functools.partial(jax.jit, static_argnames="horizon")
def _plan(bellman: Bellman, final: Array | None, horizon: int) -> tuple[Solution, Array]:
    """The solution, and whether the worst that rounding can do leaves it unproven."""
    mdp, frozen = bellman.mdp, lax.stop_gradient(bellman)
    last = jnp.zeros_like(mdp.start) if final is None else jnp.where(mdp.terminal, 0, final)
    bounds = Bounds.of(frozen)
    tolerance = _tolerance(bounds, lax.stop_gradient(last))
    steps = jnp.minimum(horizon, 1 / bounds.complement)
    reward_margin = ties.own_margin(frozen.mdp.reward_range()[1])

    @jax.checkpoint
    def decide(later: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        q = bellman.q(later)
        fixed = lax.stop_gradient(q)
        most = NEGLIGIBLE * tolerance.allowed(abs(top(fixed)), tolerance.reward_size) / steps
        margin = jnp.minimum(ties.own_margin(top(fixed)) + reward_margin, most)
        policy = bellman.rule.greedy(q, near_best(fixed, margin))
        # At a tie the derivative is that of the chosen action.
        moving = bellman.rule.earned(q, policy, mdp.terminal)
        value = frozen.best(fixed) + (moving - lax.stop_gradient(moving))
        return value, (value, policy.T)

    _, (values, policies) = lax.scan(decide, last, length=horizon, reverse=True)
    values = jnp.concatenate([values, last[None]])
    fixed = lax.stop_gradient(values)
    scale = norm(fixed)
    bound = rounded_up(bounds.noise(scale) * steps)
    holds = POLICY_LOSS * bound <= tolerance.allowed(0 * scale, scale)
    solution = Solution(
        value=values,
        policy=policies,
        **_Verdict.given(holds, bound)._asdict(),
        residual=norm(fixed[0] - fixed[min(1, horizon)]),
        iterations=jnp.int32(horizon),
        sweeps=jnp.int32(horizon),
    )
    valid = bellman.active & mdp.valid
    return fail(solution, ~valid, Status.INVALID_INPUT), valid & ~holds & (scale < jnp.inf)


def _judge(
    todo: stages.Stages,
    bellman: Bellman,
    values: Array,
    policies: Array,
    is_unproven: Array,
    verdict: _Verdict,
) -> _Verdict:
    stage = stages.NONE if is_single(values) else stages.ALL
    return todo.when(stage, is_unproven, lambda: _certify(bellman, values, policies), verdict)


def _gaps(bellman: Bellman, value: Array, later: Array) -> Array:
    """Bounds on `q(later) - value`, each by the way of summing it that rounds less."""
    mdp, unit, step = bellman.mdp, roundoff(value), (later - value)[None]
    by_steps = step + bellman.advantages(later)
    by_means = bellman.q(later) - value[None]
    size = jnp.where(mdp.available, abs(mdp.rewards), 0) + mdp.expect(abs(later)) + abs(value)[None]
    means_rounding = mdp.relative_error * size + bellman.rounding(jnp.zeros_like(value))
    steps_rounding = bellman.rounding(later) + 4 * unit * abs(step)
    rounding = jnp.minimum(steps_rounding, means_rounding)
    gap = jnp.where(steps_rounding <= means_rounding, by_steps, by_means)
    return jnp.stack([gap - rounding, gap + rounding])


@jax.jit
def _certify(bellman: Bellman, values: Array, policies: Array) -> _Verdict:
    """Carry each state's own error back from the last decision."""
    tolerance, largest = _tolerance(Bounds.of(bellman), values[-1]), norm(values)

    def back_up(
        later: statewise.Errors, period: tuple[Array, Array, Array]
    ) -> tuple[statewise.Errors, tuple[Array, Array]]:
        value, next_value, policy = period
        gaps = _gaps(bellman, value, next_value)
        errors = statewise.backed_up(bellman, value, policy.T, gaps, later)
        return errors, (
            jnp.less_equal(*errors.beside(tolerance, largest)).all(),
            peak(errors.bound),
        )

    zero = np.zeros(values.shape[1], values.dtype)
    final, periods = (
        statewise.Errors(zero, zero, abs(values[-1])),
        (values[:-1], values[1:], policies),
    )
    _, (holds, bounds) = lax.scan(back_up, final, periods, reverse=True)
    return _Verdict.given(holds.all(), bounds.max(initial=0))
