"""The backup of a grid, as shifts of a flat vector. Arrays may have a last axis of lanes."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.reductions import larger
from jaxdp.core.sweeping import Kernel


class Stencil(NamedTuple):
    """The tables of a sweep."""

    can_move: Any
    terminal: Any
    cell_rewards: Any
    slip: Array
    gamma: Array


def best_move(landings: list[Array], ahead: Array, aside: Array) -> Array:
    """The best of the four actions, given the worth of the cell in which each move ends."""
    up, down, left, right = landings
    return larger(
        ahead * larger(up, down) + aside * (left + right),
        ahead * larger(left, right) + aside * (up + down),
    )


def landings(worth: Array, can_move: Array, cols: int) -> list[Array]:
    """The worth of the cell in which each move ends, by shifting along the first axis."""
    padded = jnp.pad(worth, [(cols, cols)] + [(0, 0)] * (worth.ndim - 1))
    return [
        jnp.where(free, padded[cols + shift : cols + shift + len(worth)], worth)
        for free, shift in zip(can_move, (-cols, cols, -1, 1), strict=True)
    ]


@functools.cache
def worth_sweep(cols: int) -> Kernel:
    """A backup of the worth of entering each cell, whose padding is then a plain copy."""

    def sweep(grid: Stencil, worth: Array) -> Array:
        slip = grid.slip[None]
        best = best_move(landings(worth, grid.can_move, cols), 1 - slip, slip / 2)
        return grid.cell_rewards + grid.gamma[None] * jnp.where(grid.terminal, 0, best)

    return sweep
