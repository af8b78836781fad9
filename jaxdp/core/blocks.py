"""Computing tables a run of states at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def in_runs(compute: Callable[[Array | int, int], Any], count: int, runs: int) -> Any:
    """`compute(begin, size)` over about so many runs, joined on the last axis of its results.

    The runs have one size, so the last may overlap the one before it. Each is written straight into
    the whole, which is so held only once.
    """
    size = -(-count // min(runs, count))
    if size == count:
        return compute(0, count)
    # With the checkpoint a gradient computes each run again, and so stores none.
    part = jax.checkpoint(lambda begin: compute(begin, size), prevent_cse=False)

    def fill(whole: Any, begin: Array) -> tuple[Any, None]:
        def write(table: Array, new: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(table, new, begin, -1)

        return jax.tree.map(write, whole, part(begin)), None

    shapes = jax.eval_shape(part, jnp.int32(0))
    empty = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], count), x.dtype), shapes)
    begins = jnp.minimum(jnp.arange(0, count, size, dtype=jnp.int32), count - size)
    return lax.scan(fill, empty, begins)[0]
