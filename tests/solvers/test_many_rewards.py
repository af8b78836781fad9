"""Other rewards on the same transitions, one at a time and all at once."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import ConvergenceWarning, reference
from tests.examples import KINDS, A, Knobs, S, arrays, build, some_policy

GAMMA = 0.9
OTHER = np.random.default_rng(0).normal(size=(S, A))


@pytest.mark.parametrize("kind", KINDS)
def test_new_rewards_keep_the_masks_and_the_terminal_states(kind):
    mdp, (transitions, old) = build(kind), arrays(kind)
    rewards = np.where(old > -np.inf, OTHER * ~np.asarray(mdp.terminal)[:, None], -np.inf)
    changed = jaxdp.with_rewards(mdp, np.where(old > -np.inf, OTHER, np.nan))
    found = jaxdp.to_dense(changed)
    np.testing.assert_allclose(found[0], transitions, atol=1e-15)
    np.testing.assert_array_equal(found[1], rewards)
    assert jaxdp.sample_step(changed, 0, 1, jax.random.key(0)).reward == OTHER[0, 1]


def test_the_gradient_for_new_rewards_is_the_occupancy():
    mdp, (transitions, _) = build("grid"), arrays("grid")
    rewards = OTHER * ~np.asarray(mdp.terminal)[:, None]
    value, policy = reference.policy_iteration(transitions, rewards, GAMMA)
    found, slope = jax.value_and_grad(
        lambda r: jaxdp.solve(jaxdp.with_rewards(mdp, r), GAMMA).value[0]
    )(OTHER)
    assert found == pytest.approx(value[0])
    visits = np.linalg.inv(np.eye(S) - GAMMA * transitions[np.arange(S), policy])[0]
    np.testing.assert_allclose(
        slope, (visits * ~mdp.terminal)[:, None] * np.eye(A)[policy], atol=1e-12
    )


def test_new_rewards_copy_no_transitions_and_name_their_faults():
    mdp = build("sparse")
    assert jaxdp.with_rewards(mdp, OTHER[:, 0]).probabilities is mdp.probabilities
    with pytest.raises(ValueError, match="found inf at state 0, action"):
        jaxdp.with_rewards(mdp, np.full(S, np.inf))
    with pytest.raises(ValueError, match="state 0 has no available action"):
        jaxdp.with_rewards(mdp, np.full(S, -np.inf))


def inverse(kind, policy, gamma, mix=0.2):
    moves = np.einsum("sa,sat->st", policy, arrays(kind, Knobs(mix))[0])
    return np.linalg.inv(np.eye(S) - gamma * moves)


@pytest.mark.parametrize("kind", KINDS)
def test_the_successor_representation_is_the_inverse(kind):
    mdp, policy, always = build(kind), some_policy(kind), np.ones(S, int)
    found = jaxdp.successor_representation(mdp, policy, 1.0)
    np.testing.assert_allclose(found, inverse(kind, policy, 1.0), atol=1e-11)
    found = jaxdp.successor_representation(mdp, always, GAMMA, features=OTHER)
    np.testing.assert_allclose(found, inverse(kind, np.eye(A)[always], GAMMA) @ OTHER, atol=1e-12)


def test_the_successor_representation_has_a_gradient():
    policy = some_policy("sparse")
    slope = jax.jit(
        jax.grad(
            lambda mix: jaxdp.successor_representation(build("sparse", Knobs(mix)), policy, GAMMA)[
                0, 3
            ]
        )
    )(0.2)
    above, below = (inverse("sparse", policy, GAMMA, mix)[0, 3] for mix in (0.20001, 0.19999))
    assert slope == pytest.approx((above - below) / 2e-5, rel=1e-6)


def test_long_episodes_keep_their_digits_and_endless_ones_warn():
    swap, gamma = jaxdp.dense_mdp(np.float32([[[0, 1]], [[1, 0]]]), [0, 0]), 1 - 1e-6
    found = jaxdp.successor_representation(swap, [0, 0], gamma)
    np.testing.assert_allclose(found[0], np.array([1, gamma]) / (1 - gamma**2), rtol=1e-3)
    with pytest.warns(ConvergenceWarning, match="never end"):
        assert np.isnan(jaxdp.successor_representation(swap, [0, 0], 1.0)).all()


@pytest.mark.exhaustive
def test_a_large_model_needs_no_matrix():
    size = 20_000
    ring = jaxdp.sparse_mdp((np.arange(size)[:, None, None] + 1) % size, np.ones((size, 1, 1)), 0.0)
    found = jaxdp.successor_representation(ring, np.zeros(size, int), 0.5, features=np.eye(size, 2))
    np.testing.assert_allclose(found[-2:], [[0.25, 0.125], [0.5, 0.25]])
