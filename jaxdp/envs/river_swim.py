"""RiverSwim."""

import jax.numpy as jnp
from jax import Array

from jaxdp.builders.function import function_mdp
from jaxdp.core.checks import Input, check_count
from jaxdp.envs._parameters import check_finite, check_fractions, concrete
from jaxdp.models.base import MDP


def river_swim(
    length: int = 6,
    *,
    forward: Input = 0.3,
    back: Input = 0.1,
    bank_reward: Input = 5.0,
    source_reward: Input = 10000.0,
) -> MDP:
    """Drift down a river (action 0) or swim up it (action 1): a test of exploration.

    Drifting always works, and pays `bank_reward` in state 0. Swimming goes up with chance
    `forward`, down with chance `back`, and otherwise nowhere. In the last state a stroke forward
    stays and pays `source_reward`, and any other is swept down. After Strehl and Littman (2008).
    """
    length = check_count("length", length, least=2)
    forward, back = concrete(forward, back)
    check_fractions(forward=forward, back=back, **{"forward + back": forward + back})
    check_finite(bank_reward=bank_reward, source_reward=source_reward)
    params = length - 1, forward, back, bank_reward, source_reward
    return function_mdp(_step, params, states=length, num_actions=2, num_events=3)


def _step(params: Input, state: Array, swims: Array, event: Array) -> tuple[Array, Array, Array]:
    last, forward, back, bank_reward, source_reward = params
    chance = jnp.array([back, 1 - (forward + back), forward])[event]
    move = jnp.where((swims == 0) | ((state == last) & (event < 2)), -1, event - 1)
    reward = bank_reward * ((state == 0) & (swims == 0)) + source_reward * (state + move > last)
    return chance, jnp.clip(state + move, 0, last), reward
