"""The gambler's problem."""

import jax.numpy as jnp
from jax import Array

from jaxdp.builders.function import function_mdp
from jaxdp.core.checks import Input, check_count
from jaxdp.envs._parameters import check_fractions
from jaxdp.models.base import MDP


def gambler(goal: int = 100, *, heads: Input = 0.4) -> MDP:
    """Bet on a coin until ruin or the goal, which pays 1 (Sutton and Barto, example 4.3).

    The state is the capital, starting at half the goal. The action is the stake, from 0 up to what
    the gambler has or still needs. At gamma 1 the value is the chance of winning.
    """
    goal = check_count("goal", goal, least=2)
    check_fractions(heads=heads)
    return function_mdp(
        _step,
        (heads, goal),
        states=goal + 1,
        num_actions=goal // 2 + 1,
        num_events=2,
        feasible=_can_stake,
        terminal=_is_over,
        start=goal // 2,
    )


def _step(params: Input, capital: Array, stake: Array, wins: Array) -> tuple[Array, Array, Array]:
    heads, goal = params
    capital += jnp.where(wins, stake, -stake)
    return jnp.where(wins, heads, 1 - heads), capital, capital == goal


def _can_stake(params: Input, capital: Array, stake: Array) -> Array:
    return stake <= jnp.minimum(capital, params[1] - capital)


def _is_over(params: Input, capital: Array) -> Array:
    return (capital == 0) | (capital == params[1])
