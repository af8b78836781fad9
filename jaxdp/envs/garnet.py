"""Random models."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.builders.sparse import check_lists_size, sparse_mdp
from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    check_count,
    check_size,
    namespace,
    precision,
)
from jaxdp.textbook.model import MDP
from jaxdp.unstable.internals import fetch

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
    successors, fractions, rewards = fetch(_draw, seed, shape)
    # Exponential draws, scaled to sum to 1, are a Dirichlet(1) draw.
    weights = _LEAST_WEIGHT - namespace(fractions).log1p(-fractions.reshape(shape))
    probabilities = weights / weights.sum(-1, keepdims=True)
    successors, rewards = successors.reshape(shape), rewards.reshape(shape[:2])
    return sparse_mdp(successors, probabilities, rewards, max_states=max_states)


@functools.partial(jax.jit, static_argnames="shape")
def _draw(seed: Array, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The successors, a number in [0, 1) for each, and the rewards. Flat ones compile sooner."""
    count = math.prod(shape)
    with jax.threefry_partitionable(True):  # The seed alone decides the model.
        where, how_likely, reward = jax.random.split(jax.random.key(seed, impl="threefry2x32"), 3)
        return (
            jax.random.randint(where, (count,), 0, shape[0], jnp.int32),
            jax.random.uniform(how_likely, (count,)),
            jax.random.uniform(reward, (count // shape[2],)),
        )
