"""How a solver runs under `vmap`: the lanes of all enclosing `vmap`s, a tile of them at a time.

The lanes of one tile run side by side until the slowest ends. A CPU wants few, which fit its cache
and hold each other up little. An accelerator wants as many as fill it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

CPU_VECTOR_BYTES = 2**17
"""One value vector of all lanes. A sweep touches a few, and a core has about 1 MB of cache."""
CPU_MODEL_BYTES = 2**20
"""The arrays that the lanes of a tile do not share. Every sweep reads them again."""
MOST_CPU_LANES = 128
"""Beyond this a tile is no faster, and a slow lane holds up more neighbours."""
ACCELERATOR_VECTOR_BYTES = 2**26
"""A sweep over this much takes several times as long as launching it."""
ACCELERATOR_MODEL_BYTES = 2**30
"""A solver holds a few copies of what its lanes do not share, and small cards have 8 GB."""


class Batch(NamedTuple):
    """The `vmap`s around a call, outermost first."""

    sizes: tuple[int, ...]
    varies: tuple[tuple[bool, ...], ...]
    """For each argument, which of them it has a leading axis for."""
    lane_bytes: int

    def inside(self, size: int, varies: Sequence[bool]) -> "Batch":
        """The same, with one more `vmap` around it."""
        flags = tuple((new, *old) for new, old in zip(varies, self.varies, strict=True))
        return Batch((size, *self.sizes), flags, self.lane_bytes)


def lanes_in_a_tile(vector_bytes: int, model_bytes: int, platform: str) -> int:
    """A power of two, given the bytes of one lane's value vector and of its own other arrays."""
    if platform == "cpu":
        limits = MOST_CPU_LANES, CPU_VECTOR_BYTES // vector_bytes, CPU_MODEL_BYTES // model_bytes
        lanes = min(limits)
    else:
        lanes = min(
            ACCELERATOR_VECTOR_BYTES // vector_bytes, ACCELERATOR_MODEL_BYTES // model_bytes
        )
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


def over_lanes(
    one_lane: Callable[..., list[Any]], arguments: Sequence[Any], batch: Batch, platform: str
) -> list[Any]:
    """`one_lane(*arguments)` in every lane of the batch."""
    sizes, total = batch.sizes, math.prod(batch.sizes)
    if not sizes:
        return one_lane(*arguments)
    if not total:
        shapes = (x.shape[sum(v) :] for x, v in zip(arguments, batch.varies, strict=True))
        one = jax.eval_shape(
            one_lane, *map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in arguments))
        )
        return [jnp.zeros(sizes + x.shape, x.dtype) for x in one]
    pairs = list(zip(arguments, batch.varies, strict=True))
    side_by_side = jax.vmap(one_lane, [0 if any(varies) else None for _, varies in pairs])
    own = [math.prod(x.shape[sum(v) :]) * x.dtype.itemsize for x, v in pairs if any(v)]
    most = lanes_in_a_tile(batch.lane_bytes, max(sum(own), 1), platform)
    if len(sizes) == 1 and total <= most:
        return side_by_side(*arguments)

    def tile(numbers: Array) -> list[Any]:
        # Places beyond the end are filled with copies of the last lane.
        places = jnp.unravel_index(jnp.minimum(numbers, total - 1), sizes)
        chosen = ([i for i, flag in zip(places, v, strict=True) if flag] for _, v in pairs)
        return side_by_side(*(x[*at] if at else x for x, at in zip(arguments, chosen, strict=True)))

    lanes = balanced(total, most)
    order = tiled_order(-(-total // lanes) * lanes, sizes, lanes).reshape(-1, lanes)
    results = lax.map(tile, jnp.asarray(order))
    return [in_order(x, order)[:total].reshape(sizes + x.shape[2:]) for x in results]
