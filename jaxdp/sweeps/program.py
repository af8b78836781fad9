"""A sweep compiled once, and run a block of settings at a time.

Settings are numbered in C order. A *chunk* of them runs under one `vmap`. A *block* is one call of
the compiled program: every device takes its share of the block's chunks, and runs them in turn.
"""

import dataclasses
import functools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdp.core.checks import is_traced
from jaxdp.core.tiles import balanced, in_order, map_tiles, tiled_order
from jaxdp.sweeps.axes import batch_of, is_keys
from jaxdp.sweeps.chunks import chunking
from jaxdp.unstable import tracing
from jaxdp.unstable.compiling import kept
from jaxdp.unstable.internals import fresh_control_flow
from jaxdp.unstable.on_demand import Rarity, run_jaxpr
from jaxdp.unstable.tracing import Traced, trace

KEPT_PROGRAMS = 32
"""The most recent sweeps, which can be repeated without compiling."""
_JITTED: Any = type(jax.jit(abs))
_LAST_TRACE: weakref.WeakKeyDictionary[Any, tuple[Any, Traced]] = weakref.WeakKeyDictionary()


def trace_setting(fn: Callable[..., Any], axes: dict[str, Any]) -> Traced:
    """Trace `fn` for one setting, whose entries the result takes by position."""

    def by_position(*setting: Array) -> Any:
        return fn(**dict(zip(axes, setting, strict=True)))

    one = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in axes.items()}
    if not isinstance(fn, _JITTED):
        return trace(by_position, *one.values())
    # `jit` gives the same jaxpr for as long as its own rules say that nothing has changed.
    with fresh_control_flow():  # As in `trace`, so that both find the same jaxpr.
        key = fn.trace(**one).jaxpr, tuple(axes)
    known, traced = _LAST_TRACE.get(fn, (None, None))
    if traced is None or known != key:
        traced = trace(by_position, *one.values())
        if not is_traced(traced.captured):
            _LAST_TRACE[fn] = key, traced
    return traced


class _OnDemand:
    """A block's program, which is compiled again if a setting needs a branch that it lacks."""

    def __init__(self, compile_with: Callable[[Rarity], Any]) -> None:
        self._compile_with, self._lock = compile_with, threading.Lock()
        self._current = Rarity.COMMON, compile_with(Rarity.COMMON)

    def __call__(self, *arguments: Any) -> list[Array]:
        while True:
            held, program = current = self._current
            *results, missed = program(*arguments)
            if not (missed := int(missed)):
                return results
            with self._lock:
                if self._current is current:  # Or another thread has been here first.
                    wider = held.after_missing(missed)
                    self._current = wider, self._compile_with(wider)


@dataclasses.dataclass(frozen=True)
class Program:
    """A compiled sweep, with the arrays that its function captured."""

    compiled: Any
    captured: tuple[Any, ...]
    outputs: Any
    shape: tuple[int, ...]
    block_size: int
    workers: int
    joins_on_device: bool

    @property
    def num_blocks(self) -> int:
        """How many calls cover all settings."""
        return -(-math.prod(self.shape) // self.block_size)

    def settings_in(self, block: int) -> int:
        """How many real settings a block holds."""
        return min(self.block_size, math.prod(self.shape) - block * self.block_size)

    def run(self, axes: list[Any], blocks: Iterable[int]) -> Iterator[tuple[int, list[Array]]]:
        """Each of these blocks, in order, with its results `[block_size, ...]`."""
        x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def call(block: int) -> tuple[int, list[Array]]:
            with jax.enable_x64(x64):  # The caller may have set it for its own thread only.
                results = self.compiled(self.captured, axes, np.int32(block))
                return block, jax.block_until_ready(results)

        if self.workers == 1:
            yield from map(call, blocks)
            return
        pool = ThreadPoolExecutor(self.workers)
        try:
            yield from pool.map(call, blocks)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def join(self, blocks: list[list[Any]]) -> Any:
        """The results of all blocks, as the function's pytree with the axes in front."""
        leaves = []
        for parts in zip(*blocks, strict=True):
            # NumPy compiles nothing, but a card may solve faster than it copies to the host.
            if self.joins_on_device or is_keys(parts[0]):
                leaves.append(_joined_on_device(parts, self.shape, jnp))
            else:
                leaves.append(jax.device_put(_joined(parts, self.shape, np)))
        return jax.tree.unflatten(jax.tree.structure(self.outputs), leaves)


def _joined(parts: tuple[Any, ...], shape: tuple[int, ...], xp: Any) -> Any:
    flat = xp.concatenate(parts)[: math.prod(shape)]
    return flat.reshape(shape + flat.shape[1:])


_joined_on_device = jax.jit(_joined, static_argnums=(1, 2))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_sweep(
    traced: Traced,
    axes: list[Any],
    shape: tuple[int, ...],
    lanes: int | None,
    devices: tuple[Any, ...],
) -> Program:
    """The sweep of this trace. One that is equal to a recent trace compiles nothing."""
    captured = traced.captured
    x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    program = _compile(traced.program, _types(captured), _types(axes), shape, lanes, devices, x64)
    if captured:
        if jax.process_count() > 1:  # An array reaches the devices of others only from the host.
            captured = tuple(x if is_keys(x) else np.asarray(x) for x in captured)
        captured = jax.device_put(captured, _on_all(devices))
    return dataclasses.replace(program, captured=captured)


def _types(arrays: Iterable[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    avals = map(jax.typeof, arrays)
    return tuple(jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals)


def _on_all(devices: tuple[Any, ...]) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), ("settings",)), PartitionSpec())


