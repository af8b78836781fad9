"""Optimal savings under a risky income."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.builders.staged import check_staged_size, staged_mdp
from jaxdp.core.checks import (
    Checks,
    Input,
    check_count,
    check_memory,
    is_traced,
    namespace,
    precision,
)
from jaxdp.envs._parameters import check_finite, check_positive, concrete
from jaxdp.textbook.model import MDP

_WIDTH = 3
"""Log incomes span this many of their long-run standard deviations on each side."""


def savings(
    wealths: int = 150,
    incomes: int = 100,
    *,
    interest: Input = 0.01,
    wage: Input = 1.0,
    risk_aversion: Input = 2.0,
    persistence: Input = 0.9,
    volatility: Input = 0.1,
    min_wealth: Input = 0.01,
    max_wealth: Input = 5.0,
) -> MDP:
    """Split wealth and income between consuming and saving, as in QuantEcon's lectures.

    The state is (wealth, income), and the action is the next wealth, on an even grid. Consuming c
    pays `c ** (1 - risk_aversion) / (1 - risk_aversion)`, or `log c` at exactly 1. The income is
    `wage * exp(z)`, where `z' = persistence * z + volatility * noise`, discretised by Tauchen's
    method (1986).
    """
    wealths, incomes = check_count("wealths", wealths, 2), check_count("incomes", incomes, 2)
    check_staged_size(wealths * incomes, wealths)
    check_memory(f"a matrix of {incomes:,} incomes", 4 * incomes**2 * precision().itemsize)
    check_finite(interest=interest, min_wealth=min_wealth, max_wealth=max_wealth)
    check_positive(wage=wage, risk_aversion=risk_aversion, volatility=volatility)
    Checks().scalar("persistence", persistence, None, lambda x: abs(x) < 1, "between -1 and 1")
    numbers = interest, wage, risk_aversion, persistence, volatility, min_wealth, max_wealth
    dtype = precision(numbers)
    interest, wage, risk_aversion, persistence, volatility, least, most = concrete(*numbers)
    Checks().require(least < most, lambda: f"max_wealth must be above {least}, found {most}")
    logs, matrix = tauchen(incomes, persistence, volatility)
    wealth = least + (most - least) * np.linspace(0, 1, wealths)
    params = wealth, (1 + interest) * wealth, wage * namespace(logs).exp(logs), 1 - risk_aversion
    return staged_mdp(
        _decide,
        [namespace(x).asarray(x, dtype) for x in params],
        states=(wealths, incomes),
        num_actions=wealths,
        exogenous=matrix.astype(dtype),
    )


def _decide(params: Any, state: Array, kept: Array) -> tuple[Any, Array]:
    wealth, with_interest, income, power = params
    consumed = with_interest[state[0]] + income[state[1]] - wealth[kept]
    log, divisor = jnp.log(consumed), jnp.where(power == 0, 1, power)
    utility = jnp.where(power == 0, log, jnp.exp(power * log) / divisor)
    return (kept, state[1]), jnp.where(consumed <= 0, -jnp.inf, utility)


def tauchen(size: int, persistence: Input, volatility: Input) -> tuple[Input, Input]:
    """A grid, and the chance that a step from each point ends nearest to each other one."""
    xp = namespace(persistence, volatility)
    grid = np.linspace(-_WIDTH, _WIDTH, size) / xp.sqrt(1 - persistence**2)
    edges = ((grid[1:] + grid[:-1])[None] / 2 - persistence * grid[:, None]) / math.sqrt(2)
    erfc: Any = lax.erfc if is_traced(edges) else np.vectorize(math.erfc)
    # Each cell is measured from its own tail, in which a small chance keeps its digits.
    below, above = (
        sign * xp.diff(erfc(-sign * edges) / 2, prepend=(1 - sign) / 2, append=(1 + sign) / 2)
        for sign in (1, -1)
    )
    return volatility * grid, xp.where(grid[None] < persistence * grid[:, None], below, above)
