"""Cliff walking."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.builders.function import function_mdp
from jaxdp.core.checks import Input, check_count
from jaxdp.envs._parameters import check_finite, check_fractions
from jaxdp.models.base import MDP
from jaxdp.models.grid import MOVES, WAYS


def cliff_walking(
    rows: int = 4, cols: int = 12, *, slip: Input = 0.0, fall_reward: Input = -100.0
) -> MDP:
    """Walk from one bottom corner to the other, past a cliff (Sutton and Barto, example 6.6).

    A step pays -1. A step over the cliff pays `fall_reward` and leads back to the start. Cells,
    actions and slip are as in `gridworld`; Gymnasium's slippery version has a slip of 2/3.
    """
    rows, cols = check_count("rows", rows, least=2), check_count("cols", cols, least=2)
    check_fractions(slip=slip)
    check_finite(fall_reward=fall_reward)
    params = slip, fall_reward, np.array([rows - 1, cols - 1])
    return function_mdp(
        _step,
        params,
        states=(rows, cols),
        num_actions=4,
        num_events=3,
        terminal=_is_goal,
        start=(rows - 1) * cols,
    )


def _step(params: Input, cell: Array, action: Array, way: Array) -> tuple[Array, Array, Array]:
    slip, fall_reward, goal = params
    row, col = landing = jnp.clip(cell + jnp.array(MOVES)[jnp.array(WAYS)[action, way]], 0, goal)
    falls = (row == goal[0]) & (col > 0) & (col < goal[1])
    chance = jnp.where(way == 0, 1 - slip, slip / 2)
    return chance, jnp.where(falls, goal.at[1].set(0), landing), jnp.where(falls, fall_reward, -1)


def _is_goal(params: Input, cell: Array) -> Array:
    return (cell == params[2]).all()
