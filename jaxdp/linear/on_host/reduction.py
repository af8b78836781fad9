"""Elimination that never subtracts, for chains whose episodes last 10^16 steps or more.

There a pivot of LU is all rounding. Here it is the sum of the ways out of its state (Grassmann,
Taksar and Heyman, 1985). Each round removes states of which no two are neighbours, by one product
of sparse matrices, so a line of n states takes about log n rounds. The fill is measured as it
comes, which also finds the graphs that are wide and yet cheap, such as trees.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxdp.linear.on_host.factors import MOST_ENTRIES
from jaxdp.linear.on_host.matrix import Inverse, Matrix

_MOST_MOVES = MOST_ENTRIES // 32
"""A round holds several copies of the moves, and the rounds grow in number as these fill in."""
_GOLDEN = (5**0.5 - 1) / 2
"""Its multiples break ties between neighbours with no long runs, so many states go in a round."""


class _Round(NamedTuple):
    gone: np.ndarray
    kept: np.ndarray
    out: np.ndarray
    leaving: sparse.csr_array
    entering: sparse.csr_array
    """The moves from the states that go to those that are kept, and the other way."""


def _independent(matrix: Matrix) -> np.ndarray:
    """The states whose removal fills in less than that of any neighbour."""
    state, successor = matrix.state, matrix.moves.indices
    fill = np.diff(matrix.moves.indptr) * np.bincount(successor, minlength=matrix.size)
    cost = fill + np.arange(matrix.size) * _GOLDEN % 1
    goes = np.ones(matrix.size, bool)
    goes[np.where(cost[state] > cost[successor], state, successor)] = False
    return goes


def reduce(matrix: Matrix) -> Inverse | None:
    """The inverse, or None if the moves fill in beyond the limit."""
    rounds, entries, most = [], 0, max(_MOST_MOVES, 2 * matrix.moves.nnz)
    while matrix.size:
        goes = _independent(matrix)
        gone, kept = np.flatnonzero(goes), np.flatnonzero(~goes)
        out, rest = matrix.out[gone], matrix.moves[kept]
        leaving, entering = matrix.moves[gone][:, kept], rest[:, gone]
        entries += leaving.nnz + entering.nnz
        fill = np.diff(leaving.indptr)[entering.indices].sum()
        if rest.nnz + min(fill, len(kept) ** 2) > most or entries > MOST_ENTRIES:
            return None
        rounds.append(_Round(gone, kept, out, leaving, entering))
        through = entering @ sparse.diags_array(1 / out)
        moves = (rest[:, kept] + through @ leaving).tocsr()
        moves = (moves - sparse.diags_array(moves.diagonal())).tocsr()  # Exactly 0, and dropped.
        matrix = Matrix(moves, matrix.leak[kept] + through @ matrix.leak[gone])

    def inverse(b: np.ndarray, transpose: bool) -> np.ndarray:
        own = []
        for each in rounds:
            own.append(b[each.gone])
            b = b[each.kept] + (each.leaving.T if transpose else each.entering) @ (
                own[-1] / each.out
            )
        x = b
        for each in reversed(rounds):
            later, x = x, np.empty(len(each.gone) + len(each.kept))
            ahead = (each.entering.T if transpose else each.leaving) @ later
            x[each.kept], x[each.gone] = later, (own.pop() + ahead) / each.out
        return x

    return inverse
