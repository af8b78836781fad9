"""The problems of `by_hand` as staged models."""

from typing import Any

import jax.numpy as jnp
from jax import Array

import jaxdp
from experiments.benchmark.by_hand import FARES, SEATS_USED, savings_reward


def savings(p: dict[str, Array]) -> jaxdp.MDP:
    """The state is (wealth, income), and the action is the next wealth."""

    def decide(p: Any, state: Array, choice: Array) -> Any:
        return (choice, state[1]), savings_reward(p, state[0], state[1], choice)

    shape = len(p["x"]), len(p["z"])
    return jaxdp.staged_mdp(decide, p, states=shape, num_actions=shape[0], exogenous=p["Q"])


def seasonal(chances: Array, capacity: int = 200) -> jaxdp.Solution:
    """The action is the stock after ordering."""

    def decide(_: Any, stock: Array, target: Array) -> Any:
        order = target - stock
        return target, jnp.where(order >= 0, -50.0 * (order > 0) - 2 * order, -jnp.inf)

    def sell(chance: Array, stock: Array, demand: Array) -> Any:
        kept, short = jnp.maximum(stock - demand, 0), jnp.maximum(demand - stock, 0)
        return chance[demand], kept, -0.5 * kept - 10 * short

    def week(t: Array) -> jaxdp.MDP:
        size, events = capacity + 1, chances.shape[1]
        return jaxdp.staged_mdp(
            decide, chances[t], states=size, num_actions=size, chance=sell, num_events=events
        )

    return jaxdp.backward_induction(week, len(chances))


def airline(requests: Array, seats: int = 40) -> Array:
    """Expected revenue `[seats + 1, seats + 1]`. The state's last coordinate is the request."""
    chances = jnp.column_stack([requests, 1 - requests.sum(1)])  # The last is no request.

    def decide(_: Any, state: Array, accepts: Array) -> Any:
        request = state[2]
        sells = (accepts == 1) & (request < len(FARES))
        left = state[:2] - sells * jnp.asarray(SEATS_USED)[request]
        fare = jnp.where((left >= 0).all(), sells * jnp.asarray(FARES)[request], -jnp.inf)
        return (left[0], left[1], request), fare

    def period(t: Array) -> jaxdp.MDP:
        following = chances[jnp.minimum(t + 1, len(chances) - 1)]
        return jaxdp.staged_mdp(decide, states=shape, num_actions=2, exogenous=following)

    shape = seats + 1, seats + 1, chances.shape[1]
    return jaxdp.backward_induction(period, len(chances)).value[0].reshape(shape) @ chances[0]
