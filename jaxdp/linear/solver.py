"""Choosing how to solve a system, and judging the outcome."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.reductions import is_single, norm
from jaxdp.linear.direct import refine_directly
from jaxdp.linear.iterative import refine_iteratively
from jaxdp.linear.system import Operator, System

DIRECT_STATES = 128
"""Up to this many states the matrix is built and inverted. Above, it is only ever applied."""


class Solved(NamedTuple):
    """The outcome of a linear solve."""

    x: Array
    ok: Array
    """Whether the true residual is small beside the right-hand side."""
    sweeps: Array


def solve(
    system: System,
    guess: Array | None = None,
    *,
    active: Array | bool = True,
    enough: Array | float = 0.0,
    transpose: bool = False,
) -> Solved:
    """Solve down to rounding, or until the residual is at most `enough`.

    This is iterative refinement: each round solves for a correction from the true residual, so no
    inner method has to be trusted. Lanes that are not `active` make no trips.
    """
    b = system.rewards
    chex.assert_shape(b, (system.chain.num_states,))
    apply: Operator = system.apply
    size: Operator = norm
    if transpose:  # P contracts in the sup norm, and its transpose in the 1-norm.
        apply, size = transposed(apply, b), _one_norm
    if len(b) <= DIRECT_STATES:
        matrix = system.matrix()
        x, error, sweeps = refine_directly(matrix.T if transpose else matrix, apply, size, b)
    else:
        # Dividing each equation by its diagonal takes the waiting out of a state that is slow to
        # leave. In the transposed system that scales the unknowns.
        diagonal = system.diagonal()
        scale = 1 / jnp.where(diagonal > 0, diagonal, 1)
        rows, columns = (jnp.ones_like(b), scale) if transpose else (scale, jnp.ones_like(b))
        x = jnp.zeros_like(b) if guess is None else jnp.where((b == 0).all(), 0, guess)
        b = rows * b
        x, error, sweeps = refine_iteratively(
            lambda x: rows * apply(x), columns, size, b, x, active, enough
        )
    return Solved(
        x, error <= jnp.maximum(enough, (4e-3 if is_single(b) else 1e-6) * size(b)), sweeps
    )


def transposed(operator: Operator, like: Array) -> Operator:
    """The transpose of a linear map on vectors like this one."""
    return lambda y: jax.vjp(operator, jnp.zeros_like(like))[1](y)[0]


def _one_norm(array: Array) -> Array:
    return jnp.abs(array).sum()
