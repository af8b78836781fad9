"""Measuring a learner against the exact answer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.analysis import check_models, optimal_actions, q_values
from jaxdp.core.checks import Checks, Input, as_array, check_shape
from jaxdp.core.reductions import norm
from jaxdp.core.solution import Solution
from jaxdp.models.barred import without_choice
from jaxdp.solvers.arguments import check_values
from jaxdp.solvers.backward_induction import backward_induction
from jaxdp.solvers.evaluation import evaluate_policy
from jaxdp.solvers.optimal import solve
from jaxdp.solvers.periods import Models, Periods
from jaxdp.textbook.model import MDP
from jaxdp.unstable.compiling import compiled


def regret(
    mdp: Models,
    policy: Input,
    gamma: Input,
    *,
    horizon: int | None = None,
    final_value: Input = None,
    temperature: Input = None,
) -> Array:
    """What a policy loses in each state: the optimal value less its own, `[S]`.

    It is 0 where even the best policy is worth `-inf`, and NaN if either value did not converge.
    With a `horizon` it is the loss from the first decision on, and with a `temperature` the gap to
    the soft optimum. These arguments are those of `evaluate_policy`.

    >>> grid = jaxdp.envs.gridworld(2, 2)
    >>> jaxdp.regret(grid, [1, 2, 3, 0], 1.0).tolist()
    [0.0, 2.0, 0.0, 0.0]
    """
    shared = {
        "final_value": final_value,
        "temperature": temperature,
        "all_periods": horizon is None,
    }
    own = evaluate_policy(mdp, policy, gamma, horizon=horizon, **shared)
    if horizon is not None:
        return _shortfall(backward_induction(mdp, horizon, gamma, **shared), own)
    assert not callable(mdp)
    return _shortfall(solve(mdp, gamma, temperature=temperature), own)


@compiled
def _shortfall(best: Solution, own: Solution) -> Array:
    """`regret`, from the two solutions."""
    loss = jnp.where(best.value == -jnp.inf, 0, best.value - own.value)
    loss -= lax.stop_gradient(jnp.minimum(loss, 0))
    return jnp.where(best.converged & own.converged, loss, jnp.nan)


class Comparison(NamedTuple):
    """How far a learner is from the truth. Terminal states and unavailable actions do not count."""

    value_error: Array | None
    """`max|V - V*|`, if values or a Q table were given."""
    q_error: Array | None
    """`max|Q - Q*|`, if a Q table was given."""
    regret: Array
    """`[S]`, what the learner's policy loses; in a plan, from the first decision on."""
    mistakes: Array
    """`[S]`, the states in which that policy may take an action that is surely not optimal. In a
    plan it is `[H, S]`."""


def compare(
    mdp: Models,
    solution: Solution,
    gamma: Input,
    *,
    value: Input = None,
    q: Input = None,
    policy: Input = None,
) -> Comparison:
    """The error and regret of a learner's values `[S]`, Q table `[S, A]` or policy.

    Without a policy, the one that is greedy for the Q table or the values is judged. If the
    solution is a plan, the learner's are `[H + 1, S]` and `[H, S, A]`, and the model may be a
    function of the period.

    >>> grid = jaxdp.envs.gridworld(2, 2)
    >>> found = jaxdp.compare(grid, jaxdp.solve(grid, 1.0), 1.0, value=[-2.5, -1.0, -1.0, 0.0])
    >>> float(found.value_error), found.regret.tolist()
    (0.5, [0.0, 0.0, 0.0, 0.0])
    """
    if value is None and q is None and policy is None:
        raise ValueError("pass the learner's value, q or policy")
    checks, is_optimal = Checks(), optimal_actions(mdp, solution, gamma)
    models, exact = check_models(mdp, "solution.value", solution.value)
    is_plan, (terminal, available) = isinstance(models, Periods), _choices(models)
    decided = slice(-1 if is_plan else None)  # A plan's last value follows no decision.
    value_error = q_error = None
    if q is not None:
        q = as_array("q", q, models.dtype)
        check_shape("q", q, {"[H, S, A]" if is_plan else "[S, A]": available.shape})
        q = jnp.where(available, q, -jnp.inf)
        q_error = _error(q, q_values(mdp, exact, gamma), terminal[..., None])
    if value is not None:
        value = check_values(checks, "value", value, models, may_be_plan=is_plan)
        check_shape("value", value, {"[H + 1, S]" if is_plan else "[S]": exact.shape})
    if value is not None or q is not None:
        value_error = _error(
            q.max(-1) if value is None else value[decided], exact[decided], terminal
        )
    if policy is None:
        table = q_values(mdp, value, gamma) if q is None else q
        policy = jnp.where(
            table.max(-1) == -jnp.inf,
            solution.policy,
            jax.lax.argmax(table, table.ndim - 1, jnp.int32),
        )
    finite: Any = {"horizon": len(exact) - 1, "final_value": exact[-1]} if is_plan else {}
    own = evaluate_policy(mdp, policy, gamma, **finite)
    is_random = jnp.issubdtype(own.policy.dtype, jnp.floating)
    taken = (
        own.policy > 0 if is_random else jax.nn.one_hot(own.policy, models.num_actions, dtype=bool)
    )
    mistakes = (jnp.broadcast_to(taken, is_optimal.shape) & ~is_optimal).any(-1) & ~terminal
    loss = _shortfall(solution, own)
    return Comparison(value_error, q_error, loss[0] if is_plan else loss, mistakes)


@compiled
def _choices(models: MDP | Periods) -> tuple[Array, Array]:
    """The terminal states `[S]` and the available actions `[S, A]`, in a plan for each period."""
    if isinstance(models, Periods):
        return lax.map(lambda t: _choices(models.model(t)), models.times)
    return without_choice(models), models.available.T


def _error(learned: Array, exact: Array, ignored: Array) -> Array:
    return norm(jnp.where(ignored | (exact == -jnp.inf), 0, learned - exact))
