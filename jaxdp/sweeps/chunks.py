"""How many settings to run side by side, and which."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend
import numpy as np
from jax import Array

CACHE_BYTES = 2**17
"""On a CPU, the loop state of one chunk. With its temporaries it stays in a core's own cache."""
CPU_MEMORY_BYTES = 2**27
"""On a CPU, the largest array of one chunk."""
MOST_CPU_LANES = 128
"""Beyond this a chunk is no faster, and a slow setting holds up more neighbours."""


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _bytes(variable: Any) -> int:
    aval = variable.aval
    itemsize = getattr(getattr(aval, "dtype", None), "itemsize", 8)
    return math.prod(getattr(aval, "shape", ())) * itemsize


def chunk_size_for(jaxpr: Any, device: Any) -> int:
    """The lanes of one `vmap`, from the arrays that one setting makes.

    All lanes of a chunk run until its slowest ends. A CPU wants few, which fit its cache. An
    accelerator wants as many as fit its memory.
    """
    equations = list(_equations(jaxpr))
    largest = max((_bytes(v) for e in equations for v in e.outvars), default=8)
    if device.platform != "cpu":
        memory = (device.memory_stats() or {}).get("bytes_limit", 2**33)
        return max(1, min(memory // 64, 2**28) // max(largest, 8))
    loops = [e for e in equations if e.primitive.name in ("while", "scan")]
    carried = max((_bytes(v) for e in loops for v in e.outvars), default=8)
    lanes = min(MOST_CPU_LANES, CACHE_BYTES // max(carried, 8), CPU_MEMORY_BYTES // max(largest, 8))
    return 1 << max(lanes, 1).bit_length() - 1


def tiled_order(count: int, shape: tuple[int, ...], lanes: int) -> np.ndarray:
    """The numbers below `count`, ordered so that each chunk is a compact tile of the last two axes.

    Settings that are near in both take about as many iterations, so few lanes wait for the others.
    """
    numbers = np.arange(count, dtype=np.int32)
    band, column = numbers // (shape[-1] * math.isqrt(lanes)), numbers % shape[-1]
    return numbers[np.lexsort((column, band))]


def in_order(results: Array, order: np.ndarray) -> Array:
    """Results `[chunks, lanes, ...]` for the settings in `order`, back in numerical order."""
    places = np.argsort(order, axis=None).astype(np.int32)
    return results.reshape(order.size, *results.shape[2:])[places]
