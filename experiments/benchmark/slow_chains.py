"""Models that mix slowly, and policy iteration on SciPy's sparse LU, which does not mind.

A model is `(next_states[S, A, K], probabilities[S, A, K], rewards[S, A])`, as for `sparse_mdp`.
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import splu

Lists = tuple[np.ndarray, np.ndarray, np.ndarray]
Rates = tuple[float, ...]


def ring(states: int, seed: int = 0) -> Lists:
    """One deterministic cycle."""
    following = np.broadcast_to(((np.arange(states) + 1) % states)[:, None, None], (states, 3, 1))
    return following, np.ones((states, 3, 1)), -np.random.default_rng(seed).random((states, 3))


def clusters(states: int, leak: float = 1e-6, groups: int = 20, seed: int = 0) -> Lists:
    """Random groups of states, left with chance `leak`."""
    rng, size = np.random.default_rng(seed), states // groups
    group = np.arange(states) // size
    inside = group[:, None, None] * size + rng.integers(size, size=(states, 3, 3))
    following = np.concatenate([inside, rng.integers(states, size=(states, 3, 1))], -1)
    staying = rng.dirichlet(np.ones(3), (states, 3)) * (1 - leak)
    chances = np.concatenate([staying, np.full((states, 3, 1), leak)], -1)
    return following, chances, -rng.random((states, 3)) - rng.random(groups)[group][:, None]


def wear(states: int) -> Lists:
    """A machine that is run hard, run gently or replaced."""
    s = np.arange(states)
    worn = np.minimum(s[:, None] + np.arange(3), states - 1)
    chances = np.broadcast_to([[0.3, 0.5, 0.2], [0.7, 0.25, 0.05], [1, 0, 0]], (states, 3, 3))
    rewards = np.c_[-s / states, -s / states - 0.2, np.full(states, -states / 4)]
    return np.stack([worn, worn, 0 * worn], 1), chances, rewards


def service_rate(states: int, rates: Rates = (0.5, 1.05, 1.5, 2.0)) -> Lists:
    """An M/M/1 queue with a choice of rate. At 10^4 states the gain is -10.4950035913."""
    s, mu = np.arange(states), np.array(rates)
    shape = states, len(mu), 3
    following = np.broadcast_to(
        np.clip(s[:, None, None] + np.array([1, -1, 0]), 0, states - 1), shape
    )
    chances = np.broadcast_to(np.c_[np.ones_like(mu), mu, 2 - mu] / 3, shape)
    return following, chances, -0.01 * s[:, None] - 10 * mu**2


def priority_queue(
    buffer: int = 149,
    arrivals: Rates = (0.45, 0.9),
    services: Rates = (1.0, 2.0),
    holding: Rates = (1.5, 1.0),
) -> Lists:
    """One server picks a class to serve, uniformised. By default the gain is -10.3293454018."""
    n, mu = len(arrivals), np.array(services)
    shape = (buffer + 1,) * n
    waiting = np.indices(shape).reshape(n, -1).T
    moves = np.array(
        [[*np.eye(n, dtype=int), -served, 0 * served] for served in np.eye(n, dtype=int)]
    )
    after = np.clip(waiting[:, None, None] + moves, 0, buffer)
    following = np.ravel_multi_index(tuple(np.moveaxis(after, -1, 0)), shape)
    rates = np.c_[np.tile(arrivals, (n, 1)), mu, mu.max() - mu]
    chances = np.broadcast_to(rates / rates.sum(1, keepdims=True), following.shape)
    return following, chances, np.tile(-(waiting @ holding)[:, None], n)


def policy_iteration(
    following: np.ndarray, chances: np.ndarray, rewards: np.ndarray, gamma: float | None = None
) -> np.ndarray:
    """Optimal values; or with no `gamma` the gain, if every policy has one closed class."""
    states, _, length = following.shape
    s, policy = np.arange(states), np.full(states, rewards.shape[1] - 1)
    discount = 1.0 if gamma is None else gamma
    while True:
        entries = chances[s, policy].ravel(), (s.repeat(length), following[s, policy].ravel())
        matrix = sp.identity(states, format="csc") - discount * sp.csc_matrix(
            entries, (states, states)
        )
        if gamma is None:  # The gain takes the place of state 0's bias, which is fixed at 0.
            matrix = sp.hstack([np.ones((states, 1)), matrix[:, 1:]], format="csc")
        v = splu(matrix).solve(rewards[s, policy])
        gain = v[0]
        if gamma is None:
            v[0] = 0
        q = rewards + discount * (chances * (v[following] - v[:, None, None])).sum(-1)
        better = q.max(1) > q[s, policy] + 1e-14 * np.abs(v).max()
        if not better.any():
            return gain if gamma is None else v
        policy = np.where(better, q.argmax(1), policy)
