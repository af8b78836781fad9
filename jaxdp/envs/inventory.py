"""Single-product inventory control."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdp.builders.function import function_mdp
from jaxdp.builders.staged import staged_mdp
from jaxdp.builders.steps import SMALL_ENTRIES
from jaxdp.core.checks import Input, as_array, check_count, check_shape
from jaxdp.envs._parameters import check_finite
from jaxdp.models.base import MDP


def inventory(
    capacity: int = 3,
    *,
    demand: Input = (0.25, 0.5, 0.25),
    price: Input = 8.0,
    fixed_cost: Input = 4.0,
    unit_cost: Input = 2.0,
    holding_cost: Input = 1.0,
) -> MDP:
    """Order stock against a random demand (Puterman, section 3.2).

    The state is the stock and the action the order, which arrives at once. Holding is paid after
    ordering, and unmet demand is lost. `demand[d]` is the chance of a demand of d.
    """
    capacity = check_count("capacity", capacity)
    check_shape("demand", as_array("demand", demand), {"[n]": (None,)})
    check_finite(price=price, fixed_cost=fixed_cost, unit_cost=unit_cost, holding_cost=holding_cost)
    params = capacity, demand, price, fixed_cost, unit_cost, holding_cost
    size = capacity + 1
    shared: Any = {
        "states": size,
        "num_actions": size,
        "num_events": len(demand),
        "feasible": _fits,
    }
    if size**2 * len(demand) <= SMALL_ENTRIES:  # Its table is then quicker to compile.
        return function_mdp(_step, params, **shared)
    return staged_mdp(_order, params, chance=_sell, **shared)


def _order(params: Input, stock: Array, order: Array) -> tuple[Array, Array]:
    fixed_cost, unit_cost, holding_cost = params[3:]
    stock += order
    return stock, -(fixed_cost * (order > 0) + unit_cost * order + holding_cost * stock)


def _sell(params: Input, stock: Array, wanted: Array) -> tuple[Array, Array, Array]:
    demand, price = params[1:3]
    sold = jnp.minimum(stock, wanted)
    return jnp.asarray(demand)[wanted], stock - sold, price * sold


def _step(params: Input, stock: Array, order: Array, wanted: Array) -> tuple[Array, Array, Array]:
    stock, paid = _order(params, stock, order)
    chance, left, earned = _sell(params, stock, wanted)
    return chance, left, earned + paid


def _fits(params: Input, stock: Array, order: Array) -> Array:
    return stock + order <= params[0]
