"""Whether the answers are right on this device, and how fast they come.

It needs only JAX, chex, NumPy and SciPy. The rival is the textbook loop on the same device.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxdp
from experiments.benchmark import contenders, textbook
from experiments.benchmark.suites import Figures, Runs, once, size, warm
from experiments.benchmark.suites.scale import million_settings
from experiments.benchmark.versus import seconds
from experiments.benchmark.workloads import (
    TOL,
    WORKLOADS,
    Inventory,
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


def _by_hand(workload: Any) -> Any:
    """The textbook loop on this workload, under `vmap` if that is a sweep."""
    models, gammas = zip(*workload.problems(), strict=True)
    loop: Any = textbook.value_iteration if models[0].next_states is None else textbook.on_lists
    # What all settings share is passed once.
    shared = [
        all(np.array_equal(x, column[0]) for x in column) for column in zip(*models, strict=True)
    ]
    columns = zip(zip(*models, strict=True), shared, strict=True)
    arrays = [column[0] if same else np.stack(column) for column, same in columns]
    axes = [None if same else 0 for x, same in zip(arrays, shared, strict=True) if x is not None]
    given = jax.device_put([*(x for x in arrays if x is not None), np.array(gammas)])
    return partial(jax.jit(jax.vmap(partial(loop, tol=TOL), (*axes, 0))), *given)


def timed(name: str) -> Figures:
    """Our calls on one workload."""
    workload, figures = WORKLOADS[name], {}
    rival = None if isinstance(workload, Inventory) else _by_hand(workload)
    expected, theirs = (np.ravel(once(rival)[1]), warm(rival)) if rival else (None, None)
    for contender in contenders.ours(workload):
        solve = contender.prepare(workload)
        (first, values), own = solve(), min(solve()[0] for _ in range(5))
        text = f"{seconds(own)}, first call {seconds(first)}"
        if expected is not None and theirs is not None:
            np.testing.assert_allclose(values, expected, rtol=0, atol=2 * TOL)
            text += f"; by hand {seconds(theirs)}: {theirs / own:.3g}x"
        figures[f"{name}, {contender.method}"] = text
    return figures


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
    backup = partial(
        jax.jit(partial(capabilities.backups, count=1)), mdp, mdp.start, jnp.asarray(0.99)
    )
    rate = (size(mdp) + mdp.start.nbytes) / warm(backup) / 1e9
    most = _streaming_rate()
    share = f"{rate / most:.0%} of the {most:.0f} GB/s of a plain pass"
    return {"backup, sparse, 10^7 states": f"{rate:.1f} GB/s, {share}"}


_TIMED = ["sweep-mid", "sweep-seeds", "grid-million", "grid-as-sparse", "random-sparse", "dense"]
RUNS: Runs = [
    partial(agreement, np.float64),
    partial(agreement, np.float32),
    sweeps_and_gradients,
    *(partial(timed, name) for name in [*_TIMED, "inventory"]),
    million_settings,
    bandwidth,
]
