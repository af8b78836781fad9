"""What the learning agents share: their river, and the picture of their regret."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

import jaxdp
from jaxdp.files.writing import write_picture


def river_swim(length: int) -> jaxdp.MDP:
    """RiverSwim with rewards in [0, 1]."""
    return jaxdp.envs.river_swim(
        length, bank_reward=0.005, source_reward=1.0, forward=0.35, back=0.05
    )


def draw_regret(
    out: Path, seeds: int, unit: str, times: np.ndarray, regrets: dict[str, np.ndarray]
) -> None:
    """Each agent's cumulative regret, `[seeds, times]`: its mean, and the middle 80% of seeds."""

    def draw(ax: Axes) -> None:
        for name, regret in regrets.items():
            ax.plot(times, regret.mean(0), label=name)
            ax.fill_between(times, *np.quantile(regret, [0.1, 0.9], axis=0), alpha=0.2)
        ax.set(xlabel=unit, ylabel="cumulative regret")
        ax.legend()

    write_picture(out / "regret.png", {f"RiverSwim, {seeds} seeds": draw})
