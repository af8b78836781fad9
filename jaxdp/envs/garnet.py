"""Random models."""

import jax
import jax.numpy as jnp

from jaxdp.core.checks import MAX_STATES, Checks, Input, check_count, check_size
from jaxdp.models.base import MDP
from jaxdp.models.sparse import sparse_mdp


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
    seed = Checks().scalar(
        "seed", seed, jnp.uint32, lambda n: (n >= 0) & (n % 1 == 0), "a whole number from 0"
    )
    where, how_likely, reward = jax.random.split(jax.random.key(seed), 3)
    weights = jax.random.exponential(how_likely, shape) + 1e-30
    return sparse_mdp(
        jax.random.randint(where, shape, 0, shape[0], jnp.int32),
        weights / weights.sum(-1, keepdims=True),
        jax.random.uniform(reward, shape[:2]),
        max_states=max_states,
    )
