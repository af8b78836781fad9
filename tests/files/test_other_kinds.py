"""Saving and splitting a kind of model that is defined outside the package."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp.core.pytrees import model
from jaxdp.models.base import Table
from jaxdp.models.sparse import SparseMDP


@model
class Ring(Table):
    """Moves on by one state, unless it ends."""

    row_length = 1

    def expect(self, value):
        return (1 - self.ending) * jnp.roll(value, -1)[None]

    def successors_of(self, state):
        return ((state + 1) % self.num_states).reshape(1, 1), 1 - self.ending[:, state, None]

    def drift(self, value, through=jnp.positive):
        return (1 - self.ending) * through(jnp.roll(value, -1) - value)[None]

    def largest(self, value):
        return jnp.where(self.ending < 1, jnp.roll(value, -1)[None], -jnp.inf)


@model
class Backwards(SparseMDP):
    """Its lists no longer say where it goes."""

    def expect(self, value):
        return super().expect(value[::-1])


@pytest.mark.parametrize("suffix", [".npz", ".csv"])
def test_a_new_kind_is_saved_as_its_transitions(tmp_path, suffix):
    ring = Ring(
        start=np.array([0.0, 1, 0]),
        terminal=np.array([False, False, True]),
        rewards=np.array([[1.0, 2, 0]]),
        reward_error=np.zeros(()),
        valid=np.True_,
        done=np.array([[0.25, 0, 0]]),
    )
    jaxdp.save(tmp_path / f"m{suffix}", ring)
    loaded = jaxdp.load(tmp_path / f"m{suffix}").mdp
    transitions, rewards = jaxdp.to_dense(loaded)
    assert transitions[:, 0].tolist() == [[0, 0.75, 0], [0, 0, 1], [0, 0, 0]]
    assert rewards.tolist() == [[1], [2], [0]]
    assert (loaded.start.tolist(), loaded.terminal.tolist()) == ([0, 1, 0], [False, False, True])


def test_a_subclass_is_not_mistaken_for_its_parent(tmp_path):
    lists = jaxdp.envs.garnet(5)
    mdp = Backwards(**{f.name: getattr(lists, f.name) for f in dataclasses.fields(lists)})
    for name in ("m.npz", "m.csv"):
        with pytest.raises(ValueError, match="a Backwards cannot be saved"):
            jaxdp.save(tmp_path / name, mdp)
    for unsplittable in (mdp, jaxdp.shard(lists), jaxdp.envs.gridworld()):
        with pytest.raises(ValueError, match="sparse or function model, not yet split"):
            jaxdp.shard(unsplittable)
