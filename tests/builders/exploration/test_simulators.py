"""Models of real environments earn, in those environments, what they predict."""

import json
import re
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp

with warnings.catch_warnings(), jax.enable_x64(False):
    warnings.simplefilter("ignore")
    gymnax, navix, _ = map(pytest.importorskip, ("gymnax", "navix", "minigrid"))
    import gymnasium

    from experiments import simulators

pytestmark = pytest.mark.exhaustive
PAGE = (Path(__file__).parents[3] / "docs" / "rl.md").read_text(encoding="utf-8")
EPISODES = 500


@pytest.fixture(autouse=True, scope="module")
def _as_the_packages_expect():
    """They broadcast ranks, and some of their integers are 32 bits whatever the setting."""
    with jax.numpy_rank_promotion("allow"), jax.enable_x64(False):
        yield


def play(name, gamma, samples=None):
    """Plan for a whole episode. Returns the real returns, and those predicted from their starts."""
    env, params = gymnax.make(name)
    horizon, keys = int(params.max_steps_in_episode), jax.random.split(jax.random.key(1), EPISODES)
    firsts = jax.vmap(lambda key: env.reset(key, params)[1])(keys)
    # These two have too many starts for two samples of them to overlap.
    is_vast = name.startswith(("SimpleBandit", "GaussianBandit"))
    starts = (firsts, np.full(EPISODES, 1 / EPISODES)) if is_vast else None
    found = jaxdp.explore_gymnax(env, params, samples=samples, starts=starts, progress=False)
    plan = jaxdp.backward_induction(found.mdp, horizon, gamma=gamma)

    @jax.jit
    def step(found, policy, t, states, is_over):
        def one(key, state):
            number, key = found.index(state), jax.random.fold_in(key, t)
            _, state, reward, ended, cut, _ = env.step(key, state, policy[t, number], params)
            return state, number, reward, ended | cut

        states, numbers, rewards, ends = jax.vmap(one)(keys, states)
        return states, numbers, jnp.where(is_over, 0, rewards), is_over | ends

    states, is_over, returns = firsts, np.zeros(EPISODES, bool), np.zeros(EPISODES)
    for t in range(horizon):
        states, numbers, rewards, ends = step(found, plan.policy, t, states, is_over)
        assert (np.asarray(numbers)[~is_over] >= 0).all()
        if t == 0:
            predicted = np.asarray(plan.value)[0, np.asarray(numbers)]
        returns, is_over = returns + gamma**t * np.asarray(rewards), np.asarray(ends)
        if is_over.all():
            return returns, predicted
    raise AssertionError("the episodes did not end")


BEST = {
    "Catch-bsuite": 1,  # The ball can always be caught.
    "DeepSea-bsuite": 0.99,  # The prize of 1, less the cost of all the moves to it.
    "DiscountingChain-bsuite": 1.1,
    "MemoryChain-bsuite": 1,
    "SimpleBandit-bsuite": 1,
    "Pong-misc": 1000,  # Each step of the longest episode pays 1.
}


@pytest.mark.parametrize("name", simulators.GYMNAX)
def test_a_deterministic_environment_pays_its_prediction_in_every_episode(name):
    returns, predicted = play(name, 1.0)
    np.testing.assert_allclose(returns, predicted, rtol=1e-5)
    np.testing.assert_allclose(returns, BEST[name], rtol=1e-5)


def test_the_bandit_of_digits(monkeypatch):
    """With ten blank pictures in place of the data set, which gymnax would download."""
    digits = np.zeros((10, 28, 28), np.uint8), np.arange(10)
    monkeypatch.setattr("gymnax.utils.load_mnist.load_mnist", lambda: (digits, digits))
    np.testing.assert_array_equal(play("MNISTBandit-bsuite", 1.0), 1)


@pytest.mark.parametrize("name", simulators.SAMPLED)
def test_a_random_environment_is_refused_and_then_estimated(name):
    with pytest.raises(ValueError, match=r"depends on random numbers.* Pass samples"):
        jaxdp.explore_gymnax(*gymnax.make(name))
    gamma, samples = 0.9, simulators.SAMPLES
    errors = np.subtract(*play(name, gamma, samples))
    # The model's error is the same in every step of an episode, so its variance adds up that much
    # faster than the noise of the real steps.
    share = 1 / EPISODES + (1 + gamma) / (1 - gamma) / samples
    assert abs(errors.mean()) <= 3 * errors.std() * np.sqrt(share)


