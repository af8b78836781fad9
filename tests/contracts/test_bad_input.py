"""Contracts 5, 6 and 8: bad input is loud, limits are quick, and importing does nothing."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import Status
from jaxdp.envs import gridworld

P, R = np.full((3, 2, 3), 1 / 3), np.ones((3, 2))
NEXT = np.broadcast_to(np.arange(3), P.shape)
MASK = np.array([[True, True], [True, False], [True, True]])
MDP = jaxdp.dense_mdp(P, R, action_mask=MASK)


def changed(array, index, value):
    array = np.array(array)
    array[index] = value
    return array


def flat(**changes):
    entries = {
        "state": [0, 0],
        "action": [0, 0],
        "next_state": [0, 1],
        "probability": [0.5, 0.5],
        "reward": [1.0, 1.0],
    }
    return jaxdp.from_transitions(**entries | changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: jaxdp.dense_mdp(P, changed(R, (2, 1), np.nan)),
            "rewards .* nan at state 2, action 1",
        ),
        (
            lambda: jaxdp.dense_mdp(P, changed(R, (2, 1), np.inf)),
            "rewards .* inf at state 2, action 1",
        ),
        (
            lambda: jaxdp.dense_mdp(changed(P, (1, 0, 2), np.inf), R),
            "transitions .* inf at state 1, action 0",
        ),
        (
            lambda: jaxdp.dense_mdp(changed(P, (1, 0), [1.5, -0.5, 0]), R),
            "transitions .* -0.5 at state 1, action 0",
        ),
        (
            lambda: jaxdp.dense_mdp(changed(P, (1, 1), 0.3), R),
            "transitions at state 1, action 1 sum to 0.9,",
        ),
        (lambda: jaxdp.dense_mdp(changed(P, (1, 1), 0), R), "sum to 0, .*action_mask.*terminal"),
        (lambda: jaxdp.dense_mdp(P.transpose(1, 0, 2), R), r"\[A, S, S\]: transpose"),
        (lambda: jaxdp.dense_mdp(P, R.T), r"rewards must have shape .* found \(2, 3\)"),
        (
            lambda: jaxdp.dense_mdp(P, R, action_mask=changed(MASK, 1, False)),
            "state 1 has no available action",
        ),
        (
            lambda: jaxdp.dense_mdp(P, R, terminal=[0, 2, 0]),
            "terminal must be true or false, found 2",
        ),
        (lambda: jaxdp.dense_mdp(P, R, start=[0.5, 0.4, 0]), "start sums to 0.9"),
        (lambda: jaxdp.dense_mdp([[[1]], [[1, 0]]], 0), "transitions is not a rectangular array"),
        (
            lambda: jaxdp.sparse_mdp(changed(NEXT, (2, 0, 1), 3), P, R),
            "next_states .* 3 at state 2, action 0",
        ),
        (
            lambda: jaxdp.sparse_mdp(changed(NEXT, (2, 0, 1), -1), P, R),
            "next_states .* -1 at state 2",
        ),
        (lambda: jaxdp.sparse_mdp(changed(NEXT, (2, 0, 1), 2**32 + 1), P, R), "found 4294967297"),
        (lambda: flat(probability=[0.5, 0.4]), "state 0, action 0 sum to 0.9"),
        (
            lambda: flat(next_state=[0, 2], num_states=2),
            "next_state must be whole numbers from 0 to 1, found 2",
        ),
        (lambda: flat(state=[0, -1]), "state must be from 0 .* found -1"),
        (lambda: flat(action=[0, 0.5]), "action must hold whole numbers, found 0.5"),
        (lambda: flat(action=[0, 10**9]), "too many pairs"),
        (lambda: flat(next_state=[0, 10**12]), "max_states"),
        (lambda: gridworld(slip=1.1), r"slip must be in \[0, 1\], found 1.1"),
        (lambda: gridworld(slip=np.nan), "slip .* nan"),
        (lambda: gridworld(0, 4), "rows must be a whole number"),
        (lambda: gridworld(10**6, 10**6), "1,000,000,000,000 states.*max_states"),
        (lambda: jaxdp.sparse_mdp(*[np.broadcast_to(0, (10**7 + 1, 1, 1))] * 3), "max_states"),
        (lambda: jaxdp.envs.perishable_inventory(12), "max_states"),
        (lambda: jaxdp.solve(MDP, 1.5), r"gamma must be in \[0, 1\], found 1.5"),
        (lambda: jaxdp.solve(MDP, np.nan), "gamma .* nan"),
        (lambda: jaxdp.solve(MDP, [0.5, 0.9]), "gamma must be one number"),
        (lambda: jaxdp.solve(MDP, 1.0), "no end"),
        (lambda: jaxdp.solve(MDP, 0.9, tol=0), "tol must be positive"),
        (lambda: jaxdp.solve(MDP, 0.9, max_iterations=-1), "max_iterations"),
        (lambda: jaxdp.solve(MDP, 0.9, init=[0, np.nan, 0]), "init .* nan at state 1"),
        (lambda: jaxdp.solve(P, 0.9), "mdp must be a jaxdp model"),
        (lambda: jaxdp.value_iteration(MDP, 0.9, update="async"), "update must be"),
        (lambda: jaxdp.evaluate_policy(MDP, [0, 1, 0], 0.9), "policy takes action 1 at state 1"),
        (lambda: jaxdp.evaluate_policy(MDP, [0, 0, 2], 0.9), "policy .* found 2 at state 2"),
        (lambda: jaxdp.evaluate_policy(MDP, 0.45 * MASK, 0.9), "policy at state 0 sums to 0.9"),
        (
            lambda: jaxdp.evaluate_policy(MDP, R / 2, 0.9),
            "action 1 at state 1, where it is unavailable",
        ),
        (lambda: jaxdp.evaluate_policy(MDP, {0: 0, 1: 0}, 0.9), "no entry for state 2"),
        (lambda: jax.jit(lambda g: jaxdp.solve(gridworld(slip=2), g))(0.9), "slip"),
    ],
)
def test_concrete_faults_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_one_nan_among_many_is_found_whether_concrete_or_traced():
    size = 10**5
    lists = np.zeros((size, 1, 1), int), np.ones((size, 1, 1))
    rewards = changed(np.zeros(size), 77_777, np.nan)
    with pytest.raises(ValueError, match="nan at state 77777"):
        jaxdp.sparse_mdp(*lists, rewards)
    assert not jax.jit(jaxdp.sparse_mdp)(*lists, rewards).valid


def test_a_bad_traced_policy_or_tolerance_spoils_only_its_lane():
    evaluate = jax.vmap(lambda policy, tol: jaxdp.evaluate_policy(MDP, policy, 0.5, tol=tol))
    found = evaluate(
        np.array([[0, 0, 0], [0, 1, 0], [0, 0, 5], [0, 0, 0]]), np.array([1e-6, 1e-6, 1e-6, -1])
    )
    assert found.status.tolist() == [Status.CONVERGED] + [Status.INVALID_INPUT] * 3
    np.testing.assert_allclose(found.value[0], 2)


@pytest.mark.parametrize(
    "mdp",
    [
        lambda: jaxdp.dense_mdp(P.round(6), R),
        lambda: jaxdp.dense_mdp(np.asarray(jax.nn.softmax(np.float32(NEXT)), float), R),
        lambda: jaxdp.dense_mdp((NEXT == 1).astype(int), [1, 1, 1]),
        lambda: jaxdp.dense_mdp(P.tolist(), R.tolist()),
        lambda: jaxdp.dense_mdp(changed(P, (1, 1), np.nan), changed(R, (1, 1), -np.inf)),
        lambda: jaxdp.dense_mdp(
            changed(P, (1, 1), 0), changed(R, (1, 1), np.nan), action_mask=MASK
        ),
    ],
)
def test_reasonable_input_is_accepted(mdp):
    np.testing.assert_allclose(jaxdp.solve(mdp(), 0.9999).value, 10000, rtol=0, atol=2e-6)


def test_a_fair_gamble_pays_exactly_nothing():
    mdp = jaxdp.sparse_mdp([[[0, 0, 0]]], [[[0.1, 0.2, 0.7]]], [[[0.1, 0.3, -0.1]]])
    assert mdp.rewards.tolist() == [[0.0]]


def test_importing_changes_no_setting_and_loads_no_heavy_library():
    script = (
        "import sys, jax; before = dict(jax.config.values); old = set(sys.modules); import jaxdp;"
        "assert before.items() <= jax.config.values.items();"
        "heavy = "
        "{'matplotlib', 'duckdb', 'pandas', 'typer', 'rich', 'tqdm', 'pydantic', 'gymnasium'};"
        "assert not heavy & set(sys.modules) - old, heavy & set(sys.modules);"
        "assert jaxdp.envs.gridworld().start.dtype == 'float32'"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
