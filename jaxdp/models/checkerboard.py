"""Sweeps of a grid in red-black order, which need half the work of plain backups.

Colour the cells as on a chessboard. Every move leads to the other colour, so backing up one colour
and then the other carries news two cells in one pass. With an odd number of columns a cell's colour
is the parity of its number, and each half of the pass is again a few shifts of a flat vector.
"""

import functools

import jax.numpy as jnp
from jax import Array

from jaxdp.core.sweeping import Kernel, wide_sweeps
from jaxdp.models.stencil import Stencil, best_move


@functools.cache
def _pass(width: int) -> Kernel:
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


def sweep_worth(grid: Stencil, worth: Array, cols: int, count: Array | int) -> Array:
    """`count` passes over `worth = cell_rewards + gamma * value`, the worth of entering a cell."""
    rows, width = len(worth) // cols, cols | 1
    half = -(-rows * width // 2)

    def colours(cells: Array) -> tuple[Array, Array]:
        flat = jnp.pad(cells.reshape(rows, cols), ((0, 0), (0, width - cols))).ravel()
        flat = jnp.pad(flat, (0, 2 * half - len(flat)))
        return flat[0::2], flat[1::2]

    tables = [colours(x) for x in grid.can_move], colours(grid.terminal), colours(grid.cell_rewards)
    both = wide_sweeps(_pass(width), Stencil(*tables, *grid[3:]), colours(worth), count)
    return jnp.stack(both, 1).ravel()[: rows * width].reshape(rows, width)[:, :cols].ravel()