@pytest.mark.parametrize(
    ("name", "max_states", "cause"),
    [
        ("CartPole-v1", None, r"continuous: state\.\w+ takes .* the \d\d,\d\d\d found"),
        ("Pendulum-v1", None, "actions of Pendulum are continuous"),
        ("Asterix-MinAtar", None, "depends on random numbers"),
        ("Breakout-MinAtar", 100, "more than max_states"),
        ("SpaceInvaders-MinAtar", 5, "more than max_states"),
    ],
)
def test_the_others_are_refused_with_the_cause(name, max_states, cause):
    with pytest.raises(ValueError, match=cause):
        jaxdp.explore_gymnax(*gymnax.make(name), max_states=max_states)


@pytest.mark.filterwarnings("ignore:scatter inputs")  # From its observations, which are float32.
def test_gymnax_in_float64():
    with jax.enable_x64(True):
        found = jaxdp.explore_gymnax(*gymnax.make("DiscountingChain-bsuite"))
        assert float(found.mdp.rewards.max()) == 1.1


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "jaxdp", "solve", *arguments],
        capture_output=True,
        text=True,
        check=False,
    )


def test_the_command_passes_each_option_to_its_owner():
    options = "--set", "size=4", "--set", "unscaled_move_cost=0.5", "--set", "samples=3"
    result = command("gymnax:DeepSea-bsuite", "--gamma", "1", "--json", *options)
    value = json.loads(result.stdout)["value"]
    assert (len(value), value[0]) == (1 + 2 + 3 + 4, pytest.approx(1 - 0.5))
    assert "estimate from 3 samples" in result.stderr
    result = command("gymnax:Nothing-v0", "--gamma", "1")
    assert (result.returncode, "gymnax cannot make" in result.stderr) == (2, True)


def test_the_manuals_examples():
    names = {"jax": jax, "jnp": jnp, "np": np, "jaxdp": jaxdp}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(block, names)
    assert float(names["catch"].mdp.start @ names["best"].value) == pytest.approx(0.99**8)

    # Navix's DoorKey.
    maze, timestep, found = names["maze"], names["first"], names["door_key"]
    plan, step = jaxdp.backward_induction(found.mdp, maze.max_steps, gamma=0.9), jax.jit(maze.step)
    while not timestep.is_done():
        assert found.index(timestep) >= 0
        timestep = step(timestep, plan.policy[timestep.t, found.index(timestep)])
    earned = 0.9 ** (timestep.t - 1) * timestep.reward
    assert 0 < earned == pytest.approx(float(plan.value[0, 0]), rel=1e-5)


def walk(env, found, policy):
    """The steps and the return of one real episode, under a policy for each period."""
    env.reset(seed=0)
    for t, actions in enumerate(np.asarray(policy)):
        assert found.index(env) >= 0
        _, reward, terminated, _, _ = env.step(int(actions[found.index(env)]))
        if terminated:
            return t + 1, reward
    raise AssertionError("the goal was not reached")


@pytest.mark.parametrize("name", simulators.MINIGRID)
def test_minigrid_with_a_goal_that_pays_1(name):
    env = gymnasium.make(name)
    found, limit = simulators.explore_minigrid(env), env.unwrapped.max_steps
    plan = jaxdp.backward_induction(found.mdp, limit, gamma=0.9)
    steps, reward = walk(env, found, plan.policy)
    assert 0.9 ** (steps - 1) == pytest.approx(float(plan.value[0, 0]), rel=1e-5)
    assert reward == pytest.approx(1 - 0.9 * steps / limit)


def test_minigrids_own_reward_needs_the_counter():
    env = gymnasium.make("MiniGrid-Empty-5x5-v0")
    with pytest.raises(ValueError, match=r"identify leaves out .* pays 0\.9\d* .* it pays 0\.9"):
        jaxdp.explore_gymnasium(env, lambda env: env.unwrapped.hash())

    def identify(env):
        return env.unwrapped.hash(), env.unwrapped.step_count

    found = jaxdp.explore_gymnasium(env, identify, horizon=6)
    plan = jaxdp.backward_induction(found.mdp, 6)
    # Two steps ahead, a turn and two more, out of at most 100.
    assert walk(env, found, plan.policy) == (5, pytest.approx(1 - 0.9 * 5 / 100))
    assert float(plan.value[0, 0]) == pytest.approx(1 - 0.9 * 5 / 100)


def test_minigrids_moving_obstacles_are_random():
    env = gymnasium.make("MiniGrid-Dynamic-Obstacles-5x5-v0")
    with pytest.raises(ValueError, match="steps of env are random"):
        jaxdp.explore_gymnasium(env, lambda env: env.unwrapped.hash())
