"""What a small call, a gradient and loading a file cost."""

import tempfile
import timeit
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from experiments.benchmark.suites import Figures, Runs, once, warm
from experiments.benchmark.versus import seconds
from experiments.benchmark.workloads import TOL, random_sparse
from jaxdp.files.writing import write_csv


def latency() -> Figures:
    """An eager solve of a 16-state model."""
    call = partial(jaxdp.solve, jaxdp.envs.gridworld(4, 4, slip=0.1), 0.99)
    first = once(call)[0]
    later = float(np.median(timeit.repeat(call, number=1, repeat=200)))
    return {"eager solve, 16 states": f"first call {seconds(first)}, then {seconds(later)}"}


def gradient() -> Figures:
    """The gradient of the start value by every reward, against the value alone."""

    def value(rewards: Any, next_states: Any, probabilities: Any) -> Any:
        mdp = jaxdp.sparse_mdp(next_states, probabilities, rewards)
        return jaxdp.solve(mdp, 0.99, tol=TOL).value[0]

    next_states, probabilities, rewards = map(jnp.asarray, random_sparse(10**5, 8, 8))
    arrays = rewards, next_states, probabilities
    both = jax.jit(jax.value_and_grad(value)).lower(*arrays).compile()
    alone, together = (warm(partial(f, *arrays)) for f in (jax.jit(value), both))
    memory = both.memory_analysis()
    assert memory is not None
    return {
        "gradient, sparse, 10^5 states": (
            f"value {seconds(alone)}, with gradient {seconds(together)}: {together / alone:.2f}x; "
            f"{memory.temp_size_in_bytes / 1e6:.0f} MB of workspace, fixed when compiled"
        )
    }


def table(rows: int) -> Figures:
    """Loading a CSV file."""
    next_states, probabilities, rewards = random_sparse(rows // 16, 4, 4)
    state, action, _ = np.indices(probabilities.shape).reshape(3, -1)
    columns = {
        "state": state,
        "action": action,
        "next_state": np.ravel(next_states),  # type: ignore[arg-type]
        "probability": probabilities.ravel(),
        "reward": rewards[state, action],
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.csv")
        write_csv(path, columns)
        return {f"load, {rows:,} rows": seconds(once(lambda: jaxdp.load(path).mdp)[0])}


RUNS: Runs = [latency, gradient, partial(table, 10**6), partial(table, 10**7)]
