"""`sweep`."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.core.checks import Input, as_array, check_count, check_shape, is_traced
from jaxdp.sweeps.chunks import chunk_size_for, in_order, tiled_order
from jaxdp.sweeps.program import Program, Traced, balanced, compile_sweep
from jaxdp.sweeps.progress import progress_bar

_PROGRAMS: weakref.WeakKeyDictionary[Any, dict[Any, Program]] = weakref.WeakKeyDictionary()
"""Each function's compiled sweeps, kept for as long as the function lives."""


def sweep(
    fn: Callable[..., Any],
    axes: Mapping[str, Input],
    *,
    chunk_size: int | None = None,
    progress: bool = False,
    devices: Sequence[Any] | None = None,
) -> Any:
    """`fn(**setting)` for every combination of the axes.

    Settings run under `vmap` in chunks, so memory is bounded and a slow setting holds up only its
    neighbours. Chunks are spread over all cores, devices and processes. As with `jit`, `fn` is
    traced once, and a second call with the same function and shapes compiles nothing.

    Args:
        fn: a pure JAX function of one setting. It may return any pytree of arrays.
        axes: a 1-D array for each keyword of `fn`.
        chunk_size: the most settings under one `vmap`; by default sized for the device.
        progress: show settings done and time left on standard error. Not under `jit`.
        devices: by default `jax.devices()`. Under a JAX transformation, one device is used.

    Returns:
        The output of `fn`, each leaf with the axes in front, in the dict's order.

    >>> def start_value(gamma, slip):
    ...     return jaxdp.value_iteration(jaxdp.envs.gridworld(4, 4, slip=slip), gamma).value[0]
    >>> print(jaxdp.sweep(start_value, {"gamma": [0.9, 0.99], "slip": [0.0, 0.1]}).round(3))
    [[-4.686 -4.989]
     [-5.852 -6.428]]
    """
    checked = check_axes(axes)
    values = list(checked.values())
    if chunk_size is not None:
        chunk_size = check_count("chunk_size", chunk_size)
    program = prepare(fn, checked, chunk_size, devices)
    if isinstance(program, Traced):
        if progress and all(map(len, values)):
            raise ValueError("progress cannot be shown under jit, vmap or grad; leave it out there")
        return _inline(program, values, chunk_size)
    blocks = []
    with progress_bar("settings", math.prod(program.shape), show=progress) as bar:
        for block, results in program.run(values, range(program.num_blocks)):
            blocks.append(results)
            bar.update(program.settings_in(block))
    return program.join(blocks)


def check_axes(axes: Mapping[str, Input]) -> dict[str, Any]:
    """The axes as 1-D arrays."""
    if not isinstance(axes, Mapping) or not axes or not all(isinstance(name, str) for name in axes):
        raise ValueError(f"axes must be a dict from keyword to a 1-D array, found {axes!r}")
    checked = {}
    for name, axis in axes.items():
        is_keys = isinstance(axis, jax.Array) and jnp.issubdtype(axis.dtype, jax.dtypes.prng_key)
        array = axis if is_keys else as_array(f"axis {name!r}", axis)
        check_shape(f"axis {name!r}", array, {"[n]": (None,)})
        if not is_keys:
            array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
        checked[name] = array
    if (total := math.prod(map(len, checked.values()))) > 2**30:
        raise ValueError(f"axes make {total:,} settings, more than the limit of {2**30:,}")
    return checked


def prepare(
    fn: Callable[..., Any],
    axes: dict[str, Any],
    chunk_size: int | None,
    devices: Sequence[Any] | None,
) -> Program | Traced:
    """The compiled sweep, or only the traced function if the sweep is itself being traced."""
    values = list(axes.values())
    if is_traced(values, _probe()) or not all(map(len, values)):
        return Traced.of(fn, axes)
    chosen = tuple(jax.devices() if devices is None else devices)
    signature = tuple((name, axis.shape, axis.dtype) for name, axis in axes.items())
    key = signature, chunk_size, chosen, jax.dtypes.canonicalize_dtype(np.float64)
    # A bound method is made anew at each access, so its programs belong to its object.
    owner, method = getattr(fn, "__self__", fn), getattr(fn, "__func__", None)
    try:
        programs = _PROGRAMS.setdefault(owner, {})
    except TypeError:  # It cannot be hashed, so it cannot be recognised again.
        programs = {}
    if (method, key) not in programs:
        traced = Traced.of(fn, axes)
        if is_traced(traced.jaxpr.consts):
            return traced
        programs[method, key] = compile_sweep(traced, values, chunk_size, chosen)
    return programs[method, key]


@jax.jit
def _probe() -> Any:
    """A tracer if the caller is being traced by `jit` or a loop, even with no traced argument."""
    return np.int32(0)


def _inline(traced: Traced, axes: list[Any], chunk_size: int | None) -> Any:
    """The whole sweep as one `lax.map` in the caller's own program."""
    shape = tuple(map(len, axes))
    total = math.prod(shape)
    if not total:
        return jax.tree.map(lambda x: jnp.zeros(shape + x.shape, x.dtype), traced.outputs)
    lanes = balanced(total, chunk_size or chunk_size_for(traced.jaxpr.jaxpr, jax.devices()[0]))
    order = tiled_order(-(-total // lanes) * lanes, shape, lanes).reshape(-1, lanes)
    results = traced.run(traced.jaxpr.consts, list(map(jnp.asarray, axes)), jnp.asarray(order))
    leaves = [in_order(x, order)[:total].reshape(shape + x.shape[2:]) for x in results]
    return jax.tree.unflatten(jax.tree.structure(traced.outputs), leaves)
