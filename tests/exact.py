"""Exact answers in rational arithmetic, by trying policies. Shares nothing with jaxdp."""

import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

LARGEST_EXACT = 16
"""Chains with more states are solved to 50 digits, as elimination in rationals would be slow."""


class Lists(NamedTuple):
    """The arguments of `sparse_mdp`."""

    next_states: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray
    done: np.ndarray
    terminal: np.ndarray
    action_mask: np.ndarray


class Row(NamedTuple):
    moves: dict
    reward: Fraction
    size: Fraction = Fraction(0)
    """The expected |reward|."""


def rows_of(lists):
    """For each state, `{action: Row}`, with probabilities scaled to sum to exactly 1."""
    table = []
    for s, is_terminal in enumerate(lists.terminal):
        table.append({})
        for a in np.flatnonzero(lists.action_mask[s] & ~is_terminal):
            chances = [Fraction(float(p)) for p in lists.probabilities[s, a]]
            chances = [p / sum(chances) for p in chances]
            moves = {}
            for p, to, done in zip(chances, lists.next_states[s, a], lists.done[s, a], strict=True):
                if p and not done:
                    moves[int(to)] = moves.get(int(to), 0) + p
            rewards = np.broadcast_to(lists.rewards[s, a], len(chances))
            paid = [p * Fraction(float(r)) for p, r in zip(chances, rewards, strict=True)]
            table[s][int(a)] = Row(moves, sum(paid), sum(map(abs, paid)))
        table[s] = table[s] or {0: Row({}, Fraction(0))}
    return table


def _solve(matrix, vector):
    rows = [[*map(Fraction, row), Fraction(b)] for row, b in zip(matrix, vector, strict=True)]
    for i in range(len(rows)):
        pivot = next(j for j in range(i, len(rows)) if rows[j][i])
        rows[i], rows[pivot] = rows[pivot], rows[i]
        rows[i] = [x / rows[i][i] for x in rows[i]]
        for j, row in enumerate(rows):
            if j != i and row[i]:
                rows[j] = [x - row[i] * y for x, y in zip(row, rows[i], strict=True)]
    return [row[-1] for row in rows]


def _refined(chain, gamma):
    """A large chain's values to 50 digits: float corrections to an exact residual."""
    matrix = np.eye(len(chain))
    for s, row in enumerate(chain):
        for t, p in row.moves.items():
            matrix[s, t] = (s == t) - gamma * p
    inverse, value = np.linalg.inv(matrix), [Fraction(0)] * len(chain)
    for _ in range(20):
        residual = [q_value(row, value, gamma) - v for row, v in zip(chain, value, strict=True)]
        step = inverse @ np.array(residual, float)
        value = [v + Fraction(x) for v, x in zip(value, step.tolist(), strict=True)]
        if abs(step).max() <= 1e-50 * max(map(abs, value)):
            return value
    raise ArithmeticError("the chain is too nearly singular to refine")


def reach(successors):
    """The states that each state can reach, itself included."""
    ahead = [{s} for s in range(len(successors))]
    for _, s in itertools.product(range(len(successors)), repeat=2):
        ahead[s] = ahead[s].union(*(ahead[t] for t in successors[s]))
    return ahead


def closed_classes(chain):
    """The sets of states that a chain never leaves, each as `{state: long-run share}`."""
    ahead = reach([row.moves for row in chain])
    for s, members in enumerate(map(sorted, ahead)):
        is_closed = all(s in ahead[t] and sum(chain[t].moves.values()) == 1 for t in members)
        if is_closed and s == members[0]:
            balance = [[(u == t) - chain[u].moves.get(t, 0) for u in members] for t in members[1:]]
            shares = _solve([*balance, [1] * len(members)], [0] * len(balance) + [1])
            yield dict(zip(members, shares, strict=True))


def _completed(chain, known, gamma, rewards):
    rest = [s for s in range(len(chain)) if s not in known]
    matrix = [[(s == t) - gamma * chain[s].moves.get(t, 0) for t in rest] for s in rest]
    known = known | dict(zip(rest, _solve(matrix, [rewards[s] for s in rest]), strict=True))
    return [known[s] for s in range(len(chain))]


def chain_value(chain, gamma):
    """One Row a state -> values. `inf` gains forever, `-inf` may pay forever, NaN has no limit.

    Above `LARGEST_EXACT` states the chain must surely end at gamma 1.
    """
    if len(chain) > LARGEST_EXACT:
        return _refined(chain, gamma)
    known = {}
    if gamma == 1:
        for shares in closed_classes(chain):
            gain = sum(share * chain[s].reward for s, share in shares.items())
            is_free = not any(chain[s].reward for s in shares)
            total = 0 if is_free else math.copysign(math.inf, gain) if gain else math.nan
            known.update(dict.fromkeys(shares, total))
        for s, ahead in enumerate(reach([row.moves for row in chain])):
            if lost := [known[t] for t in ahead if known.get(t, 0) != 0]:
                known[s] = -math.inf if -math.inf in lost else sum(lost)
    return _completed(chain, known, gamma, [row.reward for row in chain])


def chain_gains(chain):
    """The reward per step from each state of a chain that never ends."""
    known = {}
    for shares in closed_classes(chain):
        known.update(dict.fromkeys(shares, sum(p * chain[s].reward for s, p in shares.items())))
    inflow = [sum(p * known.get(t, 0) for t, p in row.moves.items()) for row in chain]
    return _completed(chain, known, 1, inflow)


def chains(table):
    """The chain of every deterministic policy."""
    return itertools.product(*(rows.values() for rows in table))


def policy_value(table, policy, gamma):
    chain = [rows.get(int(a)) or rows[0] for rows, a in zip(table, policy, strict=True)]
    return chain_value(chain, gamma)


class Answer(NamedTuple):
    value: list
    unbounded: bool = False
    cancelling: bool = False
    has_end: bool = True


def optimum(table, gamma):
    """The best values. Above `LARGEST_EXACT` states, every policy must end at gamma 1."""
    if gamma < 1 or len(table) > LARGEST_EXACT:
        chain = [next(iter(rows.values())) for rows in table]
        while True:
            value = chain_value(chain, gamma)
            slack, is_stable = resolution(value), True
            for s, rows in enumerate(table):
                best = max(rows.values(), key=lambda row, v=value: q_value(row, v, gamma))
                if q_value(best, value, gamma) > value[s] + slack:
                    chain[s], is_stable = best, False
            if is_stable:
                return Answer(value)
    values = [chain_value(chain, 1) for chain in chains(table)]
    flat = [v for value in values for v in value]
    can_end = any(sum(row.moves.values()) < 1 for rows in table for row in rows.values())
    return Answer(
        [
            max((v for v in column if v == v), default=math.nan)
            for column in zip(*values, strict=True)
        ],
        unbounded=math.inf in flat,
        cancelling=any(v != v for v in flat),
        has_end=can_end or any(abs(v) < math.inf for v in flat),
    )


def resolution(value):
    """How far these values, from `chain_value`, may be from exact."""
    return max(map(abs, value)) / 10**45 if len(value) > LARGEST_EXACT else 0


def q_value(row, value, gamma):
    return row.reward + gamma * sum(p * value[t] for t, p in row.moves.items())


def distance(computed, exact):
    """The exact sup-norm error. Infinities must match."""
    pairs = [(float(c), e) for c, e in zip(computed, exact, strict=True)]
    if any(c != e for c, e in pairs if not math.isfinite(c) or not math.isfinite(e)):
        return math.inf
    return max((abs(Fraction(c) - e) for c, e in pairs if math.isfinite(c)), default=0)
