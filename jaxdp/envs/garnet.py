"""Random models."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.builders.sparse import check_lists_size, sparse_mdp
from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    check_count,
    check_size,
    is_traced,
    precision,
)
from jaxdp.envs._threefry import below, split, uniform
from jaxdp.models.base import MDP

_ON_HOST_ENTRIES = 2**21
"""NumPy draws this many transitions in about the time that compiling the draws takes."""
_LEAST_WEIGHT = 1e-30
"""Keeps a row whose draws are all 0 from dividing by 0."""


def garnet(
    num_states: int = 100,
    num_actions: int = 4,
    branching: int = 4,
    *,
    seed: Input = 0,
    max_states: int = MAX_STATES,
) -> MDP:
    """A random (Garnet) model, in JAX's default precision.

    Each action has `branching` successors drawn uniformly with replacement, Dirichlet(1) weights on
    them, and a reward in [0, 1).
    """
    sizes = {"num_states": num_states, "num_actions": num_actions, "branching": branching}
    shape = tuple(check_count(name, size) for name, size in sizes.items())
    check_size(shape[0], max_states)
    check_lists_size(shape, precision())
    seed = Checks().scalar(
        "seed", seed, jnp.uint32, lambda n: (n >= 0) & (n % 1 == 0), "a whole number from 0"
    )
    if is_traced(seed) or math.prod(shape) > _ON_HOST_ENTRIES:
        return sparse_mdp(*_draw(seed, shape), max_states=max_states)
    return sparse_mdp(*_draw_on_host(int(seed), shape), max_states=max_states)


@functools.partial(jax.jit, static_argnames="shape")
def _draw(seed: Array, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The successors, their probabilities and the rewards."""
    with jax.threefry_partitionable(True):  # The seed alone decides the model.
        where, how_likely, reward = jax.random.split(jax.random.key(seed, impl="threefry2x32"), 3)
        return (
            jax.random.randint(where, shape, 0, shape[0], jnp.int32),
            _shares(jax.random.exponential(how_likely, shape)),
            jax.random.uniform(reward, shape[:2]),
        )


def _draw_on_host(seed: int, shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """The same numbers as `_draw`."""
    where, how_likely, reward = split((0, seed), 3)
    return (
        below(where, shape, shape[0]),
        _shares(-np.log1p(-uniform(how_likely, shape, precision()))),
        uniform(reward, shape[:2], precision()),
    )


def _shares(weights: Input) -> Input:
    weights = weights + _LEAST_WEIGHT
    return weights / weights.sum(-1, keepdims=True)
