"""Plain NumPy solvers, to read and to check against. They share no code with the rest of jaxdp.

All take dense `transitions[S, A, S]` and expected `rewards[S, A]`, with `-inf` for an unavailable
action. A row sums to less than 1 by its chance of ending, so a terminal state's rows are all 0 and
pay 0. Nothing is checked, and at gamma 1 every policy that they meet must end.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Actions = NDArray[np.intp]

AVERAGE_MARGIN = 1e-12
"""`average_reward` changes an action only for more than this share of the largest number."""
SQUARINGS = 64
"""The long run of a chain is taken to be 2^64 steps."""


def q_values(transitions: Floats, rewards: Floats, value: Floats, gamma: float) -> Floats:
    """`Q[s, a] = r[s, a] + gamma sum_t P[s, a, t] V[t]`."""
    return rewards + gamma * transitions @ value


def backup(
    transitions: Floats,
    rewards: Floats,
    value: Floats,
    gamma: float,
    temperature: float | None = None,
    terminal: NDArray | None = None,
) -> Floats:
    """The Bellman operator: each state's best action value, or with a temperature a soft one.

    A `terminal` state earns no entropy. By default that is any state which surely ends for 0.
    """
    q = q_values(transitions, rewards, value, gamma)
    highest = q.max(axis=1)
    if temperature is None:
        return highest
    if terminal is None:
        terminal = ~transitions.any(axis=(1, 2)) & (highest == 0)
    bonus = temperature * np.log(np.exp((q - highest[:, None]) / temperature).sum(axis=1))
    return np.where(terminal, 0, highest + bonus)


def greedy(q: Floats, margin: float = 1e-10) -> Actions:
    """The first action within `margin` of the best."""
    return np.argmax(q >= q.max(axis=1, keepdims=True) - margin, axis=1)


def evaluate_policy(transitions: Floats, rewards: Floats, policy: NDArray, gamma: float) -> Floats:
    """Solve `V = r + gamma P V` for actions `[S]` or probabilities `[S, A]`."""
    weights = np.eye(rewards.shape[1])[policy] if policy.ndim == 1 else policy
    moves = np.einsum("sa,sat->st", weights, transitions)
    paid = (weights * np.where(weights > 0, rewards, 0)).sum(axis=1)
    return np.linalg.solve(np.eye(len(paid)) - gamma * moves, paid)


def value_iteration(
    transitions: Floats,
    rewards: Floats,
    gamma: float,
    *,
    temperature: float | None = None,
    change: float = 1e-14,
) -> tuple[Floats, Actions]:
    """Back up from zero until no value moves by more than `change` times the largest."""
    value = np.zeros(len(rewards))
    while True:
        value, old = backup(transitions, rewards, value, gamma, temperature), value
        if not np.abs(value - old).max() > change * np.abs(value).max():
            return value, greedy(q_values(transitions, rewards, old, gamma))


def policy_iteration(
    transitions: Floats, rewards: Floats, gamma: float, policy: NDArray | None = None
) -> tuple[Floats, Actions]:
    """Evaluate and improve until no value rises. The first policy takes any available action."""
    if policy is None:
        policy = np.isfinite(rewards) / np.isfinite(rewards).sum(axis=1, keepdims=True)
    while True:
        value = evaluate_policy(transitions, rewards, policy, gamma)
        q, margin = q_values(transitions, rewards, value, gamma), 1e-13 * np.abs(value).max()
        policy = greedy(q, margin)
        if (q.max(axis=1) - value).max() <= 2 * margin:
            return value, policy


def soft_policy_iteration(
    transitions: Floats,
    rewards: Floats,
    gamma: float,
    temperature: float,
    terminal: NDArray | None = None,
) -> tuple[Floats, Floats]:
    """The soft value and its probabilities `[S, A]`, by Newton's method on the soft backup."""
    value, total = np.zeros(len(rewards)), -np.inf
    while True:
        q = q_values(transitions, rewards, value, gamma)
        weights = np.exp((q - q.max(axis=1, keepdims=True)) / temperature)
        policy = weights / weights.sum(axis=1, keepdims=True)
        # The policy's value is `value` plus its discounted sum of what one backup would add.
        change = backup(transitions, rewards, value, gamma, temperature, terminal) - value
        earned = value + evaluate_policy(transitions, change[:, None], policy, gamma)
        if not earned.sum() > total:  # Each policy earns more than the last, until rounding.
            return value, policy
        value, total = earned, earned.sum()


