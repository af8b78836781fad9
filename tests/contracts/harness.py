"""Small models of one shape, so that each solver is compiled once for every case."""

import functools
import math
from fractions import Fraction

import jax
import numpy as np

import jaxdp
from jaxdp import Status
from jaxdp.algorithms.adaptive import Adaptive
from jaxdp.core.checks import Checks
from jaxdp.solvers import driver
from tests import exact

S, A, K = 4, 3, 3
END = None
"""As a successor, marks the transition done."""

SOLVERS = {
    "jacobi": jaxdp.value_iteration,
    "gauss_seidel": functools.partial(jaxdp.value_iteration, update="gauss_seidel"),
    "policy": jaxdp.policy_iteration,
    "modified": functools.partial(jaxdp.modified_policy_iteration, evaluation_sweeps=5),
    # What `solve` runs on larger models. On these it would run policy iteration.
    "adaptive": lambda mdp, gamma, **options: driver.run(
        Adaptive(), mdp, gamma, Checks(), **options
    ),
}
EXACT_SOLVERS = ("policy", "adaptive")


def small(*states, dtype=np.float64):
    """Lists from `[(reward, {successor: probability}), ...]` for each state.

    A state given as `[]` is terminal. States left out repeat the last one given.
    """
    lists = exact.Lists(
        np.zeros((S, A, K), np.int32),
        np.zeros((S, A, K), dtype),
        np.zeros((S, A), dtype),
        np.zeros((S, A, K), bool),
        np.zeros(S, bool),
        np.zeros((S, A), bool),
    )
    for s, actions in enumerate([*states, *[states[-1]] * (S - len(states))]):
        lists.terminal[s] = not actions
        for a, (reward, moves) in enumerate(actions):
            lists.action_mask[s, a], lists.rewards[s, a] = True, reward
            for k, (to, chance) in enumerate(moves.items()):
                lists.next_states[s, a, k], lists.done[s, a, k] = to or 0, to is END
                lists.probabilities[s, a, k] = chance
    return lists


def build(lists):
    return jaxdp.sparse_mdp(*lists[:3], **dict(zip(lists._fields[3:], lists[3:], strict=True)))


@functools.partial(jax.jit, static_argnums=0)
def _traced(name, lists, gamma, options):
    return SOLVERS[name](build(lists), gamma, **options)


def run(name, lists, gamma, **options):
    """Solve with everything traced."""
    return jax.device_get(_traced(name, lists, lists.rewards.dtype.type(gamma), options))


def audit(lists, gamma, solution, answer=None):
    """Hold a solution to contracts 1, 3 and 4. Returns its exact error, if it has one."""
    gamma = Fraction(float(lists.rewards.dtype.type(gamma)))
    table = exact.rows_of(lists)
    answer = answer or exact.optimum(table, gamma)
    status, bound = Status(int(solution.status)), float(solution.error_bound)
    assert solution.converged == (status == Status.CONVERGED)
    assert (status == Status.INVALID_INPUT) == (not answer.has_end)
    if not answer.has_end or answer.unbounded or status == Status.UNBOUNDED:
        assert bound == math.inf
        assert not solution.converged
        assert status != Status.UNBOUNDED or answer.unbounded
        return None
    if bound == math.inf:
        assert not solution.converged
        return None
    error = exact.distance(solution.value, answer.value)
    assert error <= bound
    assert (solution.value[lists.terminal] == 0).all()
    assert lists.action_mask[np.arange(S), solution.policy][~lists.terminal].all()
    if solution.converged:
        earned = exact.policy_value(table, solution.policy, gamma)
        for best, own in zip(answer.value, earned, strict=True):
            assert best == -math.inf or best - own <= 6 * bound
    return error
