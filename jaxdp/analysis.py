"""What can be read off a value or a policy. All of it is differentiable and works under `vmap`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp import linear
from jaxdp.builders.arguments import check_model
from jaxdp.certificate import ties
from jaxdp.core.checks import Checks, Input, check_memory, check_shape, is_traced
from jaxdp.core.discount import Discount
from jaxdp.core.reductions import one_hot, top
from jaxdp.core.solution import Solution, Status
from jaxdp.episodes import graph
from jaxdp.models.robust import refuse
from jaxdp.solvers import implicit
from jaxdp.solvers.arguments import check_policy, check_start, check_values
from jaxdp.solvers.backward_induction import backward_induction
from jaxdp.solvers.evaluation import evaluate_policy
from jaxdp.solvers.harness import warn
from jaxdp.solvers.optimal import solve
from jaxdp.solvers.periods import Models, Periods
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.chain import follow
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import LogSumExp, Maximum
from jaxdp.unstable.compiling import compiled


def q_values(mdp: MDP, value: Input, gamma: Input) -> Array:
    """`Q[s, a] = r(s, a) + gamma E[value(s')]`, `[S, A]`, and `-inf` where unavailable.

    Terminal states count as 0 whatever `value` holds there. A lane with bad traced input is NaN.

    >>> grid = jaxdp.envs.gridworld(4, 4)
    >>> jaxdp.q_values(grid, jaxdp.solve(grid, 1.0).value, 1.0)[0].tolist()
    [-7.0, -6.0, -7.0, -6.0]
    """
    checks = check_model(mdp)
    value = check_values(checks, "value", value, mdp)
    gamma = checks.fraction("gamma", gamma, mdp.dtype)
    return _q_values(mdp.for_solvers(), value, gamma, checks.valid)


def _split(mdp: MDP, value: Array, gamma: Array) -> tuple[Array, Array]:
    """The finite part of a value, and the actions that risk a state worth `-inf`."""
    lost = (value == -jnp.inf) & ~mdp.terminal
    risky = graph.leads_to(mdp, lost) & (gamma > 0) if mdp.is_linear else jnp.bool_(False)
    return jnp.where(lost | mdp.terminal, 0, value), risky


@compiled
def _q_values(mdp: MDP, value: Array, gamma: Array, valid: Array) -> Array:
    finite, risky = _split(mdp, value, gamma)
    return jnp.where(valid & mdp.valid, jnp.where(risky, -jnp.inf, mdp.q(finite, gamma)), jnp.nan).T


def worst_case(mdp: MDP, value: Input, gamma: Input) -> MDP:
    """The ordinary model that nature makes of a robust or interval one, given these values.

    For an optimistic model it is the best case. At the value that a solver returned, the solver's
    policy earns that value in it. Any other model is returned as it is.

    >>> coin = jaxdp.robust_mdp(jaxdp.dense_mdp([[[0.5, 0.5]], [[0.5, 0.5]]], [0.0, 1.0]), 0.2)
    >>> worst = jaxdp.worst_case(coin, jaxdp.solve(coin, 0.5).value, 0.5)
    >>> jaxdp.to_dense(worst)[0][0, 0].tolist()
    [0.6, 0.4]
    """
    checks = check_model(mdp)
    value = check_values(checks, "value", value, mdp)
    gamma = checks.fraction("gamma", gamma, mdp.dtype)
    return mdp if mdp.is_linear else _worst_case(mdp, value, gamma, checks.valid)


@compiled
def _worst_case(mdp: MDP, value: Array, gamma: Array, valid: Array) -> MDP:
    fixed: Any = mdp.at(jnp.where(mdp.terminal, 0, value), gamma)
    errors = {"reward_error": mdp.reward_error, "row_errors": None}
    return dataclasses.replace(fixed, **errors, valid=mdp.valid & valid)


def log_policy(mdp: MDP, value: Input, gamma: Input, temperature: Input) -> Array:
    """The logarithm of the soft policy, `log softmax(Q / temperature)`, `[S, A]`.

    It stays finite for an available action whose probability would underflow to 0.

    >>> grid = jaxdp.envs.gridworld(4, 4)
    >>> soft = jaxdp.solve(grid, 0.9, temperature=1e-4)
    >>> round(float(jaxdp.log_policy(grid, soft.value, 0.9, 1e-4)[14, 0]))
    -17099
    """
    checks = check_model(mdp)
    temperature = checks.positive("temperature", temperature, mdp.dtype)
    return _log_policy(q_values(mdp, value, gamma), temperature, checks.valid)


@compiled
def _log_policy(q: Array, temperature: Array, valid: Array) -> Array:
    return jnp.where(valid & ~jnp.isnan(q), LogSumExp(temperature).log_policy(q.T).T, jnp.nan)


def optimal_actions(mdp: MDP, solution: Solution, gamma: Input) -> Array:
    """Boolean `[S, A]`: every action that the solution's error bound cannot rule out as optimal.

    At gamma 1 this includes ties that stall, so not every policy made of these actions earns the
    value. `solution.policy` does.

    >>> grid = jaxdp.envs.gridworld(4, 4, slip=0.1)
    >>> jaxdp.optimal_actions(grid, jaxdp.solve(grid, 0.9), 0.9)[0].tolist()
    [False, True, False, True]
    """
    checks = check_model(mdp)
    if not isinstance(solution, Solution):
        raise ValueError(f"solution must be a solver's Solution, found {type(solution).__name__}")
    check_shape("solution.value", solution.value, {"[S]": (mdp.num_states,)})
    bellman = Bellman(
        mdp.for_solvers(), Discount.of(checks, gamma, mdp.dtype), Maximum(), checks.valid
    )
    return _optimal_actions(bellman, solution.value, solution.error_bound)


@compiled
def _optimal_actions(bellman: Bellman, value: Array, bound: Array) -> Array:
    mdp, gamma, valid = bellman.mdp, bellman.discount.gamma, bellman.active
    finite, risky = _split(mdp, value, gamma)
    advantages = jnp.where(risky, -jnp.inf, bellman.advantages(finite))
    tied = ties.tied(advantages, bellman.rounding(finite), 2 * gamma * bound)
    unknown = ~valid | ~(bound < jnp.inf) | (top(advantages) == -jnp.inf)
    return (mdp.available & (tied | unknown[None])).T


def occupancy(
    mdp: Models, policy: Input, gamma: Input, *, start: Input = None, horizon: int | None = None
) -> Array:
    """Expected discounted visits to each state and action, `[S, A]`, not normalised.

    Summed against the rewards it gives `start @ V`, so it is also that number's gradient with
    respect to them. It is 0 in terminal states. At gamma 1, where the policy can stay forever, it
    is `inf` for pairs with a reward and 0 for the others. A lane with bad traced input is NaN.

    Args:
        mdp: the model.
        policy: in any form that `evaluate_policy` takes.
        gamma: the discount, in [0, 1].
        start: a distribution `[S]` or one state; by default the model's.
        horizon: as in `evaluate_policy`. The result is then `[H, S, A]`, and row t is the chance
            of each pair in period t, times `gamma ** t`. Bad traced input in one period makes it
            NaN from there on.

    >>> grid = jaxdp.envs.gridworld(4, 4)
    >>> float(jaxdp.occupancy(grid, jaxdp.solve(grid, 1.0).policy, 1.0).sum())
    6.0
    """
    if horizon is not None:
        return _occupancy_by_period(mdp, policy, gamma, start, horizon)
    checks = check_model(mdp)
    assert not callable(mdp)
    if not mdp.is_linear:
        refuse("occupancy")
    policy = check_policy(checks, "policy", policy, mdp)
    discount = Discount.of(checks, gamma, mdp.dtype)
    start = check_start(checks, start, mdp)
    episodic = is_traced(discount) or bool(discount.is_near_one)
    counts = _occupancy(
        Bellman(mdp.for_solvers(), discount, Maximum(), checks.valid),
        policy,
        start,
        episodic=episodic,
    )
    if not is_traced(counts) and np.isnan(counts).any():
        remedy = Status.PRECISION_LIMIT.remedy(mdp.dtype).replace(
            "a larger tol", "shorter episodes"
        )
        warn(f"The occupancy is NaN, as its linear solve failed. {remedy}")
    return counts


@compiled
def _occupancy(bellman: Bellman, policy: Array, start: Array, *, episodic: bool) -> Array:
    mdp, valid, system = bellman.mdp, bellman.active & bellman.mdp.valid, bellman.system(policy)
    resting = implicit.resting(system, valid) if episodic else jnp.zeros_like(mdp.terminal)
    pinned = mdp.terminal | resting
    steps = None if episodic else bellman.horizon
    visits = implicit.solve_linear(
        system.stopped(pinned), start, valid, transpose=True, steps=steps
    )
    visits -= lax.stop_gradient(jnp.minimum(visits, 0))  # Rounding must not make a count negative.
    weights = _weights(policy, mdp)
    counts = jnp.where(pinned, 0, visits)[None] * weights
    if episodic:
        entered = graph.may_follow(lax.stop_gradient(system.chain), start > 0, resting.any())
        forever = (resting & entered)[None] & (weights > 0) & (mdp.rewards != 0)
        counts = jnp.where(forever, jnp.inf, counts)
    return jnp.where(valid, counts, jnp.nan).T


def _weights(policy: Array, mdp: MDP) -> Array:
    return one_hot(policy, mdp.num_actions) if policy.ndim == 1 else policy


def _occupancy_by_period(
    models: Models, policy: Input, gamma: Input, start: Input, horizon: int
) -> Array:
    checks = Checks()
    periods = Periods.of(models, horizon).for_solvers().following(checks, policy)
    size = periods.horizon * periods.num_states * periods.num_actions
    check_memory(f"an occupancy of {periods.horizon:,} periods", size * periods.dtype.itemsize)
    gamma = checks.fraction("gamma", gamma, periods.dtype)
    if start is not None:
        start = checks.start(start, periods.num_states, periods.dtype)
    counts, valid = _forward(periods, gamma, start, checks.valid)
    periods.explain(models, valid)
    return counts


@compiled
def _forward(
    periods: Periods, gamma: Array, start: Array | None, is_valid: Array
) -> tuple[Array, Array]:
    def advance(chances: Array, t: Array) -> tuple[Array, tuple[Array, Array]]:
        mdp, policy, valid = periods.at(t)
        chances = jnp.where(is_valid & valid, jnp.where(mdp.terminal, 0, chances), jnp.nan)
        onward = gamma * linear.arriving(follow(mdp, policy), chances)
        return onward, (chances[:, None] * _weights(policy, mdp).T, valid)

    start = periods.model(0).start if start is None else start
    return lax.scan(jax.checkpoint(advance, prevent_cse=False), start, periods.times)[1]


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
    With a `horizon` it is the loss from the first decision on, and the other arguments are those
    of `evaluate_policy`.

    >>> grid = jaxdp.envs.gridworld(2, 2)
    >>> jaxdp.regret(grid, [1, 2, 3, 0], 1.0).tolist()
    [0.0, 2.0, 0.0, 0.0]
    """
    shared = {"final_value": final_value, "temperature": temperature}
    own = evaluate_policy(mdp, policy, gamma, horizon=horizon, **shared)
    if horizon is not None:
        return shortfall(backward_induction(mdp, horizon, gamma, **shared), own)[0]
    assert not callable(mdp)
    return shortfall(solve(mdp, gamma), own)


@compiled
def shortfall(best: Solution, own: Solution) -> Array:
    """`regret`, from the two solutions."""
    loss = jnp.where(best.value == -jnp.inf, 0, best.value - own.value)
    loss -= lax.stop_gradient(jnp.minimum(loss, 0))
    return jnp.where(best.converged & own.converged, loss, jnp.nan)
