"""Whether the answers are right on this device, and how fast they come.

It needs only JAX, chex, NumPy and SciPy. The rival is the textbook loop on the same device, and
every call is timed in the same way. Without `jit`, JAX compiles that loop again on each call.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from experiments.benchmark import candidates, contenders, textbook
from experiments.benchmark.suites import Figures, Runs, once, operators, size, training, warm
from experiments.benchmark.suites.scale import million_settings
from experiments.benchmark.versus import seconds
from experiments.benchmark.workloads import (
    TOL,
    WORKLOADS,
    Grid,
    GridSweep,
    Inventory,
    Stored,
    Workload,
    grid,
    random_dense,
    random_sparse,
)
from jaxdp import reference
from jaxdp.models import capabilities

REFERENCE_ERROR = 1e-12
"""The share by which the NumPy reference itself may be off."""


def _arrays(mdp: jaxdp.MDP) -> tuple[np.ndarray, np.ndarray]:
    """In float64, with the full rows scaled to sum to 1."""
    transitions, rewards = (np.asarray(x, float) for x in jaxdp.to_dense(mdp))
    mass = transitions.sum(-1, keepdims=True)
    return transitions / np.where(mass > 0.999, mass, 1), rewards


def _error(solver: Any, mdp: jaxdp.MDP, gamma: float) -> float:
    exact, solution = reference.policy_iteration(*_arrays(mdp), gamma)[0], solver(mdp, gamma)
    error = np.abs(np.asarray(solution.value, float) - exact).max()
    allowed = float(solution.error_bound) + REFERENCE_ERROR * np.abs(exact).max()
    if not (solution.converged and error <= allowed):
        raise AssertionError(f"{solver.__name__} is off by {error} on {mdp}: {solution}")
    return error


def agreement(dtype: Any) -> Figures:
    """Every kind of model and every solver against the NumPy reference. Raises if one is wrong."""
    lists = random_sparse(300, 4, 4)
    weights, rewards = dtype(lists.probabilities), dtype(lists.rewards)
    state, action, _ = np.indices(weights.shape).reshape(3, -1)
    flat = state, action, np.ravel(lists.next_states), weights.ravel(), rewards[state, action]  # type: ignore[arg-type]
    parts = np.where(np.arange(len(state)) == 0, 64, 1)  # One long row makes the model ragged.
    ragged = [np.repeat(x, parts) for x in (*flat[:3], flat[3] / dtype(parts), flat[4])]
    dense = jaxdp.dense_mdp(*map(dtype, random_dense(200, 4)[1:]))
    stock = jaxdp.envs.perishable_inventory(2, 5, 20, unit_cost=dtype(3), tabulate=False)
    problems = {
        "grid at gamma 1": (jaxdp.solve, jaxdp.envs.gridworld(12, 12, slip=dtype(0.25)), 1.0),
        "sparse": (jaxdp.policy_iteration, jaxdp.sparse_mdp(lists[0], weights, rewards), 0.9),
        "ragged": (jaxdp.modified_policy_iteration, jaxdp.from_transitions(*ragged), 0.9),
        "dense": (jaxdp.value_iteration, dense, 0.9),
        "function": (jaxdp.solve, stock, 0.9),
    }
    errors = ", ".join(f"{name} {_error(*problem):.0e}" for name, problem in problems.items())
    return {f"largest error, {dtype.__name__}": f"{errors}; within every bound"}


def sweeps_and_gradients() -> Figures:
    """A sweep of values and their slopes, against the reference and its central differences."""

    def start_value(slip: Any, gamma: Any) -> Any:
        return jaxdp.solve(jaxdp.envs.gridworld(12, 12, slip=slip), gamma, tol=1e-10).value[0]

    def expected(slip: float, gamma: float, step: float = 1e-5) -> tuple[float, float]:
        arrays = (reference.gridworld(12, 12, slip + shift) for shift in (-step, 0, step))
        below, value, above = (reference.policy_iteration(*x, gamma)[0][0] for x in arrays)
        return value, (above - below) / (2 * step)

    axes = {"slip": [0.1, 0.3], "gamma": [0.9, 0.99]}

    def with_slope(slip: Any, gamma: Any) -> Any:
        return jax.value_and_grad(partial(start_value, gamma=gamma))(slip)

    found = jaxdp.sweep(with_slope, axes)
    exact = [[expected(slip, gamma) for gamma in axes["gamma"]] for slip in axes["slip"]]
    np.testing.assert_allclose(np.stack(found, -1), exact, rtol=1e-6)
    return {"a sweep of values and gradients": "equal to the reference's to six digits"}


def slow_chain(states: int = 1600, gamma: float = 1 - 1e-7) -> Figures:
    """A ring that pays in one state. It needs the elimination on the host."""
    onward, pays = np.roll(np.arange(states), -1), np.eye(states, 1)
    ring = jaxdp.sparse_mdp(onward[:, None, None], np.ones((states, 1, 1)), pays)
    time, solution = once(partial(jaxdp.solve, ring, gamma))
    exact = gamma ** (-np.arange(states) % states) / -np.expm1(states * np.log(gamma))
    assert solution.converged
    np.testing.assert_allclose(solution.value, exact, rtol=1e-6)
    return {f"a slow ring of {states:,} states": f"right to six digits; first call {seconds(time)}"}


def _ours(workload: Workload, tol: float) -> dict[str, Callable[[], Any]]:
    """Our calls, each of which gives the values."""
    if isinstance(workload, Grid | Stored):

        def values(mdp: jaxdp.MDP) -> jax.Array:
            return jaxdp.solve(mdp, workload.gamma, tol=tol).value

        mdp = contenders.build_model(workload)
        return {"solve": partial(values, mdp), "solve under jit": partial(jax.jit(values), mdp)}
    methods = [contender.method for contender in contenders.ours(workload)]
    if not isinstance(workload, Inventory):
        methods.append("plain vmap")  # That is under `jit`, and `sweep` is an eager call.
    return {method: contenders.our_call(method, workload) for method in methods}


def timed(name: str, workload: Workload, dtype: Any = np.float64) -> Figures:
    """Our calls on one workload, and the textbook loop with and without `jit`."""
    # Float32 is asked for a thousandth of the largest value that rewards of size 1 can give.
    tol = TOL if dtype is np.float64 else 1e-3 / (1 - workload.gamma)  # type: ignore[union-attr]
    name, figures = name if dtype is np.float64 else f"{name}, float32", {}
    with jax.enable_x64(dtype is np.float64):
        expected = theirs = None
        if not isinstance(workload, Inventory):
            loop, arguments = textbook.for_problems(list(workload.problems()), tol)
            arguments = jax.device_put(arguments)
            rival = partial(jax.jit(loop), *arguments)
            (first, expected), theirs = once(rival), warm(rival)
            eagerly = warm(partial(loop, *arguments))
            figures[f"{name}, textbook loop"] = (
                f"{seconds(theirs)} under jit, first call {seconds(first)}; "
                f"{seconds(eagerly)} without jit"
            )
        for method, call in _ours(workload, tol).items():
            (first, values), own = once(call), warm(call)
            assert values.dtype == dtype
            text = f"{seconds(own)}, first call {seconds(first)}"
            if expected is not None and theirs is not None:
                np.testing.assert_allclose(values.ravel(), expected.ravel(), rtol=0, atol=2 * tol)
                text += f"; {theirs / own:.3g}x the jitted textbook loop"
            figures[f"{name}, {method}"] = text
    return figures


def many_grids(workload: GridSweep) -> Figures:
    """A sweep of many chunks. The corners of its axes are checked by the textbook loop."""
    side, axes = workload.side, workload.axes

    def start_value(gamma: Any, slip: Any) -> Any:
        return jaxdp.solve(jaxdp.envs.gridworld(side, side, slip=slip), gamma, tol=TOL).value[0]

    call = partial(jaxdp.sweep, jax.jit(start_value), axes)
    (first, found), own = once(call), warm(call)
    for row, column in itertools.product((0, -1), repeat=2):
        problem = grid(side, axes["slip"][column]), axes["gamma"][row]
        loop, arguments = textbook.for_problems([problem], TOL)
        exact = jax.jit(loop)(*arguments)[0]
        np.testing.assert_allclose(found[row, column], exact, rtol=0, atol=2 * TOL)
    name = f"sweep of {found.size:,} settings of the {side}x{side} grid"
    return {name: f"{seconds(own)}, first call {seconds(first)}"}


def in_one_process(*runs: Callable[[], Figures]) -> Figures:
    """Several runs together, since a process takes seconds to start on a GPU."""
    return {name: text for run in runs for name, text in run().items()}


def _streaming_rate() -> float:
    """GB/s read and written by adding 1 to a large array, in place so that nothing is allocated."""
    add, array = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.zeros(2**27)

    def one_pass() -> jax.Array:
        nonlocal array
        array = add(array)
        return array

    return 2 * array.nbytes / warm(one_pass) / 1e9


def bandwidth(states: int = 10**7) -> Figures:
    """One backup, counting each array that it must read or write once."""
    side, most, figures = math.isqrt(states), _streaming_rate(), {}
    lists = jaxdp.sparse_mdp(*random_sparse(states, 4, 4))
    cells = jaxdp.envs.gridworld(side, side, slip=0.1)
    tables = {
        "sparse": (lists, (lists.successors, lists.probabilities, lists.rewards)),  # type: ignore[attr-defined]
        "grid": (cells, (cells.can_move, cells.terminal, cells.cell_rewards)),
    }
    for kind, (mdp, read) in tables.items():
        backup = jax.jit(partial(capabilities.backups, count=1))
        time = warm(partial(backup, mdp, mdp.start, jnp.asarray(0.99)))
        rate = (size(read) + 2 * mdp.start.nbytes) / time / 1e9
        share = f"{rate / most:.0%} of the {most:.0f} GB/s of a plain pass"
        figures[f"backup, {kind}, {mdp.num_states:,} states"] = f"{rate:.1f} GB/s, {share}"
    return figures


def _timed(names: str, dtype: Any = np.float64) -> Runs:
    return [partial(timed, name, WORKLOADS[name], dtype) for name in names.split()]


RUNS: Runs = [
    partial(in_one_process, partial(agreement, np.float64), partial(agreement, np.float32)),
    partial(in_one_process, sweeps_and_gradients, slow_chain),
    *_timed("sweep-mid sweep-seeds grid-million grid-as-sparse random-sparse dense inventory"),
    partial(in_one_process, *_timed("random-sparse dense", np.float32)),
    partial(in_one_process, million_settings, partial(many_grids, GridSweep(32, 317))),
    partial(in_one_process, *(partial(training.race, name) for name in training.JOBS)),
    partial(in_one_process, *operators.RUNS),
    bandwidth,
    *(partial(candidates.attempt, name) for name in candidates.CANDIDATES),
]
