"""Small systems, by elimination."""

from jaxdp.linear.base import Request
from jaxdp.textbook.chain import Solved, eliminate


def elimination(request: Request, *, transpose: bool, at_once: bool = True) -> Solved:
    """Build the matrix and invert it. See `System.matrix` for `at_once`."""
    return eliminate(request.system, transpose=transpose, at_once=at_once)
