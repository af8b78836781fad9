"""Reductions over actions and states, written the way XLA runs them fastest.

Inside the package a table over state-action pairs is `[A, S]`: each action's row is contiguous, so
a reduction over a few actions unrolls into vector operations over states. A solver calls these
hundreds of times, so they are jitted, which traces each once. XLA inlines them all the same.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.device import is_cpu

UNROLL = 16
"""Axes up to this length are unrolled; XLA reduces over a short leading axis slowly."""
_ONE_KERNEL = 2**14
"""XLA splits a reduction of one array into up to three kernels, and of several arrays into none.
Up to this many entries, compiling those kernels costs more than they save."""
_MANY_ACTIONS = 64
"""A minimum over places runs twice as fast as `argmax`, but is more kernels to compile."""


@jax.jit
def top(table: Array) -> Array:
    """The largest entry of each column: `[A, S] -> [S]`. For booleans, whether any holds."""
    return functools.reduce(jnp.maximum, table) if len(table) <= UNROLL else table.max(axis=0)


def larger(a: Array, b: Array) -> Array:
    """The maximum in one instruction. `jnp.maximum` spends several on NaN."""
    return jnp.where(a > b, a, b)


@jax.jit
def total(table: Array) -> Array:
    """The sum over the leading axis."""
    return functools.reduce(jnp.add, table) if len(table) <= UNROLL else table.sum(axis=0)


@jax.jit
def first(flags: Array) -> Array:
    """The first action whose flag holds, or 0 if none does: `[A, S] -> [S]`."""
    if len(flags) > _MANY_ACTIONS and flags.size > _ONE_KERNEL:
        places = lax.broadcasted_iota(jnp.int32, flags.shape, 0)
        return jnp.where(flags, places, len(flags)).min(axis=0) % len(flags)
    if len(flags) > UNROLL:
        return lax.argmax(flags, 0, jnp.int32)
    action = jnp.zeros(flags.shape[1:], jnp.int32)
    for index in reversed(range(len(flags))):
        action = jnp.where(flags[index], index, action)
    return action


def near_best(table: Array, margin: Array | float) -> Array:
    """Flags for the actions within `margin` of the largest entry: `[A, S] -> [A, S]`."""
    return table >= (top(table) - margin)[None]


def first_best(table: Array, margin: Array | float = 0.0) -> Array:
    """The first action within `margin` of the largest entry: `[A, S] -> [S]`."""
    return first(near_best(table, margin))


@jax.jit
def pick(table: Array, action: Array) -> Array:
    """Each state's entry for its own action: `[A, S], [S] -> [S]`."""
    if len(table) > UNROLL:
        return jnp.take_along_axis(table, action[None], axis=0, mode="clip")[0]
    entry = table[0]
    for index in range(1, len(table)):
        entry = jnp.where(action == index, table[index], entry)
    return entry


def gather(value: Array, index: Array | tuple[Array, ...]) -> Array:
    """`value[index]` for indices that are known to be in range, so that no kernel checks them."""
    return value.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def one_hot(action: Array, num_actions: int) -> Array:
    """Flags that hold for each state's own action: `[S] -> [A, S]`."""
    return jnp.arange(num_actions, dtype=action.dtype)[:, None] == action[None]


@functools.partial(jax.jit, static_argnames="checked")
def peaks(*arrays: Array, checked: int | None = None) -> tuple[Array, ...]:
    """The largest entry of each of these arrays of one shape, in one pass.

    NaN counts as `inf` in the first `checked` of them, by default all. That doubles their cost.
    """
    # jnp.max can drop a NaN on CPU, which would turn an overflow into a small error bound.
    clean = tuple(jnp.where(jnp.isnan(x), jnp.inf, x) for x in arrays[:checked])
    clean += arrays[len(clean) :]
    lowest = tuple(np.array(-np.inf, x.dtype) for x in arrays)

    return lax.reduce(clean, lowest, _each_larger, tuple(range(arrays[0].ndim)))


def _each_larger(xs: tuple[Array, ...], ys: tuple[Array, ...]) -> tuple[Array, ...]:
    if len(xs) == 1:  # The only form that can be reduced across devices.
        return (lax.max(xs[0], ys[0]),)
    return tuple(lax.select(x > y, x, y) for x, y in zip(xs, ys, strict=True))


@jax.jit
def peak(array: Array) -> Array:
    """The largest entry. NaN counts as `inf`."""
    return jnp.maximum(*peaks(array, array)) if array.size <= _ONE_KERNEL else peaks(array)[0]


@jax.jit
def anywhere(flags: Array) -> Array:
    """Whether any flag holds."""
    if flags.size > _ONE_KERNEL:
        return flags.any()
    return jnp.logical_or(*lax.reduce((flags, flags), (False, False), _each_or, range(flags.ndim)))


def _each_or(xs: tuple[Array, ...], ys: tuple[Array, ...]) -> tuple[Array, ...]:
    return xs[0] | ys[0], xs[1] | ys[1]


@jax.jit
def stacked(*parts: Array) -> Array:
    """`jnp.stack`, written as a choice, which XLA fuses with what comes before and after it."""
    places = np.arange(len(parts)).reshape(-1, *(1,) * parts[0].ndim)
    chosen = parts[-1][None]
    for place, part in enumerate(parts[:-1]):
        chosen = jnp.where(places == place, part[None], chosen)
    return chosen


@jax.jit
def norm(array: Array) -> Array:
    """The sup norm."""
    return peak(jnp.abs(array))


def least_scale(value: Array) -> Array:
    """The scale of a state worth about 0: the sup norm, but positive and at most 1."""
    return jnp.clip(norm(value), jnp.finfo(value.dtype).tiny, 1)


def roundoff(like: Array | np.ndarray) -> float:
    """The largest relative error of one rounded operation in this array's precision."""
    return float(np.finfo(like.dtype).eps) / 2


def is_single(like: Array) -> bool:
    """Whether this array is float32."""
    return like.dtype == jnp.float32


def full_precision(like: Array) -> lax.PrecisionLike:
    """The `precision` of a matrix product. A GPU would multiply float32 with a 10-bit mantissa."""
    if not is_single(like):
        return None
    # Both mean float32. `HIGHEST` costs a CPU its fastest kernel, and a TPU knows nothing else.
    return lax.DotAlgorithmPreset.F32_F32_F32 if is_cpu() else lax.Precision.HIGHEST
