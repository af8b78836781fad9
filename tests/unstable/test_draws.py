"""A draw that can change a result is noticed, however rarely it does, and no other draw is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

from jaxdp.unstable.draws import changes_with_draws, draws, draws_without_last_argument
from jaxdp.unstable.tracing import trace

RARE = np.array([0.5, 1e-6, 0.5])
NEVER = np.array([0.5, 0.0, 0.5])
CAN_CHANGE = {
    "the top integer": lambda key: random.randint(key, (), 0, 100) >= 99,
    "a middle integer": lambda key: random.randint(key, (), 0, 1000) == 377,
    "a rare weighted choice": lambda key: random.choice(key, 3, p=RARE) == 1,
    "the top of many integers": lambda key: random.randint(key, (), -5, 2**30) == 2**30 - 1,
    "the top byte": lambda key: random.randint(key, (), 0, 256, np.uint8) == 255,
    "one of some integers": lambda key: random.randint(key, (3,), 0, np.array([2, 3, 99]))[2] == 7,
    "a choice": lambda key: random.choice(key, np.arange(500) * 2) == 246,
    "a choice with no replacement": lambda key: random.choice(key, 300, (2,), False)[0] == 123,
    "a rare category": lambda key: random.categorical(key, -12.0 * (np.arange(40) == 17)) == 17,
    "a normal tail": lambda key: random.normal(key) < -5,
    "a rare count": lambda key: random.poisson(key, 1e-5) > 0,
    "a branch": lambda key: lax.cond(
        True, lambda: random.randint(key, (), 0, 900) == 7, lambda: False
    ),
    "a loop": lambda key: (
        lax.map(lambda k: random.randint(k, (), 0, 900), random.split(key))[1] == 7
    ),
}
CANNOT_CHANGE = {
    "an integer past the end": lambda key: random.randint(key, (), 0, 100) >= 100,
    "a choice with no weight": lambda key: random.choice(key, 3, p=NEVER) == 1,
    "an empty range": lambda key: random.randint(key, (), 4, 4) == 4,
    "a category ruled out": lambda key: random.categorical(key, jnp.log(NEVER)) == 1,
    "a shuffle's sum": lambda key: random.permutation(key, 9).sum(),
    "a count with a mean of 0": lambda key: random.poisson(key, 0.0),
    "a certain coin": lambda key: random.bernoulli(key, 1.0) & ~random.bernoulli(key, 0.0),
    "a table that is not drawn from": lambda key: jnp.searchsorted(
        np.arange(3.0), 0 * random.uniform(key)
    ),
}


def changes(function):
    traced = trace(function, random.key(0))
    assert draws(traced)
    keys = random.split(random.key(1), 10)
    return jax.jit(jax.vmap(lambda key: changes_with_draws(traced, (key,))))(keys)


@pytest.mark.one_in(7)
@pytest.mark.parametrize("name", CAN_CHANGE)
def test_a_rare_outcome_is_noticed_for_every_key(name):
    assert changes(CAN_CHANGE[name]).all()


@pytest.mark.one_in(7)
@pytest.mark.parametrize("name", CANNOT_CHANGE)
def test_an_impossible_outcome_is_never_produced(name):
    assert not changes(CANNOT_CHANGE[name]).any()


def test_jax_still_ends_a_weighted_choice_with_a_search():
    assert changes(CAN_CHANGE["a rare weighted choice"]).all()


def test_a_draw_that_no_result_needs_does_not_count():
    assert not draws(trace(lambda key: (random.normal(key), 1.0)[1], random.key(0)))


def test_a_draw_from_another_key_is_told_from_one_of_the_same_kind():
    def noise(other, key):
        return random.uniform(key) + random.uniform(other)

    key = random.key(0)
    assert draws_without_last_argument(trace(noise, key, key))
    assert not draws_without_last_argument(trace(lambda key: noise(*random.split(key)), key))
