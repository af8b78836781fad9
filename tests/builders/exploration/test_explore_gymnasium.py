"""Gymnasium environments that have no table, or whose table is not the whole truth."""

import random

import gymnasium
import numpy as np
import pytest

import jaxdp


class Corridor(gymnasium.Env):
    """Left or right among four cells. The last one pays `prize` and ends the episode."""

    action_space, observation_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.s, self.time, self.own = 0, 0, random.Random(0)
        return self.s, {}

    def step(self, action):
        self.s, self.time = max(self.s + 2 * action - 1, 0), self.time + 1
        return self.s, (self.s == 3) * self.prize(), self.s == 3, self.time >= 6, {}

    def prize(self):
        return 1.0


def paying(prize):
    """A corridor of a class that has no name in any module, and so cannot be pickled."""
    return type("Paying", (Corridor,), {"prize": prize})()


def cell(env):
    return env.unwrapped.s


def tables(found):
    return found.mdp.rewards.tolist(), found.mdp.done.tolist()


def test_the_time_limit_is_left_to_the_planner_and_env_is_left_alone():
    env = Corridor()
    found = jaxdp.explore_gymnasium(env, cell)
    assert not hasattr(env, "s")
    assert found.states == [0, 1, 2]
    assert tables(found) == ([[0, 0, 0], [0, 0, 1]], [[0, 0, 0], [0, 0, 1]])
    env.reset()
    assert [found.index(env) for _ in range(3) if env.step(1)] == [1, 2, -1]


def test_a_counter_that_the_reward_reads_must_be_kept_and_then_ends_the_episode():
    env = paying(lambda self: self.time)
    with pytest.raises(ValueError, match=r"in the state 2, action 1 pays [456] .* it pays 3"):
        jaxdp.explore_gymnasium(env, cell)
    found = jaxdp.explore_gymnasium(env, lambda env: (env.s, env.time))
    assert max(time for _, time in found.states) == 5
    assert jaxdp.solve(found.mdp, 1.0).value[0] == pytest.approx(6)


@pytest.mark.parametrize(
    "prize",
    [
        lambda self: self.np_random.random() < 1e-9,
        lambda self: self.np_random.random() > 1 - 1e-9,
        lambda self: self.np_random.integers(10) == 4,
        lambda self: self.own.random() < 0.1,
        lambda self: np.random.random(),
    ],
)
def test_a_random_step_is_refused_whatever_it_draws_from(prize):
    with pytest.raises(ValueError, match="steps of env are random: in the state 2, action 1 pays"):
        jaxdp.explore_gymnasium(paying(prize), cell)


@pytest.mark.exhaustive
def test_a_lake_is_refused_only_if_it_is_slippery():
    with pytest.raises(ValueError, match="steps of env are random"):
        jaxdp.explore_gymnasium(gymnasium.make("FrozenLake-v1"), cell)
    firm = gymnasium.make("FrozenLake-v1", is_slippery=False)
    found = jaxdp.explore_gymnasium(gymnasium.wrappers.ClipReward(firm, 0, 0.5), cell)
    assert sorted(found.states) == [0, 1, 2, 3, 4, 6, 8, 9, 10, 13, 14]
    assert found.mdp.rewards[2, found.states.index(14)] == found.mdp.rewards.sum() == 0.5


@pytest.mark.exhaustive
@pytest.mark.parametrize("as_hashable", [tuple, np.ndarray.tobytes])
def test_a_continuous_environment_is_refused_early(as_hashable):
    with pytest.raises(ValueError, match=r"continuous: \S+\[\d\] takes .* the [\d,]{5} found"):
        jaxdp.explore_gymnasium(
            gymnasium.make("CartPole-v1"), lambda env: as_hashable(env.unwrapped.state)
        )


def test_a_horizon_makes_a_continuous_environment_finite():
    env = gymnasium.make("CartPole-v1")
    found = jaxdp.explore_gymnasium(env, lambda env: tuple(env.unwrapped.state), horizon=3)
    assert found.mdp.num_states == 1 + 2 + 4 + 8
    assert "up to 3 decisions" in repr(found)


class Forgetful(Corridor, gymnasium.utils.EzPickle):
    """Is copied as a new environment, as those of Box2D and MuJoCo are."""

    __init__ = gymnasium.utils.EzPickle.__init__
    __getstate__ = gymnasium.utils.EzPickle.__getstate__


@pytest.mark.parametrize(
    ("env", "identify", "message"),
    [
        (Forgetful(), cell, "env cannot be copied"),
        (Corridor(), lambda env: [env.s], "identify must return a hashable value"),
        (gymnasium.make("Pendulum-v1"), cell, "the actions are Box"),
        ("CliffWalking-v1", cell, "what gymnasium.make returns"),
    ],
)
def test_bad_input_is_named(env, identify, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.explore_gymnasium(env, identify)


def test_from_gymnasium_points_here():
    with pytest.raises(ValueError, match="use explore_gymnasium"):
        jaxdp.from_gymnasium(Corridor())
