"""Problems of operations research: two inventories, a car rental and a pool of servers."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.builders.function import check_function_size, function_mdp
from jaxdp.builders.sparse import check_lists_size, sparse_mdp
from jaxdp.builders.staged import check_staged_size, from_stages, staged_mdp
from jaxdp.builders.steps import SMALL_ENTRIES
from jaxdp.core.checks import (
    MAX_STATES,
    Input,
    as_array,
    check_count,
    check_shape,
    is_traced,
    namespace,
    precision,
)
from jaxdp.envs._parameters import check_finite, check_fractions, check_positive, concrete
from jaxdp.textbook.model import MDP

_LONGEST_LIFE = 30
"""Each day at least doubles the states, which are numbered in 31 bits."""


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
    size, events = capacity + 1, len(demand)
    shared: Any = {"states": size, "num_actions": size, "num_events": events, "feasible": _fits}
    if size**2 * events <= SMALL_ENTRIES:  # Its table is then quicker to compile.
        return function_mdp(_inventory_step, params, **shared)
    return staged_mdp(_order, params, chance=_sell, **shared)


def _order(params: Input, stock: Array, order: Array) -> tuple[Array, Array]:
    fixed_cost, unit_cost, holding_cost = params[3:]
    stock += order
    return stock, -(fixed_cost * (order > 0) + unit_cost * order + holding_cost * stock)


def _sell(params: Input, stock: Array, wanted: Array) -> tuple[Array, Array, Array]:
    demand, price = params[1:3]
    sold = jnp.minimum(stock, wanted)
    return jnp.asarray(demand)[wanted], stock - sold, price * sold


def _inventory_step(
    params: Input, stock: Array, order: Array, wanted: Array
) -> tuple[Array, Array, Array]:
    stock, paid = _order(params, stock, order)
    chance, left, earned = _sell(params, stock, wanted)
    return chance, left, earned + paid


def _fits(params: Input, stock: Array, order: Array) -> Array:
    return stock + order <= params[0]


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
    above = _gamma_tail(demand_shape, edges)
    xp = namespace(above)
    demand = xp.maximum(-xp.diff(above, prepend=dtype.type(1), append=dtype.type(0)), 0)
    return function_mdp(
        _perishable_step,
        (demand, issue == "lifo", costs),
        states=(size,) * life,
        num_actions=size,
        num_events=events,
        tabulate=tabulate,
        max_states=max_states,
    )


def _gamma_tail(shape: Input, x: Input) -> Input:
    """The chance that a Gamma(shape, 1) draw exceeds each `x`. SciPy has nothing to compile."""
    if is_traced(shape, x):
        return lax.igammac(jnp.full_like(x, shape), x)
    from scipy import special  # noqa: PLC0415, importing jaxdp does not load SciPy

    return special.gammaincc(float(shape), x.astype(np.float64)).astype(x.dtype)


def _perishable_step(
    params: Input, stock: Array, order: Array, wanted: Array
) -> tuple[Array, Array, Array]:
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


def car_rental(
    max_cars: int = 20,
    max_move: int = 5,
    *,
    requests_1: Input = 3.0,
    requests_2: Input = 4.0,
    returns_1: Input = 3.0,
    returns_2: Input = 2.0,
    price: Input = 10.0,
    move_cost: Input = 2.0,
) -> MDP:
    """Move cars overnight between two rental sites (Sutton and Barto, example 4.2).

    State `n1 * (max_cars + 1) + n2` has n1 and n2 cars at the sites. Action a moves `a - max_move`
    cars from the first to the second. Requests and returns are Poisson with the given means, tails
    included.
    """
    size = check_count("max_cars", max_cars) + 1
    max_move = check_count("max_move", max_move, least=0)
    means = {
        "requests_1": requests_1,
        "requests_2": requests_2,
        "returns_1": returns_1,
        "returns_2": returns_2,
    }
    check_positive(**means)
    check_finite(price=price, move_cost=move_cost)
    dtype = precision(means, price, move_cost)
    check_staged_size(size**2, 2 * max_move + 1)
    check_lists_size((size**2, 1, size), dtype)
    price, move_cost = concrete(price, move_cost)
    day_1, rented_1 = _site(size, *concrete(requests_1, returns_1))
    day_2, rented_2 = _site(size, *concrete(requests_2, returns_2))

    first, second = (n[:, None] for n in np.divmod(np.arange(size**2), size))
    move = np.arange(-max_move, max_move + 1)
    morning_1, morning_2 = np.clip(first - move, 0, size - 1), np.clip(second + move, 0, size - 1)
    rewards = price * (rented_1[morning_1] + rented_2[morning_2]) - move_cost * abs(move)[None]
    # The first site's day is the chance, and the second's is exogenous.
    evening = np.arange(size)[None, None] * size + second[..., None]
    day = sparse_mdp(evening, as_array("transitions", day_1[first], dtype), 0)
    mask = (move <= first) & (-move <= second)
    return from_stages(morning_1 * size + morning_2, rewards, mask, day, day_2)


def _site(size: int, requests: Input, returns: Input) -> tuple[Input, Input]:
    """`[morning, evening]` probabilities of one site's cars, and its expected rentals."""
    cars = np.arange(size)
    taken = cars[:, None] - cars
    left = _capped_poisson(requests, taken, cars[:, None], size)
    refilled = _capped_poisson(returns, -taken, size - 1 - cars[:, None], size)
    return (left[:, :, None] * refilled[None]).sum(1), (left * taken).sum(1)


def _capped_poisson(mean: Input, count: np.ndarray, cap: np.ndarray, size: int) -> Input:
    """The chance that `min(Poisson(mean), cap)` is `count`."""
    xp = namespace(mean)
    log_factorial = np.array([math.lgamma(k + 1) for k in range(size)])
    exactly = xp.exp(np.arange(size) * xp.log(mean) - mean - log_factorial)
    at_least = xp.maximum(1 - (xp.cumsum(exactly) - exactly), 0)
    return xp.where(count < 0, 0, xp.where(count == cap, at_least[count], exactly[count]))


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
        _access_step,
        (release, as_array("priorities", priorities, log_factorial.dtype), log_factorial),
        states=(size, classes),
        num_actions=2,
        num_events=size * classes,
        feasible=_has_room,
        start=np.repeat(np.arange(size) == size - 1, classes) / classes,
    )


def _access_step(
    params: Input, state: Array, serves: Array, event: Array
) -> tuple[Array, Array, Array]:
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
