"""Exact answers in rational arithmetic, by trying policies. Shares nothing with jaxdp."""

import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np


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
            table[s][int(a)] = Row(moves, Fraction(float(lists.rewards[s, a])))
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


def _gain(chain, members):
    members = sorted(members)
    balance = [[(s == t) - chain[s].moves.get(t, 0) for s in members] for t in members[1:]]
    shares = _solve([*balance, [1] * len(members)], [0] * len(balance) + [1])
    return sum(share * chain[s].reward for share, s in zip(shares, members, strict=True))


def chain_value(chain, gamma):
    """One Row a state -> values. `inf` gains forever, `-inf` pays forever, NaN has no limit."""
    states, known = range(len(chain)), {}
    if gamma == 1:
        ahead = [{s} for s in states]
        for _, s in itertools.product(states, states):
            ahead[s] = ahead[s].union(*(ahead[t] for t in chain[s].moves))
        for s in states:
            if all(s in ahead[t] and sum(chain[t].moves.values()) == 1 for t in ahead[s]):
                gain = _gain(chain, ahead[s])
                is_free = not any(chain[t].reward for t in ahead[s])
                known[s] = 0 if is_free else math.copysign(math.inf, gain) if gain else math.nan
        for s in states:
            if lost := [known[t] for t in ahead[s] if known.get(t, 0) != 0]:
                known[s] = sum(lost)
    rest = [s for s in states if s not in known]
    matrix = [[(s == t) - gamma * chain[s].moves.get(t, 0) for t in rest] for s in rest]
    known.update(zip(rest, _solve(matrix, [chain[s].reward for s in rest]), strict=True))
    return [known[s] for s in states]


def policy_value(table, policy, gamma):
    chain = [rows.get(int(a)) or rows[0] for rows, a in zip(table, policy, strict=True)]
    return chain_value(chain, gamma)


class Answer(NamedTuple):
    value: list
    unbounded: bool = False
    cancelling: bool = False
    has_end: bool = True


def optimum(table, gamma):
    if gamma < 1:
        chain = [next(iter(rows.values())) for rows in table]
        while True:
            value = chain_value(chain, gamma)
            q = [{a: q_value(row, value, gamma) for a, row in rows.items()} for rows in table]
            if all(max(qs.values()) == v for qs, v in zip(q, value, strict=True)):
                return Answer(value)
            chain = [rows[max(qs, key=qs.get)] for rows, qs in zip(table, q, strict=True)]
    values = [
        chain_value(chain, 1) for chain in itertools.product(*(rows.values() for rows in table))
    ]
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


def q_value(row, value, gamma):
    return row.reward + gamma * sum(p * value[t] for t, p in row.moves.items())


def distance(computed, exact):
    """The exact sup-norm error. Infinities must match."""
    pairs = [(float(c), e) for c, e in zip(computed, exact, strict=True)]
    if any(c != e for c, e in pairs if not math.isfinite(c) or not math.isfinite(e)):
        return math.inf
    return max((abs(Fraction(c) - e) for c, e in pairs if math.isfinite(c)), default=0)
