"""Choosing how to solve a system, and judging the outcome."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.lanes import when
from jaxdp.core.reductions import is_single, norm, roundoff
from jaxdp.linear.direct import refine_directly
from jaxdp.linear.iterative import refine_iteratively
from jaxdp.linear.system import Operator, System

DIRECT_STATES = 128
"""Up to this many states the matrix is built and inverted."""
RESCUE_STATES = 1024
"""Up to this many it still is, if iterating fails. Above, it is only ever applied."""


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
    apply, size = _operator(system, transpose)
    if len(b) <= DIRECT_STATES:
        x, residual, sweeps = _directly(system, transpose, at_once=True)
        return Solved(x, size(residual) <= _tolerance(b, size, enough), sweeps)

    # Dividing each equation by its diagonal takes the waiting out of a state that is slow to leave.
    # In the transposed system that scales the unknowns.
    diagonal = system.diagonal()
    scale = 1 / jnp.where(diagonal > 0, diagonal, 1)
    rows, columns = (jnp.ones_like(b), scale) if transpose else (scale, jnp.ones_like(b))
    x = jnp.zeros_like(b) if guess is None else jnp.where((b == 0).all(), 0, guess)
    x, error, sweeps = refine_iteratively(
        lambda x: rows * apply(x), columns, size, rows * b, x, active, enough
    )
    if len(b) <= RESCUE_STATES:
        failed = active & ~(error <= jnp.maximum(enough, 32 * roundoff(b) * size(x)))

        @jax.custom_batching.sequential_vmap  # One matrix at a time, however many lanes there are.
        def rescue(system: System, failed: Array, x: Array) -> Array:
            return lax.cond(
                failed, lambda: _directly(system, transpose, at_once=False)[0], lambda: x
            )

        def rescued() -> tuple[Array, Array]:
            new = rescue(system, failed, x)
            return new, size(rows * (b - apply(new)))

        x, error = when(failed, rescued, (x, error))
    return Solved(x, error <= _tolerance(rows * b, size, enough), sweeps)


def _operator(system: System, transpose: bool) -> tuple[Operator, Operator]:
    """The left-hand side, and the norm in which it contracts."""
    if transpose:
        return transposed(system.apply, system.rewards), _one_norm
    return system.apply, norm


def _tolerance(b: Array, size: Operator, enough: Array | float) -> Array:
    return jnp.maximum(enough, (4e-3 if is_single(b) else 1e-6) * size(b))


def _directly(system: System, transpose: bool, *, at_once: bool) -> tuple[Array, Array, Array]:
    matrix = system.matrix(at_once=at_once)
    apply, _ = _operator(system, transpose)
    return refine_directly(matrix.T if transpose else matrix, apply, system.rewards)


def transposed(operator: Operator, like: Array) -> Operator:
    """The transpose of a linear map on vectors like this one."""
    return lambda y: jax.vjp(operator, jnp.zeros_like(like))[1](y)[0]


def _one_norm(array: Array) -> Array:
    return jnp.abs(array).sum()
