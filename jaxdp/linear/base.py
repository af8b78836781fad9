"""The interface of a linear solver."""

import math
from typing import NamedTuple, Protocol

from jax import Array

from jaxdp.textbook.chain import Solved, System


class Request(NamedTuple):
    """A system to solve, and how well."""

    system: System
    guess: Array
    enough: Array | float
    """A residual that is small enough. At 0, each equation is solved down to its own rounding."""
    active: Array | bool
    """False in a lane that is to make no trips."""
    steps: Array | float
    """The longest expected episode, or 0 if it is not known. See `longest_episode`."""
    effort: Array | float = math.inf
    """The multiply-adds that are worth spending. An elimination declines if it would need more."""


class LinearSolver(Protocol):
    """Solves `(I - gamma P) x = rewards`, or with `transpose`, the same with P transposed."""

    def __call__(self, request: Request, *, transpose: bool) -> Solved: ...
