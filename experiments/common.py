"""Running an experiment from its config."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import typer

from jaxdp import Solution
from jaxdp.cli.config import read_toml
from jaxdp.cli.display import say

CONFIGS = Path(__file__).parents[1] / "configs"


def launch(
    file: str, schema: type[Any], run: Callable[[Any], Any], show: Callable[[Any, Any, Path], None]
) -> None:
    """Read the config, `run(config)`, and `show(config, results, out)`."""
    name = Path(file).stem

    def command(config: Path = CONFIGS / f"{name}.toml", out: Path = Path("results", name)) -> None:
        jax.config.update("jax_enable_x64", True)
        try:
            settings = read_toml(config, schema)
            results = run(settings)
        except (ValueError, OSError) as error:
            say(f"error: {error}", to_stderr=True)
            sys.exit(2)
        out.mkdir(parents=True, exist_ok=True)
        show(settings, results, out)
        say(f"\nPictures are in {out}")

    typer.run(command)


def sweeps_until(solution: Solution, change: float) -> int:
    """The first sweep that changes no value by `change` or more."""
    assert solution.history is not None
    return int(np.flatnonzero(np.asarray(solution.history.residual) < change)[0]) + 1
