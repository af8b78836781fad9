"""`explore_gymnax` on a small environment with gymnax's interface. See also `test_simulators`."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp


class State(NamedTuple):
    cell: Any
    total: Any
    time: Any


class Params(NamedTuple):
    max_steps_in_episode: int = 4
    first_cells: int = 1


class Ring:
    """Stay or go on, around three cells."""

    default_params = Params()

    def __init__(self, reward, space=None):
        self.reward, self.space = reward, space or SimpleNamespace(n=2)

    def action_space(self, params):
        return self.space

    def reset_env(self, key, params):
        return None, State(jax.random.randint(key, (), 0, params.first_cells), 0.0, 0)

    def step_env(self, key, state, action, params):
        reward = self.reward(state, key)
        after = State((state.cell + action) % 3, state.total + reward, state.time + 1)
        return None, after, reward, False, {}


def test_a_counter_and_a_total_that_nothing_reads_are_left_out():
    found = jaxdp.explore_gymnax(Ring(lambda state, key: 1.0 * state.cell))
    assert (found.mdp.rewards[0].tolist(), found.mdp.done, found.notes) == ([0, 1, 2], None, ())
    assert found.index(State(2, 17.5, 900)) == 2


def test_a_counter_that_is_read_is_kept_and_ends_the_episode():
    found = jaxdp.explore_gymnax(Ring(lambda state, key: 1.0 * state.time))
    assert found.mdp.rewards[0].tolist() == [0, 1, 2, 3]
    assert found.mdp.done[0].tolist() == [0, 0, 0, 1]


def test_a_random_step_needs_samples_and_a_random_start_is_estimated():
    env, params = Ring(lambda state, key: state.cell * jax.random.bernoulli(key)), Params(4, 3)
    with pytest.raises(ValueError, match=r"depends on random numbers.* Pass samples"):
        jaxdp.explore_gymnax(env)
    found = jaxdp.explore_gymnax(env, params, samples=400)
    assert "400 samples" in found.notes[0]
    assert "starts are an estimate" in found.notes[1]
    np.testing.assert_allclose(found.mdp.start, 1 / 3, atol=0.03)
    np.testing.assert_allclose(found.mdp.rewards[0], found.states.cell / 2, rtol=0.2)


def test_given_starts_are_exact():
    starts = State(jnp.array([2, 1]), jnp.zeros(2), jnp.zeros(2, int)), [0.75, 0.25]
    found = jaxdp.explore_gymnax(Ring(lambda state, key: state.cell), Params(4, 3), starts=starts)
    assert (found.mdp.start @ found.states.cell, found.notes) == (1.75, ())


def test_a_continuous_state_is_refused_early():
    env = Ring(lambda state, key: jnp.sin(1 + state.total + state.cell))
    with pytest.raises(ValueError, match=r"continuous: \S+\.total takes .* the [\d,]{5,6} found"):
        jaxdp.explore_gymnax(env)


class Wrapper:
    def __getattr__(self, name):
        return getattr(Ring(None), name)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Ring(None, SimpleNamespace(shape=(1,))), "actions of Ring are continuous"),
        (Wrapper(), "is a wrapper"),
        ((Ring(None), Params()), "pass what gymnax.make returns"),
    ],
)
def test_bad_input_is_named(env, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.explore_gymnax(env)
