"""Discounts that depend on the state or the action."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import reference

RNG = np.random.default_rng(0)
P, R = RNG.dirichlet(np.ones(5), (5, 3)), RNG.normal(size=(5, 3))
FACTORS = RNG.uniform(0.3, 1, (5, 3))


def discounted(factors):
    return jaxdp.with_discounts(jaxdp.dense_mdp(P, R), factors)


def expected(factors, gamma):
    return reference.value_iteration(P * factors.reshape(5, -1, 1), R, gamma)


@pytest.mark.parametrize(("factors", "gamma"), [(FACTORS, 0.9), (FACTORS[:, 0], 1.0)])
def test_the_factors_scale_the_rows(factors, gamma):
    solution = jaxdp.solve(discounted(factors), gamma)
    value, policy = expected(factors, gamma)
    np.testing.assert_allclose(solution.value, value, atol=1e-8)
    np.testing.assert_array_equal(solution.policy, policy)


def test_the_gradient_is_the_visits_times_the_value_ahead():
    value, policy = expected(FACTORS, 0.9)
    taken = np.eye(3)[policy]
    moves = np.einsum("sa,sat->st", taken * FACTORS, P)
    visits = np.linalg.inv(np.eye(5) - 0.9 * moves)[0]
    slope = jax.jit(jax.grad(lambda x: jaxdp.solve(discounted(x), 0.9).value[0]))(FACTORS)
    np.testing.assert_allclose(slope, 0.9 * visits[:, None] * taken * (P @ value), atol=1e-8)


def test_float32_keeps_the_complement_of_a_factor():
    stay = jaxdp.dense_mdp(np.ones((1, 1, 1), np.float32), np.ones(1, np.float32))
    solution = jaxdp.solve(jaxdp.with_discounts(stay, [0.9999]), 1.0)
    assert solution.converged
    assert float(solution.value[0]) == pytest.approx(1e4, rel=1e-6)  # A rounded factor loses 1e-4.


def test_a_factor_ends_no_sample_even_with_new_rewards():
    mdp, policy = jaxdp.with_rewards(discounted(np.zeros(5)), np.ones(5)), np.zeros(5, int)
    path = jaxdp.sample_trajectory(mdp, policy, jax.random.key(0), 20)
    assert path.reward.tolist() == [1.0] * 20
    assert not jaxdp.to_dense(mdp)[0].any()
    limit = np.linalg.matrix_power(P[:, 0], 256)[0]
    np.testing.assert_allclose(jaxdp.stationary_distribution(mdp, policy), limit, atol=1e-12)


def test_what_would_lose_the_discounts_refuses_them(tmp_path):
    for call in (
        jaxdp.average_reward,
        lambda mdp: jaxdp.robust_mdp(mdp, 0.1),
        lambda mdp: jaxdp.save(tmp_path / "m.npz", mdp),
        lambda mdp: jaxdp.save(tmp_path / "m.csv", mdp),
    ):
        with pytest.raises(ValueError, match="with_discounts"):
            call(discounted(FACTORS))
    with pytest.raises(ValueError, match="robust"):
        jaxdp.with_discounts(jaxdp.robust_mdp(jaxdp.dense_mdp(P, R), 0.1), FACTORS)


@pytest.mark.parametrize("bad", [1.5, -0.1, np.nan])
def test_a_bad_factor_is_named_or_marks_its_lane(bad):
    factors = FACTORS.copy()
    factors[2, 1] = bad
    with pytest.raises(ValueError, match=f"found {bad} at state 2, action 1"):
        discounted(factors)
    lanes = jax.vmap(lambda x: discounted(x).valid)(np.stack([FACTORS, factors]))
    assert lanes.tolist() == [True, False]
