"""Kernel launches and waits for the host, counted in programs compiled for an H100.

XLA's GPU compiler runs without a GPU if it is told what card to compile for. That needs JAX's CUDA
plugin and NVIDIA's compiler, as in `.ci/run`. Nothing is run, and a count over its budget fails.
"""

import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import jaxdp
from experiments.benchmark.suites import Figures, Runs
from experiments.benchmark.workloads import grid, random_dense, random_sparse
from jaxdp.core import device
from jaxdp.fast.choice import ACCELERATOR_SWEEPS
from jaxdp.sweeps.chunks import chunk_size_for
from jaxdp.sweeps.program import trace_setting
from jaxdp.unstable.on_demand import Rarity, run_jaxpr

_H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
}
_TARGET = (
    f"gpu_device_info {{ {' '.join(f'{key}: {x}' for key, x in _H100.items())} }} "
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 minor: 0 patch: 0 }"
)


class Count(NamedTuple):
    """What one pass through a computation costs."""

    launches: int
    waits: int


def _count(name: str, bodies: dict[str, str]) -> Count:
    """A loop of unknown length, or a branch, waits for the host. Its own body counts once."""
    launches = len(re.findall(r" (?:fusion|custom-call|copy)\(", bodies[name]))
    waits = bodies[name].count(" conditional(")
    for line in re.findall(r" while\(.*", bodies[name]):
        inner = _count(re.findall(r"body=%([\w.\-]+)", line)[0], bodies)
        trips = [int(n) for n in re.findall(r'known_trip_count":\{"n":"(\d+)', line)]
        launches += inner.launches * (trips or [1])[0]
        waits += inner.waits * trips[0] if trips else inner.waits + 1
    return Count(launches, waits)


def between_tests(function: Callable[..., Any], *arguments: Any) -> Count:
    """One trip of the solver's main loop, which is the costliest that no branch guards."""
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    card = topologies.get_topology_desc("", "cuda", target_config=_TARGET, topology="1x1x1")
    on_card = jax.sharding.SingleDeviceSharding(card.devices[0])
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), x.dtype, sharding=on_card), arguments
    )
    # Only the main loop is counted, so the rare branches need not be compiled.
    jaxpr = jax.make_jaxpr(function)(*shapes)
    common = jax.jit(lambda *x: run_jaxpr(Rarity.COMMON, jaxpr.jaxpr, (*jaxpr.consts, *x)))
    text = common.lower(*jax.tree.leaves(shapes)).compile().as_text() or ""
    bodies = dict(re.findall(r"^(?:ENTRY )?%([\w.\-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S))
    entry = bodies[re.findall(r"^ENTRY %([\w.\-]+)", text, re.M)[0]]
    return max(_count(body, bodies) for body in re.findall(r" while\(.*body=%([\w.\-]+)", entry))


class Program(NamedTuple):
    """A solver on a model, over some gammas at once, and the launches that a sweep may take."""

    solver: Callable[..., jaxdp.Solution]
    model: Callable[[], jaxdp.MDP]
    lanes: int
    budget: float


_GRID = partial(jaxdp.envs.gridworld, 32, 32, slip=0.1)
PROGRAMS = {
    "value_iteration, 1,024 grids": Program(jaxdp.value_iteration, _GRID, 1024, 1.5),
    "solve, 1,024 grids": Program(jaxdp.solve, _GRID, 1024, 2.75),
    "solve, 1,024 grids as lists": Program(
        jaxdp.solve, lambda: jaxdp.sparse_mdp(*grid(32, 0.1)), 1024, 1.5
    ),
    "solve, one dense model at 256 gammas": Program(
        jaxdp.solve, lambda: jaxdp.dense_mdp(*random_dense(200, 4)[1:]), 256, 4.5
    ),
    "solve, one sparse model": Program(
        jaxdp.solve, lambda: jaxdp.sparse_mdp(*random_sparse(10**4, 4, 4)), 1, 1.5
    ),
}
FEWEST_LANES = 1024
"""A chunk of any of these models must hold at least this many settings."""


@mock.patch.object(device, "platform", lambda: "gpu")
def count(name: str) -> Figures:
    """One program."""
    solver, model, lanes, budget = PROGRAMS[name]
    mdp, gammas = model(), np.linspace(0.5, 0.99, lanes)

    def values(mdp: jaxdp.MDP, gamma: Any) -> jax.Array:
        return solver(mdp, gamma, tol=1e-6).value

    if lanes == 1:
        launches, waits = between_tests(values, mdp, gammas[0])
    else:
        launches, waits = between_tests(jax.vmap(values, (None, 0)), mdp, gammas)
    traced = trace_setting(partial(values, mdp), {"gamma": gammas})
    chunk = chunk_size_for(traced.program.jaxpr, 1)
    figures = (
        f"{launches / ACCELERATOR_SWEEPS:.2f} launches a sweep, {waits} waits between two tests, "
        f"{chunk:,} lanes a chunk"
    )
    if launches > budget * ACCELERATOR_SWEEPS or waits or (lanes > 1 and chunk < FEWEST_LANES):
        raise AssertionError(f"{name}: {figures}; the budget is {budget} launches and no waits")
    return {name: figures}


RUNS: Runs = [partial(count, name) for name in PROGRAMS]
