"""Steps that take no time, against every policy evaluated in plain NumPy."""

import itertools

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import Status

S, A = 5, 2


def draw(seed):
    """Sparse rows. On odd seeds states 0 and 1 absorb, so that the gains differ."""
    rng = np.random.default_rng(seed)
    transitions = np.eye(S)[rng.integers(S, size=(S, A, 4))].mean(2)
    durations = rng.integers(1, 9, (S, A)) / 4 * (rng.random((S, A)) < 0.5)
    if seed % 2:
        transitions[:2], durations[:2] = np.eye(S)[:2, None], 1 + durations[:2]
    return transitions, rng.integers(-20, 20, (S, A)) / 8, durations


def evaluate(transitions, rewards, durations, policy):
    """A policy's gains and bias, or None if it has a closed class in which no time passes."""
    moves, paid, time = (x[np.arange(S), policy] for x in (transitions, rewards, durations))
    limit = (np.eye(S) + moves) / 2
    for _ in range(40):
        limit = limit @ limit
        limit /= limit.sum(1, keepdims=True)
    if (limit @ time < 1e-9).any():
        return None

    def per_unit_of_time(x):
        return limit @ (limit @ x / (limit @ time))

    gains = per_unit_of_time(paid)
    excess = np.linalg.solve(np.eye(S) - moves + limit, paid - gains * time)
    return gains, excess - per_unit_of_time(time * excess)


def best_gains(*case):
    """None if some policy lets no time pass."""
    values = [evaluate(*case, list(policy)) for policy in itertools.product(range(A), repeat=S)]
    return None if any(x is None for x in values) else np.max([x[0] for x in values], 0)


@jax.jit
def solve(transitions, rewards, durations):
    return jaxdp.average_reward(jaxdp.dense_mdp(transitions, rewards), durations=durations)


@pytest.mark.parametrize(
    "dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.exhaustive)]
)
def test_the_gain_is_the_best_ratio_of_two_averages(dtype):
    statuses = set()
    for seed in range(60):
        case = draw(seed)
        found, best = jax.device_get(solve(*(x.astype(dtype) for x in case))), best_gains(*case)
        statuses.add(int(found.status))
        assert found.status == (Status.INVALID_INPUT if best is None else Status.CONVERGED), seed
        if best is not None:
            assert abs(found.gains - best).max() <= found.error_bound + 1e-13
            bias = evaluate(*case, found.policy)[1]
            assert abs(found.value - bias).max() <= 1e3 * np.finfo(dtype).eps * (1 + np.ptp(bias))
    assert len(statuses) == 2


@pytest.mark.exhaustive
def test_a_duration_of_zero_has_the_derivative_of_a_growing_one():
    def total(t, transitions, rewards, durations):
        found = solve(transitions, rewards, durations + t)
        return found.gains.sum() + found.value.sum(), found.policy

    slope_of = jax.jit(jax.grad(total, has_aux=True))
    for case in (case for case in map(draw, range(20)) if best_gains(*case) is not None):
        slope, policy = jax.device_get(slope_of(0.0, *case))
        here, near, far = (
            np.sum(evaluate(*case[:2], case[2] + t, policy)) for t in (0, 1e-6, 2e-6)
        )
        assert slope == pytest.approx((4 * near - 3 * here - far) / 2e-6, rel=1e-5, abs=1e-6)


@pytest.mark.exhaustive
def test_a_given_policy_need_only_let_time_pass_itself():
    lever = jaxdp.dense_mdp(np.ones((1, 2, 1)), [[3.0, 1.0]])
    found = jaxdp.average_reward(lever, policy=[[0.75, 0.25]], durations=[[0, 2]])
    assert abs(found.gain - 2.5 / 0.5) <= found.error_bound < 1e-12


@pytest.mark.exhaustive
def test_a_ring_on_which_only_one_step_takes_time():
    state = np.arange(100)
    ring = jaxdp.sparse_mdp((state[:, None, None] + 1) % 100, np.ones((100, 1, 1)), 1.0 * state)
    found = jaxdp.average_reward(ring, durations=2.0 * (state == 7))
    assert found.converged
    assert abs(found.gain - state.sum() / 2) <= found.error_bound
