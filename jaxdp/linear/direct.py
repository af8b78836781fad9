"""Small systems, by elimination."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.reductions import full_precision, roundoff
from jaxdp.linear.base import Request, Solved

_PASSES = 2
"""One solves, and one takes the residual down to the rounding of the answer."""


def invert(moves: Array, leak: Array) -> Array:
    """`(I - moves)^-1`, given what each row of `moves` lacks of 1, by Gauss-Jordan elimination.

    Each pivot is the sum of the ways out of its state (Grassmann, Taksar and Heyman, 1985). Nothing
    is ever subtracted, so every entry is right to a few roundings, however near gamma is to 1.
    """
    size = len(leak)
    index = jnp.arange(size + 1, dtype=jnp.int32)

    def eliminate(k: Array, m: Array) -> Array:
        is_pivot = index == k
        row, column = (lax.dynamic_index_in_dim(m, k, axis, keepdims=False) for axis in (0, 1))
        row = (jnp.where(is_pivot, 1, row) / jnp.where(index > k, row, 0).sum())[None]
        others = jnp.where(is_pivot[None], 0, m) + column[:, None] * row
        return jnp.where(is_pivot[:size, None], row, others)

    return lax.fori_loop(0, size, eliminate, jnp.column_stack([moves, leak]))[:, :size]


def elimination(request: Request, *, transpose: bool, at_once: bool = True) -> Solved:
    """Build the matrix and invert it. See `System.moves` for `at_once`."""
    system, b = request.system, request.system.rewards
    inverse = invert(system.moves(at_once=at_once), system.leak)
    # Refining magnifies the rounding of a residual by the length of an episode. In the transposed
    # system that rounding follows the size of x, and not its differences, so it could only harm.
    refines = inverse.sum(1).max() * roundoff(b) < 1

    def refine(n: Array, x: Array) -> Array:
        step = jnp.matmul(inverse, system.residual(x), precision=full_precision(b))
        return jnp.where((n == 0) | refines, x + step, x)

    if transpose:
        x = jnp.matmul(b, inverse, precision=full_precision(b))
    else:
        x = lax.fori_loop(0, _PASSES, refine, jnp.zeros_like(b))
    return Solved(x, jnp.isfinite(x).all(), jnp.int32(1 if transpose else _PASSES))
