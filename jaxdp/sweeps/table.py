"""Sweep results with labels: as a table, or as an xarray dataset."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxdp.core.checks import Input
from jaxdp.sweeps.axes import as_numpy, axis_labels, settings_at, settings_shape

if TYPE_CHECKING:
    import xarray


def sweep_table(
    results: Any, axes: Mapping[str, Input], *, product: bool = True
) -> dict[str, np.ndarray]:
    """Named columns with one row for each setting. `pandas.DataFrame(table)` takes them.

    The axes come first. Every output follows under its path in the pytree, and an array has a
    column for each entry, such as `value[3]`. A PRNG key is written as one integer, whose 32-bit
    words are the key's data. `product` is as it was given to `sweep`.

    >>> axes = {"x": [1, 2], "y": [10, 20]}
    >>> table = jaxdp.sweep_table(jaxdp.sweep(lambda x, y: {"sum": x + y}, axes), axes)
    >>> {name: column.tolist() for name, column in table.items()}
    {'x': [1, 1, 2, 2], 'y': [10, 20, 10, 20], 'sum': [11, 21, 12, 22]}
    """
    labels = axis_labels(axes)
    shape = settings_shape(labels, product=product)
    columns = settings_at(list(labels.values()), shape, np.arange(math.prod(shape)))
    table = dict(zip(labels, columns, strict=True))
    for name, array in _outputs(results, shape, set(labels)):
        for index in np.ndindex(array.shape[len(shape) :]):
            table[name + (str(list(index)) if index else "")] = array[(..., *index)].ravel()
    return table


def sweep_dataset(
    results: Any, axes: Mapping[str, Input], *, product: bool = True
) -> "xarray.Dataset":
    """An `xarray.Dataset` with the axes as coordinates. It needs the `xarray` extra.

    Every output is a variable under its path in the pytree, and its own dimensions are named as in
    `value_dim_0`. With `product=False` the axes lie along one dimension, `setting`. A PRNG key is
    written as in `sweep_table`.

    >>> axes = {"x": [1, 2], "y": [10, 20]}
    >>> data = jaxdp.sweep_dataset(jaxdp.sweep(lambda x, y: {"sum": x + y}, axes), axes)
    >>> int(data["sum"].sel(x=2, y=10))
    12
    """
    try:
        import xarray  # noqa: PLC0415, it is an optional dependency
    except ImportError:
        raise ImportError("sweep_dataset needs xarray: pip install xarray") from None
    labels = axis_labels(axes)
    shape = settings_shape(labels, product=product)
    front = list(labels) if product else ["setting"]
    variables = {
        name: ([*front, *(f"{name}_dim_{i}" for i in range(array.ndim - len(shape)))], array)
        for name, array in _outputs(results, shape, {*labels, *front})
    }
    coordinates = {name: (name if product else front[0], axis) for name, axis in labels.items()}
    return xarray.Dataset(variables, coordinates)


def _outputs(
    results: Any, shape: tuple[int, ...], taken: set[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Each leaf on the host, under a name that is not taken."""
    for path, leaf in jax.tree.leaves_with_path(results):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "result"
        array = as_numpy(leaf)
        if array.shape[: len(shape)] != shape:
            raise ValueError(
                f"results must begin with the axes' shape {shape}, but {name} is {array.shape}; "
                "pass the axes and product as they were given to sweep"
            )
        yield f"result.{name}" if name in taken else name, array
