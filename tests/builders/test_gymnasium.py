"""Gymnasium's own environments."""

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv

import jaxdp


@pytest.mark.parametrize(
    ("name", "options", "values"),
    [
        ("FrozenLake-v1", {}, (0.54202593, 14 / 17, 0.744190)),
        ("FrozenLake8x8-v1", {}, (0.41464036, 1, 0.640719)),
        ("CliffWalking-v1", {}, (-12.24789770, -13, -13)),
        ("CliffWalking-v1", {"is_slippery": True}, (-46.35267218, -64.70917591, -63.013373)),
        ("Taxi-v4", {}, (6.32746431, 7.93, 7.93)),
        ("Taxi-v4", {"is_rainy": True}, (2.24762932, 3.95457452, 3.954575)),
    ],
)
@pytest.mark.one_in(6)
def test_published_values_and_real_rollouts(name, options, values):
    env = gymnasium.make(name, **options)
    mdp = jaxdp.from_gymnasium(env)
    solution = jaxdp.solve(mdp, 1.0)
    found = [
        jaxdp.solve(mdp, 0.99).value,
        solution.value,
        jaxdp.backward_induction(mdp, 100).value[0],
    ]
    np.testing.assert_allclose(np.array(found) @ np.asarray(mdp.start), values, atol=1.5e-6, rtol=0)

    real, policy, returns = env.unwrapped, np.asarray(solution.policy), np.zeros(500)
    real.reset(seed=0)
    for episode in range(len(returns)):
        state, done = real.reset()[0], False
        while not done:
            state, reward, done, *_ = real.step(int(policy[state]))
            returns[episode] += reward
    assert abs(returns.mean() - values[1]) <= 4 * returns.std() / len(returns) ** 0.5 + 1e-9


def test_a_bare_table_of_lists_honours_done():
    mdp = jaxdp.from_gymnasium([[[(0.5, 0, 1, False), (0.5, 0, 3, True)]]])
    transitions, rewards = jaxdp.to_dense(mdp)
    assert (transitions.item(), rewards.item()) == (0.5, 2)


def test_a_wrapper_that_only_relabels_observations_is_accepted():
    env = gymnasium.wrappers.FlattenObservation(gymnasium.make("FrozenLake-v1"))
    assert jaxdp.from_gymnasium(env).num_states == 16


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: gymnasium.make("Blackjack-v1"), "no transition table"),
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), "fickle_passenger"),
        (
            lambda: gymnasium.wrappers.TransformReward(gymnasium.make("FrozenLake-v1"), abs),
            "TransformReward",
        ),
        (lambda: {0: {0: [(1.0, 0, 0.0)]}}, r"P\[0\]\[0\] must list"),
        (lambda: "FrozenLake-v1", "gymnasium.make"),
    ],
)
def test_what_a_table_does_not_describe_is_refused(make, reason):
    with pytest.raises(ValueError, match=reason):
        jaxdp.from_gymnasium(make())


class Costly(FrozenLakeEnv):
    def step(self, action):
        state, reward, *rest = super().step(action)
        return state, reward - 0.1, *rest


class Redrawn(FrozenLakeEnv):
    def __init__(self):
        super().__init__(desc=["SF", "FG"])


class Moved(FrozenLakeEnv):
    def reset(self, **options):
        super().reset(**options)
        self.s = 14
        return 14, {}


class MovingWrapper(gymnasium.Wrapper):
    def reset(self, **options):
        super().reset(**options)
        self.unwrapped.s = 14
        return 14, {}


class Homemade(gymnasium.Env):
    P = ((((1.0, 0, 2.0, True),),),)

    def step(self, action):
        return 0, 2.0, True, False, {}

    def reset(self, **options):
        return 0, {}


def test_a_replaced_step_is_refused():
    patched = FrozenLakeEnv()
    patched.step = lambda action: (0, -1, False, False, {})
    for env, name in ((Costly(), "Costly"), (patched, "FrozenLakeEnv")):
        with pytest.raises(ValueError, match=rf"{name} overrides step.*env\.unwrapped\.P"):
            jaxdp.from_gymnasium(gymnasium.wrappers.TimeLimit(env, 10))


def test_a_replaced_reset_needs_a_start():
    for env in (Moved(), gymnasium.wrappers.TimeLimit(MovingWrapper(FrozenLakeEnv()), 10)):
        with pytest.raises(ValueError, match=r"Mov\w+ overrides reset.*pass start"):
            jaxdp.from_gymnasium(env)
        assert jaxdp.from_gymnasium(env, start=14).start[14] == 1


def test_a_class_that_replaces_nothing_is_accepted():
    assert jaxdp.from_gymnasium(Redrawn()).num_states == 4
    assert jaxdp.from_gymnasium(Homemade()).rewards.item() == 2
