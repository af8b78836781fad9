"""Gains in rational arithmetic. Shares nothing with jaxdp."""

import itertools
from fractions import Fraction

from tests import exact

_VANISHING = Fraction(1, 2**256)
"""`(1 - gamma) V` tends to the gains, and this near gamma 1 it differs by far less than a float."""


def chain_gains(chain):
    """One Row a state -> gains."""
    return [_VANISHING * v for v in exact.chain_value(chain, 1 - _VANISHING)]


def policy_gains(table, policy, through=lambda reward: reward):
    chain = [rows.get(int(a)) or rows[0] for rows, a in zip(table, policy, strict=True)]
    return chain_gains([row._replace(reward=through(row.reward)) for row in chain])


def best_gains(table):
    return [_VANISHING * v for v in exact.optimum(table, 1 - _VANISHING).value]


def best_rates(table, durations):
    """The best reward per unit of time, where every policy has one closed class and no end."""

    def rate(policy):
        chain = [rows[a] for rows, a in zip(table, policy, strict=True)]
        times = [Fraction(float(durations[s, a])) for s, a in enumerate(policy)]
        timed = [row._replace(reward=time) for row, time in zip(chain, times, strict=True)]
        return chain_gains(chain)[0] / chain_gains(timed)[0]

    return max(map(rate, itertools.product(*table)))
