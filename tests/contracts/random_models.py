"""Seeded awkward models: masks, ends, ties, free cycles, rare moves and rewards of mixed scales."""

import numpy as np

from tests.exact import Lists

PALETTES = [
    [0, 0, 1],
    [0, 0, -1],
    [-1],
    [-2, -1, 0, 0, 1],
    [-3, -1, -1, 0.1],
    [0, 1e-9, -3e-9],
    [1e6, -3e6, -1, 0],
    [1, 0.7, -1e9],
    [-1e-6, -1, -1e3, 0],
    [-1, -1.01, -0.3, -1e15],
    [1, 0.999, 0.5, 1e15],
    [1e15, -1e15, -1, -1.5],
    [1e7, -1e7, -0.1, -0.2],
]
WEIGHTS = [1, 1, 2, 3, 7, 1e-3]


def _lists(rng, next_states, weights, rewards, done, terminal, dtype):
    mask = rng.random(weights.shape[:2]) < 0.7
    mask[np.arange(len(mask)), rng.integers(mask.shape[1], size=len(mask))] = True
    chances = (weights / weights.sum(-1, keepdims=True)).astype(dtype)
    return Lists(next_states.astype(np.int32), chances, rewards.astype(dtype), done, terminal, mask)


def small(rng, dtype, *, may_end=True, shape=(4, 3, 3)):
    """A model with rewards `[S, A, K]`, which differ within a row in a quarter of the models."""
    states, actions, length = shape
    next_states = rng.integers(states, size=shape)
    if rng.random() < 0.5:  # Then a huge value in an early state cannot reach the later ones.
        next_states = np.maximum(next_states, np.arange(states)[:, None, None])
    used = np.arange(length) < rng.integers(1, length + 1, (states, actions, 1))
    weights = rng.choice(WEIGHTS, shape) * used
    drawn = shape if rng.random() < 0.25 else (states, actions, 1)
    rewards = rng.choice(PALETTES[rng.integers(len(PALETTES))], drawn)
    if rng.random() < 0.25:
        sizes = 10.0 ** (rng.integers(16, size=(states, 1, 1)) * rng.integers(2))
        rewards = sizes * rng.integers(-3000, 1000, drawn) / 1000
    done = rng.random(shape) < may_end * rng.choice([0, 0.25])
    terminal = rng.random(states) < may_end / 6
    lists = _lists(
        rng, next_states, weights, np.broadcast_to(rewards, shape), done, terminal, dtype
    )
    return _worth_nothing(rng, lists) if rng.random() < 1 / 16 else lists


def _worth_nothing(rng, lists):
    """Each action idles, takes a fair bet or costs, and the first is free. So V* is 0."""
    kind = rng.integers(3, size=(*lists.action_mask.shape, 1))
    kind[:, 0] %= 2
    chances, rewards = np.array([0.5, 0.25, 0.25]), np.array([[0, 0, 0], [3, -2, -4], [-1, -1, -1]])
    stakes = 2.0 ** rng.integers(-10, 20) * rewards[kind[..., 0]]
    return lists._replace(
        probabilities=np.broadcast_to(chances, stakes.shape).astype(lists.rewards.dtype),
        rewards=stakes.astype(lists.rewards.dtype),
        action_mask=lists.action_mask | (np.arange(kind.shape[1]) == 0),
    )


def large(rng, dtype, states):
    """Four blocks, each with its own scale, which mix well or are rings. Every policy ends."""
    shape, size = (states, 2, 3), states // 4
    block, place = np.divmod(np.arange(states)[:, None, None], size)
    is_ring = (rng.random(4) < 0.5)[block]
    moves = np.where(is_ring, rng.integers(-2, 3, shape), rng.integers(size, size=shape))
    moves[:, :, 0] = 1
    next_states = block * size + (place + moves) % size
    leaves = rng.random(shape) < 0.02
    leaves[:, :, 0] = False
    next_states = np.where(leaves & (block == 0), next_states + size, next_states)
    done = np.zeros(shape, bool)
    done[::5, :, 0] = True
    sizes = np.sort(10.0 ** rng.choice([0, 0, 3, 9, 15], 4))[::-1][block]
    rewards = sizes * (rng.normal(size=(states, 2, 1)) - rng.choice([0, 4]))
    weights, terminal = rng.choice(WEIGHTS[:-1], shape), np.zeros(states, bool)
    return _lists(rng, next_states, weights, np.broadcast_to(rewards, shape), done, terminal, dtype)
