"""Measurements that have no peer. Each function runs in a process of its own."""

import functools
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from experiments.benchmark.isolation import peak_bytes
from experiments.benchmark.versus import seconds
from experiments.benchmark.workloads import TOL, grid, random_dense, random_sparse
from jaxdp import reference
from jaxdp.files.writing import write_csv

jax.config.update("jax_enable_x64", True)

Lines = list[list[str]]


def _once(call: Callable[[], Any]) -> tuple[float, Any]:
    begin = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - begin, result


def _warm(call: Callable[[], Any]) -> float:
    _once(call)
    times = [_once(call)[0]]
    while sum(times) < 0.5 and len(times) < 20:
        times.append(_once(call)[0])
    return min(times)


def _peak() -> str:
    return f"peak {peak_bytes() / 1e9:.2f} GB"


def _size(mdp: jaxdp.MDP) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(mdp))


def latency() -> Lines:
    """An eager solve of a 16-state model."""
    call = functools.partial(jaxdp.solve, jaxdp.envs.gridworld(4, 4, slip=0.1), 0.99)
    first = _once(call)[0]
    warm = float(np.median(timeit.repeat(call, number=1, repeat=200)))
    return [["eager solve, 16 states", f"first call {seconds(first)}, then {seconds(warm)}"]]


def gradient() -> Lines:
    """The gradient of the start value by every reward, against the value alone."""
    lists = tuple(map(jnp.asarray, random_sparse(10**5, 8, 8)))

    def value(rewards: Any, lists: Any, gamma: float) -> Any:
        return jaxdp.solve(
            jaxdp.sparse_mdp(lists[0], lists[1], rewards), gamma, tol=TOL, max_gamma=0.9999
        ).value[0]

    alone, both = jax.jit(value), jax.jit(jax.value_and_grad(value))
    times = [_warm(functools.partial(f, lists[2], lists[:2], 0.99)) for f in (alone, both)]
    memory = both.lower(lists[2], lists[:2], 0.99).compile().memory_analysis()
    assert memory is not None
    cost = (
        f"value {seconds(times[0])}, with gradient {seconds(times[1])}: {times[1] / times[0]:.2f}x"
    )
    return [
        [
            "gradient, sparse, 10^5 states",
            f"{cost}; {memory.temp_size_in_bytes / 1e6:.0f} MB of workspace, fixed when compiled",
        ]
    ]


def _solved(name: str, build: Callable[[], jaxdp.MDP], gamma: float) -> Lines:
    building, mdp = _once(build)
    solving, solution = _once(lambda: jaxdp.solve(mdp, gamma))
    assert solution.converged
    peak, sweeps = _peak(), int(solution.sweeps)
    del solution
    backups = functools.partial(jax.jit(type(mdp).backups), mdp, mdp.start, jnp.asarray(gamma))
    sweep = (_warm(lambda: backups(9)) - _warm(lambda: backups(1))) / 8
    times = (
        f"build {seconds(building)}, solve {seconds(solving)} with compiling, "
        f"{sweeps} sweeps, a backup {seconds(sweep)}"
    )
    return [[name, f"{times}; model {_size(mdp) / 1e9:.2f} GB, {peak}"]]


def large_grid(side: int) -> Lines:
    """A gridworld at gamma 0.95."""
    return _solved(
        f"grid, {side} x {side}", lambda: jaxdp.envs.gridworld(side, side, slip=0.1), 0.95
    )


def large_sparse(states: int) -> Lines:
    """4 actions and 4 successors at gamma 0.99. The build includes drawing the arrays."""
    return _solved(
        f"random sparse, {states:,} states",
        lambda: jaxdp.sparse_mdp(*random_sparse(states, 4, 4)),
        0.99,
    )


def ring(size: int) -> Lines:
    """A ring in which one action of one state restarts anywhere."""
    states = np.arange(size)
    columns = np.r_[states, 0 * states], np.repeat([0, 1], size), np.r_[(states + 1) % size, states]
    numbers = np.repeat([1, 1 / size], size), np.repeat([0.0, 1.0], size)
    return _solved(
        f"ring with a restart, {size:,} states",
        lambda: jaxdp.from_transitions(*columns, *numbers),
        0.99,
    )


