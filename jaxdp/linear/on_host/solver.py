"""Sparse elimination: LU factors if they give an accurate answer, and state reduction if not."""

import collections
import functools
import math

import numpy as np

from jaxdp.linear.on_host import factors, reduction
from jaxdp.linear.on_host.matrix import Inverse, Matrix
from jaxdp.models.transitions import Entries

_DOUBLE = np.finfo(float)
_ROUNDOFF = _DOUBLE.eps / 2
_NOISE = 2**12 * _ROUNDOFF
"""A correction that is below this share of the answer, and no longer shrinks, is only rounding."""
_MOST_SWEEPS = 2**16
"""Callers add up counts of sweeps in 32 bits, so a rough estimate must not be too large."""
_MOST_KEPT = 2**23
"""The entries of the largest factors that are kept after a call, 100 MB."""


class _Eliminations:
    """The two ways to solve with one matrix. Each is prepared when it is first needed."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.is_invertible = bool((matrix.leak > 0).all() or not matrix.is_closed.any())
        self.entries = float(matrix.moves.nnz)

    @functools.cached_property
    def _plan(self) -> factors.Plan:
        return factors.plan(self.matrix)

    @functools.cached_property
    def _by_lu(self) -> Inverse | None:
        self.entries += self._plan.entries
        return factors.factorise(self.matrix, self._plan)

    @functools.cached_property
    def _by_reduction(self) -> Inverse | None:
        self.entries += self._plan.entries
        return reduction.reduce(self.matrix)

    @property
    def sweeps(self) -> int:
        """What the factors cost, in sweeps."""
        sweep = self.matrix.moves.nnz + self.matrix.size
        return min(1 + int(self._plan.work / sweep), _MOST_SWEEPS)

    def solve(self, b: np.ndarray, transpose: bool, effort: float) -> np.ndarray | None:
        """The solution, or None if it would take more than this effort, or too much memory."""
        is_affordable = self._plan.work <= effort and self._plan.entries <= factors.MOST_ENTRIES
        x = None
        if is_affordable and self._by_lu is not None:
            x = _refine(self.matrix, self._by_lu, b, transpose)
        if x is None and (is_affordable or effort == math.inf) and self._by_reduction is not None:
            x = self._by_reduction(b, transpose)
        return x


def _refine(matrix: Matrix, inverse: Inverse, b: np.ndarray, transpose: bool) -> np.ndarray | None:
    """Solve, and correct x from its residual until only rounding is left. None if that fails.

    Each state is judged at its own scale, which is its solution for `|b|`.
    """
    x = inverse(b, transpose)
    is_one_signed = (b >= 0).all() or (b <= 0).all()
    scale = abs(x if is_one_signed else inverse(abs(b), transpose)) + _DOUBLE.tiny / _ROUNDOFF
    before = 1.0
    while np.isfinite(x).all():  # This ends, since each correction is at most half the last.
        step = inverse(matrix.residual(x, b, transpose), transpose)
        x, share = x + step, np.max(abs(step) / scale)
        if share * (share / before) <= _ROUNDOFF:  # The next correction would be that small.
            return x
        if not share <= before / 2:
            return x if share <= _NOISE else None
        before = share
    return None


_recent: collections.deque[tuple[list[np.ndarray], _Eliminations]] = collections.deque(maxlen=2)
"""The last matrices and their factors, since an evaluation, its bound and its gradient solve with
the same matrix. This only saves time, and changes no answer."""


def forget() -> None:
    """Release the factors that are kept."""
    _recent.clear()


def solve(
    entries: Entries,
    gamma: np.ndarray,
    leak: np.ndarray,
    b: np.ndarray,
    transpose: np.ndarray,
    effort: np.ndarray,
) -> tuple[np.ndarray, bool, int]:
    """The solution, whether this many multiply-adds and the memory sufficed, and their sweeps."""
    key = [np.asarray(x) for x in (gamma, leak, *entries[::-1])]
    kept = next((x for known, x in _recent.copy() if all(map(np.array_equal, key, known))), None)
    ways, x = kept or _Eliminations(Matrix.of(entries, float(gamma), leak)), None
    if ways.is_invertible and np.isfinite(b).all() and np.isfinite(ways.matrix.out).all():
        x = ways.solve(b.astype(float), bool(transpose), float(effort))
    if kept is None and ways.entries <= _MOST_KEPT:
        _recent.append(([array.copy() for array in key], ways))  # XLA will reuse the originals.
    return (b, False, 0) if x is None else (x, True, ways.sweeps)
