"""The finite horizon."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.bellman.soft import operator_for
from jaxdp.core.checks import Input, check_count
from jaxdp.core.reductions import first, norm, pick, roundoff
from jaxdp.core.solution import Solution, Status
from jaxdp.models.base import MDP
from jaxdp.solvers.arguments import check_model, check_values, report
from jaxdp.solvers.finish import fail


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
    gamma = checks.fraction("gamma", gamma, mdp.dtype)
    if temperature is not None:
        temperature = checks.positive("temperature", temperature, mdp.dtype)
    if final_value is not None:
        final_value = check_values(checks, "final_value", final_value, mdp, finite=True)
    return report(_solve(mdp, gamma, final_value, temperature, checks.valid, horizon), mdp)


@functools.partial(jax.jit, static_argnames="horizon")
def _solve(
    mdp: MDP,
    gamma: Array,
    final: Array | None,
    temperature: Array | None,
    valid: Array,
    horizon: int,
) -> Solution:
    bellman = operator_for(mdp, gamma, temperature)
    frozen = operator_for(*lax.stop_gradient((mdp, gamma, temperature)))
    unit = roundoff(gamma)

    @jax.checkpoint
    def decide(later: Array, _: None) -> tuple[Array, tuple[Array, Array, Array]]:
        fixed = lax.stop_gradient(later)
        advantages, rounding = frozen.advantages(fixed), frozen.rounding(fixed)
        change = frozen.best(advantages, mdp.terminal)
        value = frozen.pin(fixed + change)
        high = frozen.best(advantages + rounding, mdp.terminal)
        low = frozen.best(advantages - rounding, mdp.terminal)
        error = norm(high - change) + norm(change - low) + unit * (4 * norm(change) + norm(value))
        # The value comes from the accurate form above, and its derivative from the chosen action.
        q = bellman.q(later)
        if bellman.is_soft:
            policy, moving = bellman.greedy(q), bellman.best(q, mdp.terminal)
        else:
            policy = first(frozen.ties(advantages, rounding, 4 * unit * norm(fixed)))
            moving = pick(q, policy)
        value += bellman.pin(moving - lax.stop_gradient(moving))
        return value, (*bellman.publish(value, policy), error)

    last = bellman.pin(jnp.zeros_like(mdp.start) if final is None else final)
    _, (values, policies, errors) = lax.scan(decide, last, length=horizon, reverse=True)
    values = jnp.concatenate([values, last[None]])

    def accrue(later: Array, error: Array) -> tuple[Array, Array]:
        bound = (error + frozen.gamma * later) * (1 + 4 * unit)
        return bound, bound

    bound = lax.scan(accrue, jnp.zeros_like(frozen.gamma), errors, reverse=True)[1].max(initial=0)
    fixed = lax.stop_gradient(values)
    is_finite = jnp.isfinite(fixed).all()
    converged = is_finite & (bound <= frozen.bounds().acceptable(None, norm(fixed)))
    solution = Solution(
        value=values,
        policy=policies,
        status=jnp.where(converged, Status.CONVERGED, Status.PRECISION_LIMIT).astype(jnp.int32),
        converged=converged,
        error_bound=jnp.where(is_finite, bound, jnp.inf),
        residual=norm(fixed[0] - fixed[min(1, horizon)]),
        iterations=jnp.int32(horizon),
        sweeps=jnp.int32(horizon),
    )
    return fail(solution, ~(valid & mdp.valid), Status.INVALID_INPUT)
