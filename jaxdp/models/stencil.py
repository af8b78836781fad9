"""Many backups of a grid in a row: the inner loop of value iteration, laid out for speed.

`vmap` would put its lanes on the first axis. Here they are the last, so that a vector instruction
works on one cell of many grids, and one test of a wall serves them all.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Stencil(NamedTuple):
    """The inputs. Each has a last axis of lanes, of length 1 if all lanes share it."""

    value: Array
    can_move: Array
    terminal: Array
    cell_rewards: Array
    slip: Array
    gamma: Array
    sweeps: Array


def best_move(landings: list[Array], ahead: Array, aside: Array) -> Array:
    """The best of the four actions, given the worth of the cell in which each move ends."""

    def larger(a: Array, b: Array) -> Array:
        return jnp.where(a > b, a, b)  # One instruction; jnp.maximum spends several on NaN.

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


def _backups(cols: int, grid: Stencil) -> Array:
    lanes = grid.value.shape
    if lanes[1] == 1:  # XLA would vectorise over that one lane, and not over the cells.
        grid = Stencil(*(x[..., 0] for x in grid))
    ahead, aside, gamma = (x[None] for x in (1 - grid.slip, grid.slip / 2, grid.gamma))

    def backed_up(worth: Array) -> Array:
        best = best_move(landings(worth, grid.can_move, cols), ahead, aside)
        return jnp.where(grid.terminal, 0, best)

    # The loop carries the worth of entering each cell, so that the padding is a plain copy.
    def backup(n: Array, worth: Array) -> Array:
        new = grid.cell_rewards + gamma * backed_up(worth)
        return new if grid.sweeps.size == 1 else jnp.where(n < grid.sweeps[None], new, worth)

    worth = lax.fori_loop(1, grid.sweeps.max(), backup, grid.cell_rewards + gamma * grid.value)
    return jnp.where(grid.sweeps[None] > 0, backed_up(worth), grid.value).reshape(lanes)


@functools.cache
def backups(cols: int) -> Callable[[Stencil], Array]:
    """Repeated backups of grids with this many columns."""
    run = jax.custom_batching.custom_vmap(functools.partial(_backups, cols))

    @run.def_vmap
    def join_lanes(size: int, batched: Any, grid: Stencil) -> tuple[Array, bool]:
        lanes = grid.value.shape[-1]

        def join(x: Array, is_batched: bool, needed: bool = False) -> Array:
            if not (is_batched or needed) and x.shape[-1] == 1:
                return x
            x = jnp.moveaxis(x, 0, -2) if is_batched else x[..., None, :]
            cells = x.shape[:-2]
            return jnp.broadcast_to(x, (*cells, size, lanes)).reshape(*cells, size * lanes)

        flags = batched[0]
        value = join(grid.value, flags.value, needed=True)
        joined = Stencil(*map(join, grid, flags))._replace(value=value)
        return jnp.moveaxis(run(joined).reshape(len(joined.value), size, lanes), 1, 0), True

    return run
