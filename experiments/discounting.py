"""Value iteration on a small grid: how gamma changes the values, and the sweeps."""

import functools
from pathlib import Path

import jaxdp
from experiments.common import launch, sweeps_until
from jaxdp import plot
from jaxdp.cli.config import Strict
from jaxdp.cli.display import show_table
from jaxdp.files.writing import write_picture


class Config(Strict):
    """configs/discounting.toml."""

    side: int
    slip: float
    gammas: list[float]
    change: float


def run(config: Config) -> dict[float, jaxdp.Solution]:
    """A solution, with its history, for each gamma."""
    grid = jaxdp.envs.gridworld(config.side, config.side, slip=config.slip)
    return {
        gamma: jaxdp.value_iteration(grid, gamma, tol=config.change, history=10_000)
        for gamma in config.gammas
    }


def show(config: Config, solutions: dict[float, jaxdp.Solution], out: Path) -> None:
    """The sweeps as a table, and V* as grids."""
    rows = [
        [gamma, sweeps_until(s, config.change), f"{s.value[0]:.8f}"]
        for gamma, s in solutions.items()
    ]
    show_table(["gamma", f"sweeps until change < {config.change:g}", "V*(0,0)"], rows)
    grid = jaxdp.envs.gridworld(config.side, config.side, slip=config.slip)
    panels = {
        f"gamma = {gamma}": functools.partial(plot.grid, grid, s, gamma)
        for gamma, s in solutions.items()
    }
    write_picture(out / "values.png", panels)


if __name__ == "__main__":
    launch(__file__, Config, run, show)
