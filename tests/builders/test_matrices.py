"""SciPy's matrices and QuantEcon's pairs."""

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxdp

STATES, ACTIONS = np.array([1, 0, 0]), np.array([0, 1, 0])
Q, R = np.array([[0, 1], [0, 1], [0.5, 0.5]]), np.array([-1.0, 10, 5])
EXPECTED = [[[0.5, 0.5], [0, 1]], [[0, 1], [0, 0]]], [[5, 10], [-1, -np.inf]]


@pytest.mark.parametrize(
    "form", [np.asarray, np.ndarray.tolist, sparse.csr_matrix, sparse.dok_array]
)
def test_pairs_in_any_order_and_form(form):
    found = jaxdp.to_dense(jaxdp.from_pairs(STATES, ACTIONS, form(Q), R))
    assert tuple(x.tolist() for x in found) == EXPECTED


def test_pairs_may_be_traced_and_so_may_to_dense():
    found = jax.jit(lambda *arrays: jaxdp.to_dense(jaxdp.from_pairs(STATES, ACTIONS, *arrays)))(
        Q, R
    )
    assert tuple(x.tolist() for x in found) == EXPECTED
    concrete = jaxdp.from_pairs(STATES, ACTIONS, Q, R)
    assert jax.jit(lambda s: jaxdp.to_dense(concrete)[0][s])(1).tolist() == EXPECTED[0][1]


def test_a_state_with_no_feasible_action_is_no_free_exit():
    with pytest.raises(ValueError, match="state 1 has no pair"):
        jaxdp.from_pairs(STATES[1:], ACTIONS[1:], Q[1:], R[1:])
    with pytest.raises(ValueError, match="state 1 has no available action"):
        jaxdp.from_pairs(STATES, ACTIONS, Q, [-np.inf, 10, 5])
    mdp = jaxdp.from_pairs(STATES[1:], ACTIONS[1:], Q[1:], R[1:], terminal=[False, True])
    assert (mdp.terminal.tolist(), mdp.rewards.T.tolist()) == ([False, True], [[5, 10], [0, 0]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": [0, 1, 1]}, "state 0, action 1 more than once"),
        ({"states": [2, 0, 0]}, "states must be from 0 to 1, found 2 at pair 0"),
        ({"actions": [0, -1, 0]}, "actions must be numbered from 0, found -1 at pair 1"),
        ({"actions": [0, 10**9, 0]}, "too many pairs"),
        ({"rewards": [1, 2]}, r"rewards must have shape \[L\] = \(3,\)"),
        ({"rewards": [1, np.nan, 2]}, "nan at state 0, action 1"),
        ({"transitions": Q[None]}, r"transitions must have shape \[L, S\]"),
        ({"transitions": Q * [[1], [0], [1]]}, "transitions at state 0, action 1 sum to 0,"),
    ],
)
def test_faults_in_pairs_are_named(changes, message):
    pairs = {"states": STATES, "actions": ACTIONS, "transitions": Q, "rewards": R}
    with pytest.raises(ValueError, match=message):
        jaxdp.from_pairs(**pairs | changes)


@pytest.mark.parametrize("layout", [sparse.csr_matrix, sparse.coo_array])
def test_a_sparse_reward_matrix_for_each_action(layout):
    matrices = [layout(np.array(x)) for x in ([[0.25, 0.75], [1, 0]], [[0, 1], [0.5, 0.5]])]
    rewards = [layout(np.array(x)) for x in ([[4, 8], [2, 99]], [[0, -np.inf], [6, 0]])]
    assert jaxdp.from_scipy(matrices, rewards).rewards.T.tolist() == [[7, -np.inf], [2, 3]]
    as_objects = [np.array(x, object) for x in (matrices, rewards)]
    assert jaxdp.from_scipy(*as_objects).rewards.T.tolist() == [[7, -np.inf], [2, 3]]
    with pytest.raises(ValueError, match="rewards has 1 matrices for 2 actions"):
        jaxdp.from_scipy(matrices, rewards[:1])
    with pytest.raises(ValueError, match="matrices at state 0, action 0 sum to 0"):
        jaxdp.from_scipy([layout((2, 2)), matrices[1]], rewards)
