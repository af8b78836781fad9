"""The choice of a linear solver. Each test fails if the solver that it names is switched off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp.fast.equation import solve_system
from jaxdp.linear.on_host import solver as on_host
from tests.linear import examples

FEW_SWEEPS = 1000


def exported(system):
    leaves, structure = jax.tree.flatten(system)
    solve = jax.jit(lambda *leaves: tuple(solve_system(jax.tree.unflatten(structure, leaves))))
    program = jax.export.export(solve)(*leaves)
    assert "callback" not in program.mlir_module()
    return program.call(*leaves)


@pytest.mark.parametrize("transpose", [False, True])
def test_a_small_system_is_inverted_without_subtracting(transpose):
    walk, steps = examples.drifting(100, 0.75)
    if transpose:
        walk = walk._replace(rewards=1.0 * (np.arange(100) == 7))
    x, ok, sweeps = solve_system(walk, transpose=transpose)
    assert ok
    assert sweeps <= 2
    np.testing.assert_allclose(
        x[1:].sum() if transpose else x, steps[7] if transpose else steps, 1e-12
    )


@pytest.mark.parametrize("complement", [0.7, 1e-4])
def test_a_random_graph_needs_only_sweeps_or_bicgstab(complement, monkeypatch):
    calls = []
    monkeypatch.setattr(on_host, "solve", lambda *a: calls.append(1) or (a[3], False, 0))
    system = examples.scattered(1200, complement)
    x, ok, sweeps = solve_system(system)
    assert ok
    assert sweeps < FEW_SWEEPS
    assert not calls
    np.testing.assert_allclose(x, np.linalg.solve(examples.matrix(system), system.rewards), 1e-10)


@pytest.mark.usefixtures("on_cpu")
def test_slow_chains_go_to_sparse_elimination_lane_by_lane():
    cases = [examples.ring(1200, x) for x in (1e-9, 0.9, 1e-13)]
    systems = jax.tree.map(lambda *x: jnp.stack(x), *(system for system, _ in cases))
    x, ok, sweeps = jax.jit(jax.vmap(solve_system))(systems)
    assert ok.all()
    assert sweeps.max() < FEW_SWEEPS
    np.testing.assert_allclose(x, [value for _, value in cases], rtol=1e-13, atol=1e-15)


def test_an_exported_program_calls_no_host_and_is_rescued_by_dense_elimination():
    walk, steps = examples.drifting(200, 0.6)
    x, ok, _ = exported(walk)
    assert ok
    np.testing.assert_allclose(x, steps, rtol=1e-12)


@pytest.mark.exhaustive
def test_a_program_for_a_gpu_calls_no_host():
    traced = jax.jit(solve_system).trace(examples.ring(1200)[0])
    assert "callback" in traced.lower(lowering_platforms=("cpu",)).as_text()
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def _ring(kind, size, pay):
    state = np.arange(size)
    if kind == "function":

        def step(pay, s, action, event):
            return 1.0, (s + 1) % size, pay * (s == 0)

        return jaxdp.function_mdp(step, pay, states=size, num_actions=1, num_events=1)
    # State 0 lists its successor many times over, which makes the rows differ widely in length.
    rows = np.append(state, np.zeros(63, int))
    chances = np.where(rows == 0, 1 / 64, 1)
    return jaxdp.from_transitions(rows, 0 * rows, (rows + 1) % size, chances, pay * (rows == 0))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["function", "ragged"])
def test_evaluation_and_its_gradient_on_a_slow_ring(kind):
    size, gamma = 1200, 1 - 2.0**-30

    def value(pay):
        solution = jaxdp.evaluate_policy(_ring(kind, size, pay), np.zeros(size, int), gamma)
        return solution.value[5], solution.sweeps

    (found, sweeps), slope = jax.value_and_grad(value, has_aux=True)(3.0)
    exact = examples.ring(size, 1 - gamma)[1][5]
    assert (found, slope) == pytest.approx((3 * exact, exact), rel=1e-12)
    assert sweeps < FEW_SWEEPS


@pytest.mark.exhaustive
def test_a_long_queue_has_even_its_smallest_shares():
    size, up = 1200, 0.49
    state = np.arange(size)
    moves = np.clip(state[:, None, None] + [1, -1], 0, size - 1)
    queue = jaxdp.sparse_mdp(moves, np.broadcast_to([up, 1 - up], moves.shape), np.zeros(size))
    shares = (up / (1 - up)) ** state
    found = jaxdp.stationary_distribution(queue, np.zeros(size, int))
    np.testing.assert_allclose(found, shares / shares.sum(), rtol=1e-11)
