"""History, warm starts, policies and limits."""

import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import Status, reference
from jaxdp.fast.adaptive import Adaptive
from jaxdp.fast.in_place import GaussSeidel
from jaxdp.textbook.algorithms import PolicyIteration, ValueIteration

GRID = jaxdp.envs.gridworld(4, 4, slip=0.1)
ARRAYS = reference.gridworld(4, 4, 0.1)


@pytest.mark.parametrize(
    ("slip", "gamma", "value", "sweeps"),
    [
        (0, 0.9, -4.68559000, (7, 7)),
        (0, 0.99, -5.85198506, (7, 7)),
        (0, 1, -6, (7, 7)),
        (0.1, 0.9, -4.98877708, (19, 14)),
        (0.1, 0.99, -6.42825187, (21, 15)),
        (0.1, 1, -6.61699933, (21, 15)),
    ],
)
def test_gridworld_values_and_sweep_counts(slip, gamma, value, sweeps):
    for update, expected in zip(("jacobi", "gauss_seidel"), sweeps, strict=True):
        solution = jaxdp.value_iteration(
            jaxdp.envs.gridworld(4, 4, slip=slip), gamma, update=update, tol=1e-9, history=50
        )
        assert solution.value[0] == pytest.approx(value, abs=6e-9)
        assert np.argmax(np.asarray(solution.history.residual) < 1e-6) + 1 == expected


def test_history_holds_each_sweep_and_marks_unused_rows():
    solution = jaxdp.value_iteration(GRID, 0.9, tol=1e-9, history=50)
    history, used = jax.device_get(solution.history), int(solution.iterations)
    expected = reference.backward_induction(*ARRAYS, used, 0.9)[::-1]
    np.testing.assert_allclose(history.value[:used], expected[1:], atol=1e-13)
    np.testing.assert_allclose(
        history.residual[:used], np.abs(np.diff(expected, axis=0)).max(1), atol=1e-13
    )
    np.testing.assert_array_equal(history.policy[used - 1], solution.policy)
    assert np.isnan(history.value[used:]).all()
    assert (history.policy[used:] == -1).all()


def test_max_iterations_counts_single_sweeps_in_every_lane():
    limits = np.array([0, 1, 3, 11])
    lanes = jax.vmap(lambda n: jaxdp.value_iteration(GRID, 0.9, max_iterations=n))(limits)
    np.testing.assert_allclose(
        lanes.value, reference.backward_induction(*ARRAYS, 11, 0.9)[::-1][limits], atol=1e-13
    )
    np.testing.assert_array_equal(lanes.iterations, limits)
    assert (lanes.status == Status.MAX_ITERATIONS).all()
    errors = np.abs(lanes.value - reference.policy_iteration(*ARRAYS, 0.9)[0][None]).max(1)
    assert (errors <= lanes.error_bound).all()


def test_one_evaluation_sweep_is_value_iteration():
    solution = jaxdp.modified_policy_iteration(GRID, 0.9, evaluation_sweeps=1, max_iterations=5)
    np.testing.assert_allclose(
        solution.value, reference.backward_induction(*ARRAYS, 5, 0.9)[0], atol=1e-13
    )


def test_sutton_and_barto_example_4_1():
    corners = np.isin(np.arange(16), [0, 15]).reshape(4, 4)
    solution = jaxdp.evaluate_policy(
        jaxdp.envs.gridworld(4, 4, terminal=corners), np.full((16, 4), 0.25), 1.0
    )
    np.testing.assert_allclose(
        solution.value[:8], [0, -14, -20, -22, -14, -18, -20, -20], atol=1e-9
    )


def test_dict_policies_may_leave_out_terminals_and_mix_forms():
    actions = np.arange(16) % 2 * 2 + 1
    found = jaxdp.evaluate_policy(GRID, dict(enumerate(actions[:15])), 0.9)
    np.testing.assert_allclose(
        found.value, reference.evaluate_policy(*ARRAYS, actions, 0.9), atol=1e-10
    )
    weights = np.eye(4)[actions]
    weights[0] = [0, 0.25, 0, 0.75]
    found = jaxdp.evaluate_policy(GRID, dict(enumerate(actions)) | {0: {1: 0.25, 3: 0.75}}, 0.9)
    np.testing.assert_allclose(
        found.value, reference.evaluate_policy(*ARRAYS, weights, 0.9), atol=1e-10
    )


@pytest.mark.parametrize("gamma", [0.9, 1.0])
@pytest.mark.one_in(2)
def test_policy_iteration_evaluates_a_stochastic_first_policy_first(gamma):
    uniform = np.full((16, 4), 0.25)
    solution = jaxdp.policy_iteration(GRID, gamma, init_policy=uniform, history=8)
    values = np.asarray(solution.history.value)[: solution.iterations]
    np.testing.assert_allclose(
        values[0], reference.evaluate_policy(*ARRAYS, uniform, gamma), atol=1e-10
    )
    np.testing.assert_allclose(
        values[-1], reference.policy_iteration(*ARRAYS, gamma)[0], atol=1e-10
    )
    assert np.diff(values, axis=0).min() > -1e-10


def test_a_solution_carried_by_a_scan_saves_sweeps_and_traces_once():
    @chex.assert_max_traces(n=1)
    def replan(previous, slip):
        solution = jaxdp.value_iteration(jaxdp.envs.gridworld(4, 4, slip=slip), 0.99, init=previous)
        return solution, solution

    cold = jaxdp.value_iteration(jaxdp.envs.gridworld(4, 4, slip=0.7), 0.99)
    _, warm = jax.lax.scan(replan, cold, 0.7 + 1e-5 * jnp.arange(1, 4))
    assert (warm.sweeps <= 0.6 * cold.sweeps).all()
    expected, _ = reference.policy_iteration(*reference.gridworld(4, 4, 0.70003), 0.99)
    np.testing.assert_allclose(warm.value[-1], expected, atol=1e-6)


def test_a_second_eager_call_with_other_numbers_compiles_nothing(compilations):
    jaxdp.solve(GRID, 0.9)
    compilations.clear()
    jaxdp.solve(jaxdp.envs.gridworld(4, 4, slip=0.3, rewards=-2), 0.5)
    assert not compilations


def test_a_solution_and_a_model_print_as_a_summary():
    assert str(jaxdp.solve(GRID, 0.9)).startswith("Solution(CONVERGED, error_bound=")
    assert str(GRID) == "GridMDP(16 states, 4 actions, up to 3 successors, float64)"


def test_jit_cannot_take_one_method_for_another():
    """Its cache compares tree structures, and these methods have no fields to tell them apart."""
    methods = ValueIteration(), GaussSeidel(), PolicyIteration(), Adaptive(None)
    for one, other in itertools.combinations(methods, 2):
        assert jax.tree.structure(one) != jax.tree.structure(other)
