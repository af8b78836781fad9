"""A jump along the last change saves backups where it helps, and never spoils the answer."""

import numpy as np
import pytest

import jaxdp
from jaxdp import reference

STATES = 80


def operator(transitions, rewards, dtype=np.float64):
    expect = lambda table, value: table @ value  # noqa: E731
    return jaxdp.operator_mdp(expect, dtype(transitions), rewards=dtype(rewards), may_end=True)


def draw(seed):
    """Rows that mostly stay near, in 64ths so that float32 holds them. Odd seeds can end."""
    rng, states = np.random.default_rng(seed), np.arange(STATES)
    near = (states[:, None, None] + rng.integers(-3, 4, (STATES, 3, 64))) % STATES
    chosen = np.where(rng.random(near.shape) < 0.1, rng.integers(STATES, size=near.shape), near)
    transitions = np.eye(STATES)[chosen].mean(2)
    transitions[::7] /= 1 + seed % 2
    return transitions, np.float32(rng.normal(size=(STATES, 3)) * 10.0 ** rng.integers(-3, 4))


def test_one_persistent_shock_is_extrapolated_away():
    """Each change is exactly 0.9 gamma times the last, apart from what all states share."""
    transitions = (0.9 * np.eye(STATES) + 0.1 / STATES)[:, None]
    rewards, gamma = np.linspace(0, 1, STATES), 0.95
    mdp = operator(transitions, rewards[:, None])
    solution = jaxdp.solve(mdp, gamma)
    exact = 0.5 / (1 - gamma) + (rewards - 0.5) / (1 - 0.9 * gamma)
    assert jaxdp.choose_method(mdp, gamma).method == "extrapolated value iteration"
    assert np.abs(solution.value - exact).max() <= solution.error_bound <= 1e-6
    assert solution.sweeps == 5  # Plain backups need log(1e-7) / log(0.855), about 100.


@pytest.mark.parametrize(
    "dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.exhaustive)]
)
def test_drawn_models_are_within_their_bounds(dtype):
    # In float32, the rounding of a sum of 80 terms over 100 steps may exceed the tolerance.
    gammas = 0.5, 0.9, 0.99 if dtype == np.float64 else 0.8
    for seed in range(24):
        (transitions, rewards), gamma = draw(seed), gammas[seed % 3]
        solution = jaxdp.solve(operator(transitions, rewards, dtype), gamma)
        exact = reference.policy_iteration(transitions, np.float64(rewards), gamma)[0]
        assert solution.converged
        assert np.abs(solution.value - exact).max() <= solution.error_bound + 1e-12 * max(
            abs(exact)
        )


@pytest.mark.exhaustive
def test_a_free_cycle_at_gamma_one_keeps_no_value_that_jumped_too_high():
    """Action 0 stays for free. Action 1 pays, and then ends with chance 0.1 or moves on."""
    transitions = np.stack([np.eye(STATES), 0.9 * np.roll(np.eye(STATES), 1, 1)], 1)
    rewards = np.stack([np.zeros(STATES), np.linspace(0, 0.1, STATES)], 1)
    exact = np.linalg.solve(np.eye(STATES) - transitions[:, 1], rewards[:, 1])
    solution = jaxdp.solve(operator(transitions, rewards), 1.0)
    assert solution.converged
    np.testing.assert_allclose(solution.value, exact, rtol=1e-9)
