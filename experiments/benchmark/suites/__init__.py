"""Measurements that have no peer. Each module lists its `RUNS`, and each run gets a process."""

import time
from collections.abc import Callable
from typing import Any

import jax

from experiments.benchmark.isolation import peak_bytes

jax.config.update("jax_enable_x64", True)

Figures = dict[str, str]
"""What was run, and the result in words."""
Runs = list[Callable[[], Figures]]


def once(call: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that one call takes, and its result."""
    begin = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - begin, result


def warm(call: Callable[[], Any]) -> float:
    """The best time after the first call."""
    once(call)
    times = [once(call)[0]]
    while sum(times) < 0.5 and len(times) < 20:
        times.append(once(call)[0])
    return min(times)


def peak() -> str:
    """This process's peak memory."""
    return f"peak {peak_bytes() / 1e9:.2f} GB"


def size(tree: Any) -> int:
    """The bytes of all arrays."""
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
