"""Iterative evaluation of "always left" on the slippery walk, from a Gymnasium-style table."""

import functools
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

import jaxdp
from experiments.common import launch
from jaxdp import plot
from jaxdp.cli.config import Strict
from jaxdp.cli.display import show_table
from jaxdp.files.writing import write_picture


class Config(Strict):
    """configs/slippery_walk.toml."""

    length: int
    gamma: float
    tol: float


def table(length: int) -> dict[int, dict[int, list[tuple[float, int, float, bool]]]]:
    """`P[s][a] = [(probability, next_state, reward, done), ...]`."""

    def outcomes(state: int, step: int) -> list[tuple[float, int, float, bool]]:
        if state in (0, length - 1):
            return [(1.0, state, 0.0, True)]
        moves = [(1 / 2, state + step), (1 / 3, state), (1 / 6, state - step)]
        return [(p, to, float(to == length - 1), to in (0, length - 1)) for p, to in moves]

    return {state: {0: outcomes(state, -1), 1: outcomes(state, 1)} for state in range(length)}


def run(config: Config) -> jaxdp.Solution:
    """The evaluation, with every sweep recorded."""
    walk = jaxdp.from_gymnasium(table(config.length))
    always_left = dict.fromkeys(range(config.length), 0)
    return jaxdp.evaluate_policy(
        walk, always_left, config.gamma, method="jacobi", tol=config.tol, history=10_000
    )


def show(config: Config, solution: jaxdp.Solution, out: Path) -> None:
    """The values after 1, 2, 4, ... sweeps."""
    assert solution.history is not None
    values, last = np.asarray(solution.history.value), min(int(solution.iterations), 10_000)
    sweeps = [*(2**i for i in range((last - 1).bit_length())), last]
    show_table(
        ["sweep", *map(str, range(config.length))],
        [[n, *(f"{v:.5f}" for v in values[n - 1])] for n in sweeps],
    )

    def draw(ax: Axes) -> None:
        for state in range(1, config.length - 1):
            ax.plot(np.arange(1, last + 1), values[:last, state], label=f"state {state}")
        ax.set(xlabel="sweep", ylabel="value", xscale="log")
        ax.legend()

    write_picture(
        out / "sweeps.png",
        {"Always left": draw, "Change": functools.partial(plot.convergence, solution)},
    )


if __name__ == "__main__":
    launch(__file__, Config, run, show)
