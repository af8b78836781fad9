"""Sweeps of a grid in red-black order, which need half the work of plain backups.

Colour the cells as on a chessboard. Every move leads to the other colour, so backing up one colour
and then the other carries news two cells in one pass. With an odd number of columns a cell's colour
is the parity of its number, and each half of the pass is again a few shifts of a flat vector.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.models.stencil import best_move


def sweep_worth(
    worth: Array,
    can_move: Array,
    terminal: Array,
    cell_rewards: Array,
    slip: Array,
    gamma: Array,
    cols: int,
    count: Array,
) -> Array:
    """`count` passes over `worth = cell_rewards + gamma * value`, the worth of entering a cell."""
    rows, width = len(worth) // cols, cols | 1
    half = -(-rows * width // 2)

    def colours(cells: Array) -> tuple[Array, Array]:
        flat = jnp.pad(cells.reshape(rows, cols), ((0, 0), (0, width - cols))).ravel()
        flat = jnp.pad(flat, (0, 2 * half - len(flat)))
        return flat[0::2], flat[1::2]

    free = [colours(cells) for cells in can_move]
    is_terminal, rewards = colours(terminal), colours(cell_rewards)

    def back_up(colour: int, own: Array, other: Array) -> Array:
        padded = jnp.pad(other, width)
        begins = (width + (2 * colour + step - 1) // 2 for step in (-width, width, -1, 1))
        landings = [
            jnp.where(can[colour], padded[begin : begin + half], own)
            for can, begin in zip(free, begins, strict=True)
        ]
        value = jnp.where(is_terminal[colour], 0, best_move(landings, 1 - slip, slip / 2))
        return rewards[colour] + gamma * value

    def one_pass(_: Array, both: tuple[Array, Array]) -> tuple[Array, Array]:
        red = back_up(0, *both)
        return red, back_up(1, both[1], red)

    both = lax.fori_loop(0, count, one_pass, colours(worth))
    return jnp.stack(both, 1).ravel()[: rows * width].reshape(rows, width)[:, :cols].ravel()
