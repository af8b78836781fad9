"""Keeping XLA from computing an array again for each use of it.

On a CPU, XLA fuses cheap operations into every kernel that reads their result. That is slow where
there are many readers, or where one of them, such as a gather or a maximum, goes entry by entry.
"""

from typing import Any, TypeVar

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxdp.core.checks import is_traced
from jaxdp.core.device import is_cpu

T = TypeVar("T")

_barrier = jax.jit(lax.optimization_barrier)


def once(tree: T) -> T:
    """The same arrays, each computed by a kernel of its own."""
    return jax.tree.map(lambda x: _keep_apart(x) if is_cpu() and is_traced(x) else x, tree)


def _keep_apart(array: Any) -> Any:
    if jax.__version_info__ >= (0, 11):
        return lax.optimization_barrier(array)
    # JAX 0.10's XLA drops a barrier before it fuses, but it cannot fuse across a call.
    with set_xla_metadata(inlineable="false"):
        return _barrier(array)
