"""The axes of a sweep, and the settings that they make."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.core.checks import Input, as_array, check_shape
from jaxdp.core.tiles import Batch

MAX_SETTINGS = 2**30
"""Settings are numbered in 32 bits, with room for the padding of the last block."""
_WORD_BITS = 32


def is_keys(array: Any) -> bool:
    """Whether this is an array of typed PRNG keys."""
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _is_raw_keys(array: Any) -> bool:
    """Whether this axis holds keys as `jax.random.PRNGKey` makes them."""
    return getattr(array, "dtype", None) == np.uint32 and array.shape[1:] == (2,)


def _check_names(axes: Mapping[str, Input]) -> None:
    if not isinstance(axes, Mapping) or not axes or not all(isinstance(name, str) for name in axes):
        raise ValueError(f"axes must be a dict from keyword to a 1-D array, found {axes!r}")


def check_axes(axes: Mapping[str, Input]) -> dict[str, Any]:
    """The axes as arrays of the types that JAX computes in."""
    _check_names(axes)
    checked = {}
    for name, axis in axes.items():
        label = f"axis {name!r}"
        array = axis if is_keys(axis) else _narrowed(label, as_array(label, axis))
        if not _is_raw_keys(array):
            check_shape(label, array, {"[n]": (None,)})
        checked[name] = array
    return checked


def _narrowed(label: str, array: Any) -> Any:
    """Without x64, JAX would wrap an integer that does not fit 32 bits."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype or dtype.kind == "f":
        return as_array(label, array, dtype)
    for narrow in (array.astype(dtype), array.astype(np.float32)):
        if (narrow == array).all():
            return narrow
    raise ValueError(
        f"{label} holds {array[array.astype(dtype) != array][0]}, which does not fit {dtype}; give "
        "the axis as floats, or call jax.config.update('jax_enable_x64', True)"
    )


def settings_shape(axes: Mapping[str, Any], *, product: bool) -> tuple[int, ...]:
    """The dimensions that the settings put in front of each result."""
    lengths = {name: len(axis) for name, axis in axes.items()}
    if not product and len(set(lengths.values())) > 1:
        raise ValueError(f"with product=False the axes must have one length, found {lengths}")
    shape = tuple(lengths.values())[: None if product else 1]
    if (total := math.prod(shape)) > MAX_SETTINGS:
        raise ValueError(
            f"axes make {total:,} settings, more than the limit of {MAX_SETTINGS:,}; sweep them in "
            "parts"
        )
    return shape


def batch_of(num_axes: int, shape: tuple[int, ...]) -> Batch:
    """The settings as a batch. Axes that lie side by side share their one dimension."""
    dimensions = range(len(shape))
    varies = (tuple(i % len(shape) == each for each in dimensions) for i in range(num_axes))
    return Batch(shape, tuple(varies))


def settings_at(axes: Sequence[Any], shape: tuple[int, ...], numbers: Any) -> list[Any]:
    """Each axis's entries at the settings with these numbers, counted in C order."""
    places = np.unravel_index(numbers, shape)
    return [axis[places[i % len(shape)]] for i, axis in enumerate(axes)]


def axis_labels(axes: Mapping[str, Input]) -> dict[str, np.ndarray]:
    """The axes as 1-D NumPy arrays, with the values that the caller gave."""
    _check_names(axes)
    labels = {}
    for name, axis in axes.items():
        labels[name] = _joined_words(axis) if _is_raw_keys(axis) else as_numpy(axis)
        check_shape(f"axis {name!r}", labels[name], {"[n]": (None,)})
    return labels


def as_numpy(array: Input) -> np.ndarray:
    """An array on the host. A PRNG key becomes one integer: its seed, if it was made from one."""
    return _joined_words(jax.random.key_data(array)) if is_keys(array) else np.asarray(array)


def _joined_words(words: Any) -> np.ndarray:
    words = np.asarray(words)
    joined = np.zeros(words.shape[:-1], np.uint64 if words.shape[-1] <= 2 else object)
    for word in np.moveaxis(words, -1, 0):
        joined = joined << _WORD_BITS | word.astype(joined.dtype)
    return joined
