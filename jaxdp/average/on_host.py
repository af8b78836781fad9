"""The closed classes of a chain by SciPy, in time that does not grow with the length of a path."""

import numpy as np

from jaxdp.linear.on_host.matrix import Matrix
from jaxdp.models.entries import Entries


def heads(entries: Entries, ending: np.ndarray, visits: np.ndarray) -> np.ndarray:
    """The most visited state of each state's closed class, or -1 for a transient state."""
    matrix = Matrix.of(entries, 1.0, ending)
    component, visits = matrix.component, np.nan_to_num(visits.astype(float))
    most, head = np.full(matrix.size, -np.inf), np.zeros(matrix.size, np.int32)
    np.maximum.at(most, component, visits)
    best = np.flatnonzero(visits == most[component])
    head[component[best]] = best
    return np.where(matrix.is_closed, head[component], -1)
