"""Two ways to be faster on a GPU that are not defaults, each timed beside what it would replace.

A candidate may crash or hang, so it runs as a command of its own:

    python -m experiments.benchmark.candidates one_kernel
"""

import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

import jaxdp
from experiments.benchmark import contenders
from experiments.benchmark.suites import Figures, once, warm
from experiments.benchmark.versus import seconds
from experiments.benchmark.workloads import TOL, WORKLOADS, GridSweep

PATIENCE = 90
"""Seconds for one candidate."""
LOOPS_ON_THE_CARD: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,CONDITIONAL,WHILE"
}
"""With these, XLA puts a whole loop in a CUDA graph, and no test of the stop waits for the host."""
_MID: Any = WORKLOADS["sweep-mid"]


def _lacks(capability: float) -> str | None:
    """Why this device cannot run a candidate, if it cannot."""
    device = jax.devices()[0]
    is_nvidia = "cuda" in device.client.platform_version.lower()
    if is_nvidia and float(device.compute_capability) >= capability:
        return None
    needs = f"an NVIDIA GPU of compute capability {capability} or more"
    return f"not supported on {device.device_kind}: it needs {needs}"


def compare(default: Callable[[], Any], candidate: Callable[[], Any]) -> str:
    """Both give a `Solution`. The candidate's must have converged, and agree with the default's."""
    (_, expected), (first, found) = once(default), once(candidate)
    assert np.all(expected.converged)
    assert np.all(found.converged)
    np.testing.assert_allclose(found.value, expected.value, rtol=0, atol=2 * TOL)
    own, usual = warm(candidate), warm(default)
    return (
        f"{seconds(own)}, first call {seconds(first)}; default {seconds(usual)}: {usual / own:.3g}x"
    )


def loops_on_the_card(names: tuple[str, ...] = ("random-sparse", "grid-million")) -> Figures:
    """`solve` under `jit`, with and without `LOOPS_ON_THE_CARD`."""
    if reason := _lacks(7.5):  # The oldest that CUDA 13 takes.
        return {"WHILE in the command buffer": reason}
    figures = {}
    for name in names:
        workload: Any = WORKLOADS[name]
        mdp = contenders.build_model(workload)
        solve = partial(jaxdp.solve, gamma=workload.gamma, tol=TOL)
        both = jax.jit(solve), jax.jit(solve, compiler_options=LOOPS_ON_THE_CARD)
        figures[f"WHILE in the command buffer, {name}"] = compare(*(partial(x, mdp) for x in both))
    return figures


def grid_values(
    side: int, gammas: Array, slips: Array, *, in_one_kernel: bool, interpret: Any = None
) -> jaxdp.Solution:
    """Certified value iteration for each pair of gamma and slip, after the kernel or from zero."""

    def certified(gamma: Array, slip: Array, guess: Array | None) -> jaxdp.Solution:
        grid = jaxdp.envs.gridworld(side, side, slip=slip)
        return jaxdp.value_iteration(grid, gamma, tol=TOL, init=guess, max_gamma=0.999)

    guesses = None
    if in_one_kernel:
        from experiments.benchmark import one_kernel  # noqa: PLC0415, not every JAX has its imports

        grid = jaxdp.envs.gridworld(side, side)
        guesses = one_kernel.guesses(grid, gammas, slips, TOL / 2, interpret)
    return jax.vmap(certified)(gammas, slips, guesses)


def settings(workload: GridSweep) -> list[np.ndarray]:
    """Each setting's gamma and slip."""
    return [x.ravel() for x in np.meshgrid(*workload.axes.values(), indexing="ij")]


def one_kernel(workload: GridSweep = _MID) -> Figures:
    """A sweep of grids under `jit`, with and without the kernel."""
    name = "a grid solve in one kernel, sweep-mid"
    if reason := _lacks(9.0):  # Mosaic GPU is written for Hopper and later.
        return {name: reason}
    given = jax.device_put(settings(workload))
    both = (jax.jit(partial(grid_values, workload.side, in_one_kernel=x)) for x in (False, True))
    return {name: compare(*(partial(each, *given) for each in both))}


CANDIDATES: dict[str, Callable[[], Figures]] = {
    "loops_on_the_card": loops_on_the_card,
    "one_kernel": one_kernel,
}


def attempt(name: str) -> Figures:
    """A candidate's figures, or how it failed. The caller must not hold the card's memory."""
    command = [sys.executable, "-m", __spec__.name, name]
    try:
        run = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    except subprocess.TimeoutExpired:
        return {name: f"FAILED: no answer in {PATIENCE} s"}
    if run.returncode:
        sys.stderr.write(run.stderr)
        return {name: f"FAILED with exit status {run.returncode}; its error is above"}
    return json.loads(run.stdout.splitlines()[-1])


if __name__ == "__main__":
    print(json.dumps(CANDIDATES[sys.argv[1]]()))
