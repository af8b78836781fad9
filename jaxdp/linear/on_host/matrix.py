"""`I - gamma P`, kept as the ways out of each state, so that no tiny chance is lost in a sum."""

import functools
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxdp.models.transitions import Entries

Inverse = Callable[[np.ndarray, bool], np.ndarray]
"""Solves for a right-hand side, perhaps roughly, and with the matrix transposed if so told."""


class Matrix:
    """`diag(out) - moves`. A step from a state to itself is no move."""

    def __init__(self, moves: sparse.csr_array, leak: np.ndarray) -> None:
        self.moves, self.leak, self.size = moves, leak, len(leak)
        self.state = np.repeat(np.arange(self.size, dtype=np.int32), np.diff(moves.indptr))
        self.out = leak + moves @ np.ones(self.size)

    @classmethod
    def of(cls, entries: Entries, gamma: float, leak: np.ndarray) -> "Matrix":
        """The matrix of a chain's entries."""
        state, successor, probability = map(np.asarray, entries)
        kept = np.flatnonzero((probability > 0) & (state != successor))
        chances = probability[kept].astype(float) * gamma
        moves = sparse.csr_array((chances, (state[kept], successor[kept])), (len(leak),) * 2)
        return cls(moves, leak.astype(float))

    @functools.cached_property
    def component(self) -> np.ndarray:
        """Each state's strongly connected component. A move never leads to a higher number."""
        return csgraph.connected_components(self.moves, connection="strong")[1]

    @functools.cached_property
    def is_closed(self) -> np.ndarray:
        """The states of the components that are never left, each of which makes it singular."""
        component, is_open = self.component, np.zeros(self.size, bool)
        own = component[self.state]
        is_open[own[own != component[self.moves.indices]]] = True
        is_open[component[self.leak > 0]] = True
        return ~is_open[component]

    def residual(self, x: np.ndarray, b: np.ndarray, transpose: bool) -> np.ndarray:
        """`b` less the matrix times `x`, with a rounding that a long horizon does not magnify."""
        moves = self.moves
        if not transpose:
            steps = moves.data * (x[moves.indices] - x[self.state])
            return b - self.leak * x + np.bincount(self.state, steps, self.size)
        # A state's inflow and outflow nearly cancel, and what is left of them must be exact.
        flows = moves.data * x[self.state]
        places, terms = np.append(moves.indices, self.state), np.append(flows, -flows)
        return _sum_exactly(places, terms, self.size) + (b - self.leak * x)


def _sum_exactly(places: np.ndarray, terms: np.ndarray, size: int) -> np.ndarray:
    """The sum of the terms at each place, with twice the digits (Rump, Ogita and Oishi, 2008).

    Adding and subtracting a large number rounds each term to a multiple of that number's last
    digit. Such multiples add up with no rounding, and what they leave of the terms is tiny.
    """
    large = 4 * np.bincount(places, abs(terms), size)[places]
    coarse = (large + terms) - large
    return np.bincount(places, coarse, size) + np.bincount(places, terms - coarse, size)


def find_heads(entries: Entries, ending: np.ndarray, visits: np.ndarray) -> np.ndarray:
    """The most visited state of each state's closed class, or -1 for a transient state."""
    matrix = Matrix.of(entries, 1.0, ending)
    component, visits = matrix.component, np.nan_to_num(visits.astype(float))
    most, head = np.full(matrix.size, -np.inf), np.zeros(matrix.size, np.int32)
    np.maximum.at(most, component, visits)
    best = np.flatnonzero(visits == most[component])
    head[component[best]] = best
    return np.where(matrix.is_closed, head[component], -1)
