"""Running a function over a batch, a tile at a time. Both `vmap` and `sweep` do it this way.

Each member of the batch is a *lane*. The lanes of one tile run side by side until the
slowest ends. A CPU wants few, which fit its cache and hold each other up little. An accelerator
wants as many as fill it.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.device import is_cpu
from jaxdp.core.reductions import gather

CPU_VECTOR_BYTES = 2**17
"""One value vector of all lanes. A sweep touches a few, and a core has about 1 MB of cache."""
CPU_MODEL_BYTES = 2**20
"""The arrays that the lanes of a tile do not share. Every sweep reads them again."""
CPU_ALONE_BYTES = 2**14
"""A lane with this much to itself keeps a core busy."""
MOST_CPU_LANES = 128
"""Beyond this a tile is no faster, and a slow lane holds up more neighbours."""
ACCELERATOR_VECTOR_BYTES = 2**26
"""A sweep over this much takes several times as long as launching it."""
ACCELERATOR_MODEL_BYTES = 2**30
"""A solver holds a few copies of what its lanes do not share, and small cards have 8 GB."""


class Batch(NamedTuple):
    """The axes of a batch, outermost first."""

    sizes: tuple[int, ...]
    varies: tuple[tuple[bool, ...], ...]
    """For each argument, which of them it has a leading axis for."""

    @property
    def total(self) -> int:
        """How many lanes there are."""
        return math.prod(self.sizes)

    def inside(self, size: int, varies: Sequence[bool]) -> "Batch":
        """The same, with one more axis around it."""
        flags = tuple((new, *old) for new, old in zip(varies, self.varies, strict=True))
        return Batch((size, *self.sizes), flags)

    def tile_size(self, arguments: Sequence[Any], vector_bytes: int) -> int:
        """How many lanes to run side by side, if each works on a vector of this size."""
        own = shared = 0
        for x, axes in zip(arguments, self.varies, strict=True):
            size = math.prod(x.shape[sum(axes) :]) * x.dtype.itemsize
            own, shared = (own + size, shared) if any(axes) else (own, max(shared, size))
        return lanes_in_a_tile(vector_bytes, own, shared)

    def shares_tables_in_groups(self, arguments: Sequence[Any]) -> bool:
        """Whether a table varies along only some axes, as a model does not along one of gammas."""
        pairs = zip(arguments, self.varies, strict=True)
        return any(0 < sum(axes) < len(axes) and x.ndim > sum(axes) + 1 for x, axes in pairs)


def lanes_in_a_tile(vector_bytes: int, model_bytes: int, shared_bytes: float = math.inf) -> int:
    """A power of two, given a lane's value vector, its own other arrays and the largest shared."""
    own = max(model_bytes, 1)
    if not is_cpu():
        lanes = min(ACCELERATOR_VECTOR_BYTES // vector_bytes, ACCELERATOR_MODEL_BYTES // own)
    elif own >= CPU_ALONE_BYTES and shared_bytes <= vector_bytes:
        # Large lanes that share no table gain nothing from company. Alone, each stops when it can.
        lanes = 1
    else:
        lanes = min(MOST_CPU_LANES, CPU_VECTOR_BYTES // vector_bytes, CPU_MODEL_BYTES // own)
    return 1 << max(lanes, 1).bit_length() - 1


def balanced(total: int, most: int) -> int:
    """The smallest part size that needs no more parts than `most` would."""
    return -(-total // -(-total // most))


def tiled_order(count: int, shape: tuple[int, ...], lanes: int) -> np.ndarray:
    """The numbers below `count`, ordered so that each tile is compact in the last two axes.

    Settings that are near in both take about as many iterations, so few lanes wait for the others.
    """
    numbers = np.arange(count, dtype=np.int32)
    band, column = numbers // (shape[-1] * math.isqrt(lanes)), numbers % shape[-1]
    return numbers[np.lexsort((column, band))]


def in_order(results: Array, order: np.ndarray) -> Array:
    """Results `[tiles, lanes, ...]` for the lanes in `order`, back in numerical order."""
    places = np.argsort(order, axis=None).astype(np.int32)
    return results.reshape(order.size, *results.shape[2:])[places]


def map_tiles(
    one_lane: Callable[..., list[Any]],
    arguments: Sequence[Any],
    batch: Batch,
    tiles: Any,
    fixed_axes: int = 0,
) -> list[Any]:
    """The results `[tiles, lanes, ...]` of the lanes with the numbers `[tiles, lanes]`.

    If some leading axes are fixed throughout each tile, what depends on those alone is computed
    once for the tile. A tile may also hold several whole groups, in each of which they are fixed.
    """
    side_by_side = jax.vmap(one_lane, [0 if any(v[fixed_axes:]) else None for v in batch.varies])
    group = math.prod(batch.sizes[fixed_axes:])

    def take(places: Sequence[Any]) -> list[Any]:
        chosen = (tuple(itertools.compress(places, varies)) for varies in batch.varies)
        return [
            gather(jnp.asarray(x), at) if at else x for x, at in zip(arguments, chosen, strict=True)
        ]

    def run_tile(places: Sequence[Array]) -> list[Any]:
        if fixed_axes and len(places[0]) > group:
            fixed = [each[::group] for each in places[:fixed_axes]]
            others = np.unravel_index(np.arange(group, dtype=np.int32), batch.sizes[fixed_axes:])
            groups = jax.vmap(lambda fixed: side_by_side(*take((*fixed, *others))))(fixed)
            return [lax.collapse(x, 0, 2) for x in groups]
        if len(places[0]) == 1:  # A lane that is alone needs no `vmap`, and runs faster without.
            return [jnp.asarray(x)[None] for x in one_lane(*take([each[0] for each in places]))]
        return side_by_side(*take((*(x[0] for x in places[:fixed_axes]), *places[fixed_axes:])))

    # Places beyond the end are filled with copies of the last lane.
    return lax.map(run_tile, jnp.unravel_index(jnp.minimum(tiles, batch.total - 1), batch.sizes))


def map_lanes(
    one_lane: Callable[..., list[Any]], arguments: Sequence[Any], batch: Batch, most: int | None
) -> list[Any]:
    """`one_lane(*arguments)` in every lane of the batch, at `most` so many at a time."""
    sizes, total = batch.sizes, batch.total
    # A tile copies a table that only some lanes share. An accelerator is better off without tiles.
    keeps_axes = len(sizes) <= 1 or (not is_cpu() and batch.shares_tables_in_groups(arguments))
    # A batch whose size is unknown, as in an exported program, cannot be cut into tiles.
    if most is None or jax.export.is_symbolic_dim(total) or total <= (most if keeps_axes else 0):
        for axis in reversed(range(len(sizes))):
            one_lane = jax.vmap(one_lane, [0 if v[axis] else None for v in batch.varies])
        return one_lane(*arguments)
    lanes = balanced(total, most)
    order = tiled_order(-(-total // lanes) * lanes, sizes, lanes).reshape(-1, lanes)
    results = map_tiles(one_lane, arguments, batch, order)
    return [in_order(x, order)[:total].reshape(sizes + x.shape[2:]) for x in results]
