"""How many settings to run side by side."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxdp.core import tiles
from jaxdp.unstable import stages
from jaxdp.unstable.internals import Var, jaxprs_in_params

_CPU_ARRAY_BYTES, _ACCELERATOR_ARRAY_BYTES = 2**27, 2**30
"""The largest array that one chunk may make outside the solvers."""


def _varying(jaxpr: Any, varies: list[bool]) -> Iterator[tuple[Any, list[Any]]]:
    """Each equation that depends on the setting, with those of its inputs that do."""
    reached = {x for x, flag in zip(jaxpr.invars, varies, strict=True) if flag}
    for equation in jaxpr.eqns:
        flags = [isinstance(x, Var) and x in reached for x in equation.invars]
        if not any(flags):
            continue
        reached.update(equation.outvars)
        yield equation, [x for x, flag in zip(equation.invars, flags, strict=True) if flag]
        for inner in jaxprs_in_params(equation.params):
            is_call = equation.primitive.name in ("jit", "custom_jvp_call")
            yield from _varying(inner, flags if is_call else [True] * len(inner.invars))


def _bytes(variable: Any) -> int:
    aval = variable.aval
    itemsize = getattr(getattr(aval, "dtype", None), "itemsize", 8)
    return math.prod(getattr(aval, "shape", ())) * itemsize


def chunk_size_for(jaxpr: Any, num_axes: int, platform: str) -> int:
    """The lanes of one `vmap`, from what each really holds. Shared arrays do not count.

    The jaxpr takes the entries of one setting last.
    """
    vector = own = largest = 1
    varies = [i >= len(jaxpr.invars) - num_axes for i in range(len(jaxpr.invars))]
    for equation, inputs in _varying(jaxpr, varies):
        made = max(map(_bytes, equation.outvars), default=1)
        largest = max(largest, made)
        if equation.primitive is stages.primitive:
            batch = equation.params["call"].batch
            vector = max(vector, batch.lane_bytes * math.prod(batch.sizes))
            own = max(own, sum(map(_bytes, inputs)))
        elif equation.primitive.name in ("while", "scan"):
            vector = max(vector, made)
    room = _CPU_ARRAY_BYTES if platform == "cpu" else _ACCELERATOR_ARRAY_BYTES
    return max(1, min(tiles.lanes_in_a_tile(vector, own, platform), room // largest))


class Chunking(NamedTuple):
    """How the settings of a sweep are cut into chunks."""

    lanes: int
    held: int = 0
    """This many leading axes have one entry throughout each chunk."""


def chunking(jaxpr: Any, shape: tuple[int, ...], axes: Any, platform: str, ways: int) -> Chunking:
    """The chunks of a sweep that is to be shared out this many ways.

    A leading axis of seeds or integers usually picks the model. On a CPU a chunk holds it fixed,
    unless that leaves fewer lanes. The model is then built once, and its lanes share its arrays.
    """
    total = math.prod(shape)
    share = -(-total // ways)
    lanes = tiles.balanced(total, min(chunk_size_for(jaxpr, len(axes), platform), share))
    is_real = [jnp.issubdtype(axis.dtype, jnp.floating) for axis in axes]
    if platform != "cpu" or len(shape) != len(axes) or is_real[0] or not any(is_real):
        return Chunking(lanes)
    held = is_real.index(True)
    run, most = math.prod(shape[held:]), chunk_size_for(jaxpr, len(axes) - held, platform)
    widest = max(n for n in range(1, min(most, share) + 1) if run % n == 0)
    return Chunking(widest, held) if widest >= lanes else Chunking(lanes)
