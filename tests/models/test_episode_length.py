"""The bound on the length of an episode, and the solves at gamma 1 that rest on it."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import ConvergenceWarning, Status, reference
from jaxdp.models.episode_length import as_finite

LONG = 5000


def small_model(seed):
    """Twelve states in three stretches, with steps back inside each, and a chance of ending."""
    rng = np.random.default_rng(seed)
    first = np.arange(12)[:, None, None] // 4 * 4
    following = np.minimum(first + rng.integers(5, size=(12, 2, 3)), 11)
    following[..., 0] = np.minimum(np.arange(12) + 1, 11)[:, None]
    chances = rng.dirichlet([0.7, 1, 1], (12, 2))
    return jaxdp.sparse_mdp(following, chances, np.ones((12, 2)), terminal=np.arange(12) == 11)


def test_no_policy_can_expect_a_longer_episode():
    ratios = []
    for seed in range(30):
        mdp = small_model(seed)
        if (finite := as_finite(mdp)) is not None:
            transitions, rewards = jaxdp.to_dense(mdp)
            longest = reference.policy_iteration(transitions, rewards, 1 - 1e-13)[0].max()
            ratios.append(finite.most_steps / longest)
    assert len(ratios) >= 25
    assert 1 <= min(ratios) <= max(ratios) < 10


def test_the_waits_in_states_that_are_rarely_left_add_up():
    following = np.array([[[0, 1]], [[1, 2]], [[2, 2]]])
    chances = np.array([[[1 - 1e-6, 1e-6]], [[1 - 1e-5, 1e-5]], [[1, 0]]])
    steps = as_finite(jaxdp.sparse_mdp(following, chances, [1.0, 1.0, 0.0])).most_steps
    assert 1.1e6 <= steps < 3e6


def test_there_is_no_bound_if_a_policy_can_go_round_forever():
    following = np.array([[[1], [2]], [[0], [2]], [[2], [2]]])
    mdp = jaxdp.sparse_mdp(
        following, np.ones((3, 2, 1)), np.zeros((3, 2)), terminal=np.arange(3) == 2
    )
    assert as_finite(mdp) is None


def test_a_bound_is_not_kept_for_arrays_that_can_change():
    mdp = jaxdp.sparse_mdp([[[0, 1]], [[1, 1]]], np.full((2, 1, 2), 0.5), [1.0, 0.0])
    mdp = jax.tree.map(np.array, mdp)
    assert as_finite(mdp).most_steps < 100
    mdp.probabilities[:, 0, 0] = 0.99, 0.01
    assert as_finite(mdp).most_steps >= 100


def toll_road(waiting_pays=0.0, dtype=np.float64):
    """Ten states to a road. Driving on costs 1, and fails half the time. The last state absorbs.

    The step into it pays 7, so it is worth driving only from the last three states before it.
    """
    state = np.arange(LONG)
    is_last, onward = state % 10 == 9, state[state % 10 < 9]
    rows = [
        (state, 0, state, 1.0, np.where(is_last, 0, waiting_pays)),
        (onward, 1, onward, 0.5, -1.0),
        (onward, 1, onward + 1, 0.5, np.where(is_last[onward + 1], 6.0, -1.0)),
    ]
    *listed, chances, rewards = np.hstack([np.broadcast_arrays(*row) for row in rows])
    return jaxdp.from_transitions(*np.int32(listed), dtype(chances), dtype(rewards))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_waiting_for_free_counts_as_an_end(dtype):
    mdp = toll_road(dtype=dtype)
    assert as_finite(mdp) is not None
    solution = jaxdp.solve(mdp, 1.0)
    exact = np.tile([0, 0, 0, 0, 0, 0, 1, 3, 5, 0], LONG // 10)
    assert solution.converged
    assert np.abs(solution.value - exact).max() <= solution.error_bound <= 1e-3
    np.testing.assert_array_equal(solution.policy, exact > 0)


@pytest.mark.exhaustive
def test_waiting_that_pays_does_not():
    assert as_finite(toll_road(1e-9)) is None
    with pytest.warns(ConvergenceWarning):
        assert jaxdp.solve(toll_road(1e-9), 1.0).status == Status.UNBOUNDED


@pytest.mark.exhaustive
def test_the_gradient_by_the_rewards_counts_the_visits():
    state = np.arange(LONG)
    following = np.stack([state, np.minimum(state + 1, LONG - 1)], 1)[:, None]
    chances, terminal = np.broadcast_to([0.75, 0.25], following.shape), state % 10 == 9
    mdp = jaxdp.sparse_mdp(following, chances, np.zeros((LONG, 1)), terminal=terminal)
    assert as_finite(mdp) is not None

    def start_value(rewards):
        return jaxdp.solve(jaxdp.with_rewards(mdp, rewards), 1.0).value[0]

    visits = jax.jit(jax.grad(start_value))(np.ones((LONG, 1)))
    np.testing.assert_allclose(visits[:, 0], 4 * (state < 9), atol=1e-9)
