"""LU factors by SuperLU, in an order that keeps them sparse, and what they would cost."""

import math
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from jaxdp.linear.on_host.matrix import Inverse, Matrix

MOST_ENTRIES = 2**27
"""Factors may take this many entries, which is 1.6 GB."""
_NARROW = 16
"""A band or a component up to this wide fills in too little to be worth a better order."""
_HUB = 16
"""A hub has this many times the mean number of neighbours. Hubs are eliminated last."""
_THIN = 110
"""With up to this many entries a state, SuperLU is fastest one column at a time."""
_DENSE_SPEED = 10
"""A factorisation does this many multiply-adds in the time that a sweep takes for one."""


class Plan(NamedTuple):
    """An order of elimination, and estimates of its cost."""

    order: np.ndarray | str
    """The states in order, or the name of SuperLU's method for finding one."""
    work: float
    """In multiply-adds of a sweep."""
    entries: float


def plan(matrix: Matrix) -> Plan:
    """Judge a matrix by the width of its graph: how many states it takes to cut it in two."""
    size, moves = matrix.size, matrix.moves
    if (largest := np.bincount(matrix.component).max()) <= _NARROW:
        entries = largest * (moves.nnz + size)
        return Plan(np.argsort(matrix.component, kind="stable"), entries, entries)
    graph = moves + moves.T
    degree = np.diff(graph.indptr)
    is_hub = degree > _HUB * (degree.mean() + 1)
    hubs, others = np.flatnonzero(is_hub), np.flatnonzero(~is_hub)
    graph = graph[others][:, others] if len(hubs) else graph
    order = csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)
    place = np.empty_like(order)
    place[order] = np.arange(len(order), dtype=order.dtype)
    earliest = place.copy()
    np.minimum.at(earliest, graph.indices, np.repeat(place, np.diff(graph.indptr)))
    widths = (place - earliest + len(hubs) + 1).astype(float)
    band = Plan(np.append(others[order], hubs), (widths**2).sum() / _DENSE_SPEED, 2 * widths.sum())
    if widths.mean() <= _NARROW:
        return band
    # A good order cuts the graph again and again. On a plane that takes about 30 n w multiply-adds
    # and 10 n log w entries (George, 1973). Elsewhere the dense cuts themselves prevail.
    width = widths.max()
    work = (30 * size * width + 3 * width**3) / _DENSE_SPEED
    entries = 10 * size * math.log2(width) + 30 * width**2
    # Ordering by minimum degree takes time that is quadratic in the degree of a hub.
    method = "COLAMD" if len(hubs) else "MMD_AT_PLUS_A"
    return Plan(method, min(work, band.work), min(entries, band.entries, size**2))


def factorise(matrix: Matrix, plan: Plan) -> Inverse | None:
    """The inverse, or None if rounding has made a pivot 0.

    No row is exchanged. The diagonal dominates, so that is stable, and it keeps every entry of the
    factors of one sign: a huge value then spoils no state that cannot reach it.
    """
    states, place = np.arange(matrix.size, dtype=np.int32), np.arange(matrix.size, dtype=np.int32)
    order = plan.order
    if not isinstance(order, str):
        place[order] = states
    is_thin = plan.entries <= _THIN * matrix.size
    rows, columns = (place[np.append(x, states)] for x in (matrix.state, matrix.moves.indices))
    entries = np.append(-matrix.moves.data, matrix.out), (rows, columns)
    try:
        factors = _Factors(
            lambda: linalg.splu(
                sparse.csc_array(entries, matrix.moves.shape),
                order if isinstance(order, str) else "NATURAL",
                diag_pivot_thresh=0,
                options={"SymmetricMode": True, "Equil": False},
                **({"relax": 1, "panel_size": 1} if is_thin else {}),
            )
        )
    except (RuntimeError, MemoryError):
        return None
    source = states if isinstance(order, str) else order
    return lambda b, transpose: factors.solve(b[source], transpose)[place]


class _Factors:
    """SuperLU's factors, which a thread of their own makes and later frees.

    SciPy frees them only in the thread that made them, and XLA calls from any of its threads.
    """

    def __init__(self, make: Callable[[], Any]) -> None:
        held: list[Any] = []
        outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        is_unused = threading.Event()

        def hold(makers: list[Callable[[], Any]]) -> None:
            try:
                held.append(makers.pop()())  # Popping lets go of the matrix.
            except Exception as error:
                outcome.put(error)
            else:
                outcome.put(None)
                is_unused.wait()
                held.clear()

        def free() -> None:
            is_unused.set()
            owner.join()

        owner = threading.Thread(target=hold, args=([make],), daemon=True)
        owner.start()
        weakref.finalize(self, free)  # When this object is dropped, or else at exit.
        if error := outcome.get():
            raise error
        self._held = held

    def solve(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        return self._held[0].solve(b, "T" if transpose else "N")
