"""Measuring a learner against the exact answer."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.analysis import optimal_actions, q_values, shortfall
from jaxdp.builders.arguments import check_model
from jaxdp.core.checks import Input, as_array, check_shape
from jaxdp.core.reductions import norm, one_hot
from jaxdp.core.solution import Solution
from jaxdp.solvers.arguments import check_values
from jaxdp.solvers.evaluation import evaluate_policy
from jaxdp.textbook.model import MDP


class Comparison(NamedTuple):
    """How far a learner is from the truth. Terminal states and unavailable actions do not count."""

    value_error: Array | None
    """`max|V - V*|`, if values or a Q table were given."""
    q_error: Array | None
    """`max|Q - Q*|`, if a Q table was given."""
    regret: Array
    """`[S]`, what the learner's policy loses."""
    mistakes: Array
    """`[S]`, the states in which that policy may take an action that is surely not optimal."""


def compare(
    mdp: MDP,
    solution: Solution,
    gamma: Input,
    *,
    value: Input = None,
    q: Input = None,
    policy: Input = None,
) -> Comparison:
    """The error and regret of a learner's values `[S]`, Q table `[S, A]` or policy.

    Without a policy, the one that is greedy for the Q table or the values is judged.

    >>> grid = jaxdp.envs.gridworld(2, 2)
    >>> found = jaxdp.compare(grid, jaxdp.solve(grid, 1.0), 1.0, value=[-2.5, -1.0, -1.0, 0.0])
    >>> float(found.value_error), found.regret.tolist()
    (0.5, [0.0, 0.0, 0.0, 0.0])
    """
    checks = check_model(mdp)
    if value is None and q is None and policy is None:
        raise ValueError("pass the learner's value, q or policy")
    value_error = q_error = None
    if q is not None:
        q = as_array("q", q, mdp.dtype)
        check_shape("q", q, {"[S, A]": (mdp.num_states, mdp.num_actions)})
        q = jnp.where(mdp.available.T, q, -jnp.inf)
        q_error = _error(q, q_values(mdp, solution.value, gamma), mdp.terminal[:, None])
    if value is not None:
        value = check_values(checks, "value", value, mdp)
    if value is not None or q is not None:
        value_error = _error(q.max(1) if value is None else value, solution.value, mdp.terminal)
    if policy is None:
        table = q_values(mdp, value, gamma) if q is None else q
        policy = jnp.where(table.max(1) == -jnp.inf, solution.policy, table.argmax(1))
    own = evaluate_policy(mdp, policy, gamma)
    taken = own.policy > 0 if own.policy.ndim == 2 else one_hot(own.policy, mdp.num_actions).T
    mistakes = (taken & ~optimal_actions(mdp, solution, gamma)).any(1) & ~mdp.terminal
    return Comparison(value_error, q_error, shortfall(solution, own), mistakes)


def _error(learned: Array, exact: Array, ignored: Array) -> Array:
    return norm(jnp.where(ignored | (exact == -jnp.inf), 0, learned - exact))
