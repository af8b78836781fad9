"""Modified policy iteration: more sweeps between improvements buy fewer improvements."""

import functools
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

import jaxdp
from experiments.common import launch
from jaxdp.cli.config import Strict
from jaxdp.cli.display import say, show_table
from jaxdp.files.writing import write_picture


class Config(Strict):
    """configs/evaluation_sweeps.toml."""

    side: int
    slip: float
    gamma: float
    sweeps: list[int]
    error: float


def run(config: Config) -> dict[int, np.ndarray]:
    """For each k, the error of V*(0,0) after each outer step, until it stays small."""
    grid = jaxdp.envs.gridworld(config.side, config.side, slip=config.slip)
    exact = jaxdp.policy_iteration(grid, config.gamma, tol=config.error / 100).value[0]
    errors = {}
    for k in config.sweeps:
        solution = jaxdp.modified_policy_iteration(
            grid, config.gamma, evaluation_sweeps=k, tol=config.error / 2, history=5000
        )
        assert solution.history is not None
        error = np.abs(np.asarray(solution.history.value)[:, 0] - float(exact))
        errors[k] = error[: np.flatnonzero(error >= config.error).max(initial=-1) + 2]
    return errors


def show(config: Config, errors: dict[int, np.ndarray], out: Path) -> None:
    """The error against outer steps, and against total sweeps."""
    show_table(
        ["k", "outer steps", "total sweeps"], [[k, len(e), k * len(e)] for k, e in errors.items()]
    )
    say(
        "\nOuter steps fall as k grows, down to the number that policy iteration needs.\n"
        "Past that, more sweeps only evaluate a policy that is about to be replaced.\n"
        "A middling k wins where an improvement, over all actions, costs much more than a sweep."
    )

    def draw(by_sweeps: bool, ax: Axes) -> None:
        for k, error in errors.items():
            steps = np.arange(1, len(error) + 1) * (k if by_sweeps else 1)
            ax.plot(steps, np.maximum(error, config.error / 100), marker=".", label=f"k = {k}")
        ax.set(
            xlabel="total sweeps" if by_sweeps else "outer steps",
            ylabel="error of V*(0,0)",
            yscale="log",
        )
        ax.legend()

    panels = {
        "By outer steps": functools.partial(draw, False),
        "By total sweeps": functools.partial(draw, True),
    }
    write_picture(out / "errors.png", panels)


if __name__ == "__main__":
    launch(__file__, Config, run, show)
