"""How many settings to run side by side."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxdp.core import tiles
from jaxdp.core.device import is_cpu
from jaxdp.unstable.on_demand import lane_sizes

_CPU_ARRAY_BYTES, _ACCELERATOR_ARRAY_BYTES = 2**27, 2**30
"""The largest array that one chunk may make outside the solvers."""


def chunk_size_for(jaxpr: Any, num_axes: int) -> int:
    """The lanes of one `vmap`, from what each really holds. Shared arrays do not count.

    The jaxpr takes the entries of one setting last.
    """
    vector, own, largest = lane_sizes(jaxpr, num_axes)
    room = _CPU_ARRAY_BYTES if is_cpu() else _ACCELERATOR_ARRAY_BYTES
    return max(1, min(tiles.lanes_in_a_tile(vector, own), room // largest))


class Chunking(NamedTuple):
    """How the settings of a sweep are cut into chunks."""

    lanes: int
    fixed_axes: int = 0
    """This many leading axes have one entry throughout a chunk, or each group of its lanes."""


def chunking(jaxpr: Any, shape: tuple[int, ...], axes: Any, ways: int) -> Chunking:
    """The chunks of a sweep that is to be shared out this many ways.

    A leading axis of seeds or integers usually picks the model. A chunk holds it fixed, unless that
    leaves fewer lanes. The model is then built once, and its lanes share its arrays. An accelerator
    has room for more lanes than one model has, so its chunk holds the lanes of several models.
    """
    total = math.prod(shape)
    share = -(-total // ways)
    lanes = tiles.balanced(total, min(chunk_size_for(jaxpr, len(axes)), share))
    is_real = [jnp.issubdtype(axis.dtype, jnp.floating) for axis in axes]
    if not is_cpu() and lanes == total:  # Any axis may pick the model, and none holds up another.
        return Chunking(lanes, len(shape) - 1)
    if len(shape) != len(axes) or is_real[0] or not any(is_real):
        return Chunking(lanes)
    fixed_axes = is_real.index(True)
    run, most = math.prod(shape[fixed_axes:]), chunk_size_for(jaxpr, len(axes) - fixed_axes)
    if not is_cpu() and run < lanes:
        return Chunking(run * tiles.balanced(total // run, lanes // run), fixed_axes)
    widest = max(n for n in range(1, min(most, share) + 1) if run % n == 0)
    return Chunking(widest, fixed_axes) if widest >= lanes else Chunking(lanes)
