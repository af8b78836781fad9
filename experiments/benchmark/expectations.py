"""Three models whose expectation is a few array operations, and the loops that solve them by hand.

Each model is `(params, rewards)`, and has its own `expect(params, value)`. Run in float64.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.stats import poisson

from experiments.benchmark.by_hand import tauchen

Expect = Callable[[Any, Array], Array]


def _sweep_until(
    backup: Callable[[Array], Array], shape: tuple[int, ...], span: float
) -> tuple[Array, Array]:
    """Sweep until all states change alike. Gives the last value, and the middle of its change."""

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        new = backup(state[0])
        change = new - state[0]
        return new, change.min(), change.max()

    start = jnp.zeros(shape), jnp.array(-np.inf), jnp.array(np.inf)
    value, low, high = lax.while_loop(lambda state: state[2] - state[1] > span, sweep, start)
    return value, (low + high) / 2


def gain_by_hand(expect: Expect, params: Any, rewards: Array, tol: float) -> Array:
    """Value iteration without a discount, and Odoni's stop."""
    shape = rewards.shape[:-1]
    return _sweep_until(lambda v: (rewards + expect(params, v)).max(-1), shape, 2 * tol)[1]


def value_by_hand(expect: Expect, params: Any, rewards: Array, gamma: float, tol: float) -> Array:
    """Value iteration with MacQueen's stop."""
    ahead = gamma / (1 - gamma)
    value, change = _sweep_until(
        lambda v: (rewards + gamma * expect(params, v)).max(-1), rewards.shape[:-1], 2 * tol / ahead
    )
    return value + ahead * change


def logit_by_hand(expect: Expect, params: Any, rewards: Array, gamma: float) -> Array:
    """The logarithms of the choice probabilities, `[S, A]`, after 40 sweeps of relative values."""

    def sweep(_: int, value: Array) -> Array:
        new = jax.nn.logsumexp(rewards + gamma * expect(params, value), -1)
        return new - new.ravel()[0]

    value = lax.fori_loop(0, 40, sweep, jnp.zeros(rewards.shape[:-1]))
    q = rewards + gamma * expect(params, value)
    return jax.nn.log_softmax(q).reshape(-1, q.shape[-1])


# Lost sales (Zipkin, 2008). A state is the stock and the three orders that are on their way.


def expect_sales(stocks: Array, value: Array) -> Array:
    """`stocks[x, y]` is the next stock from x, once y arrives. The other orders move up by one."""
    return jnp.tensordot(stocks, value, 1)


def lost_sales(penalty: float = 39, mean: float = 5) -> tuple[Array, Array]:
    """Poisson demand, a lead time of 4 and a holding cost of 1. The best gain is -10.794412."""
    fractile = penalty / (penalty + 1)
    most_held, most_ordered = (int(poisson.ppf(fractile, mean * periods)) for periods in (5, 1))
    held, ordered = np.arange(most_held + 1), np.arange(most_ordered + 1)
    left = poisson.pmf(held[:, None] - held, mean)
    left[:, 0] = poisson.sf(held - 1, mean)
    arrives = np.eye(len(held))[np.minimum(held[:, None] + ordered, most_held)]
    unsold = left @ held
    cost = unsold + penalty * (mean - held + unsold)
    *position, order = np.ix_(held, *[ordered] * 4)
    is_allowed = (sum(position) + order <= most_held) | (order == 0)
    rewards = np.where(is_allowed, -cost[position[0]], -np.inf)
    return jnp.asarray(np.tensordot(left, arrives, 1)), jnp.asarray(rewards)


# Entry and exit (Aguirregabiria and Magesan, 2020). A state is whether the firm was active, and
# five independent processes of six points each.

ENTRY_THETA = np.array([0.5, 1.0, -1.0, 0.5, 1.0, 1.0, 1.0])


def expect_entry(process: Array, value: Array) -> Array:
    """Each product averages over one process, and moves its axis to the end."""
    for _ in range(5):
        value = jnp.einsum("ij,ajr->ari", process, value.reshape(2, len(process), -1))
    later = value.reshape(2, -1).T
    return jnp.broadcast_to(later, (2, *later.shape))


def entry(theta: Array) -> tuple[Array, Array]:
    """The states have the shape `(2, 6^5)`, and action 1 is to be active."""
    points, process = tauchen(6, 0.6, 0.4)
    z = points[np.indices((6,) * 5).reshape(5, -1)]
    margin = (theta[0] + theta[1] * z[0] + theta[2] * z[1]) * np.exp(z[4])
    incumbent = margin - theta[3] - theta[4] * z[2]
    active = jnp.stack([incumbent - theta[5] - theta[6] * z[3], incumbent])
    return jnp.asarray(process), jnp.stack([jnp.zeros_like(active), active], -1)


# Growth with log utility (Brock and Mirman, 1972). A state is the output, and an action the capital
# that is kept.


def expect_growth(p: dict[str, Array], value: Array) -> Array:
    """Next period's output falls between the points of the grid."""
    later = jnp.interp(p["harvests"], p["outputs"], value) @ p["weights"]
    return jnp.broadcast_to(later, (len(value), len(later)))


def growth(points: int = 500) -> tuple[dict[str, Array], Array]:
    """Output is capital to the power 0.4, times a log-normal shock at 15 nodes."""
    shocks, weights = np.polynomial.hermite_e.hermegauss(15)
    outputs, capitals = np.geomspace(0.01, 4, points), np.geomspace(0.001, 2, points)
    consumed = outputs[:, None] - capitals
    utility = np.log(consumed, out=np.full_like(consumed, -np.inf), where=consumed > 0)
    harvests = np.outer(capitals**0.4, np.exp(0.1 * shocks))
    params = {"outputs": outputs, "harvests": harvests, "weights": weights / weights.sum()}
    return jax.device_put((params, utility))
