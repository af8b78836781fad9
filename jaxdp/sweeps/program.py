"""A sweep compiled once, and run a block of settings at a time.

Settings are numbered in C order. A *chunk* of them runs under one `vmap`. A *block* is one call of
the compiled program: every device takes its share of the block's chunks, and runs them in turn.
"""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxdp.sweeps.chunks import chunk_size_for, in_order, tiled_order

Axes = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class Traced:
    """The swept function, traced once for one setting."""

    jaxpr: Any
    outputs: Any
    """The shapes of one setting's results."""

    @classmethod
    def of(cls, fn: Callable[..., Any], axes: dict[str, Any]) -> "Traced":
        """Trace `fn` for the entries of these axes."""
        one = [jax.ShapeDtypeStruct((), axis.dtype) for axis in axes.values()]

        def by_position(*setting: Array) -> Any:
            return fn(**dict(zip(axes, setting, strict=True)))

        return cls(*jax.make_jaxpr(by_position, return_shape=True)(*one))

    def run(self, consts: list[Any], axes: list[Array], chunks: Array) -> list[Array]:
        """The results `[chunks, lanes, ...]` of the settings with the numbers `[chunks, lanes]`."""
        shape = tuple(len(axis) for axis in axes)
        one = functools.partial(jax.core.eval_jaxpr, self.jaxpr.jaxpr, consts)

        def solve(numbers: Array) -> list[Array]:
            # Places beyond the end are filled with copies of the last setting.
            places = jnp.unravel_index(jnp.minimum(numbers, math.prod(shape) - 1), shape)
            return jax.vmap(one)(*(axis[place] for axis, place in zip(axes, places, strict=True)))

        return lax.map(solve, chunks)


def balanced(total: int, most: int) -> int:
    """The smallest part size that needs no more parts than `most` would."""
    return -(-total // -(-total // most))


@dataclasses.dataclass(frozen=True)
class Program:
    """A compiled sweep."""

    compiled: Any
    consts: list[Any]
    outputs: Any
    shape: tuple[int, ...]
    block_size: int
    workers: int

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
                results = self.compiled(self.consts, axes, np.int32(block))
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
        total = math.prod(self.shape)

        def whole(*parts: Any) -> Array:
            xp = jnp if jnp.issubdtype(parts[0].dtype, jax.dtypes.prng_key) else np
            flat = xp.concatenate(parts)[:total]
            return jax.device_put(flat.reshape(self.shape + flat.shape[1:]))

        return jax.tree.unflatten(jax.tree.structure(self.outputs), list(map(whole, *blocks)))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def compile_sweep(
    traced: Traced, axes: list[Any], lanes: int | None, devices: tuple[Any, ...]
) -> Program:
    """Size the chunks and blocks for these devices, and compile."""
    shape = tuple(len(axis) for axis in axes)
    total = math.prod(shape)
    # One CPU device runs a small loop on one core, so there the blocks go to threads.
    workers = _cores() if len(devices) == 1 and devices[0].platform == "cpu" else 1
    ways = workers * len(devices)
    lanes = lanes or min(chunk_size_for(traced.jaxpr.jaxpr, devices[0]), -(-total // ways))
    lanes = balanced(total, lanes)
    turns = -(-total // (lanes * len(devices)))
    # Enough blocks to share out and to report on, but each worth the cost of a call.
    blocks = min(turns, max(4 * workers, min(turns // 8, 256)))
    turns_a_block = -(-turns // blocks)
    mesh = Mesh(np.array(devices), ("settings",))
    everywhere = PartitionSpec()

    block_size = turns_a_block * len(devices) * lanes
    # Neighbouring chunks cost about the same, so devices take them in rotation.
    order = tiled_order(block_size, shape, lanes).reshape(turns_a_block, len(devices) * lanes)
    run: Callable[..., list[Array]] = traced.run
    if len(devices) > 1:
        split = PartitionSpec(None, "settings")
        run = jax.shard_map(
            run,
            mesh=mesh,
            in_specs=(everywhere, everywhere, split),
            out_specs=split,
            check_vma=False,
        )

    def block(consts: list[Any], axes: list[Array], number: Array) -> list[Array]:
        return [in_order(x, order) for x in run(consts, axes, number * block_size + order)]

    sharding = NamedSharding(mesh, everywhere)
    consts = [
        jax.device_put(c if len(devices) == 1 else np.asarray(c), sharding)
        for c in traced.jaxpr.consts
    ]
    jitted = jax.jit(block, in_shardings=sharding, out_shardings=sharding)
    compiled = jitted.lower(consts, axes, np.int32(0)).compile()
    return Program(compiled, consts, traced.outputs, shape, block_size, min(workers, blocks))
