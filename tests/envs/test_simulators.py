"""The manual's models of real environments earn, in those environments, what they predict."""

import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp

GAMMA = 0.9
PAGE = (Path(__file__).parents[2] / "docs" / "rl.md").read_text(encoding="utf-8")


@pytest.fixture(autouse=True, scope="module")
def _as_the_packages_expect():
    """They broadcast ranks, and some of their integers are 32 bits whatever the setting."""
    with jax.numpy_rank_promotion("allow"), jax.enable_x64(False):
        yield


def example(package):
    """The names that the manual's example for this package defines."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pytest.importorskip(package)
    names = {"jax": jax, "jnp": jnp, "jaxdp": jaxdp}
    exec(re.search(rf"```python\n(import {package}\n.*?)```", PAGE, re.DOTALL)[1], names)
    return names


@pytest.fixture(scope="module")
def gymnax_example(_as_the_packages_expect):
    return example("gymnax")


def earned(state, number, step, policy):
    """The discounted return of one episode."""
    total = 0.0
    for t in range(100):
        assert number(state) >= 0
        state, reward, done = step(state, policy[number(state)], t)
        total += GAMMA**t * float(reward)
        if done:
            return total
    raise AssertionError("the episode did not end")


@pytest.mark.parametrize(
    ("model", "env", "best"),
    [
        # Eight moves to the right, each of which costs 0.01 / 8, and the last of which pays 1.
        ("deep_sea", "sea", GAMMA**7 - 0.01 / 8 * (1 - GAMMA**8) / (1 - GAMMA)),
        # The ball takes nine steps to fall, and can always be caught.
        ("catch", "game", GAMMA**8),
    ],
)
def test_gymnax(gymnax_example, model, env, best):
    found, params, env = (gymnax_example[name] for name in (model, f"{env}_params", env))
    solution = jaxdp.solve(found.mdp, GAMMA)
    assert float(found.mdp.start @ solution.value) == pytest.approx(best, abs=1e-6)
    for key in jax.random.split(jax.random.key(1), 10):

        def step(state, action, t, key=key):
            return env.step(jax.random.fold_in(key, t), state, action, params)[1:4]

        def number(state):
            return found.index(state.replace(time=0))

        total = earned(env.reset(key, params)[1], number, step, solution.policy)
        assert total == pytest.approx(best, abs=1e-6)


def test_the_random_deep_sea_is_not_taken_as_deterministic(gymnax_example):
    sea, params = gymnax_example["sea"], gymnax_example["sea_params"].replace(deterministic=False)
    starts = gymnax_example["first_states"](sea, params), np.full(5, 0.2)
    with pytest.raises(ValueError, match="depends on random numbers"):
        gymnax_example["from_gymnax"](sea, params, starts)


def test_navix():
    names = example("navix")
    found, real_step = names["door_key"], jax.jit(names["maze"].step)
    solution = jaxdp.solve(found.mdp, GAMMA)

    def step(before, action, _):
        after = real_step(before, action)
        return after, after.reward, after.is_done()

    total = earned(names["layout"], lambda x: found.index(x.state.entities), step, solution.policy)
    assert 0 < total == pytest.approx(float(solution.value[0]), abs=1e-6)
