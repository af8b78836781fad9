"""The inner loop of every sweeping algorithm, laid out for the machine that runs it.

`vmap` would put its lanes on the first axis. Here they are the last, so that a vector instruction
works on one state of many lanes, and one successor's index or one wall's test serves them all.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.control import select
from jaxdp.core.device import is_cpu

Kernel = Callable[[Any, Any], Any]
"""One sweep: `kernel(tables, value)`. The value is a vector, or a tuple of them."""
_ROUND = 8
"""The sweeps that an accelerator makes at a time, when their number is not known in advance."""


def sweeps(
    kernel: Kernel, tables: Any, value: Any, count: Array | int, unroll: bool = False
) -> Any:
    """`value = kernel(tables, value)`, `count` times. A fixed count needs no wait for the host."""
    if isinstance(count, int) and count <= 1:
        return kernel(tables, value) if count else value

    def looped(value: Any) -> Any:
        return lax.fori_loop(0, count, lambda _, v: kernel(tables, v), value)

    def unrolled(value: Any) -> Any:
        # Without the barrier XLA would fuse the sweeps, and compute each value again for all that
        # read it.
        def sweep(_: Array, v: Any) -> Any:
            return lax.optimization_barrier(kernel(tables, v))

        return lax.fori_loop(0, count, sweep, value, unroll=True)

    def in_a_round(number: Array, value: Any) -> Any:
        def sweep(n: Array, v: Any) -> Any:
            return select(jnp.int32(n) < count - number * _ROUND, kernel(tables, v), v)

        return lax.fori_loop(0, _ROUND, sweep, value)

    # An accelerator waits for the host on each trip of a loop whose length is traced. So there each
    # trip is a round of sweeps, and those beyond the count are thrown away.
    if not (is_cpu() or isinstance(count, int)):
        return lax.fori_loop(0, -(-count // _ROUND), in_a_round, value)
    if is_cpu() or not unroll:
        return looped(value)
    # The arrays may lie on a CPU all the same. There JAX 0.10 ignores the barrier, and compiling
    # would never end.
    return lax.platform_dependent(value, cpu=looped, default=unrolled)


def wide_sweeps(kernel: Kernel, tables: Any, value: Any, count: Array | int) -> Any:
    """`sweeps`, for a kernel that also takes a last axis of lanes on the value and on its tables.

    That axis has length 1 in a table which all lanes share. Integer tables do not get it. The
    kernel must be small, as a fixed count is unrolled, and must capture no arrays.
    """
    fixed = count if isinstance(count, int) else None
    return _with_lanes_last(kernel, fixed)(tables, value, count if fixed is None else None)


@functools.cache
def _with_lanes_last(kernel: Kernel, fixed: int | None) -> Callable[..., Array]:
    def plainly(tables: Any, value: Any, count: Any) -> Any:
        return sweeps(kernel, tables, value, count if fixed is None else fixed, fixed is not None)

    run = jax.custom_batching.custom_vmap(plainly)

    @run.def_vmap
    def widely(size: int, varies: Any, tables: Any, value: Array, count: Any) -> tuple[Array, bool]:
        def is_index(x: Array) -> bool:
            return jnp.issubdtype(x.dtype, jnp.integer)

        def widen(x: Array, has_lanes: bool) -> Array:
            return jnp.moveaxis(x, 0, -1) if has_lanes else x if is_index(x) else x[..., None]

        own = zip(jax.tree.leaves((tables, count)), jax.tree.leaves(varies[::2]), strict=True)
        # With one lane XLA would vectorise over that, and not over the states.
        # An accelerator gains only by sharing indices, and would else transpose every sweep.
        is_stencil = fixed and not any(map(is_index, jax.tree.leaves(tables)))
        if size == 1 or is_stencil or any(has_lanes and is_index(x) for x, has_lanes in own):
            axes = jax.tree.map(lambda has_lanes: 0 if has_lanes else None, tuple(varies))
            return jax.vmap(plainly, axes)(tables, value, count), jax.tree.map(
                lambda _: True, value
            )

        def spread(x: Array, has_lanes: bool) -> Array:
            return jnp.broadcast_to(widen(x, has_lanes), (x.shape[-1], size))

        wide = jax.tree.map(widen, tables, varies[0]), jax.tree.map(spread, value, varies[1])
        end = plainly(*wide, count)
        if not is_cpu():  # Or XLA may lay every sweep out as the result, with the lanes first.
            end = jax.tree.map(lambda x: lax.optimization_barrier(x.ravel()).reshape(x.shape), end)
        return jax.tree.map(jnp.transpose, end), jax.tree.map(lambda _: True, end)

    return run
