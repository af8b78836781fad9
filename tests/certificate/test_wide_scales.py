"""A huge value in one state excuses no error in another, and float32 keeps the caller's gamma."""

import functools
import warnings
from fractions import Fraction

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import Status, reference

slow = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
SOLVERS = [
    pytest.param(jaxdp.solve, id="solve"),
    pytest.param(jaxdp.value_iteration, id="jacobi"),
    slow(functools.partial(jaxdp.value_iteration, update="gauss_seidel"), id="gauss_seidel"),
    slow(jaxdp.policy_iteration, id="policy"),
    slow(jaxdp.modified_policy_iteration, id="modified"),
]


def swept(backup, states, gamma):
    """The fixed point by plain sweeps in float64, which round each state at its own scale."""
    value = np.zeros(states)
    for _ in range(int(np.log(1e-45) / np.log(gamma))):
        value = backup(value)
    return value


def one_state(dtype=np.float32):
    return jaxdp.dense_mdp(np.ones((1, 1, 1), dtype), np.ones((1, 1), dtype))


@functools.cache
def lava(penalty):
    cells = np.full((12, 12), -1.0)
    cells[8:11, 1:4] = penalty
    transitions, rewards = reference.gridworld(12, 12, 0.1, rewards=cells)
    rows = transitions.reshape(-1, 144)
    best = swept(lambda v: (rewards + 0.99 * (rows @ v).reshape(144, 4)).max(1), 144, 0.99)
    return cells, transitions, rewards, best


@pytest.mark.parametrize("penalty", [-1e6, -1e9])
@pytest.mark.parametrize("solver", SOLVERS)
def test_lava_spoils_no_other_cell_in_float32(solver, penalty):
    cells, transitions, rewards, best = lava(penalty)
    solution = solver(jaxdp.envs.gridworld(12, 12, slip=0.1, rewards=np.float32(cells)), 0.99)
    taken = np.arange(144), np.asarray(solution.policy)
    chain, paid = transitions[taken], rewards[taken]
    earned = swept(lambda v: paid + 0.99 * chain @ v, 144, 0.99)
    assert solution.converged
    assert solution.value.dtype == np.float32
    np.testing.assert_allclose(solution.value, best, rtol=1e-3)
    np.testing.assert_allclose(earned, best, rtol=1e-3)
    assert penalty != -1e6 or best[0] == pytest.approx(-21.4719, abs=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_growth_model_whose_poorest_state_is_worth_minus_1e15(solver):
    capital = np.linspace(1e-6, 2, 200)
    eaten = capital[:, None] ** 0.65 - capital[None]
    rewards = np.where(eaten > 0, -(abs(eaten) ** -4) / 4, -np.inf)
    best = swept(lambda v: (rewards + 0.95 * v[None]).max(1), 200, 0.95)
    chosen = np.broadcast_to(np.arange(200)[None, :, None], (200, 200, 1))
    solution = solver(jaxdp.sparse_mdp(chosen, np.ones(chosen.shape), rewards), 0.95)
    assert solution.converged
    assert best[100] == pytest.approx(-6254.9925, abs=1e-4)
    np.testing.assert_allclose(solution.value, best, rtol=1e-6)
    np.testing.assert_array_equal(solution.policy, (rewards + 0.95 * best[None]).argmax(1))


@pytest.mark.parametrize("gamma", [0.999, 0.9999999, 1 - 1e-8])
@pytest.mark.parametrize("solver", SOLVERS)
def test_float32_solves_for_the_gamma_that_was_passed(solver, gamma):
    with jax.enable_x64(False), warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxdp.ConvergenceWarning)
        solution = solver(one_state(), gamma)
    value = 1 / (1 - Fraction(gamma))
    error = abs(Fraction(float(solution.value[0])) - value)
    assert error <= float(solution.error_bound)
    assert solution.status != Status.INVALID_INPUT
    assert error <= value / 1000 or not solution.converged
    assert solution.converged or gamma > 0.999


def test_occupancy_near_gamma_one_in_float32():
    chain = np.array([[0.5, 0.5, 0], [0, 0.25, 0.75], [0.125, 0, 0.875]])
    with jax.enable_x64(False):
        mdp = jaxdp.dense_mdp(np.float32(chain[:, None]), np.ones((3, 1), np.float32))
        visits = jaxdp.occupancy(mdp, np.zeros(3, int), 0.99999)
    expected = np.linalg.inv(np.eye(3) - 0.99999 * chain)[0]
    np.testing.assert_allclose(visits[:, 0], expected, rtol=1e-3)


@pytest.mark.parametrize("mixes", [True, False])
def test_a_count_based_agent_converges_from_warm_starts(mixes):
    """An action that has not been tried is believed to lead anywhere, or else to stay put."""
    untried = np.full((50, 50), 0.02) if mixes else np.eye(50)
    rng, states, actions = np.random.default_rng(0), 50, 4
    world = rng.dirichlet(np.full(states, 0.05), (states, actions))
    rewards, counts = rng.random((states, actions)), np.zeros(world.shape)

    @jax.jit
    def plan(transitions, rewards, init):
        mdp = jaxdp.dense_mdp(transitions, rewards)
        return jaxdp.value_iteration(mdp, 0.99, tol=1e-2, init=init)

    state, previous, warm_sweeps, cold_sweeps = 0, np.zeros(states, np.float32), 0, 0
    for _ in range(200):
        visits = counts.sum(2, keepdims=True)
        believed = np.where(visits > 0, counts / np.maximum(visits, 1), untried[:, None])
        hoped = rewards * (visits[..., 0] > 0) + 1 / np.sqrt(np.maximum(visits[..., 0], 1))
        with jax.enable_x64(False):
            model = np.float32(believed), np.float32(hoped)
            warm, cold = jax.device_get([plan(*model, init) for init in (previous, 0 * previous)])
        assert (warm.status, cold.status) == (Status.CONVERGED, Status.CONVERGED)
        assert abs(warm.value - cold.value).max() <= 2e-2
        previous = warm.value
        warm_sweeps, cold_sweeps = warm_sweeps + warm.sweeps, cold_sweeps + cold.sweeps
        for _ in range(20):
            action = warm.policy[state]
            following = rng.choice(states, p=world[state, action])
            counts[state, action, following] += 1
            state = following
    # Where an action stays put, a value that is too high falls only by gamma a sweep. The manual
    # allows for up to 60% more sweeps then.
    assert warm_sweeps <= (1.1 if mixes else 1.6) * cold_sweeps
