"""All the sweeps of a small grid in one GPU kernel. It is a candidate, and not part of jaxdp.

Each grid gets one block of threads, keeps its values in that block's shared memory, and stops by
itself. The kernel bounds no rounding, so its answer is only the start of a certified run.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxdp.models import stencil
from jaxdp.models.grid import GridMDP

_THREADS = 128
"""The threads of a block. Each holds an equal share of a vector, which is padded to allow that."""
MOST_SWEEPS = 10_000
"""A kernel cannot be interrupted. The certified run finishes what it leaves."""


def _whole_shares(length: int) -> int:
    return -(-length // _THREADS) * _THREADS


def guesses(grid: GridMDP, gammas: Any, slips: Any, tol: float, interpret: Any = None) -> Array:
    """Values `[settings, S]` within about `tol`, for this grid at each pair of gamma and slip."""
    cells, margin = _whole_shares(grid.num_states), _whole_shares(grid.cols)

    def spread(length: int) -> Any:
        return plgpu.Layout.WG_STRIDED((length,), vec_size=1)

    def read(memory: Any) -> Array:
        return plgpu.load(memory, layout=spread(cells), optimized=False)  # type: ignore[call-arg]

    def solve_one(settings: Any, flags: Any, rewards: Any, values: Any, worth: Any) -> None:
        number = lax.axis_index("setting")
        gamma, slip, paid = settings[0, number], settings[1, number], read(rewards)
        *can_move, is_live = (read(flags.at[row]) != 0 for row in range(5))

        def back_up() -> Array:
            here = read(worth.at[pl.ds(margin, cells)])
            landings = [
                jnp.where(is_free, read(worth.at[pl.ds(margin + shift, cells)]), here)
                for is_free, shift in zip(can_move, (-grid.cols, grid.cols, -1, 1), strict=True)
            ]
            best = stencil.best_move(landings, 1 - slip, slip / 2)
            return jnp.where(is_live, best, jnp.zeros_like(best))

        def sweep(state: tuple[Array, Array]) -> tuple[Array, Array]:
            new = paid + gamma * back_up()
            change = jnp.max(jnp.abs(new - read(worth.at[pl.ds(margin, cells)])))
            worth[pl.ds(margin, cells)] = new
            return state[0] + 1, change

        def is_unfinished(state: tuple[Array, Array]) -> Array:
            return (state[0] < MOST_SWEEPS) & (state[1] > tol * (1 - gamma))

        worth[...] = plgpu.layout_cast(jnp.zeros(worth.shape, grid.dtype), spread(worth.shape[0]))
        lax.while_loop(is_unfinished, sweep, (jnp.int32(0), jnp.array(np.inf, grid.dtype)))
        values[number] = back_up()

    kernel = plgpu.kernel(
        solve_one,
        out_type=jax.ShapeDtypeStruct((len(gammas), cells), grid.dtype),
        scratch_types=[plgpu.SMEM((margin + cells + margin,), grid.dtype)],
        grid=(len(gammas),),
        grid_names=("setting",),
        interpret=interpret,
    )
    # The cells that fill the last share are terminal, and no move leads to them.
    padding = 0, cells - grid.num_states
    flags = jnp.vstack([grid.can_move, ~grid.terminal[None]]).astype(jnp.int32)
    tables = jnp.pad(flags, ((0, 0), padding)), jnp.pad(grid.cell_rewards, padding)
    return kernel(jnp.stack([gammas, slips]).astype(grid.dtype), *tables)[:, : grid.num_states]
