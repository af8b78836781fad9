"""`jax.jit` for the functions that a call to jaxdp runs as whole programs."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax

from jaxdp.unstable import meshes

P = ParamSpec("P")
T = TypeVar("T")

MOST_TRACES = 2048
"""Programs that are kept at once. They take about half a megabyte each."""
MOST_MAPPINGS = 20_000
"""Each compiled kernel holds a few memory mappings, and Linux ends a process that has 65,530."""
_MAPPINGS = Path("/proc/self/maps")


class _Kept:
    """The caches of jaxdp's own programs. They are all emptied once they hold too much."""

    def __init__(self) -> None:
        self.emptiers: list[Callable[[], None]] = []
        self.traces = self.mappings_before = 0

    def make_room(self) -> None:
        """Called before each new trace."""
        mappings = _MAPPINGS.read_bytes().count(b"\n") if _MAPPINGS.exists() else 0
        if self.traces == 0:
            self.mappings_before = mappings
        self.traces += 1
        if self.traces > MOST_TRACES or mappings - self.mappings_before > MOST_MAPPINGS:
            self.traces = 0
            for empty in self.emptiers:
                empty()


kept = _Kept()


def compiled(function: Callable[P, T]) -> Callable[P, T]:
    """`jax.jit`, with the keyword-only arguments static. It differs in three more ways.

    The function works under `shard_map`, whatever loops it has. It mixes integers and floats
    freely, whatever the caller's rule for that. And its programs are not kept without limit.
    """
    parameters = inspect.signature(function).parameters.values()
    static = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]

    @functools.wraps(function)
    def traced(*arguments: Any, **settings: Any) -> T:
        kept.make_room()
        with jax.numpy_dtype_promotion("standard"):
            return function(*arguments, **settings)

    jitted: Any = jax.jit(traced, static_argnames=static)
    kept.emptiers.append(jitted.clear_cache)

    @functools.wraps(function)
    def call(*arguments: Any, **settings: Any) -> T:
        return meshes.call(functools.partial(jitted, **settings), *arguments)

    return call
