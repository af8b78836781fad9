"""Access control for a pool of servers."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.builders.function import check_function_size, function_mdp
from jaxdp.core.checks import Input, as_array, check_count, check_shape, precision
from jaxdp.envs._parameters import check_fractions
from jaxdp.models.base import MDP


def access_control(
    servers: int = 10, *, release: Input = 0.06, priorities: Input = (1, 2, 4, 8)
) -> MDP:
    """Reject (action 0) or serve (action 1) the next customer (Sutton and Barto, example 10.2).

    The state is (free servers, the customer's class), starting with all servers free. Serving pays
    the class's priority. Classes are equally likely, and each busy server, the one just filled
    included, is freed with chance `release` at each step.
    """
    size = check_count("servers", servers) + 1
    check_fractions(release=release)
    check_shape("priorities", as_array("priorities", priorities), {"[classes]": (None,)})
    classes = len(priorities)
    check_function_size(size * classes, 2, size * classes)
    log_factorial = np.array(
        [math.lgamma(n + 1) for n in range(size)], precision(release, priorities)
    )
    return function_mdp(
        _step,
        (release, as_array("priorities", priorities, log_factorial.dtype), log_factorial),
        states=(size, classes),
        num_actions=2,
        num_events=size * classes,
        feasible=_has_room,
        start=np.repeat(np.arange(size) == size - 1, classes) / classes,
    )


def _step(params: Input, state: Array, serves: Array, event: Array) -> tuple[Array, Array, Array]:
    release, priorities, log_factorial = map(jnp.asarray, params)
    freed, next_class = jnp.divmod(event, len(priorities))
    free = state[0] - serves
    busy = len(log_factorial) - 1 - free
    kept = jnp.maximum(busy - freed, 0)
    ways = jnp.exp(log_factorial[busy] - log_factorial[freed] - log_factorial[kept])
    chance = jnp.where(freed <= busy, ways * release**freed * (1 - release) ** kept, 0)
    next_state = jnp.stack([free + freed, next_class])
    return chance / len(priorities), next_state, serves * priorities[state[1]]


def _has_room(_: Input, state: Array, serves: Array) -> Array:
    return serves <= state[0]
