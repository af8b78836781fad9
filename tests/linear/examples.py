"""Chains that are hard for one linear solver or another, and their systems."""

from decimal import Decimal

import numpy as np

import jaxdp
from jaxdp.core.discount import Discount
from jaxdp.textbook.chain import System


def system(successors, chances, rewards, complement, terminal=None):
    """From lists `[S, K]`."""
    chances = np.broadcast_to(chances, successors.shape)
    chain = jaxdp.sparse_mdp(successors[:, None], chances[:, None], rewards, terminal=terminal)
    discount = Discount(*(np.array(x, chain.dtype) for x in (1 - complement, complement)))
    return System(chain, discount, chain.rewards[0])


def ring(size, complement=1e-9):
    """One cycle, which pays in state 0, and its values."""
    state = np.arange(size)
    onward = (state[:, None] + [1, 1]) % size
    steps = -state % size * np.log1p(-complement)
    value = np.exp(steps) / -np.expm1(size * np.log1p(-complement))
    return system(onward, 0.5, 1.0 * (state == 0), complement), value


def drifting(size, away):
    """A walk that drifts away from its end, state 0, and its expected numbers of steps."""
    state = np.arange(size)
    moves = np.clip(state[:, None] + [1, -1], 0, size - 1)
    walk = system(moves, np.array([away, 1 - away]), np.ones(size), 0, state == 0)
    up, down = Decimal(away), Decimal(1 - away)
    descents = [Decimal(0)]  # From the top down, the steps that it takes to get one state lower.
    for _ in range(size - 1):
        descents.append((up + down + up * descents[-1]) / down)
    return walk, np.cumsum([0, *descents[:0:-1]]).astype(float)


def scattered(size, complement):
    """A random graph."""
    rng = np.random.default_rng(0)
    return system(rng.integers(size, size=(size, 4)), 0.25, rng.random(size), complement)


def matrix(system):
    """`I - gamma P`, dense."""
    moves = float(system.discount.gamma) * jaxdp.to_dense(system.chain)[0][:, 0]
    np.fill_diagonal(moves, 0)
    return np.diag(np.asarray(system.leak) + moves.sum(1)) - moves
