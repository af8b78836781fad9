"""Jack's car rental."""

import math

import numpy as np

from jaxdp.builders.sparse import check_lists_size, sparse_mdp
from jaxdp.builders.staged import check_staged_size, from_stages
from jaxdp.core.checks import Input, as_array, check_count, namespace, precision
from jaxdp.envs._parameters import check_finite, check_positive, concrete
from jaxdp.models.base import MDP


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
