"""A sample pays the reward of the transition that it drew, before and after saving."""

import functools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp.models import capabilities
from jaxdp.models.ragged import RaggedMDP

DRAWS = 2000
# From state 0, as (next state, reward, done): chance. Two outcomes share a next state, two end.
FULL = {(1, 3, False): 0.1, (1, -2, False): 0.2, (0, 5, True): 0.3, (0, 7, True): 0.15}
FULL[2, 0, False] = 0.25
ONWARD = {(1, 3, False): 0.5, (1, -2, False): 0.2, (2, 0, False): 0.3}


def columns(outcomes):
    return *map(np.array, zip(*outcomes, strict=True)), np.array([*outcomes.values()])


def lists():
    next_states, rewards, done, chances = (np.tile(x, (3, 1, 1)) for x in columns(FULL))
    return jaxdp.sparse_mdp(next_states, chances, rewards, done=done)


def ragged():
    """Each transition of state 0 is cut into 20, and twelve other states stay where they are."""
    next_state, reward, done, chance = (np.repeat(x, 20) for x in columns(FULL))
    others = np.arange(1, 13)
    state = np.r_[0 * next_state, others]
    entries = np.r_[next_state, others], np.r_[chance / 20, np.ones(12)], np.r_[reward, others]
    mdp = jaxdp.from_transitions(state, 0 * state, *entries, done=np.r_[done, others < 0])
    assert isinstance(mdp, RaggedMDP)
    return mdp


def function(tabulate):
    def step(table, state, action, event):
        next_state, reward, _, chance = (x[event] for x in table)
        return chance, next_state, reward

    sizes = {"states": 3, "num_actions": 1, "num_events": 3}
    return jaxdp.function_mdp(step, columns(ONWARD), **sizes, tabulate=tabulate)


CASES = {
    "dense": (
        lambda: jaxdp.dense_mdp(
            np.tile([0, 0.5, 0.2], (3, 1, 1)), np.tile([9, 4, -1], (3, 1, 1)), may_end=True
        ),
        {(1, 4, False): 0.5, (2, -1, False): 0.2, (0, 0, True): 0.3},
    ),
    "sparse": (lists, FULL),
    "ragged": (ragged, FULL),
    "tabulated": (lambda: function(True), ONWARD),
    "untabulated": (lambda: function(False), ONWARD),
    "grid": (
        lambda: jaxdp.envs.gridworld(2, 2, slip=0.5, rewards=[[1, 2], [3, 4]]),
        {(0, 1, False): 0.75, (1, 2, False): 0.25},
    ),
}


@jax.jit
def draws(mdp, state, action):
    keys = jax.random.split(jax.random.key(0), DRAWS)
    return jax.vmap(functools.partial(jaxdp.sample_step, mdp, state, action))(keys)


def assert_drawn(mdp, expected, state=0, action=0):
    steps = jax.device_get(draws(mdp, state, action))
    seen, counts = np.unique(
        np.c_[steps.next_state, steps.reward, steps.done], axis=0, return_counts=True
    )
    assert set(map(tuple, seen)) == set(expected)
    for outcome, count in zip(map(tuple, seen), counts, strict=True):
        chance = expected[outcome]
        assert abs(count - DRAWS * chance) <= 4 * (DRAWS * chance * (1 - chance)) ** 0.5


@pytest.mark.parametrize("kind", CASES)
def test_every_kind_pays_the_drawn_reward(kind):
    make, expected = CASES[kind]
    assert_drawn(make(), expected)


@pytest.mark.parametrize("kind", ["sparse", "ragged", "untabulated"])
def test_so_does_a_sharded_model(kind):
    make, expected = CASES[kind]
    assert_drawn(jaxdp.shard(make()), expected)


def test_so_does_a_model_built_under_jit():
    next_state, reward, done, chance = columns(FULL)
    build = functools.partial(jaxdp.from_transitions, num_states=3, num_actions=1)
    mdp = jax.jit(build)(0 * next_state, 0 * next_state, next_state, chance, reward, done=done)
    assert_drawn(mdp, {(s, r, end or s > 0): p for (s, r, end), p in FULL.items()})


@pytest.mark.parametrize("kind", CASES)
@pytest.mark.parametrize("suffix", [".npz", ".csv", ".parquet"])
def test_files_keep_each_transitions_reward(tmp_path, kind, suffix):
    make, expected = CASES[kind]
    jaxdp.save(tmp_path / f"m{suffix}", make())
    entries = capabilities.listed(jaxdp.load(tmp_path / f"m{suffix}").mdp)
    found = dict.fromkeys(expected, 0)
    for state, action, next_state, chance, reward, done in zip(*entries, strict=True):
        if state == action == 0:
            found[next_state, reward, done] += chance
    assert found == pytest.approx(expected)


def test_events_that_share_an_entry_still_pay_their_own_rewards(tmp_path):
    def step(_, state, action, event):
        return jnp.where(event % 256 == 0, 0.25, 0), jnp.minimum(event, 1), event

    mdp = jaxdp.function_mdp(step, states=1024, num_actions=1, num_events=1024)
    expected = {(min(event, 1), event, False): 0.25 for event in range(0, 1024, 256)}
    assert mdp.row_length == 2
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(mdp)) < 100 * 1024
    assert_drawn(mdp, expected)
    for suffix in (".npz", ".csv"):
        jaxdp.save(tmp_path / f"m{suffix}", mdp)
        assert_drawn(jaxdp.load(tmp_path / f"m{suffix}").mdp, expected)


def test_an_episode_on_the_frozen_lake_returns_0_or_1():
    mdp = jaxdp.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    keys = jax.random.split(jax.random.key(0), 200)
    episode = functools.partial(jaxdp.sample_trajectory, mdp, np.full(16, 2), steps=100)
    assert set(np.asarray(jax.jit(jax.vmap(episode))(keys).reward).sum(1)) == {0, 1}


def test_an_unavailable_action_pays_minus_infinity_and_a_terminal_state_nothing():
    mdp = jaxdp.dense_mdp(
        np.full((2, 2, 2), 0.5),
        np.arange(8).reshape(2, 2, 2),
        terminal=[False, True],
        action_mask=[[True, False], [True, True]],
    )
    assert (draws(mdp, 0, 1).reward == -np.inf).all()
    assert_drawn(mdp, {(1, 0, True): 1}, state=1)


def test_rewards_are_stored_only_if_they_differ_within_a_row():
    size = 2**17  # Two blocks, of which only the second may have such a row.
    next_states = np.zeros((size, 1, 4), int)
    chances = np.tile([0.7, 0.2, 0.1, 0], (size, 1, 1))
    rewards = np.tile([0.3, 0.3, 0.3, 99], (size, 1, 1))
    by_state = jaxdp.sparse_mdp(next_states, chances, rewards[:, 0, 0])
    level = jaxdp.sparse_mdp(next_states, chances, rewards)
    assert jax.tree.structure(level) == jax.tree.structure(by_state)
    assert (np.asarray(level.rewards) == 0.3).all()

    rewards[-1, 0, 0] = 1
    uneven = jaxdp.sparse_mdp(next_states, chances, rewards)
    assert_drawn(uneven, {(0, 0.3, False): 1})
    assert_drawn(uneven, {(0, 1, False): 0.7, (0, 0.3, False): 0.3}, state=size - 1)
    assert jax.tree.structure(capabilities.for_solvers(uneven)) == jax.tree.structure(by_state)
