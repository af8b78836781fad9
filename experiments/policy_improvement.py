"""Policy iteration from the uniform random policy: no state's value ever falls."""

import functools
from pathlib import Path

import numpy as np

import jaxdp
from experiments.common import launch
from jaxdp import plot
from jaxdp.cli.config import Strict
from jaxdp.cli.display import show_table
from jaxdp.files.writing import write_picture


class Config(Strict):
    """configs/policy_improvement.toml."""

    layout: list[str]
    slip: float
    gamma: float


Steps = list[tuple[np.ndarray, np.ndarray]]


def run(config: Config) -> Steps:
    """Each policy in turn, with its value."""
    grid = jaxdp.envs.text_map(config.layout, slip=config.slip)
    uniform = np.full((grid.num_states, 4), 0.25)
    solution = jaxdp.policy_iteration(grid, config.gamma, init_policy=uniform, history=100)
    assert solution.history is not None
    values = np.asarray(solution.history.value)[: solution.iterations]
    return list(zip([uniform, *np.asarray(solution.history.policy)], values, strict=False))


def show(config: Config, steps: Steps, out: Path) -> None:
    """A picture for each step, and the least that any state gained."""
    grid = jaxdp.envs.text_map(config.layout, slip=config.slip)
    values = np.array([value for _, value in steps])
    gains = np.diff(values[:, ~np.asarray(grid.terminal)], axis=0)
    rows = [[step, f"{gain.min():.2g}", f"{gain.max():.2g}"] for step, gain in enumerate(gains, 1)]
    show_table(["step", "least gain of a state", "greatest gain"], rows)
    draw = functools.partial(plot.grid, grid, limits=(values.min(), values.max()), colorbar=False)
    panels = {
        f"Policy {i}": functools.partial(draw, value, policy=policy)
        for i, (policy, value) in enumerate(steps)
    }
    write_picture(out / "steps.png", panels, size=(4.2, 3.6))


if __name__ == "__main__":
    launch(__file__, Config, run, show)
