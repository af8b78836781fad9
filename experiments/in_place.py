"""In-place (Gauss-Seidel) against synchronous (ValueIteration) updates."""

import functools
from pathlib import Path

import jaxdp
from experiments.common import launch, sweeps_until
from jaxdp import plot
from jaxdp.cli.config import Strict
from jaxdp.cli.display import show_table
from jaxdp.files.writing import write_picture


class Config(Strict):
    """configs/in_place.toml."""

    side: int
    slip: float
    gamma: float
    change: float


def run(config: Config) -> dict[str, jaxdp.Solution]:
    """A solution, with its history, for each kind of update."""
    grid = jaxdp.envs.gridworld(config.side, config.side, slip=config.slip)
    solve = functools.partial(
        jaxdp.value_iteration, grid, config.gamma, tol=config.change, history=10_000
    )
    return {"synchronous": solve(update="jacobi"), "in place": solve(update="gauss_seidel")}


def show(config: Config, solutions: dict[str, jaxdp.Solution], out: Path) -> None:
    """The sweeps as a table, and the change at each."""
    rows = [
        [name, sweeps_until(s, config.change), f"{s.value[0]:.6f}"] for name, s in solutions.items()
    ]
    show_table(["update", f"sweeps until change < {config.change:g}", "V*(0,0)"], rows)
    write_picture(
        out / "convergence.png", {"Value iteration": functools.partial(plot.convergence, solutions)}
    )


if __name__ == "__main__":
    launch(__file__, Config, run, show)
