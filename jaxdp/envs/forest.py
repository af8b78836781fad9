"""Forest management."""

import jax.numpy as jnp
from jax import Array

from jaxdp.builders.function import function_mdp
from jaxdp.core.checks import Input, check_count
from jaxdp.envs._parameters import check_finite, check_fractions
from jaxdp.models.base import MDP


def forest(
    ages: int = 3, *, fire: Input = 0.1, wait_reward: Input = 4.0, cut_reward: Input = 2.0
) -> MDP:
    """Let a forest age (action 0) or cut it (action 1): the example of the MDP toolboxes.

    A cut or a fire sets the age back to 0. The oldest forest pays `wait_reward` or `cut_reward`.
    Cutting a younger one pays 1, or nothing at age 0.
    """
    ages = check_count("ages", ages, least=2)
    check_fractions(fire=fire)
    check_finite(wait_reward=wait_reward, cut_reward=cut_reward)
    return function_mdp(
        _step, (ages - 1, fire, wait_reward, cut_reward), states=ages, num_actions=2, num_events=2
    )


def _step(params: Input, age: Array, cuts: Array, burns: Array) -> tuple[Array, Array, Array]:
    oldest, fire, wait_reward, cut_reward = params
    reward = jnp.where(age == oldest, jnp.where(cuts, cut_reward, wait_reward), cuts * (age > 0))
    return (
        jnp.where(burns, fire, 1 - fire),
        jnp.where(cuts | burns, 0, jnp.minimum(age + 1, oldest)),
        reward,
    )
