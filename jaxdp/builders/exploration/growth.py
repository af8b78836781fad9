"""Why a search goes on and on: a part of the state is continuous, or keeps growing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

SAMPLE_SIZE = 2**12
"""How many states are looked at. A grid of floats seldom has half so many points on one axis."""

Parts = dict[str, np.ndarray]
"""The named arrays of n states in the order in which they were found, each with a first axis n."""


def name_parts(name: str, states: Any) -> Parts:
    """The leaves of a pytree, under the expressions that read them."""
    return {name + jax.tree_util.keystr(at): x for at, x in jax.tree.leaves_with_path(states)}


def find_continuous(parts: Parts) -> str:
    """Name a float that is different in most of these states, if there is one."""
    for name, part in parts.items():
        if jnp.issubdtype(part.dtype, jnp.floating) and part.size:
            ordered = np.sort(part.reshape(len(part), -1), 0)
            counts = 1 + np.count_nonzero(ordered[1:] != ordered[:-1], 0)
            if 2 * counts.max() > len(part):
                entry = _name_entry(name, part, counts.argmax())
                return f"{entry} takes {counts.max():,} values in the last {len(part):,} states"
    return ""


def find_growing(parts: Parts) -> str:
    """Name a number that in most of the newer states is beyond its range in the older ones."""
    most, cause = 0.5, ""
    for name, part in parts.items():
        if len(part) > 1 and part.size:
            older, newer = np.array_split(part.reshape(len(part), -1), 2)
            trends = {"growing": newer > older.max(0)[None], "falling": newer < older.min(0)[None]}
            for trend, is_beyond in trends.items():
                if (shares := is_beyond.mean(0)).max() > most:
                    most, entry = shares.max(), _name_entry(name, part, shares.argmax())
                    cause = f"{entry} keeps {trend}, now at {newer[-1, shares.argmax()]}"
    return cause


def _name_entry(name: str, part: np.ndarray, index: Any) -> str:
    at = [int(i) for i in np.unravel_index(index, part.shape[1:])]
    return f"{name}{at or ''}"
