"""Small systems, by elimination."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.reductions import is_single
from jaxdp.linear.system import Operator


def _inverse(matrix: Array) -> Array:
    """Gauss-Jordan elimination. The diagonal dominates, so no pivoting is needed.

    LAPACK is not used: on a CPU, its batched calls can deadlock when several run at once.
    """
    index = jnp.arange(len(matrix), dtype=jnp.int32)

    def eliminate(k: Array, m: Array) -> Array:
        is_pivot = index == k
        row, column = (lax.dynamic_index_in_dim(m, k, axis, keepdims=False) for axis in (0, 1))
        row = (jnp.where(is_pivot, 1, row) / lax.dynamic_index_in_dim(row, k))[None]
        others = jnp.where(is_pivot[None], 0, m) - column[:, None] * row
        return jnp.where(is_pivot[:, None], row, others)

    return lax.fori_loop(0, len(matrix), eliminate, matrix)


def refine_directly(matrix: Array, apply: Operator, b: Array) -> tuple[Array, Array, Array]:
    """The solution, its residual, and the passes that refining it took."""
    inverse = _inverse(matrix)

    def refine(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x, residual = state
        step = jnp.matmul(inverse, residual, precision=lax.Precision.HIGHEST)
        x += jnp.where(jnp.isfinite(step), step, 0)
        return x, b - apply(x)

    rounds = 3 if is_single(b) else 2
    x, residual = lax.fori_loop(0, rounds, refine, (jnp.zeros_like(b), b))
    return x, residual, jnp.int32(rounds)
