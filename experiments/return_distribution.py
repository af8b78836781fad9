"""The whole distribution of a plan's return on a slippery cliff, and the mean of its worst tail."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

import jaxdp
from experiments.common import launch
from jaxdp.cli.config import Strict
from jaxdp.cli.display import show_table
from jaxdp.files.writing import write_picture


class Config(Strict):
    """configs/return_distribution.toml."""

    slip: float
    horizon: int
    feared_falls: list[float]
    tail: float


def distribution(mdp: jaxdp.MDP, plan: np.ndarray) -> np.ndarray:
    """The chance of each total cost from 0 up, in a model whose rewards are whole costs."""
    next_states, chances, rewards, done = jaxdp.to_sparse(mdp)
    costs, over = np.rint(-rewards).astype(int), mdp.num_states  # One more state follows the end.
    size = costs.max() * len(plan) + 1
    mass = np.zeros((over + 1, size))
    mass[:over, 0] = mdp.start
    for actions in plan:
        later = np.zeros_like(mass)
        later[over] = mass[over]
        for state, outcome in np.ndindex(over, chances.shape[-1]):
            at = state, actions[state], outcome
            moved = chances[at] * mass[state, : size - costs[at]]
            later[over if done[at] else next_states[at], costs[at] :] += moved
        mass = later
    return mass.sum(0)


def cvar(chances: np.ndarray, tail: float) -> float:
    """The mean return of the worst `tail` of the episodes. At 1 that is the plain mean."""
    worse = np.cumsum(chances[::-1])[::-1] - chances
    return -float(np.clip(tail - worse, 0, chances) @ np.arange(len(chances))) / tail


def run(config: Config) -> dict[float, np.ndarray]:
    """The distribution in the true model, for each reward of a fall that the planner fears."""
    cliff = functools.partial(jaxdp.envs.cliff_walking, slip=config.slip)
    return {
        fall: distribution(
            cliff(),
            np.asarray(jaxdp.backward_induction(cliff(fall_reward=fall), config.horizon).policy),
        )
        for fall in config.feared_falls
    }


def show(config: Config, results: dict[float, np.ndarray], out: Path) -> None:
    """The means and tails as a table, and the chance of doing worse than each return."""
    rows = [[x, f"{cvar(p, 1):.2f}", f"{cvar(p, config.tail):.2f}"] for x, p in results.items()]
    show_table(["feared fall", "mean", f"CVaR at {config.tail:g}"], rows)

    def draw(ax: Any) -> None:
        for fall, chances in results.items():
            at_most = np.cumsum(chances[::-1])[::-1]
            ax.semilogy(-np.arange(len(chances)), at_most, label=f"feared fall {fall:g}")
        ax.set(xlabel="return", ylabel="chance of at most that", xlim=(-300, 0), ylim=(1e-6, 2))
        ax.legend()

    write_picture(out / "returns.png", {"The lower tail": draw})


if __name__ == "__main__":
    launch(__file__, Config, run, show)
