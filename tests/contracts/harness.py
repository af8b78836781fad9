"""Small models of one shape, so that each solver is compiled once for every case."""

import functools

import jax
import numpy as np

import jaxdp
from jaxdp.core.checks import Checks
from jaxdp.fast.adaptive import Adaptive, LookAhead
from jaxdp.fast.choice import Method
from jaxdp.solvers import driver
from jaxdp.textbook.loop import Schedule
from tests import exact
from tests.contracts import oracle

S, A, K = 4, 3, 3
END = None
"""As a successor, marks the transition done."""


def solve_as_if_large(mdp, gamma, **options):
    method = Method(Adaptive(patience=1024), Schedule(4, 4, 20), LookAhead())
    return driver.run(method, mdp, gamma, Checks(), options)


SOLVERS = {
    "jacobi": jaxdp.value_iteration,
    "gauss_seidel": functools.partial(jaxdp.value_iteration, update="gauss_seidel"),
    "policy": jaxdp.policy_iteration,
    "modified": functools.partial(jaxdp.modified_policy_iteration, evaluation_sweeps=5),
    # What `solve` runs on larger models. On these it would run policy iteration.
    "adaptive": solve_as_if_large,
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


def audit(lists, gamma, solution):
    """Hold a solution from `run`, which may have been cut short, to the contracts."""
    truth = oracle.Optimal(lists, float(lists.rewards.dtype.type(gamma)))
    assert not oracle.faults(truth, solution, is_limited=True)
