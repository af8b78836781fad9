"""Sweep results as a labelled table."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxdp.core.checks import Input


def sweep_table(results: Any, axes: Mapping[str, Input]) -> dict[str, np.ndarray]:
    """Named columns with one row for each setting. `pandas.DataFrame(table)` takes them.

    The axes come first. Every output follows under its path in the pytree, and an array has a
    column for each entry, such as `value[3]`.

    >>> axes = {"x": [1, 2], "y": [10, 20]}
    >>> table = jaxdp.sweep_table(jaxdp.sweep(lambda x, y: {"sum": x + y}, axes), axes)
    >>> {name: column.tolist() for name, column in table.items()}
    {'x': [1, 1, 2, 2], 'y': [10, 20, 10, 20], 'sum': [11, 21, 12, 22]}
    """
    grids = np.meshgrid(*map(np.asarray, axes.values()), indexing="ij")
    shape = grids[0].shape
    table = {name: grid.ravel() for name, grid in zip(axes, grids, strict=True)}
    for path, leaf in jax.tree.leaves_with_path(results):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "result"
        array = np.asarray(leaf)
        if array.shape[: len(shape)] != shape:
            raise ValueError(
                f"results must begin with the axes' shape {shape}, but {name} is {array.shape}"
            )
        name = f"result.{name}" if name in axes else name
        for index in np.ndindex(array.shape[len(shape) :]):
            table[name + (str(list(index)) if index else "")] = array[(..., *index)].ravel()
    return table
