"""The interest rate at which households save what firms want to invest (Aiyagari, 1994).

Households cannot insure their incomes or borrow, so they save as a precaution. That holds the rate
below their rate of time preference, which it would equal with insurance.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import jaxdp
from experiments.common import launch
from jaxdp.cli.config import Strict
from jaxdp.cli.display import show_table
from jaxdp.envs.savings import tauchen
from jaxdp.files.writing import write_picture


class Config(Strict):
    """configs/aiyagari.toml."""

    wealths: int
    incomes: int
    max_wealth: float
    gamma: float
    risk_aversion: float
    persistence: float
    volatility: float
    capital_share: float
    depreciation: float
    bisections: int


class Market(NamedTuple):
    """The market for capital at one interest rate."""

    interest: float
    supply: float
    demand: float
    shares: np.ndarray
    """The long-run share of households at each wealth."""


def market(config: Config, interest: float) -> Market:
    """Firms produce `capital ** share * labour ** (1 - share)`, and pay marginal products."""
    share = config.capital_share
    per_worker = (share / (interest + config.depreciation)) ** (1 / (1 - share))
    household = jaxdp.envs.savings(
        config.wealths,
        config.incomes,
        interest=interest,
        wage=(1 - share) * per_worker**share,
        risk_aversion=config.risk_aversion,
        persistence=config.persistence,
        volatility=config.volatility,
        min_wealth=0.0,
        max_wealth=config.max_wealth,
    )
    policy = jaxdp.solve(household, config.gamma).policy
    shares = np.reshape(jaxdp.stationary_distribution(household, policy), (config.wealths, -1))
    logs, _ = tauchen(config.incomes, config.persistence, config.volatility)
    by_wealth, labour = shares.sum(1), shares.sum(0) @ np.exp(logs)
    return Market(interest, float(by_wealth @ _grid(config)), float(per_worker * labour), by_wealth)


def _grid(config: Config) -> np.ndarray:
    return np.linspace(0, config.max_wealth, config.wealths)


def run(config: Config) -> list[Market]:
    """Every market that a bisection visits. The last is the equilibrium."""
    low, high, markets = -config.depreciation, 1 / config.gamma - 1, []
    for _ in range(max(config.bisections, 1)):
        markets.append(found := market(config, (low + high) / 2))
        low, high = (low, found.interest) if found.supply > found.demand else (found.interest, high)
    return markets


def show(config: Config, markets: list[Market], out: Path) -> None:
    """The equilibrium as a table, and the market and the distribution of wealth as pictures."""
    last = markets[-1]
    rates = f"{last.interest:.3%}", f"{1 / config.gamma - 1:.3%}"
    show_table(
        ["interest", "with insurance", "savings", "capital"],
        [[*rates, f"{last.supply:.3f}", f"{last.demand:.3f}"]],
    )

    def curves(ax: Any) -> None:
        interest, supply, demand = np.array(sorted(m[:3] for m in markets)).T
        ax.plot(supply, interest, "o-", label="households' savings")
        ax.plot(demand, interest, "o-", label="firms' demand")
        ax.set(xlabel="capital", ylabel="interest rate")
        ax.legend()

    def wealth(ax: Any) -> None:
        ax.fill_between(_grid(config), last.shares, step="mid")
        ax.set(xlabel="wealth", ylabel="share of households")

    panels = {"The market for capital": curves, "Wealth in equilibrium": wealth}
    write_picture(out / "equilibrium.png", panels)


if __name__ == "__main__":
    launch(__file__, Config, run, show)
