"""Choosing how to eliminate, and refining the answer from its true residual."""

import collections
import functools
import math
from collections.abc import Iterator

import numpy as np
from scipy import sparse

from jaxdp.linear.on_host import factors, groups, reduction
from jaxdp.linear.on_host.matrix import Inverse, Matrix
from jaxdp.models.entries import Entries

_UNIT = np.finfo(float).eps / 2
_NEAR_FLOOR = 2**12
"""Corrections within this many roundings that no longer shrink are noise."""
_MOST_ROUNDS = 53
"""Each round gains a binary digit at least."""
_GROUPS_GAIN = 8
"""Factors for the groups must be this many times cheaper, to pay for GMRES."""
_CHEAP = 2**8
"""Factors that cost no more than this many sweeps are not worth improving on."""
_MOST_SWEEPS = 2**16
"""The estimate is rough, and counts of sweeps are added up in 32 bits."""
_MOST_KEPT = 2**23
"""The entries of the largest factors that are kept after a call, 100 MB."""


class _Ways:
    """The ways to solve with one matrix. Each is prepared when it is first needed."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.is_regular = bool((matrix.leak > 0).all() or not matrix.is_closed.any())
        self.entries = float(matrix.moves.nnz)

    @functools.cached_property
    def _plan(self) -> factors.Plan:
        return factors.plan(self.matrix)

    @functools.cached_property
    def _groups(self) -> tuple[Matrix, sparse.csr_array, factors.Plan] | None:
        is_cheap = self._plan.work <= _CHEAP * (self.matrix.moves.nnz + self.matrix.size)
        if is_cheap or (parts := groups.split(self.matrix)) is None:
            return None
        plan = factors.plan(parts[0])
        return (*parts, plan) if _GROUPS_GAIN * plan.work <= self._plan.work else None

    @functools.cached_property
    def _by_groups(self) -> Inverse | None:
        assert self._groups is not None
        within, between, plan = self._groups
        self.entries += plan.entries
        inverse = factors.factorised(within, plan)
        return inverse and groups.joined(inverse, between)

    @functools.cached_property
    def _whole(self) -> Inverse | None:
        self.entries += self._plan.entries
        return factors.factorised(self.matrix, self._plan)

    @functools.cached_property
    def _reduced(self) -> Inverse | None:
        self.entries += self._plan.entries
        return reduction.reduced(self.matrix)

    @property
    def sweeps(self) -> int:
        """The multiply-adds of the cheapest factors, in sweeps."""
        plan = self._plan if self._groups is None else self._groups[2]
        return min(1 + int(plan.work / (self.matrix.moves.nnz + self.matrix.size)), _MOST_SWEEPS)

    def answers(self, b: np.ndarray, transpose: bool, effort: float) -> Iterator[np.ndarray | None]:
        """What each way within this effort finds, cheapest first. None is a failure."""

        def affords(plan: factors.Plan) -> bool:
            return plan.work <= effort and plan.entries <= factors.MOST_ENTRIES

        if self._groups is not None and affords(self._groups[2]):
            yield _refined(self.matrix, self._by_groups, b, transpose)
        if affords(self._plan):
            yield _refined(self.matrix, self._whole, b, transpose)
        if (affords(self._plan) or effort == math.inf) and self._reduced is not None:
            yield self._reduced(b, transpose)


def _refined(
    matrix: Matrix, inverse: Inverse | None, b: np.ndarray, transpose: bool
) -> np.ndarray | None:
    """Correct x until each state's error is the rounding of its own total of `|b|`."""
    if inverse is None:
        return None
    x = inverse(b, transpose)
    is_one_signed = (b >= 0).all() or (b <= 0).all()
    scale = abs(x if is_one_signed else inverse(abs(b), transpose)) + np.finfo(float).tiny / _UNIT
    before = 1.0
    for _ in range(_MOST_ROUNDS):
        if not np.isfinite(x).all():
            break
        step = inverse(matrix.residual(x, b, transpose), transpose)
        x, share = x + step, np.max(abs(step) / scale)
        if share * (share / before) <= _UNIT:  # The next correction would be that small.
            return x
        if not share <= before / 2:
            return x if share <= _NEAR_FLOOR * _UNIT else None
        before = share
    return None


_recent: collections.deque[tuple[list[np.ndarray], _Ways]] = collections.deque(maxlen=2)
"""An evaluation, its bound and its gradient share a matrix. No answer depends on what is here."""


def forget() -> None:
    """Release the factors that are kept."""
    _recent.clear()


def _ways(entries: Entries, gamma: np.ndarray, leak: np.ndarray) -> tuple[list[np.ndarray], _Ways]:
    key = [np.asarray(x) for x in (gamma, leak, *entries[::-1])]
    for known, ways in _recent.copy():
        if all(map(np.array_equal, key, known)):
            return known, ways
    return key, _Ways(Matrix.of(entries, float(gamma), leak))


def solve(
    entries: Entries,
    gamma: np.ndarray,
    leak: np.ndarray,
    b: np.ndarray,
    transpose: np.ndarray,
    effort: np.ndarray,
) -> tuple[np.ndarray, bool, int]:
    """The solution, whether this many multiply-adds and the memory sufficed, and their sweeps."""
    key, ways = _ways(entries, gamma, leak)
    x = None
    if ways.is_regular and np.isfinite(b).all() and np.isfinite(ways.matrix.out).all():
        answers = ways.answers(b.astype(float), bool(transpose), float(effort))
        x = next((x for x in answers if x is not None), None)
    if ways.entries <= _MOST_KEPT and not any(ways is kept for _, kept in _recent.copy()):
        _recent.append(([array.copy() for array in key], ways))  # XLA will reuse the originals.
    return (b, False, 0) if x is None else (x, True, ways.sweeps)
