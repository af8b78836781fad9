"""Policy iteration against value iteration: fewer steps, each of which costs more."""

import functools
import timeit
from pathlib import Path

import jaxdp
from experiments.common import launch
from jaxdp import plot
from jaxdp.cli.config import Strict
from jaxdp.cli.display import show_table
from jaxdp.files.writing import write_picture


class Config(Strict):
    """configs/policy_vs_value.toml."""

    side: int
    slip: float
    gamma: float
    repeats: int


Results = dict[str, tuple[jaxdp.Solution, float]]


def run(config: Config) -> Results:
    """Each solver's solution, and its best time in seconds once compiled."""
    grid = jaxdp.envs.gridworld(config.side, config.side, slip=config.slip)
    results = {}
    for solver in (jaxdp.policy_iteration, jaxdp.value_iteration):
        call = functools.partial(solver, grid, config.gamma)
        call()
        seconds = min(timeit.repeat(call, number=1, repeat=config.repeats))
        results[solver.__name__.replace("_", " ")] = call(history=1000), seconds
    return results


def show(config: Config, results: Results, out: Path) -> None:
    """A table, and the change at each outer step."""
    rows = [
        [name, s.iterations, s.sweeps, f"{seconds * 1e3:.3f}", f"{s.value[0]:.8f}"]
        for name, (s, seconds) in results.items()
    ]
    show_table(["solver", "outer steps", "sweeps", "ms", "V*(0,0)"], rows)
    curves = functools.partial(plot.convergence, {name: s for name, (s, _) in results.items()})
    write_picture(
        out / "convergence.png", {f"slip = {config.slip}, gamma = {config.gamma}": curves}
    )


if __name__ == "__main__":
    launch(__file__, Config, run, show)
