"""What the host can learn from a model's concrete transitions, once for each model."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxdp.core.checks import is_traced
from jaxdp.models import capabilities
from jaxdp.models.sparse import SparseMDP

T = TypeVar("T")

_NARROWEST = 16
_MOST_NARROW_LEVELS = 4096
"""A level costs as much as hundreds of entries. More narrow ones than these are not counted."""


def transitions(mdp: SparseMDP) -> list[Any]:
    """The arrays that say where each action leads."""
    others: Any = dict.fromkeys(("start", "rewards", "reward_error", "row_errors", "valid"))
    return jax.tree.leaves(dataclasses.replace(capabilities.for_solvers(mdp), **others))


def remembered(learn: Callable[[SparseMDP], T]) -> Callable[[SparseMDP], T]:
    """Keep a result while its `transitions` are alive. Models with other rewards share it."""
    known: dict[tuple[int, ...], T] = {}

    @functools.wraps(learn)
    def recall(mdp: SparseMDP) -> T:
        arrays = transitions(mdp)
        # NumPy's arrays can change.
        if is_traced(arrays) or not all(isinstance(x, jax.Array) for x in arrays):
            return learn(mdp)
        key = tuple(map(id, arrays))
        if key not in known:
            known[key] = learn(mdp)
            for array in arrays:
                weakref.finalize(array, known.pop, key, None)
        return known[key]

    return recall


class Components(NamedTuple):
    """The strongly connected components of the transitions, which form an acyclic graph.

    Its *levels* count the longest way to an end, so a state's successors outside its own component
    lie on lower levels, and the components of one level do not depend on each other.
    """

    label: np.ndarray
    """`[S]`, each state's component."""
    level: np.ndarray
    """`[S]`, the level of that."""


@remembered
def components(mdp: SparseMDP) -> Components | None:
    """None if the levels are too many."""
    from scipy.sparse import csgraph  # noqa: PLC0415, importing jaxdp does not load SciPy

    state, _, successor, chance = mdp.flat_entries()
    is_edge = edges(successor, chance)
    tail, head = state[is_edge], successor[is_edge]
    matrix = graph(tail, head, mdp.num_states)
    count, label = csgraph.connected_components(matrix, connection="strong")
    leaves = label[tail] != label[head]
    level = levels(label[tail[leaves]], label[head[leaves]], count, mdp.num_states)
    return None if level is None else Components(label, level[label])


def edges(successor: np.ndarray, chance: np.ndarray | None) -> np.ndarray:
    """Which entries are transitions, as far as is known."""
    # Lists are padded with state 0, and traced probabilities hide which entries those are.
    return (successor if chance is None else chance) != 0


def graph(tail: np.ndarray, head: np.ndarray, size: int) -> Any:
    """SciPy's form of the edges from `tail` to `head`."""
    from scipy.sparse import csr_array  # noqa: PLC0415

    return csr_array((np.ones(len(tail), bool), (tail, head)), (size, size))


def levels(tail: np.ndarray, head: np.ndarray, count: int, states: int) -> np.ndarray | None:
    """Each node's level in an acyclic graph (Kahn, 1962), unless too many for so many states."""
    into = graph(head, tail, count)
    waiting = np.bincount(into.indices, minlength=count)
    level, ready = np.zeros(count, np.int32), np.flatnonzero(waiting == 0)
    for number in range(max(_MOST_NARROW_LEVELS, states // _NARROWEST)):
        level[ready] = number
        begin, lengths = into.indptr[ready], into.indptr[ready + 1] - into.indptr[ready]
        offsets = np.repeat(begin - (np.cumsum(lengths) - lengths), lengths)
        before, times = np.unique(
            into.indices[offsets + np.arange(len(offsets))], return_counts=True
        )
        waiting[before] -= times
        if not len(ready := before[waiting[before] == 0]):
            return level
    return None
