"""`I - gamma P`, kept as the ways out of each state, so that no tiny chance is lost in a sum."""

import functools
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from jaxdp.models.entries import Entries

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

    def parted(self, stays: np.ndarray) -> tuple["Matrix", sparse.csr_array]:
        """The matrix in which only these moves stay and the others leak, and those others."""
        inner, outer = self.moves.copy(), self.moves.copy()
        inner.data[~stays], outer.data[stays] = 0, 0
        inner.eliminate_zeros()
        outer.eliminate_zeros()
        return Matrix(inner, self.leak + outer @ np.ones(self.size)), outer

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
        # What leaves one state must reach another to the last digit, so the sums are wider.
        flows = (moves.data * x[self.state]).astype(np.longdouble)
        flow = sparse.csr_array((flows, moves.indices, moves.indptr), moves.shape)
        ones = np.ones(self.size, np.longdouble)
        return (ones @ flow - flow @ ones + (b - self.leak * x)).astype(float)
