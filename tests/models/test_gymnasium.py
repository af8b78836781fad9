"""Gymnasium's own environments."""

import gymnasium
import numpy as np
import pytest

import jaxdp


@pytest.mark.parametrize(
    ("name", "options", "values"),
    [
        ("FrozenLake-v1", {}, (0.54202593, 14 / 17, 0.744190)),
        pytest.param(
            "FrozenLake8x8-v1", {}, (0.41464036, 1, 0.640719), marks=pytest.mark.exhaustive
        ),
        pytest.param("CliffWalking-v1", {}, (-12.24789770, -13, -13), marks=pytest.mark.exhaustive),
        ("CliffWalking-v1", {"is_slippery": True}, (-46.35267218, -64.70917591, -63.013373)),
        pytest.param("Taxi-v4", {}, (6.32746431, 7.93, 7.93), marks=pytest.mark.exhaustive),
        ("Taxi-v4", {"is_rainy": True}, (2.24762932, 3.95457452, 3.954575)),
    ],
)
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
