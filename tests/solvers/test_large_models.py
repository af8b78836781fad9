"""Models too large for a direct solve."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import reference

N = 400
STATES = np.arange(N)


def line(forward, back, stay=0.0, *, ends=True):
    """A walk that pays 1 a step. Its second action is the same walk at a worse price."""
    neighbours = np.stack([STATES + 1, STATES - 1, STATES], -1)
    next_states = np.repeat(
        (np.clip(neighbours, 0, N - 1) if ends else neighbours % N)[:, None], 2, 1
    )
    rewards = np.stack([-1.0 - (STATES == 7), np.full(N, -3.0)], 1)
    chances = np.broadcast_to([forward, back, stay], next_states.shape)
    return jaxdp.sparse_mdp(next_states, chances, rewards, terminal=ends & (STATES == N - 1))


CHAINS = {
    "deterministic path": (line(1, 0), 1.0),
    "random walk": (line(0.5, 0.5), 1.0),
    "rare steps": (line(1e-6, 0, 1 - 1e-6), 1.0),
    "periodic ring": (line(1, 0, ends=False), 0.9999),
    "diffusing ring": (line(0.5, 0.5, ends=False), 0.9999),
    "drifting": (line(0.9, 0.05, 0.05), 0.5),
}


@pytest.mark.parametrize("solver", [jaxdp.solve, jaxdp.policy_iteration])
@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.one_in(5)
def test_slow_chains(name, solver):
    mdp, gamma = CHAINS[name]
    expected = reference.evaluate_policy(*jaxdp.to_dense(mdp), np.zeros(N, int), gamma)
    solution = solver(mdp, gamma)
    assert solution.converged
    np.testing.assert_allclose(solution.value, expected, rtol=1e-8, atol=1e-6)


def test_a_model_that_mixes_well_takes_tens_of_sweeps_at_any_gamma():
    mdp = jaxdp.envs.garnet(N, 4, 6)
    solution = jaxdp.solve(mdp, 0.9999)
    expected, policy = reference.policy_iteration(*jaxdp.to_dense(mdp), 0.9999)
    np.testing.assert_allclose(solution.value, expected, rtol=0, atol=1e-6)
    np.testing.assert_array_equal(solution.policy, policy)
    assert solution.sweeps < 200


def test_a_walled_off_cell_does_not_slow_solve_down():
    walls = np.zeros((12, 12), bool)
    walls[0, 1] = walls[1, 0] = True
    solution = jaxdp.solve(jaxdp.envs.gridworld(12, 12, slip=0.2, walls=walls), 0.9999)
    expected, _ = reference.policy_iteration(*reference.gridworld(12, 12, 0.2, walls), 0.9999)
    np.testing.assert_allclose(solution.value, expected, rtol=0, atol=1e-6)
    assert solution.sweeps < 5000  # Value iteration needs 230,000.


def test_evaluation_builds_no_matrix():
    size = 50_000
    mdp = jaxdp.envs.garnet(size, 2, 3)
    evaluate = (
        jax.jit(lambda mdp: jaxdp.evaluate_policy(mdp, np.zeros(size, int), 0.9))
        .lower(mdp)
        .compile()
    )
    assert evaluate.memory_analysis().temp_size_in_bytes < 100 * 8 * size
    value = np.asarray(evaluate(mdp).value)
    backed_up = (
        np.asarray(mdp.rewards)[0]
        + 0.9 * (np.asarray(mdp.probabilities) * value[np.asarray(mdp.successors)]).sum(0)[0]
    )
    np.testing.assert_allclose(value, backed_up, atol=1e-9)


@pytest.mark.one_in(2)
def test_a_tie_that_stalls_does_not_keep_solve_from_improving_upstream():
    transitions, rewards = np.zeros((65, 2, 65)), np.zeros((65, 2))
    transitions[0, :, 0] = 1
    transitions[1, :, :3] = [0, 0.5, 0.5], [0.5, 0.5, 0]
    transitions[2, :, :3] = [0.001, 0, 0.999], [0, 0.001, 0.999]
    rewards[1:3] = -2, -1
    solution = jaxdp.solve(jaxdp.dense_mdp(transitions, rewards, terminal=np.arange(65) > 2), 1.0)
    np.testing.assert_allclose(solution.value[:3], [0, -2, -1002], atol=1e-6, rtol=0)
