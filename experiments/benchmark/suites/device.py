"""Whether the answers are right on this device, and how much of its bandwidth a backup uses."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from experiments.benchmark.suites import Figures, Runs, size, warm
from experiments.benchmark.suites.scale import million_settings
from experiments.benchmark.workloads import random_dense, random_sparse
from jaxdp import reference

SOLVERS: list[Any] = [
    jaxdp.solve,
    jaxdp.value_iteration,
    jaxdp.policy_iteration,
    jaxdp.modified_policy_iteration,
]


def _largest_error(mdp: jaxdp.MDP, gamma: float) -> float:
    transitions, rewards = (x.astype(float) for x in jaxdp.to_dense(mdp))
    mass = transitions.sum(-1, keepdims=True)
    exact, _ = reference.policy_iteration(transitions / np.where(mass > 0, mass, 1), rewards, gamma)
    errors = []
    for solver in SOLVERS:
        solution = solver(mdp, gamma)
        errors.append(np.abs(np.asarray(solution.value, float) - exact).max())
        allowed = float(solution.error_bound) + 1e-12 * np.abs(exact).max()
        if not (solution.converged and errors[-1] <= allowed):
            raise AssertionError(f"{solver.__name__} is off by {errors[-1]} on {mdp}: {solution}")
    return max(errors)


def agreement(dtype: Any) -> Figures:
    """Every solver against the NumPy reference. Raises if one is wrong."""
    next_states, weights, rewards = random_sparse(300, 4, 4)
    _, rows, paid = random_dense(200, 4)
    problems = {
        "grid": (jaxdp.envs.gridworld(12, 12, slip=dtype(0.25)), 1.0),
        "sparse": (jaxdp.sparse_mdp(next_states, dtype(weights), dtype(rewards)), 0.875),
        "dense": (jaxdp.dense_mdp(dtype(rows), dtype(paid)), 0.875),
    }
    errors = ", ".join(f"{name} {_largest_error(*args):.1e}" for name, args in problems.items())
    return {f"largest error, {dtype.__name__}": f"{errors}; within every bound"}


def _streaming_rate() -> float:
    """GB/s read and written by adding 1 to a large array, in place so that nothing is allocated."""
    add, array = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.zeros(2**27)

    def one_pass() -> jax.Array:
        nonlocal array
        array = add(array)
        return array

    return 2 * array.nbytes / warm(one_pass) / 1e9


def bandwidth() -> Figures:
    """One backup of 10^7 states, counting each array that it must read or write once."""
    mdp = jaxdp.sparse_mdp(*random_sparse(10**7, 4, 4))
    backup = partial(jax.jit(type(mdp).backup), mdp, mdp.start, jnp.asarray(0.99))
    rate = (size(mdp) + mdp.start.nbytes) / warm(backup) / 1e9
    most = _streaming_rate()
    share = f"{rate / most:.0%} of the {most:.0f} GB/s of a plain pass"
    return {"backup, sparse, 10^7 states": f"{rate:.1f} GB/s, {share}"}


RUNS: Runs = [
    partial(agreement, np.float64),
    partial(agreement, np.float32),
    million_settings,
    bandwidth,
]
