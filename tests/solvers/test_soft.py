"""Entropy-regularised control."""

import functools

import numpy as np
import pytest

import jaxdp
from jaxdp import reference
from tests.examples import MASK, TERMINAL, arrays, build

SOLVERS = [
    jaxdp.value_iteration,
    functools.partial(jaxdp.value_iteration, update="gauss_seidel"),
    jaxdp.policy_iteration,
    jaxdp.modified_policy_iteration,
]


@pytest.mark.parametrize("solver", SOLVERS)
def test_matches_the_reference_from_cold_to_hot(solver):
    for temperature in (1e-6, 0.3, 1e3):
        solution = solver(build("sparse"), 0.9, temperature=temperature)
        value, _ = reference.value_iteration(
            *arrays("sparse"), 0.9, temperature=temperature, change=1e-16
        )
        assert solution.converged
        assert (
            np.abs(solution.value - value).max()
            <= solution.error_bound + 1e-14 * np.abs(value).max()
        )
        np.testing.assert_allclose(solution.policy.sum(1), 1)
        assert (solution.policy[~MASK] == 0).all()
        assert solution.value[TERMINAL] == 0


@pytest.mark.parametrize(
    ("solver", "size", "steps"), [(jaxdp.policy_iteration, 90, 10), (jaxdp.solve, 90, 40)]
)
def test_newton_handles_gamma_0_9999_in_a_handful_of_steps(solver, size, steps):
    mileage = np.arange(size)  # Rust's bus engines: keep, or replace.
    next_states = np.minimum(
        np.stack([mileage, 0 * mileage], 1)[..., None] + np.arange(3), size - 1
    )
    rewards = np.stack([-0.003 * mileage, np.full(size, -10.0)], 1)
    mdp = jaxdp.sparse_mdp(
        next_states, np.broadcast_to([0.35, 0.63, 0.02], next_states.shape), rewards
    )
    solution = solver(mdp, 0.9999, temperature=1.0)
    q = reference.q_values(*jaxdp.to_dense(mdp), np.asarray(solution.value), 0.9999)
    assert solution.converged
    assert solution.iterations <= steps
    np.testing.assert_allclose(np.logaddexp(*q.T), solution.value, rtol=0, atol=2e-10)


def test_log_policy_does_not_underflow():
    value, _ = reference.value_iteration(*arrays("sparse"), 0.9, temperature=1e-5)
    expected = (reference.q_values(*arrays("sparse"), value, 0.9) - value[:, None]) / 1e-5
    found = jaxdp.log_policy(build("sparse"), value, 0.9, 1e-5)
    np.testing.assert_allclose(found[~TERMINAL], expected[~TERMINAL], atol=1e-6)
    assert found[MASK].min() < -1e4


def test_a_temperature_at_gamma_one_is_refused():
    with pytest.raises(ValueError, match="temperature needs gamma below 1"):
        jaxdp.solve(build("sparse"), 1.0, temperature=0.1)
