"""`solve` against the best single method, over a spread of models, as gamma nears 1."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import jaxdp
from experiments.benchmark.suites import Figures, Runs, warm
from experiments.benchmark.versus import seconds
from experiments.benchmark.workloads import grid, random_sparse

METHODS: dict[str, Any] = {
    "VI": partial(jaxdp.value_iteration, max_iterations=30_000),
    "MPI": partial(jaxdp.modified_policy_iteration, max_iterations=1500),
    "PI": partial(jaxdp.policy_iteration, max_iterations=1000),
}
"""The limits end a method that is far behind."""


def _chain(size: int) -> jaxdp.MDP:
    state = np.arange(size)
    next_states = np.clip(state[:, None, None] + np.array([[-1, 1], [-1, 1]]), 0, size - 1)
    chances = np.broadcast_to([[0.5, 0.5], [0.4, 0.6]], next_states.shape)
    rewards = np.tile([-1.0, -3.0], (size, 1))
    return jaxdp.sparse_mdp(next_states, chances, rewards, terminal=state == size - 1)


def _nearly_deterministic(size: int) -> jaxdp.MDP:
    next_states, weights, rewards = random_sparse(size, 4, 2)
    chances = np.broadcast_to([0.999, 0.001], weights.shape)
    return jaxdp.sparse_mdp(next_states, chances, rewards - 1, terminal=np.arange(size) < 3)


MODELS: dict[str, Callable[[], jaxdp.MDP]] = {
    "well mixing": lambda: jaxdp.sparse_mdp(*random_sparse(20_000, 4, 4)),
    "long chain": lambda: _chain(2000),
    "nearly deterministic": lambda: _nearly_deterministic(5000),
    "grid": lambda: jaxdp.envs.gridworld(100, 100, slip=0.2),
    "grid as lists": lambda: jaxdp.sparse_mdp(*grid(60, 0.2), terminal=np.arange(3600) == 3599),
}


def compare(name: str) -> Figures:
    """One model at each gamma."""
    mdp, figures = MODELS[name](), {}
    for gamma in (0.5, 0.99, 0.9999, 1.0) if mdp.has_end else (0.5, 0.99, 0.9999):
        assert jaxdp.solve(mdp, gamma).converged
        own = warm(partial(jaxdp.solve, mdp, gamma))
        calls = {label: partial(method, mdp, gamma) for label, method in METHODS.items()}
        best, label = min((warm(call), label) for label, call in calls.items() if call().converged)
        times = f"solve {seconds(own)}, {label} {seconds(best)}"
        figures[f"{name}, gamma {gamma:g}"] = f"{times}: {own / best:.2f}x"
    return figures


RUNS: Runs = [partial(compare, name) for name in MODELS]
