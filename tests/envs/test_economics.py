"""Staged problems at full size, against figures found by other code."""

import jax
import numpy as np
import pytest

import jaxdp
from experiments.benchmark import by_hand, staged_models
from jaxdp import envs


def test_optimal_savings():
    value = np.asarray(jaxdp.solve(envs.savings(), 0.98).value)
    np.testing.assert_allclose(value[[0, -1]], [-57.73219026, -42.81299469], atol=1e-6, rtol=0)


@pytest.mark.exhaustive
def test_optimal_savings_converges_in_float32():
    solution = jaxdp.solve(envs.savings(wage=np.float32(1)), 0.98)
    assert solution.converged
    assert solution.value.dtype == np.float32
    assert abs(float(solution.value[0]) + 57.73219026) <= solution.error_bound


def test_a_risk_aversion_of_one_pays_the_logarithm():
    one, two = (jaxdp.to_dense(envs.savings(5, 3, risk_aversion=x))[1] for x in (1.0, 2.0))
    np.testing.assert_allclose(np.exp(one), -1 / two)


def test_the_seasonal_inventory():
    chances = by_hand.seasonal_demand()
    plan = staged_models.seasonal(chances)
    with jax.numpy_rank_promotion("allow"):
        np.testing.assert_array_equal(plan.policy, by_hand.seasonal_by_hand(chances)[1])
    assert plan.converged
    assert float(plan.value[0, 0]) == pytest.approx(-3654.5733722, abs=1e-7)


def test_the_airline():
    requests = by_hand.airline_requests()
    expected = by_hand.airline_by_hand(requests)
    np.testing.assert_allclose(staged_models.airline(requests), expected, atol=1e-8, rtol=0)


def test_a_large_inventory_keeps_its_actions_and_its_drawn_rewards():
    mdp = envs.inventory(80, demand=np.full(50, 0.02))
    stock, order, wanted = np.ogrid[:81, :81, :50]
    paid = 8 * np.minimum(stock + order, wanted) - 4 * (order > 0) - 2 * order - (stock + order)
    rewards = np.where((stock + order)[..., 0] <= 80, paid.mean(-1), -np.inf)
    np.testing.assert_allclose(jaxdp.to_dense(mdp)[1], rewards, atol=1e-11)
    keys = jax.random.split(jax.random.key(0), 100)
    steps = jax.vmap(lambda key: jaxdp.sample_step(mdp, 3, 20, key))(keys)
    np.testing.assert_array_equal(steps.reward, 8 * (23 - steps.next_state) - 67)
