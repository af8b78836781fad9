"""Nearly decomposable chains: factors for each group of states, and GMRES between the groups.

The rare moves between groups would fill the factors in. Left out of them, they cost GMRES (Saad and
Schultz, 1986) about one step for each group.
"""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from jaxdp.linear.on_host.matrix import Inverse, Matrix

RARE = 2**-5
"""A move with less than this share of its state's chance of leaving joins no groups."""
MOST_STEPS = 200
"""GMRES keeps a vector for each of its steps."""
_REDUCTION = 1e-11
"""Two rounds then solve an equation to its rounding, even if the groups are left very rarely."""


def split(matrix: Matrix) -> tuple[Matrix, sparse.csr_array] | None:
    """The matrix within the groups and the moves between them, if there are several groups."""
    common, _ = matrix.parted(matrix.moves.data >= RARE * matrix.out[matrix.state])
    _, group = csgraph.connected_components(common.moves, connection="weak")
    stays = group[matrix.state] == group[matrix.moves.indices]
    return None if stays.all() else matrix.parted(stays)


def joined(within: Inverse, between: sparse.csr_array) -> Inverse:
    """The inverse of the whole matrix, from that of the groups. It is NaN if GMRES fails."""
    back = between.T.tocsr()

    def inverse(b: np.ndarray, transpose: bool) -> np.ndarray:
        moves = back if transpose else between
        operator = linalg.LinearOperator(
            between.shape, lambda x: x - within(moves @ x, transpose), dtype=float
        )
        first = within(b, transpose)
        x, _ = linalg.gmres(operator, first, rtol=_REDUCTION, restart=MOST_STEPS, maxiter=1)
        # GMRES itself reports a failure whenever rounding keeps it from so small a residual.
        is_solved = np.linalg.norm(first - operator @ x) <= _REDUCTION**0.5 * np.linalg.norm(first)
        return x if is_solved else np.full_like(x, np.nan)

    return inverse
