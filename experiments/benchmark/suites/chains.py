"""Rings, queues and clusters, against policy iteration on SciPy's sparse LU."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

import jaxdp
from experiments.benchmark import slow_chains
from experiments.benchmark.suites import Figures, Runs, once, peak, warm
from experiments.benchmark.versus import seconds
from experiments.benchmark.workloads import random_sparse
from jaxdp.linear.on_host.solver import forget

GAMMA = 0.999999
RIVAL_ERROR = 1e-9
"""The rival's share of error: LU is not refined, and the horizon magnifies its rounding."""
MODELS: dict[str, tuple[Callable[[], slow_chains.Lists], float | None]] = {
    "ring": (partial(slow_chains.ring, 2000), GAMMA),
    "wear": (partial(slow_chains.wear, 2000), GAMMA),
    "clusters": (partial(slow_chains.clusters, 2000), GAMMA),
    "service-rate": (partial(slow_chains.service_rate, 10**4), None),
    "priority-queue": (slow_chains.priority_queue, None),
    "ring-million": (partial(slow_chains.ring, 10**6), GAMMA),
}
"""Each model with its gamma, or None for the average reward."""


def compare(name: str) -> Figures:
    """One model, with the answers compared."""
    make, gamma = MODELS[name]
    lists = make()
    mdp = jaxdp.sparse_mdp(*lists)

    def solve() -> jaxdp.Solution:
        forget()  # Or a repeated call could find its factors ready.
        return jaxdp.average_reward(mdp) if gamma is None else jaxdp.solve(mdp, gamma)

    first, solution = once(solve)
    own, memory = warm(solve), peak()
    rival = partial(slow_chains.policy_iteration, *lists, gamma)
    expected, theirs = rival(), warm(rival)
    difference = np.abs((solution.gains if gamma is None else solution.value) - expected).max()
    assert solution.converged
    assert difference <= solution.error_bound + RIVAL_ERROR * np.abs(expected).max()
    return {
        name: f"{seconds(own)}, SciPy {seconds(theirs)}: {theirs / own:.2f}x; first call "
        f"{seconds(first)}; difference {difference:.1e}, bound {solution.error_bound:.1e}; {memory}"
    }


def gradient() -> Figures:
    """A random graph must not pay for the eliminations that it does not need."""
    mdp = jaxdp.sparse_mdp(*random_sparse(10**5, 8, 8))

    def value(mdp: jaxdp.MDP, gamma: float) -> jax.Array:
        return jaxdp.solve(mdp, gamma, max_gamma=0.99).value[0]

    alone, both = (
        warm(partial(jax.jit(f), mdp, 0.99)) for f in (value, jax.value_and_grad(value, 1))
    )
    times = f"value {seconds(alone)}, with its gradient {seconds(both)}"
    return {"random-sparse, gradient": f"{times}: {both / alone:.2f} times"}


RUNS: Runs = [*(partial(compare, name) for name in MODELS), gradient]
