"""The arguments of `average_reward`, its derivatives, and the stationary distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp

WAIT = np.zeros(3, int)


def test_a_published_gain_and_a_warm_start():
    forest = jaxdp.envs.forest()
    cold = jaxdp.average_reward(forest)
    assert cold.gain == pytest.approx(3.24, abs=1e-9)
    warm = jaxdp.average_reward(forest, init=cold)
    assert warm.iterations < cold.iterations
    assert warm.gain == cold.gain


@pytest.mark.exhaustive
def test_the_published_gain_of_access_control():
    solution = jaxdp.average_reward(jaxdp.envs.access_control())
    assert solution.gain == pytest.approx(2.747642, abs=5e-7)


@pytest.mark.exhaustive
def test_the_best_gain_has_first_and_second_derivatives():
    def gain(fire):
        return jaxdp.average_reward(jaxdp.envs.forest(fire=fire)).gain

    # The oldest forest is there (1 - fire)^2 of the time, and pays 4.
    for fire in (0.1, 0.0):
        slope, curvature = jax.jvp(jax.grad(gain), (fire,), (1.0,))
        assert (slope, curvature) == pytest.approx((-8 * (1 - fire), 8))


@pytest.mark.exhaustive
def test_a_mixed_policy_with_durations_has_its_gain_bias_and_derivatives():
    def closed_form(x):
        chance, reward, time = x
        gain = (chance * reward + 1) / (chance * time + 2 - chance)
        ahead = gain - 1  # h(0) - h(1), from state 1's equation.
        share = 1 / (chance * time + 2 - chance)  # Of time, in state 1.
        return jnp.array([gain, ahead * share, -ahead * (1 - share)])

    def solved(x):
        chance, reward, time = x
        swap = np.broadcast_to(np.eye(2)[::-1, None], (2, 2, 2))
        mdp = jaxdp.dense_mdp(swap, jnp.array([[reward, 0], [1, 1]]))
        policy, durations = jnp.array([[chance, 1 - chance], [1, 0]]), [[time, 1], [1, 1]]
        solution = jaxdp.average_reward(mdp, policy=policy, durations=durations)
        return jnp.append(solution.gain, solution.value)

    x, direction = jnp.array([0.3, 5.0, 0.25]), jnp.array([1.0, -2.0, 0.7])
    found, expected = (jax.jvp(f, (x,), (direction,)) for f in (solved, closed_form))
    np.testing.assert_allclose(found, expected, rtol=1e-10)


@pytest.mark.exhaustive
def test_an_unconverged_gain_has_no_derivative():
    def gain(fire):
        return jaxdp.average_reward(jaxdp.envs.forest(fire=fire), max_iterations=0).gain

    assert np.isnan(jax.grad(gain)(0.1))


@pytest.mark.parametrize(
    ("durations", "message"),
    [
        (np.ones((2, 3)), r"durations must have shape \[S, A\] = \(3, 2\)"),
        ([[1, 1], [1, -1], [1, 1]], "at least 0, found -1.0 at state 1, action 1"),
        ([[1, 0], [1, 1], [1, 1]], "go on forever from state 0 while no time passes"),
        ([1, np.nan, 1], "found nan at state 1"),
    ],
)
def test_bad_durations_are_named(durations, message):
    with pytest.raises(ValueError, match=message):
        jaxdp.average_reward(jaxdp.envs.forest(), durations=durations)


def test_the_stationary_distribution_and_its_derivative():
    def shares(fire):
        return jaxdp.stationary_distribution(jaxdp.envs.forest(fire=fire), WAIT)

    found, slope = jax.jvp(shares, (1e-8,), (1.0,))
    np.testing.assert_allclose(found, [1e-8, 1e-8 * (1 - 1e-8), (1 - 1e-8) ** 2], rtol=1e-12)
    np.testing.assert_allclose(slope, [1, 1 - 2e-8, -2 + 2e-8], rtol=1e-9)


def test_the_stationary_distribution_follows_the_start_into_each_class():
    moves = np.array([[0, 0.2, 0, 0.3, 0.5], *np.eye(5)[[2, 1, 3, 4]]])
    mdp = jaxdp.dense_mdp(moves[:, None], np.zeros(5), terminal=np.arange(5) == 4)
    for start, shares in ((None, [0, 0.1, 0.1, 0.3, 0]), (2, [0, 0.5, 0.5, 0, 0])):
        found = jaxdp.stationary_distribution(mdp, np.zeros(5, int), start=start)
        np.testing.assert_allclose(found, shares, atol=1e-15)