def _platform_of(devices: tuple[Any, ...]) -> str | None:
    """What to write the program for, or None if that is the default."""
    return None if devices[0].platform == jax.default_backend() else devices[0].platform


@functools.lru_cache(maxsize=KEPT_PROGRAMS)
def _compile(
    function: tracing.Program,
    captured: tuple[jax.ShapeDtypeStruct, ...],
    axes: tuple[jax.ShapeDtypeStruct, ...],
    shape: tuple[int, ...],
    lanes: int | None,
    devices: tuple[Any, ...],
    _x64: bool,
) -> Program:
    """Size the chunks and blocks for these devices, and compile. The result holds no arrays."""
    total, platform, batch = math.prod(shape), _platform_of(devices), batch_of(len(axes), shape)
    # One CPU device runs a small loop on one core, so there the blocks go to threads.
    workers = _cores() if len(devices) == 1 and devices[0].platform == "cpu" else 1
    ways = workers * len(devices)
    if lanes is None:
        with jax.default_device(platform):
            lanes, fixed_axes = chunking(function.jaxpr, shape, axes, ways)
    else:
        lanes, fixed_axes = balanced(total, lanes), 0
    turns = -(-total // (lanes * len(devices)))
    # Enough blocks to share out and to report on, but each worth the cost of a call.
    blocks = min(turns, max(4 * workers, min(turns // 8, 256)))
    turns_a_block = -(-turns // blocks)
    sharding, everywhere = _on_all(devices), PartitionSpec()

    block_size = turns_a_block * len(devices) * lanes
    # Neighbouring chunks cost about the same, so devices take them in rotation.
    order: Any = np.arange(block_size, dtype=np.int32)
    order = order if fixed_axes else tiled_order(block_size, shape, lanes)
    order = order.reshape(turns_a_block, len(devices) * lanes)

    def compile_with(held: Rarity) -> Any:
        def run_chunks(captured: tuple[Array, ...], axes: list[Array], chunks: Array) -> list[Any]:
            def run_setting(*setting: Array) -> list[Array]:
                results, missed = run_jaxpr(held, function.jaxpr, (*captured, *setting))
                return [*results, missed]

            return map_tiles(run_setting, axes, batch, chunks, fixed_axes)

        run: Callable[..., Any] = run_chunks
        if len(devices) > 1:
            split = PartitionSpec(None, "settings")
            specs: Any = {"in_specs": (everywhere, everywhere, split), "out_specs": split}
            run = jax.shard_map(run, mesh=sharding.mesh, **specs, check_vma=False)

        def block(captured: tuple[Array, ...], axes: list[Array], number: Array) -> list[Array]:
            *results, missed = run(captured, axes, number * block_size + order)
            return [*(in_order(x, order) for x in results), missed.max()]

        jitted = jax.jit(block, in_shardings=sharding, out_shardings=sharding)
        with jax.default_device(platform):
            return jitted.lower(captured, list(axes), np.int32(0)).compile()

    compiled = _OnDemand(compile_with)
    is_one_card = len(devices) == 1 and devices[0].platform != "cpu"
    workers = min(workers, blocks)
    return Program(compiled, (), function.outputs, shape, block_size, workers, is_one_card)


kept.emptiers.append(_compile.cache_clear)
