"""Risk-sensitive values against plain NumPy in extended precision, and gradients by differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp

slow = functools.partial(pytest.param, marks=pytest.mark.exhaustive)


def lists(size=6, seed=0, dtype=np.float64, may_end=True):
    rng = np.random.default_rng(seed)
    shape = size, 2, 3
    chances = rng.dirichlet(np.ones(3), shape[:2])
    chances[0, 0] = 0.5, 0.5, 0
    rewards = rng.normal(size=shape)
    rewards[1, 1] = -np.inf
    done = (rng.random(shape) < 0.1) & may_end
    return rng.integers(size, size=shape), chances.astype(dtype), rewards.astype(dtype), done


def build(given, aversion):
    *arrays, done = given
    return jaxdp.risk_sensitive_mdp(jaxdp.sparse_mdp(*arrays, done=done), aversion)


def q_by_hand(given, aversion, value, gamma):
    successors, chances, rewards, done = given
    chances, is_barred = chances.astype(np.longdouble), rewards.min(-1) == -np.inf
    chances = chances / chances.sum(-1, keepdims=True)
    worth = np.nan_to_num(rewards, neginf=0) + gamma * np.where(done, 0, value[successors])
    mean = (chances * worth).sum(-1)
    if abs(aversion) < 1e-8:
        q = mean - aversion / 2 * (chances * (worth - mean[..., None]) ** 2).sum(-1)
    else:
        exponents = np.where(chances > 0, -np.longdouble(aversion) * worth, -np.inf)
        most = exponents.max(-1)
        q = -(most + np.log((chances * np.exp(exponents - most[..., None])).sum(-1))) / aversion
    return np.where(is_barred, -np.inf, q)


def by_hand(given, aversion, gamma=0.9, sweeps=400, best=lambda q: q.max(-1)):
    value = np.zeros(len(given[0]), np.longdouble)
    for _ in range(sweeps):
        value = best(q_by_hand(given, aversion, value, gamma))
    return value


def assert_proven(solution, exact):
    assert solution.converged
    assert abs(np.asarray(solution.value) - exact).max() <= float(solution.error_bound)


@pytest.mark.parametrize("dtype", [np.float64, slow(np.float32)])
def test_values_and_bounds_at_any_aversion(dtype):
    for seed, aversion in enumerate([0, 1e-12, 0.03, 0.5, -2, 40, 1e6, -1e6, 1e30]):
        given = lists(seed=seed, dtype=dtype)
        assert_proven(jaxdp.solve(build(given, aversion), 0.9), by_hand(given, dtype(aversion)))


@pytest.mark.parametrize(("dtype", "chance"), [(np.float64, 1e-307), (np.float32, 2e-38)])
def test_a_disaster_that_is_all_but_impossible(dtype, chance):
    chances, rewards = np.array([[[chance, 1]]], dtype), np.array([[[-1, 0]]], dtype)
    given, zero = (
        (np.zeros((1, 1, 2), int), chances, rewards, np.zeros((1, 1, 2), bool)),
        np.zeros(1),
    )
    for aversion in (1.0, round(1 - np.log(chance)), 1e4):
        ours = jaxdp.q_values(build(given, aversion), zero, 0.5)
        exact = q_by_hand(given, aversion, zero, 0.5).astype(float)
        np.testing.assert_allclose(ours, exact, rtol=0, atol=8 * np.finfo(dtype).eps)


@pytest.mark.exhaustive
def test_a_large_model_with_one_reward_for_each_action():
    successors, chances, rewards, done = lists(200)
    level = np.broadcast_to(rewards[..., :1], rewards.shape)
    given = successors, chances, level, done
    assert_proven(jaxdp.solve(build(given, 0.7), 0.9), by_hand(given, 0.7))


def test_costs_promise_no_short_episode():
    # Each step costs 1 and nearly surely ends, but the tilt makes going on the likely outcome.
    arrays = [[[0, 0]]], [[[0.01, 0.99]]], [[[-1.0, -1.0]]], [[[False, True]]]
    given = tuple(map(np.array, arrays))
    mdp, exact = build(given, 5.0), by_hand(given, 5.0, 0.99, 5000)
    cut = jaxdp.value_iteration(mdp, 0.99, max_iterations=3)
    assert 1 < abs(np.asarray(cut.value) - exact).max() <= float(cut.error_bound)


@pytest.mark.exhaustive
def test_random_policies_soft_control_and_plans():
    given = lists()
    mdp, policy = build(given, 0.8), np.where(given[2][..., 0] > -np.inf, [0.25, 0.75], 0)
    policy[1] = 1, 0
    earned = by_hand(given, 0.8, best=lambda q: (policy * np.where(policy > 0, q, 0)).sum(-1))
    assert_proven(jaxdp.evaluate_policy(mdp, policy, 0.9), earned)
    soft = by_hand(given, 0.8, best=lambda q: np.log(np.exp(q).sum(-1)))
    assert_proven(jaxdp.solve(mdp, 0.9, temperature=1.0), soft)
    assert_proven(jaxdp.backward_induction(mdp, 5, all_periods=False), by_hand(given, 0.8, 1, 5))
    best = jaxdp.solve(mdp, 0.9)
    tilted = jaxdp.evaluate_policy(jaxdp.worst_case(mdp, best.value, 0.9), best.policy, 0.9)
    np.testing.assert_allclose(tilted.value, best.value, rtol=1e-9)


def differences(function, at, step=1e-5):
    return [
        (function(at + step * e) - function(at - step * e)) / (2 * step) for e in np.eye(len(at))
    ]


def varied(given, x):
    successors, chances, rewards, done = given
    mixed = (1 - x[1]) * chances + x[1] * np.roll(chances, 1, 0)
    return successors, mixed, rewards + x[2] * np.arange(3)[None, None], done


def test_gradients_are_smooth_through_an_aversion_of_zero():
    given = lists()
    slope = jax.jit(jax.grad(lambda x: jaxdp.solve(build(varied(given, x), x[0]), 0.9).value[0]))
    for aversion in (0.0, -0.3, 5.0):
        at = np.array([aversion, 0.3, 0.1])
        expected = differences(lambda x: float(by_hand(varied(given, x), x[0])[0]), at)
        np.testing.assert_allclose(slope(at), expected, rtol=1e-6)


@pytest.mark.exhaustive
def test_the_second_derivative_at_zero_is_a_third_of_the_skew():
    given = np.zeros((1, 1, 2), int), np.array([[[0.2, 0.8]]]), np.array([[[4.0, -1.0]]]), None
    curve = jax.hessian(lambda x: jaxdp.solve(build(given, x), 0.5).value[0])(0.0)
    np.testing.assert_allclose(curve, 2 * (0.2 * 4**3 - 0.8) / 3, rtol=1e-12)


@pytest.mark.exhaustive
def test_the_average_reward_and_its_derivatives():
    given = lists(may_end=False)

    def read(aversion):
        solution = jaxdp.average_reward(build(given, aversion))
        return jnp.append(solution.value, solution.gain)

    both = jax.jit(lambda x: jax.jvp(read, (x,), (1.0,)))
    found, slope = both(0.4)
    bias, gain = np.asarray(found[:-1]), float(found[-1])
    np.testing.assert_allclose(q_by_hand(given, 0.4, bias, 1).max(-1), bias + gain, atol=1e-6)
    expected = (both(0.401)[0] - both(0.399)[0]) / 0.002
    np.testing.assert_allclose(slope, expected, atol=1e-4)


def test_what_cannot_be_done_is_refused():
    mdp = build(lists(), 1.0)
    with pytest.raises(ValueError, match="aversion must be finite, found inf"):
        build(lists(), np.inf)
    with pytest.raises(ValueError, match=r"risk-sensitive.* need gamma below 1"):
        jaxdp.solve(mdp, 1.0)
    with pytest.raises(ValueError, match="occupancy does not support risk-sensitive"):
        jaxdp.occupancy(mdp, [0] * 6, 0.9)
