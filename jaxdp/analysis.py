"""What can be read off a value. All of it is differentiable and works under `vmap`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.builders.arguments import check_model
from jaxdp.certificate import ties
from jaxdp.core.checks import Checks, Input, as_array, check_shape
from jaxdp.core.discount import Discount
from jaxdp.core.reductions import top
from jaxdp.core.solution import Solution
from jaxdp.episodes import graph
from jaxdp.models import capabilities
from jaxdp.solvers.arguments import check_values
from jaxdp.solvers.periods import Models, Periods
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import LogSumExp, Maximum, Mean
from jaxdp.unstable.compiling import compiled


def q_values(mdp: Models, value: Input, gamma: Input) -> Array:
    """`Q[s, a] = r(s, a) + gamma E[value(s')]`, `[S, A]`, and `-inf` where unavailable.

    A plan's value `[H + 1, S]` gives `[H, S, A]`, and its model may be a function of the period.
    Terminal states count as 0 whatever `value` holds there. A lane with bad traced input is NaN.

    >>> grid = jaxdp.envs.gridworld(4, 4)
    >>> jaxdp.q_values(grid, jaxdp.solve(grid, 1.0).value, 1.0)[0].tolist()
    [-7.0, -6.0, -7.0, -6.0]
    >>> jaxdp.q_values(grid, jaxdp.backward_induction(grid, 3).value, 1.0).shape
    (3, 16, 4)
    """
    checks = Checks()
    models, value = check_models(mdp, "value", value)
    check_values(checks, "value", value, models, may_be_plan=True)
    gamma = checks.fraction("gamma", gamma, models.dtype)
    return _read(_q_values, mdp, models, value, gamma, checks.valid)


def check_models(mdp: Models, name: str, value: Input) -> tuple[MDP | Periods, Input]:
    """The model that a value `[S]` belongs to, or the periods of a plan's value `[H + 1, S]`."""
    value = as_array(name, value)
    if value.ndim == 2 and len(value):
        models = Periods.of(mdp, len(value) - 1).for_solvers()
    else:
        check_model(mdp)
        models = capabilities.for_solvers(mdp)  # type: ignore[arg-type]
    check_shape(name, value, {"[S]": (models.num_states,), "[H + 1, S]": (None, models.num_states)})
    return models, as_array(name, value, models.dtype)


def _read(read: Callable[..., Array], mdp: Models, models: MDP | Periods, *inputs: Any) -> Array:
    """`read(mdp, value, is_end, *others)` for a model, or for each period of a plan."""
    table, valid = _read_tables(models, *inputs, read=read)
    if isinstance(models, Periods):
        models.explain(mdp, valid)
    return table


@compiled
def _read_tables(
    models: MDP | Periods, value: Array, *others: Any, read: Callable[..., Array]
) -> tuple[Array, Array]:
    if not isinstance(models, Periods):
        return read(models, value, models.terminal, *others), models.valid

    def read_period(period: tuple[Array, Array]) -> tuple[Array, Array]:
        t, later = period
        mdp = models.model(t)
        # Whether the next state is terminal is for the next period's model to say.
        is_end = models.model(jnp.minimum(t + 1, models.horizon - 1)).terminal
        return read(mdp, later, is_end, *others), mdp.valid

    return lax.map(read_period, (models.times, value[1:]))


def _split(mdp: MDP, value: Array, is_end: Array, gamma: Array) -> tuple[Array, Array]:
    """The finite part of a value, and the actions that risk a state worth `-inf`."""
    is_lost = (value == -jnp.inf) & ~is_end
    finite = jnp.where(is_lost | is_end, 0, value)
    risky = graph.leads_to(mdp.next_state_rule.linearise(mdp, finite, gamma), is_lost)
    return finite, risky & (gamma > 0)


def _q_values(mdp: MDP, value: Array, is_end: Array, gamma: Array, valid: Array) -> Array:
    finite, risky = _split(mdp, value, is_end, gamma)
    return jnp.where(valid & mdp.valid, jnp.where(risky, -jnp.inf, mdp.q(finite, gamma)), jnp.nan).T