def backward_induction(
    transitions: Floats,
    rewards: Floats,
    horizon: int,
    gamma: float = 1.0,
    *,
    temperature: float | None = None,
    terminal: NDArray | None = None,
) -> Floats:
    """The values `[horizon + 1, S]`, with all decisions still to go at index 0."""
    values = np.zeros((horizon + 1, len(rewards)))
    for t in reversed(range(horizon)):
        values[t] = backup(transitions, rewards, values[t + 1], gamma, temperature, terminal)
    return values


def _long_run(moves: Floats) -> Floats:
    """The mean of the powers of a matrix. Waiting half of the time removes any period."""
    size = len(moves)
    ending = 1 - moves.sum(axis=1, keepdims=True)
    ending[ending < AVERAGE_MARGIN] = 0
    limit = (np.eye(size + 1) + np.block([[moves, ending], [np.zeros(size), 1]])) / 2
    for _ in range(SQUARINGS):
        limit = limit @ limit
        limit /= limit.sum(axis=1, keepdims=True)
    return limit[:size, :size]


def average_reward(
    transitions: Floats, rewards: Floats, policy: Actions | None = None
) -> tuple[Floats, Floats, Actions]:
    """The best gains, a bias and a policy, by Howard's policy iteration for several classes."""
    states, seen = np.arange(len(rewards)), set()
    policy = greedy(rewards) if policy is None else policy
    while True:
        moves, paid = transitions[states, policy], rewards[states, policy]
        limit = _long_run(moves)
        gains = limit @ paid
        bias = np.linalg.lstsq(np.eye(len(paid)) - moves + limit, paid - gains)[0].astype(float)
        margin = AVERAGE_MARGIN * (np.abs(paid).max() + np.abs(bias).max())
        ahead = np.where(np.isfinite(rewards), transitions @ gains, -np.inf)
        q = q_values(transitions, rewards, bias, 1.0)
        q[ahead < ahead.max(axis=1, keepdims=True) - margin] = -np.inf
        seen.add(tuple(policy))
        better = np.where(q.max(axis=1) > q[states, policy] + margin, q.argmax(axis=1), policy)
        if tuple(better) in seen:
            return gains, bias, policy
        policy = better


def gridworld(
    rows: int,
    cols: int,
    slip: float = 0.0,
    walls: NDArray | None = None,
    terminal: NDArray | None = None,
    rewards: float | NDArray = -1.0,
) -> tuple[Floats, Floats]:
    """The transitions and rewards of `jaxdp.envs.gridworld`, cell by cell."""
    cells = np.arange(rows * cols).reshape(rows, cols)
    walls = np.zeros_like(cells, bool) if walls is None else np.asarray(walls, bool)
    terminal = cells == cells.size - 1 if terminal is None else np.asarray(terminal, bool)
    transitions = np.zeros((cells.size, 4, cells.size))
    for row, col in np.argwhere(~walls & ~terminal):
        for action, (down, right) in enumerate([(-1, 0), (1, 0), (0, -1), (0, 1)]):
            ways = [(down, right, 1 - slip), (right, down, slip / 2), (-right, -down, slip / 2)]
            for dr, dc, chance in ways:
                r, c = row + dr, col + dc
                is_free = 0 <= r < rows and 0 <= c < cols and not walls[r, c]
                there = cells[r, c] if is_free else cells[row, col]
                transitions[cells[row, col], action, there] += chance
    return transitions, transitions @ np.where(walls, 0, rewards).ravel()
