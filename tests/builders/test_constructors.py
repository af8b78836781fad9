"""Flat lists, SciPy matrices and functions."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import jaxdp
from jaxdp.models import capabilities
from jaxdp.models.ragged import RaggedMDP
from tests.examples import MASK, TERMINAL, arrays, build


def ring(size):
    """Action 0 goes round. In state 0 alone, action 1 restarts anywhere, and pays 1."""
    states = np.arange(size)
    return jaxdp.from_transitions(
        np.r_[states, 0 * states],
        np.repeat([0, 1], size),
        np.r_[(states + 1) % size, states],
        np.repeat([1, 1 / size], size),
        np.repeat([0.0, 1.0], size),
    )


def test_one_long_row_costs_memory_in_proportion_to_its_length():
    size, gamma = 100_000, 0.9
    mdp = ring(size)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(mdp)) < 100 * size
    # V(s) = gamma^(size - s) V(0), so V(0) = 1 + gamma V(0) / ((1 - gamma) size).
    assert jaxdp.solve(mdp, gamma).value[0] == pytest.approx(
        1 / (1 - gamma / (1 - gamma) / size), abs=1e-6
    )


def test_the_ragged_example_really_is_ragged():
    assert isinstance(build("ragged"), RaggedMDP)


def test_missing_pairs_are_unavailable_and_missing_states_terminal():
    entries = [0, 0, 0], [1, 1, 1], [2, 0, 2], [0.25, 0.5, 0.25], [4.0, 0.0, 0.0]
    concrete = jaxdp.from_transitions(*entries)
    traced = jax.jit(lambda *xs: jaxdp.from_transitions(*xs, num_states=3, num_actions=2))(
        *map(np.array, entries)
    )
    for mdp in (concrete, traced):
        transitions, rewards = jaxdp.to_dense(mdp)
        assert transitions[0, 1].tolist() == [0.5, 0, 0.5]
        assert rewards[0].tolist() == [-np.inf, 1]
        assert mdp.terminal.tolist() == [False, True, True]


@pytest.mark.parametrize("layout", [sparse.csr_array, sparse.coo_matrix, sparse.lil_array])
def test_scipy_matrices(layout):
    transitions, rewards = arrays("dense")
    matrices = [layout(matrix) for matrix in transitions.transpose(1, 0, 2)]
    found = jaxdp.to_dense(jaxdp.from_scipy(matrices, rewards, terminal=TERMINAL, action_mask=MASK))
    chex.assert_trees_all_close(
        (found[0], found[1][~TERMINAL]), (transitions, rewards[~TERMINAL]), atol=1e-15
    )
    with pytest.raises(ValueError, match=r"matrices at state 11, action .* sum to 0"):
        jaxdp.from_scipy(matrices, rewards)


def test_rewards_by_state_by_action_or_by_transition():
    transitions = np.array([[[0.25, 0.75]], [[1.0, 0.0]]])
    for rewards in ([7, 2], [[7], [2]], [[[4, 8]], [[2, 99]]]):
        assert jaxdp.dense_mdp(transitions, rewards).rewards.tolist() == [[7, 2]]


def test_a_model_does_not_share_the_callers_arrays():
    transitions, rewards, terminal = np.ones((1, 1, 1)), np.ones(1), np.zeros(1, bool)
    mdp = jaxdp.dense_mdp(transitions, rewards, terminal=terminal)
    transitions[:], rewards[:], terminal[:] = 0, 0, True
    assert [mdp.matrix.item(), mdp.rewards.item(), mdp.terminal.item()] == [1, 1, False]


def drift(params, state, action, event):
    chance, step = params
    return jnp.where(event == 0, chance, 1 - chance), state + jnp.array([0, step]) * event, 1.0


@pytest.mark.parametrize("tabulate", [True, False])
def test_a_functions_faults_are_found_and_impossible_events_ignored(tabulate):
    def make(chance, step):
        return jaxdp.function_mdp(
            drift, (chance, step), states=(2, 3), num_actions=1, num_events=2, tabulate=tabulate
        )

    assert make(1.0, 7).valid
    # Running off one axis must not wrap round into the next row of states.
    with pytest.raises(
        ValueError, match=r"next_state \[0 3\] at state 2 = \[0 2\], action 0, event 1"
    ):
        make(0.5, 1)
    with pytest.raises(ValueError, match=r"not negative, found -0\.5 at state 0"):
        make(1.5, 0)
    assert jax.vmap(make)(np.array([0.5, 0.5, 1.5]), np.array([0, 1, 0])).valid.tolist() == [
        True,
        False,
        False,
    ]


def test_a_matrix_free_model_never_holds_all_its_transitions():
    mdp = jaxdp.envs.perishable_inventory(4, 8, tabulate=False)
    solve = jax.jit(lambda mdp: jaxdp.value_iteration(mdp, 0.9).value).lower(mdp).compile()
    assert solve.memory_analysis().temp_size_in_bytes < 2 * capabilities.work(
        mdp
    )  # A table takes 12 bytes each.


def sell(ratio, stock, order, wanted):
    chance = ratio**wanted * (1 - ratio) / (1 - ratio**600)
    left = jnp.maximum(stock - wanted, 0)
    return chance, jnp.minimum(left + order, 59), jnp.minimum(stock, wanted) - 0.01 * wanted


def test_events_that_all_lead_to_one_state_share_an_entry_and_keep_their_rewards():
    mdp = jaxdp.function_mdp(sell, 0.99, states=60, num_actions=30, num_events=600)
    stock, order, wanted = np.indices((60, 30, 600))
    chance, successor, reward = map(np.asarray, sell(0.99, stock, order, wanted))
    expected = np.zeros((60, 30, 60))
    np.add.at(expected, (stock, order, successor), chance)

    transitions, rewards = jaxdp.to_dense(mdp)
    assert mdp.row_length == 60  # Any demand of 59 or more empties the shelf.
    np.testing.assert_allclose(transitions, expected, rtol=1e-12)
    np.testing.assert_allclose(rewards, (chance * reward).sum(-1), rtol=1e-12)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: jaxdp.dense_mdp(jnp.tile(jnp.stack([p, 1 - p]), (2, 1, 1)), 0.0),
        lambda p: jaxdp.function_mdp(drift, (p, 0), states=(2, 3), num_actions=1, num_events=2),
    ],
)
def test_a_fault_is_named_under_grad(make):
    with pytest.raises(ValueError, match=r"not negative, found -0\.5 at state 0"):
        jax.grad(lambda p: make(p).rewards.sum())(1.5)


def test_lanes_that_differ_only_in_rewards_share_their_transitions():
    transitions = np.array([[[0.5, 0.5], [0, 1]], [[1, 0], [np.nan, 7]]])
    rewards = np.array([[[1, 0], [2, -np.inf]], [[-np.inf, 0], [2, -np.inf]], [[1, 0], [2, 0]]])

    def solve(transitions, rewards):
        mdp = jaxdp.dense_mdp(transitions, rewards)
        return mdp.matrix, jaxdp.solve(mdp, 0.5).value

    values = jax.jit(jax.vmap(solve, (None, 0), (None, 0)))(transitions, rewards)[1]
    np.testing.assert_allclose(values, [[2.4, 3.2], [4 / 3, 8 / 3], [np.nan, np.nan]], rtol=1e-12)