def table(rows: int) -> Lines:
    """Loading a CSV file."""
    next_states, probabilities, rewards = random_sparse(rows // 16, 4, 4)
    assert next_states is not None
    state, action, _ = np.indices(next_states.shape).reshape(3, -1)
    columns = state, action, next_states.ravel(), probabilities.ravel(), rewards[state, action]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.csv")
        write_csv(
            path,
            dict(
                zip(
                    ["state", "action", "next_state", "probability", "reward"], columns, strict=True
                )
            ),
        )
        return [[f"load, {rows:,} rows", seconds(_once(lambda: jaxdp.load(path).mdp)[0])]]


def _start_value(gamma: Any, slip: Any) -> Any:
    return jaxdp.value_iteration(jaxdp.envs.gridworld(4, 4, slip=slip), gamma, tol=TOL).value[0]


def million_settings() -> Lines:
    """A sweep of the 4x4 grid."""
    axes = {"gamma": np.linspace(0.5, 0.999, 1000), "slip": np.linspace(0, 0.5, 1000)}
    return [
        [
            "sweep of 10^6 settings",
            f"{seconds(_warm(lambda: jaxdp.sweep(_start_value, axes)))}; {_peak()}",
        ]
    ]


def bandwidth(rated: float | None) -> Lines:
    """One backup of 10^7 states, counting each array that it must read or write once."""
    mdp = jaxdp.sparse_mdp(*random_sparse(10**7, 4, 4))
    backup = functools.partial(jax.jit(type(mdp).backup), mdp, mdp.start, jnp.asarray(0.99))
    rate = (_size(mdp) + mdp.start.nbytes) / _warm(backup) / 1e9
    if rated is None:
        array = jnp.zeros(2**27)
        rated, basis = 2 * array.nbytes / _warm(lambda: array + 1) / 1e9, "a plain copy's"
    else:
        basis = "the rated"
    return [
        [
            "backup, sparse, 10^7 states",
            f"{rate:.1f} GB/s, {rate / rated:.0%} of {basis} {rated:.0f} GB/s",
        ]
    ]


def agreement() -> Lines:
    """Every solver against the NumPy reference on this device. Raises if one is wrong."""
    lines = []
    for dtype in (np.float64, np.float32):
        next_states, weights, rewards = random_sparse(300, 4, 4)
        _, rows, paid = random_dense(200, 4)
        models = {
            "grid": (jaxdp.envs.gridworld(12, 12, slip=dtype(0.25)), 1.0),
            "sparse": (
                jaxdp.sparse_mdp(next_states, weights.astype(dtype), rewards.astype(dtype)),
                0.875,
            ),
            "dense": (jaxdp.dense_mdp(rows.astype(dtype), paid.astype(dtype)), 0.875),
        }
        for name, (mdp, gamma) in models.items():
            transitions, expected = (x.astype(float) for x in jaxdp.to_dense(mdp))
            mass = transitions.sum(-1, keepdims=True)
            exact, _ = reference.policy_iteration(
                transitions / np.where(mass > 0, mass, 1), expected, gamma
            )
            worst = 0.0
            for solver in (
                jaxdp.solve,
                jaxdp.value_iteration,
                jaxdp.policy_iteration,
                jaxdp.modified_policy_iteration,
            ):
                solution = solver(mdp, gamma)
                error = np.abs(np.asarray(solution.value, float) - exact).max()
                if not (
                    solution.converged
                    and error <= solution.error_bound + 1e-12 * np.abs(exact).max()
                ):
                    raise AssertionError(
                        f"{solver.__name__} is off by {error} on {name}, "
                        f"{dtype.__name__}: {solution}"
                    )
                worst = max(worst, error)
            lines.append(
                [
                    f"against the reference, {name}, {dtype.__name__}",
                    f"largest error {worst:.1e}, within every bound",
                ]
            )
    return lines


def _chain(size: int) -> jaxdp.MDP:
    state = np.arange(size)
    next_states = np.clip(state[:, None, None] + np.array([[-1, 1], [-1, 1]]), 0, size - 1)
    chances = np.broadcast_to([[0.5, 0.5], [0.4, 0.6]], next_states.shape)
    return jaxdp.sparse_mdp(
        next_states, chances, np.tile([-1.0, -3.0], (size, 1)), terminal=state == size - 1
    )


def _nearly_deterministic(size: int) -> jaxdp.MDP:
    next_states, weights, rewards = random_sparse(size, 4, 2)
    return jaxdp.sparse_mdp(
        next_states,
        np.broadcast_to([0.999, 0.001], weights.shape),
        rewards - 1,
        terminal=np.arange(size) < 3,
    )


def methods(name: str) -> Lines:
    """`solve` against each single method, as gamma nears 1."""
    mdp = SPREAD[name]()
    single: dict[str, Any] = {
        "VI": jaxdp.value_iteration,
        "MPI": jaxdp.modified_policy_iteration,
        "PI": jaxdp.policy_iteration,
    }
    lines = []
    for gamma in (0.5, 0.99, 0.9999, *[1.0] * bool(mdp.has_end)):
        own = _warm(functools.partial(jaxdp.solve, mdp, gamma))
        times = {}
        for label, solver in single.items():
            call = functools.partial(
                solver, mdp, gamma, max_iterations={"VI": 30_000, "MPI": 1500}.get(label, 1000)
            )
            if call().converged:
                times[label] = _warm(call)
        best = min(times, key=times.__getitem__)
        lines.append(
            [
                f"{name}, gamma {gamma:g}",
                f"solve {seconds(own)}, {best} {seconds(times[best])}: {own / times[best]:.2f}x",
            ]
        )
    return lines


SPREAD: dict[str, Callable[[], jaxdp.MDP]] = {
    "well mixing": lambda: jaxdp.sparse_mdp(*random_sparse(20_000, 4, 4)),
    "long chain": lambda: _chain(2000),
    "nearly deterministic": lambda: _nearly_deterministic(5000),
    "grid": lambda: jaxdp.envs.gridworld(100, 100, slip=0.2),
    "grid as lists": lambda: jaxdp.sparse_mdp(*grid(60, 0.2), terminal=np.arange(3600) == 3599),
}


def device() -> str:
    """The device that JAX uses."""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"
