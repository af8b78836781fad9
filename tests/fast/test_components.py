"""Models that are solved component by component."""

import functools

import jax
import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

import jaxdp
from jaxdp import ConvergenceWarning, Status
from jaxdp.models.ordered import with_order

S, A, K, WIDTH = 4200, 2, 3, 30


@functools.cache
def layers():
    """Shuffled layers, each of which leads to the next. Some retry, and the last one ends."""
    rng = np.random.default_rng(0)
    layer = np.arange(S)[:, None, None] // WIDTH
    following = np.minimum((layer + 1) * WIDTH + rng.integers(WIDTH, size=(S, A, K)), S - 1)
    retries = (layer % 40 == 7)[:, 0, 0]
    following[retries, :, 0] -= 4 * WIDTH
    names = rng.permutation(S)
    by_name = np.argsort(names)
    chances = rng.dirichlet([1, 3, 3], (S, A))
    return names[following][by_name], chances, rng.normal(size=(S, A)), by_name >= S - WIDTH


def build(rewards=None, chances=None):
    following, own_chances, own_rewards, terminal = layers()
    return jaxdp.sparse_mdp(
        following,
        own_chances if chances is None else chances,
        own_rewards if rewards is None else rewards,
        terminal=terminal,
    )


def system(policy, gamma):
    following, chances, rewards, terminal = layers()
    states = np.arange(S)
    weights = (chances[states, policy] * ~terminal[:, None]).ravel()
    moves = sparse.csc_array(
        (weights, (states.repeat(K), following[states, policy].ravel())), (S, S)
    )
    return sparse.eye_array(S, format="csc") - gamma * moves, rewards[states, policy] * ~terminal


def check_optimal(solution, gamma):
    following, chances, rewards, terminal = layers()
    earned = spsolve(*system(np.asarray(solution.policy), gamma))
    best = (rewards + gamma * (chances * earned[following]).sum(-1)).max(1) * ~terminal
    np.testing.assert_allclose(best, earned, rtol=0, atol=1e-11)
    assert solution.converged
    assert np.abs(solution.value - earned).max() <= solution.error_bound + 1e-12


@pytest.mark.parametrize("gamma", [0.99, pytest.param(1.0, marks=pytest.mark.exhaustive)])
@pytest.mark.usefixtures("on_cpu")
def test_one_pass_solves_it(gamma):
    solution = jaxdp.solve(build(), gamma)
    check_optimal(solution, gamma)
    assert solution.iterations == 1


def test_the_order_is_found_once_and_only_where_it_pays():
    mdp = build()
    assert with_order(mdp).order is with_order(mdp).order
    assert with_order(jaxdp.envs.garnet(S)) is None


@pytest.mark.exhaustive
def test_the_order_serves_traced_rewards_probabilities_and_gammas():
    _, chances, rewards, terminal = layers()

    def start_value(rewards, chances, gamma):
        solution = jaxdp.solve(build(rewards, chances), gamma, max_gamma=0.99)
        return solution.value[0], solution

    gammas = np.array([0.9, 0.99])
    lanes = jax.vmap(jax.grad(start_value, has_aux=True), (None, None, 0))
    gradients, solutions = jax.jit(lanes)(rewards, chances, gammas)
    for lane, gamma in enumerate(gammas):
        solution = jax.tree.map(lambda x, lane=lane: x[lane], solutions)
        check_optimal(solution, gamma)
        visits = spsolve(system(solution.policy, gamma)[0].T.tocsc(), np.eye(1, S)[0]) * ~terminal
        np.testing.assert_allclose(gradients[lane].sum(1), visits, atol=1e-10)


def test_a_gaining_cycle_spoils_only_the_states_that_can_safely_reach_it():
    # State 0 gains forever and 1 pays forever. 2 may go to 0, and 3 only at the risk of 1.
    entries = [
        (0, 0, 0, 1.0, 1.0),
        (1, 0, 1, 1.0, -1.0),
        (2, 0, 4, 1.0, 5.0),
        (2, 1, 0, 1.0, -9.0),
        (3, 0, 0, 0.5, 0.0),
        (3, 0, 1, 0.5, 0.0),
        (3, 1, 4, 1.0, 2.0),
    ]
    with pytest.warns(ConvergenceWarning, match="UNBOUNDED"):
        solution = jaxdp.solve(
            jaxdp.from_transitions(*map(np.array, zip(*entries, strict=True))), 1.0
        )
    assert solution.status == Status.UNBOUNDED
    assert solution.value.tolist() == [np.inf, -np.inf, np.inf, 2, 0]
    assert solution.policy[2:4].tolist() == [1, 1]
