"""Other rewards on the same transitions, one at a time and all at once."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import ConvergenceWarning, Status, reference
from tests.examples import KINDS, TERMINAL, A, Knobs, S, arrays, build, some_policy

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


LANES = np.random.default_rng(1).normal(size=(5, S))


def in_lanes(mdp, policy, gamma, rewards=LANES):
    return jax.vmap(lambda r: jaxdp.evaluate_policy(jaxdp.with_rewards(mdp, r), policy, gamma))(
        rewards
    )


@pytest.mark.one_in(5)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("gamma", "is_random"), [(GAMMA, False), (1.0, True)])
def test_lanes_of_rewards_have_their_own_values(kind, gamma, is_random):
    mdp, policy = build(kind), some_policy(kind)
    if not is_random:
        policy = np.eye(A)[jaxdp.solve(mdp, 1.0).policy]
    found = in_lanes(mdp, policy if is_random else policy.argmax(1), gamma)
    expected = (LANES * ~np.asarray(mdp.terminal)) @ inverse(kind, policy, gamma).T
    assert found.converged.all()
    np.testing.assert_allclose(found.value, expected, atol=1e-10)


def test_lanes_of_rewards_keep_their_faults():
    # The last state is terminal, and its first action is ruled out.
    moves = np.eye(3)[[[1, 2], [0, 2], [2, 2]]]
    mask, ends = [[True, True], [True, True], [False, True]], [False, False, True]
    mdp = jaxdp.dense_mdp(moves, np.zeros((3, 2)), terminal=ends, action_mask=mask)
    rewards = np.array([[np.nan, 0, 0], [1, 2, 9], [0, 4, 9]])
    program = jax.jit(lambda mdp: in_lanes(mdp, [0, 1, 0], 0.5, rewards))
    found = program(mdp)
    assert found.status.tolist() == [Status.INVALID_INPUT, Status.CONVERGED, Status.CONVERGED]
    np.testing.assert_allclose(found.value[1:], [[2, 2, 0], [2, 4, 0]])
    assert found.policy[1].tolist() == [0, 1, 1]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dtype", "gamma"), [(np.float32, 0.999), (np.float32, 0.9999), (np.float64, 1 - 1e-9)]
)
def test_lanes_of_rewards_keep_their_digits_where_factors_lose_them(dtype, gamma):
    swap = jaxdp.dense_mdp(dtype([[[0, 1]], [[1, 0]]]), [0, 0])
    found = in_lanes(swap, [0, 0], gamma, dtype([[-8, -9], [-9, -8]]))
    assert found.converged.all()
    expected = -np.array([8 + 9 * gamma, 9 + 8 * gamma]) / ((1 - gamma) * (1 + gamma))
    np.testing.assert_allclose(found.value[0], expected, rtol=16 * np.finfo(dtype).eps)


@pytest.mark.exhaustive
@pytest.mark.parametrize("order", [((None, 0), (0, None)), ((0, None), (None, 0))])
def test_lanes_of_rewards_nest_with_other_lanes_and_have_gradients(order):
    mdp, policy, gammas = build("sparse"), some_policy("sparse"), np.array([0.5, GAMMA])

    def start_value(rewards, gamma):
        return jaxdp.evaluate_policy(jaxdp.with_rewards(mdp, rewards), policy, gamma).value[0]

    both = jax.vmap(jax.vmap(jax.value_and_grad(start_value), order[0]), order[1])(LANES, gammas)
    values, slopes = (x if order[1][0] == 0 else x.swapaxes(0, 1) for x in both)
    visits = np.stack([inverse("sparse", policy, g)[0] for g in gammas]) * ~TERMINAL
    np.testing.assert_allclose(values, LANES @ visits.T, atol=1e-10)
    np.testing.assert_allclose(slopes, np.broadcast_to(visits, slopes.shape), atol=1e-10)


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
