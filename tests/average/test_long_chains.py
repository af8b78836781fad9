"""The average reward on chains of thousands of states."""

import numpy as np
import pytest

import jaxdp
from experiments.benchmark.slow_chains import service_rate

pytestmark = pytest.mark.exhaustive
SIZE = 1600


def test_a_queue_whose_greedy_policy_is_unstable_in_float32():
    successors, chances, rewards = service_rate(SIZE)
    mdp = jaxdp.sparse_mdp(successors, chances.astype(np.float32), rewards.astype(np.float32))
    solution = jaxdp.average_reward(mdp)
    assert solution.converged
    assert solution.gain == pytest.approx(-10.4950035913, rel=1e-5)


def test_a_fair_walk_between_two_ends_stops_at_a_better_state_on_the_way():
    state = np.arange(SIZE)
    moves = np.array([[1, -1, 0, 0], [2, -2, 0, 0], [0, 0, 0, 0]])
    successors = np.clip(state[:, None, None] + moves, 0, SIZE - 1)
    successors[[0, -1]] = state[[0, -1], None, None]
    rewards = np.random.default_rng(0).random((SIZE, 3)) / 2
    rewards[0], rewards[500, 2], rewards[-1] = 1, 1.6, 2
    # A long step from beside an end is cut short there, and so would not be fair.
    is_fair = np.c_[state >= 0, (state > 1) & (state < SIZE - 2), state >= 0]
    mdp = jaxdp.sparse_mdp(
        successors, np.full(successors.shape, 0.25), rewards, action_mask=is_fair
    )
    solution = jaxdp.average_reward(mdp)
    assert solution.converged
    best = np.interp(state, [0, 500, SIZE - 1], [1, 1.6, 2])  # The least concave majorant.
    assert abs(solution.gains - best).max() <= solution.error_bound <= 1e-6