def worst_case(mdp: MDP, value: Input, gamma: Input) -> MDP:
    """The ordinary model that nature makes of a robust or interval one, given these values.

    For an optimistic model it is the best case. At the value that a solver returned, the solver's
    policy earns that value in it. A risk-sensitive model gives its tilted probabilities, with the
    price of the tilt in the rewards. Any other model is returned as it is.

    >>> coin = jaxdp.robust_mdp(jaxdp.dense_mdp([[[0.5, 0.5]], [[0.5, 0.5]]], [0.0, 1.0]), 0.2)
    >>> worst = jaxdp.worst_case(coin, jaxdp.solve(coin, 0.5).value, 0.5)
    >>> jaxdp.to_dense(worst)[0][0, 0].tolist()
    [0.6, 0.4]
    """
    checks = check_model(mdp)
    value = check_values(checks, "value", value, mdp)
    gamma = checks.fraction("gamma", gamma, mdp.dtype)
    is_ordinary = isinstance(mdp.next_state_rule, Mean)
    return mdp if is_ordinary else _worst_case(mdp, value, gamma, checks.valid)


@compiled
def _worst_case(mdp: MDP, value: Array, gamma: Array, valid: Array) -> MDP:
    fixed: Any = mdp.next_state_rule.linearise(mdp, jnp.where(mdp.terminal, 0, value), gamma)
    errors = {"reward_error": mdp.reward_error, "row_errors": None}
    return dataclasses.replace(fixed, **errors, valid=mdp.valid & valid)


def log_policy(mdp: Models, value: Input, gamma: Input, temperature: Input) -> Array:
    """The logarithm of the soft policy, `log softmax(Q / temperature)`, `[S, A]`.

    It stays finite for an available action whose probability would underflow to 0, and is `-inf`
    throughout a state that is worth `-inf`. A plan's value gives `[H, S, A]`, as in `q_values`.

    >>> grid = jaxdp.envs.gridworld(4, 4)
    >>> soft = jaxdp.solve(grid, 0.9, temperature=1e-4)
    >>> round(float(jaxdp.log_policy(grid, soft.value, 0.9, 1e-4)[14, 0]))
    -17099
    """
    checks, q = Checks(), q_values(mdp, value, gamma)
    return _log_policy(q, checks.positive("temperature", temperature, q.dtype), checks.valid)


@compiled
def _log_policy(q: Array, temperature: Array, valid: Array) -> Array:
    is_lost = (top(q.T) == -jnp.inf)[None]
    logs = LogSumExp(temperature).log_policy(jnp.where(is_lost, 0, q.T))
    return jnp.where(valid & ~jnp.isnan(q), jnp.where(is_lost, -jnp.inf, logs).T, jnp.nan)


def optimal_actions(mdp: Models, solution: Solution, gamma: Input) -> Array:
    """Boolean `[S, A]`: every action that the solution's error bound cannot rule out as optimal.

    At gamma 1 this includes ties that stall, so not every policy made of these actions earns the
    value. `solution.policy` does. A plan gives `[H, S, A]`, as in `q_values`.

    >>> grid = jaxdp.envs.gridworld(4, 4, slip=0.1)
    >>> jaxdp.optimal_actions(grid, jaxdp.solve(grid, 0.9), 0.9)[0].tolist()
    [False, True, False, True]
    """
    if not isinstance(solution, Solution):
        raise ValueError(f"solution must be a solver's Solution, found {type(solution).__name__}")
    checks = Checks()
    models, value = check_models(mdp, "solution.value", solution.value)
    discount = Discount.of(checks, gamma, models.dtype)
    return _read(_optimal_actions, mdp, models, value, discount, solution.error_bound, checks.valid)


def _optimal_actions(
    mdp: MDP, value: Array, is_end: Array, discount: Discount, bound: Array, valid: Array
) -> Array:
    bellman = Bellman(mdp, discount, Maximum(), valid)
    finite, risky = _split(mdp, value, is_end, discount.gamma)
    advantages = jnp.where(risky, -jnp.inf, bellman.advantages(finite))
    tied = ties.tied(advantages, bellman.rounding(finite), 2 * discount.gamma * bound)
    unknown = ~valid | ~(bound < jnp.inf) | (top(advantages) == -jnp.inf)
    return (mdp.available & (tied | unknown[None])).T
