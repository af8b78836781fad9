"""What the first call costs, building included, in first calls of the textbook loop."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxdp
from experiments.benchmark import textbook
from experiments.benchmark.suites import Figures, Runs, once
from experiments.benchmark.versus import seconds
from experiments.benchmark.workloads import random_dense, random_sparse
from jaxdp import envs, solve

_DENSE, _SPARSE = random_dense(50, 4)[1:], random_sparse(3000, 4, 4)
CALLS: dict[str, Callable[[], Any]] = {
    "eager, a small grid": lambda: solve(envs.gridworld(4, 4, slip=0.1), 0.99),
    "eager, 3,000 sparse states": lambda: solve(jaxdp.sparse_mdp(*_SPARSE), 0.99),
    "eager, small dense, float32, gamma 0.999": lambda: solve(
        jaxdp.dense_mdp(*map(np.float32, _DENSE)), 0.999
    ),
    "jit, small dense, gamma 0.95": lambda: jax.jit(
        lambda *arrays: solve(jaxdp.dense_mdp(*arrays), 0.95)
    )(*_DENSE),
    "eager, the gambler at gamma 1": lambda: solve(envs.gambler(), 1.0),
    "jit, 3,000 sparse states, gamma traced": lambda: jax.jit(
        lambda lists, gamma: solve(jaxdp.sparse_mdp(*lists), gamma)
    )(_SPARSE, 0.99),
}


def first_call(name: str) -> Figures:
    """The unit is the median of the textbook loop's first calls on three sizes."""
    once(lambda: jax.jit(abs)(1.0))  # Starting the compiler is nobody's cost.
    loop = jax.jit(textbook.value_iteration)
    unit = np.median([once(partial(loop, *random_dense(n, 4)[1:], 0.95))[0] for n in (49, 50, 51)])
    time, solution = once(CALLS[name])
    assert solution.converged
    return {name: f"{seconds(time)}, the textbook loop {seconds(float(unit))}: {time / unit:.1f}"}


def readme_job() -> Figures:
    """The command's main job, in the time that it takes to import JAX and matplotlib."""
    config = Path(__file__).parents[3] / "configs" / "gridworld.toml"
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}

        def run(*arguments: Any) -> float:
            command = [sys.executable, *arguments]
            quietly = partial(subprocess.run, check=True, capture_output=True, env=environment)
            return once(lambda: quietly(command).returncode)[0]

        unit = min(run("-c", "import jax, matplotlib.pyplot") for _ in range(3))
        first, again = (run("-m", "jaxdp", "sweep", config, "--out", f"{folder}/{n}") for n in "ab")
    times = f"{seconds(first)}, again {seconds(again)}, the imports {seconds(unit)}"
    return {"the README's job": f"{times}: {first / unit:.1f} and {again / unit:.1f}"}


RUNS: Runs = [*(partial(first_call, name) for name in CALLS), readme_job]
