"""Time and memory at 10^6 and 10^7 states, and at 10^6 settings."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from experiments.benchmark.suites import Figures, Runs, once, peak, size, warm
from experiments.benchmark.versus import seconds
from experiments.benchmark.workloads import TOL, random_sparse
from jaxdp.models import capabilities


def _solved(build: Callable[[], jaxdp.MDP], gamma: float) -> str:
    building, mdp = once(build)
    solving, solution = once(lambda: jaxdp.solve(mdp, gamma))
    assert solution.converged
    memory, sweeps = peak(), int(solution.sweeps)
    del solution
    backups = partial(jax.jit(capabilities.backups), mdp, mdp.start, jnp.asarray(gamma))
    backup = (warm(lambda: backups(9)) - warm(lambda: backups(1))) / 8
    return (
        f"build {seconds(building)}, solve {seconds(solving)} with compiling, {sweeps} sweeps, "
        f"a backup {seconds(backup)}; model {size(mdp) / 1e9:.2f} GB, {memory}"
    )


def grid(side: int) -> Figures:
    """A gridworld at gamma 0.95."""
    build = partial(jaxdp.envs.gridworld, side, side, slip=0.1)
    return {f"grid, {side} x {side}": _solved(build, 0.95)}


def sparse(states: int) -> Figures:
    """4 actions and 4 successors at gamma 0.99. The build includes drawing the arrays."""
    figures = _solved(lambda: jaxdp.sparse_mdp(*random_sparse(states, 4, 4)), 0.99)
    return {f"random sparse, {states:,} states": figures}


def ring(length: int) -> Figures:
    """A ring in which one action of one state restarts anywhere."""
    states = np.arange(length)
    build = partial(
        jaxdp.from_transitions,
        state=np.r_[states, 0 * states],
        action=np.repeat([0, 1], length),
        next_state=np.r_[(states + 1) % length, states],
        probability=np.repeat([1, 1 / length], length),
        reward=np.repeat([0.0, 1.0], length),
    )
    return {f"ring with a restart, {length:,} states": _solved(build, 0.99)}


def million_settings() -> Figures:
    """A sweep of the 4x4 grid."""

    def start_value(gamma: Any, slip: Any) -> Any:
        return jaxdp.value_iteration(jaxdp.envs.gridworld(4, 4, slip=slip), gamma, tol=TOL).value[0]

    axes = {"gamma": np.linspace(0.5, 0.999, 1000), "slip": np.linspace(0, 0.5, 1000)}
    time = warm(partial(jaxdp.sweep, jax.jit(start_value), axes))
    return {"sweep of 10^6 settings": f"{seconds(time)}; {peak()}"}


RUNS: Runs = [
    partial(grid, 1000),
    partial(grid, 3162),
    partial(sparse, 10**6),
    partial(sparse, 10**7),
    partial(ring, 10**6),
    million_settings,
]
