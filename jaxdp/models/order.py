"""Finding the order in which a model's states can be finished, on the host."""

from typing import Any, NamedTuple

import numpy as np

from jaxdp.core.checks import on_device
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.structure import components, edges, graph, levels, remembered

_LEAST_ACYCLIC, _FEWEST_LEVELS = 1 / 2, 4
"""A pass in order costs as much as eight sweeps under a policy. It pays only if many states are
components of their own, on several levels."""
_ROUNDS = 2
"""A cycle's narrow layers are passed again and again, so each counts as this many levels."""
_BLOCK_STATES = 32, 256
"""A block is about as large as the average level, within these limits."""
_MOST_BLOCK_ENTRIES = 2**14
_FEW_CLOSING = 1 / 8
"""In a graph that mixes, such as a grid, a third or more of the edges close a cycle."""


class Order(NamedTuple):
    """States in the order in which to update them, cut into blocks. All are 32-bit integers."""

    states: Any
    """`[S]`."""
    places: Any
    """`[S]`, the inverse of `states`."""
    source: Any
    """For each entry in that order, where the model stores it."""
    action: Any
    place: Any
    next_place: Any
    """Each entry's action, and the places of its state and of its successor."""
    blocks: Any
    """`[n + 1, 3]`: a block's first place, its first entry, and the block to go back to.

    A level's cyclic components come last in it. Their last block leads back to their first, and
    the other blocks hold -1, or -2 if they are part of such a cycle.
    """
    count: Any
    """n. The arrays are padded to sizes that follow from the model's shape, so that models of one
    shape share a program."""


@remembered
def find_order(mdp: SparseMDP) -> tuple[Order, int, int] | None:
    """The order, with the most states and entries of a block, if it would pay."""
    if (parts := components(mdp)) is None:
        return None
    (component, level), size = parts, mdp.num_states
    if component.max() + 1 < _LEAST_ACYCLIC * size or level.max() + 1 < _FEWEST_LEVELS:
        return None
    state, action, successor, chance = mdp.flat_entries()
    is_edge = edges(successor, chance)
    tail, head = state[is_edge], successor[is_edge]
    stored = len(state)
    source = np.arange(stored) if chance is None else np.flatnonzero(is_edge)
    state, action, successor = state[source], action[source], successor[source]
    lengths = np.bincount(state, minlength=size)
    if lengths.max() > _MOST_BLOCK_ENTRIES:
        return None
    inside = component[tail] == component[head]
    is_cyclic = np.bincount(tail[inside], minlength=size) > 0
    group = 2 * level + is_cyclic
    within = tail[inside], head[inside]
    layer = _layers(*within, component)
    nearness = _nearness(*within, np.unique(tail[~inside]), size)
    states = np.lexsort((np.where(layer < 0, nearness, layer), group))
    places = np.empty(size, np.int64)
    places[states] = np.arange(size)

    mean_level = size / (level.max() + 1 + _ROUNDS * (layer.max() + 1))
    width = _power_of_two(np.clip(mean_level, *_BLOCK_STATES))
    length = _power_of_two(max(min(width * stored / size, _MOST_BLOCK_ENTRIES), lengths.max()))
    blocks = _blocks(
        group[states], layer[states], np.r_[0, np.cumsum(lengths[states])], width, length
    )
    by_place = np.argsort(places[state], kind="stable")
    columns = source, action, places[state], places[successor]
    entries = (np.pad(column[by_place], (0, stored + length - len(column))) for column in columns)
    count, blocks = np.array(len(blocks) - 1), np.pad(blocks, ((0, size + 1 - len(blocks)), (0, 0)))
    order = Order(*(x.astype(np.int32) for x in (states, places, *entries, blocks, count)))
    return on_device(order), width, length


def _layers(tail: np.ndarray, head: np.ndarray, component: np.ndarray) -> np.ndarray:
    """Levels inside the components, once the edges that close their cycles are cut.

    A protocol that retries is acyclic but for a few such edges, and one pass in this order then
    goes all the way round. If there are many, the result is -1 everywhere.
    """
    from scipy.sparse import csgraph  # noqa: PLC0415

    size = len(component)
    roots = tail[np.unique(component[tail], return_index=True)[1]]
    forest = graph(np.r_[tail, np.full(len(roots), size)], np.r_[head, roots], size + 1)
    visited, parents = csgraph.depth_first_order(forest, size)
    descendants, parent = [1] * (size + 1), parents.tolist()
    for state in visited[:0:-1].tolist():
        descendants[parent[state]] += descendants[state]
    number = np.zeros(size + 1, np.int64)
    number[visited] = np.arange(len(visited))
    below = number[tail] - number[head]
    closes = (below >= 0) & (below < np.array(descendants)[head])
    is_few = closes.sum() <= _FEW_CLOSING * len(closes)
    layer = levels(tail[~closes], head[~closes], size, size) if is_few else None
    return np.full(size, -1) if layer is None else layer


def _nearness(tail: np.ndarray, head: np.ndarray, exits: np.ndarray, size: int) -> np.ndarray:
    """An order inside the components: outward from the states that can leave them."""
    from scipy.sparse import csgraph  # noqa: PLC0415

    back = graph(np.r_[head, np.full(len(exits), size)], np.r_[tail, exits], size + 1)
    found = csgraph.breadth_first_order(back, size, return_predecessors=False)[1:]
    nearness = np.full(size, size)
    nearness[found] = np.arange(len(found))
    return nearness


def _power_of_two(least: float) -> int:
    return 1 << int(np.ceil(np.log2(least)))


def _blocks(
    group: np.ndarray, layer: np.ndarray, first_entry: np.ndarray, width: int, length: int
) -> np.ndarray:
    """Cut each layer of each group into blocks of at most `width` states and `length` entries."""
    rows: list[list[int]] = []
    begin = first = 0
    for end in [*(np.flatnonzero(np.diff(group) | np.diff(layer)) + 1).tolist(), len(group)]:
        is_cyclic = group[begin] % 2 == 1
        while begin < end:
            rows.append([begin, first_entry[begin], -2 if is_cyclic else -1])
            fitting = int(first_entry.searchsorted(first_entry[begin] + length, "right")) - 1
            begin = min(end, begin + width, fitting)
        if end == len(group) or group[end] != group[end - 1]:
            rows[-1][2], first = first if is_cyclic else -1, len(rows)
    return np.array([*rows, [begin, first_entry[begin], -1]])
