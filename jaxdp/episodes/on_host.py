"""The searches of `graph` by SciPy, in time that does not grow with the length of a path.

Each takes a model's transitions as lists: `successors` and `chances`, both `[S, A, K]`.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph


def _edges(successors: np.ndarray, is_kept: np.ndarray) -> tuple[np.ndarray, ...]:
    """The state, the action and the successor of each kept entry."""
    state, action, _ = np.nonzero(is_kept)
    return state, action, successors[is_kept]


def _graph(tail: np.ndarray, head: np.ndarray, lengths: np.ndarray, size: int) -> sparse.csr_array:
    """Of several edges between two nodes, SciPy would add up the lengths. This keeps them apart."""
    order, counts = np.argsort(tail, kind="stable"), np.bincount(tail, minlength=size)
    parts = lengths[order], head[order].astype(np.int32), np.r_[0, counts.cumsum()].astype(np.int32)
    return sparse.csr_array(parts, (size, size))


def spread(
    successors: np.ndarray, chances: np.ndarray, actions: np.ndarray, states: np.ndarray, back: bool
) -> np.ndarray:
    """The states that may be reached from these, or with `back`, that may reach them."""
    state, _, successor = _edges(successors, (chances > 0) & actions.T[..., None])
    ends = (successor, state) if back else (state, successor)
    graph = _graph(*ends, np.ones(len(state)), len(states))
    return csgraph.dijkstra(graph, indices=np.flatnonzero(states), min_only=True) < np.inf


def attract(
    successors: np.ndarray,
    chances: np.ndarray,
    weights: np.ndarray,
    goal: np.ndarray,
    reached: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The states with a way to a goal or a `reached` state, and how the likeliest way begins."""
    size, weights = len(reached), weights.T.astype(float)[..., None]
    chances = weights * np.dstack([chances, goal.T])
    successors = np.dstack([successors, np.full(goal.T.shape, size)])  # The goal is one more node.
    state, action, successor = _edges(successors, chances > 0)
    # Every step is also 1 long, so that the way from a state leads only to states that are nearer.
    lengths = 1 - np.log(np.minimum(chances[chances > 0], 1))
    sources = np.append(np.flatnonzero(reached), size)
    graph = _graph(successor, state, lengths, size + 1)
    distance = csgraph.dijkstra(graph, indices=sources, min_only=True)
    is_shortest = distance[successor] + lengths <= distance[state]
    first = np.full(size, weights.shape[1])
    np.minimum.at(first, state[is_shortest], action[is_shortest])
    return distance[:-1] < np.inf, first % weights.shape[1]


def lose(
    successors: np.ndarray,
    chances: np.ndarray,
    actions: np.ndarray,
    safe: np.ndarray,
    lost: np.ndarray,
) -> np.ndarray:
    """The states lost in the end. One that is not `safe` is lost if all its actions risk that."""
    state, action, successor = _edges(successors, (chances > 0) & actions.T[..., None])
    width = len(actions)
    into = _graph(successor, state * width + action, np.ones(len(state)), len(lost) * width)
    rows, begins = into.indices.tolist(), into.indptr[: len(lost) + 1].tolist()
    left = np.where(safe | lost, width + 1, actions.sum(0)).tolist()
    is_risky, found = [False] * actions.size, np.flatnonzero(lost).tolist()
    for each in found:  # The list grows as it is read.
        for row in rows[begins[each] : begins[each + 1]]:
            if not is_risky[row]:
                is_risky[row], owner = True, row // width
                left[owner] -= 1
                if not left[owner]:
                    found.append(owner)
    return np.bincount(np.array(found, int), minlength=len(lost)) > 0
