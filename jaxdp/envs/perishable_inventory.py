"""Inventory control for goods that expire."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.builders.function import check_function_size, function_mdp
from jaxdp.core.checks import MAX_STATES, Input, as_array, check_count, namespace, precision
from jaxdp.envs._gamma import gamma_tail
from jaxdp.envs._parameters import check_finite, check_positive
from jaxdp.models.base import MDP

_LONGEST_LIFE = 30
"""Each day at least doubles the states, which are numbered in 31 bits."""


def perishable_inventory(
    life: int = 2,
    max_order: int = 10,
    max_demand: int = 100,
    *,
    issue: str = "lifo",
    demand_shape: Input = 4.0,
    demand_rate: Input = 1.0,
    unit_cost: Input = 3.0,
    shortage_cost: Input = 5.0,
    waste_cost: Input = 7.0,
    holding_cost: Input = 1.0,
    tabulate: bool | None = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """Order goods that keep for `life` days (De Moor and others, 2022).

    The state is the stock by age, freshest first, and the action is the order. Demand is a Gamma
    draw, rounded and capped. It is met from the freshest units ("lifo") or the oldest ("fifo"), and
    the rest is lost. Then the oldest units expire, the others age, and the order arrives.
    """
    if issue not in ("lifo", "fifo"):
        raise ValueError(f"issue must be 'lifo' or 'fifo', found {issue!r}")
    size = check_count("max_order", max_order) + 1
    events = check_count("max_demand", max_demand) + 1
    check_positive(demand_shape=demand_shape, demand_rate=demand_rate)
    costs = {
        "unit_cost": unit_cost,
        "shortage_cost": shortage_cost,
        "waste_cost": waste_cost,
        "holding_cost": holding_cost,
    }
    check_finite(**costs)
    if (life := check_count("life", life)) > _LONGEST_LIFE:
        raise ValueError(f"life must be at most {_LONGEST_LIFE}, whatever max_states, found {life}")
    check_function_size(size**life, size, events, max_states)
    dtype = precision(demand_shape, demand_rate, costs)
    edges = np.arange(0.5, events - 1, dtype=dtype) * as_array("demand_rate", demand_rate, dtype)
    above = gamma_tail(demand_shape, edges)
    xp = namespace(above)
    demand = xp.maximum(-xp.diff(above, prepend=dtype.type(1), append=dtype.type(0)), 0)
    return function_mdp(
        _step,
        (demand, issue == "lifo", costs),
        states=(size,) * life,
        num_actions=size,
        num_events=events,
        tabulate=tabulate,
        max_states=max_states,
    )


def _step(params: Input, stock: Array, order: Array, wanted: Array) -> tuple[Array, Array, Array]:
    demand, is_lifo, costs = params
    fresher = jnp.cumsum(stock) - stock
    issued_first = jnp.where(is_lifo, fresher, stock.sum() - fresher - stock)
    left = stock - jnp.clip(wanted - issued_first, 0, stock)
    cost = (
        costs["unit_cost"] * order
        + costs["shortage_cost"] * jnp.maximum(wanted - stock.sum(), 0)
        + costs["waste_cost"] * left[-1]
        + costs["holding_cost"] * left[:-1].sum()
    )
    return demand[wanted], jnp.concatenate([order[None], left[:-1]]), -cost
