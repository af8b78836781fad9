"""Draw the README's picture: `python -m docs.overview`."""

import functools
from pathlib import Path

import jax
import numpy as np
from jax import Array

import jaxdp
from jaxdp import plot
from jaxdp.files.writing import write_picture


def optimal(gamma: Array, slip: Array) -> Array:
    """The best actions of the 4x3 world at one setting."""
    grid = jaxdp.envs.text_map(slip=slip)
    return jaxdp.optimal_actions(grid, jaxdp.solve(grid, gamma, max_gamma=0.999), gamma)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    axes = {"gamma": np.linspace(0.7, 0.999, 200), "slip": np.linspace(0.02, 0.35, 200)}
    grid = jaxdp.envs.text_map()
    panels = {
        "V* and the policy at gamma 0.99, slip 0.2": functools.partial(
            plot.grid, grid, jaxdp.solve(grid, 0.99), 0.99
        ),
        "The optimal policy over 40,000 settings": functools.partial(
            plot.policy_changes, jaxdp.sweep(optimal, axes), axes
        ),
    }
    write_picture(Path(__file__).with_suffix(".png"), panels, size=(5.2, 3.6))
