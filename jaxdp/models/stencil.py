"""Sweeps of a grid, as shifts of a flat vector. Arrays may have a last axis of lanes.

They work on the *worth* of entering each cell, which is its reward plus gamma times its value.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.reductions import larger
from jaxdp.core.sweeping import Kernel, wide_sweeps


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


@functools.cache
def _red_black_pass(width: int) -> Kernel:
    """A pass in red-black order, which does the work of two plain backups.

    Colour the cells as on a chessboard. Every move leads to the other colour, so backing up one
    colour and then the other carries news two cells. With an odd number of columns a cell's colour
    is the parity of its number, and each half of the pass is again a few shifts of a flat vector.
    """

    def back_up(grid: Stencil, colour: int, own: Array, other: Array) -> Array:
        padded = jnp.pad(other, [(width, width)] + [(0, 0)] * (other.ndim - 1))
        begins = (width + (2 * colour + step - 1) // 2 for step in (-width, width, -1, 1))
        landings = [
            jnp.where(can[colour], padded[begin : begin + len(own)], own)
            for can, begin in zip(grid.can_move, begins, strict=True)
        ]
        best = best_move(landings, 1 - grid.slip[None], grid.slip[None] / 2)
        value = jnp.where(grid.terminal[colour], 0, best)
        return grid.cell_rewards[colour] + grid.gamma[None] * value

    def one_pass(grid: Stencil, both: tuple[Array, Array]) -> tuple[Array, Array]:
        red = back_up(grid, 0, *both)
        return red, back_up(grid, 1, both[1], red)

    return one_pass


def sweep_red_black(grid: Stencil, worth: Array, cols: int, count: Array | int) -> Array:
    """`count` passes in that order. A column is added if their number is even."""
    rows, width = len(worth) // cols, cols | 1
    half = -(-rows * width // 2)

    def colours(cells: Array) -> tuple[Array, Array]:
        flat = jnp.pad(cells.reshape(rows, cols), ((0, 0), (0, width - cols))).ravel()
        flat = jnp.pad(flat, (0, 2 * half - len(flat)))
        return flat[0::2], flat[1::2]

    tables = [colours(x) for x in grid.can_move], colours(grid.terminal), colours(grid.cell_rewards)
    both = wide_sweeps(_red_black_pass(width), Stencil(*tables, *grid[3:]), colours(worth), count)
    return jnp.stack(both, 1).ravel()[: rows * width].reshape(rows, width)[:, :cols].ravel()
