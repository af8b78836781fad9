"""`sweep`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxdp.core.checks import Input, check_count, check_memory, is_traced
from jaxdp.core.progress import progress_bar
from jaxdp.core.tiles import map_lanes
from jaxdp.sweeps.axes import batch_of, check_axes, settings_shape
from jaxdp.sweeps.chunks import chunk_size_for
from jaxdp.sweeps.program import Program, compile_sweep, trace_setting
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.tracing import Traced

_COPIES = 2
"""The results are held by block, and once more when the blocks are joined."""


def sweep(
    fn: Callable[..., Any],
    axes: Mapping[str, Input],
    *,
    product: bool = True,
    chunk_size: int | None = None,
    progress: bool = False,
    devices: Sequence[Any] | None = None,
) -> Any:
    """`fn(**setting)` for every combination of the axes.

    Settings run under `vmap` in chunks, so memory is bounded and a slow setting holds up only its
    neighbours. Chunks are spread over all cores, devices and processes. Each call traces `fn`
    afresh, so it sees changed globals and arrays, and an equal trace compiles nothing. A jitted
    `fn` follows `jit`'s rules, and so is not traced again.

    Args:
        fn: a pure JAX function of one setting. It may return any pytree of arrays.
        axes: a 1-D array for each keyword of `fn`. Integers and PRNG keys keep their type.
        product: if False, the axes have one length and setting i takes entry i of each.
        chunk_size: the most settings under one `vmap`; by default sized for the device.
        progress: show settings done and time left on standard error. Not under `jit`.
        devices: by default `jax.devices()`. Under a JAX transformation, one device is used.

    Returns:
        The output of `fn`, each leaf with the axes in front, in the dict's order. With
        `product=False` they share one dimension.

    >>> def start_value(gamma, slip):
    ...     return jaxdp.value_iteration(jaxdp.envs.gridworld(4, 4, slip=slip), gamma).value[0]
    >>> print(jaxdp.sweep(start_value, {"gamma": [0.9, 0.99], "slip": [0.0, 0.1]}).round(3))
    [[-4.686 -4.989]
     [-5.852 -6.428]]
    """
    checked = check_axes(axes)
    if chunk_size is not None:
        chunk_size = check_count("chunk_size", chunk_size)
    shape = settings_shape(checked, product=product)
    if is_traced(_probe()) or jax.sharding.get_abstract_mesh().empty:
        return _run(fn, checked, shape, chunk_size, progress, devices)
    with jax.set_mesh(None):  # A sweep lays its settings out over the devices by itself.
        return _run(fn, checked, shape, chunk_size, progress, devices)


def _run(
    fn: Callable[..., Any],
    axes: dict[str, Any],
    shape: tuple[int, ...],
    chunk_size: int | None,
    progress: bool,
    devices: Sequence[Any] | None,
) -> Any:
    program, values = prepare(fn, axes, shape, chunk_size, devices), list(axes.values())
    if isinstance(program, Traced):
        if progress and all(shape):
            raise ValueError("progress cannot be shown under jit, vmap or grad; leave it out there")
        return _run_inline(program, values, shape=shape, most=chunk_size)
    blocks = []
    with progress_bar("settings", math.prod(program.shape), show=progress) as bar:
        for block, results in program.run(values, range(program.num_blocks)):
            blocks.append(results)
            bar.update(program.settings_in(block))
    return program.join(blocks)


def prepare(
    fn: Callable[..., Any],
    axes: dict[str, Any],
    shape: tuple[int, ...],
    chunk_size: int | None,
    devices: Sequence[Any] | None,
) -> Program | Traced:
    """The compiled sweep, or only the traced function if the sweep is itself being traced."""
    values, traced, total = list(axes.values()), trace_setting(fn, axes), math.prod(shape)
    each = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(traced.program.outputs))
    check_memory(f"the results of {total:,} settings", _COPIES * total * each)
    if is_traced(values, traced.captured, _probe()) or not total:
        return traced
    chosen = tuple(jax.devices() if devices is None else devices)
    return compile_sweep(traced, values, shape, chunk_size, chosen)


def _probe() -> Any:
    """A tracer if the caller is being traced by `jit` or a loop, even with no traced argument."""
    return jax.device_put(np.int32(0))


@compiled
def _run_inline(
    traced: Traced, axes: list[Any], *, shape: tuple[int, ...], most: int | None
) -> Any:
    """The whole sweep as one loop in the caller's own program."""
    most = most or chunk_size_for(traced.program.jaxpr, len(axes))
    batch, outputs = batch_of(len(axes), shape), jax.tree.structure(traced.program.outputs)
    return jax.tree.unflatten(
        outputs, map_lanes(lambda *x: jax.tree.leaves(traced(*x)), axes, batch, most)
    )
