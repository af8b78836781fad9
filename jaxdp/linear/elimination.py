"""Eliminations: of a dense matrix in the program, and of a sparse one on the host."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.linear.system import LinearSolver, Request
from jaxdp.models import capabilities
from jaxdp.textbook.chain import Solved, eliminate
from jaxdp.unstable import host


def invert_small(request: Request, *, transpose: bool) -> Solved:
    """The textbook's elimination."""
    system = request.system
    moves = system.discount.gamma * capabilities.moves(system.chain)
    return eliminate(system, moves, transpose=transpose)


def factorise(request: Request, *, transpose: bool) -> Solved:
    """LAPACK's LU, which subtracts, and so loses a few roundings for each step of the horizon."""
    system, b = request.system, request.system.rewards
    is_diagonal = jnp.eye(len(b), dtype=bool)
    moves = jnp.where(is_diagonal, 0, system.discount.gamma * capabilities.moves(system.chain))
    matrix = jnp.where(is_diagonal, (system.leak + moves.sum(1))[:, None], -moves)
    # In the transpose each diagonal entry outweighs the rest of its column, so no rows are swapped.
    # A huge value then spoils only the states that can reach it.
    factors = lax.linalg.lu(matrix.T)[0]
    divide = functools.partial(
        lax.linalg.triangular_solve, factors, left_side=True, transpose_a=not transpose
    )

    def solve(b: Array) -> Array:
        for is_lower in (transpose, not transpose):
            b = divide(b, lower=is_lower, unit_diagonal=is_lower)
        return b

    x = solve(b)
    x = x if transpose else x + solve(system.residual(x))
    return Solved(x, jnp.isfinite(x).all(), jnp.int32(2))


def decline(request: Request, *, transpose: bool) -> Solved:
    """Stands in where no elimination is possible."""
    return Solved(request.system.rewards, jnp.bool_(False), jnp.int32(0))


def invert_if_worth_it(request: Request, *, transpose: bool) -> Solved:
    """The textbook's elimination of a larger matrix, unless that is more than the effort allows."""
    system, size = request.system, len(request.guess)

    def invert() -> Solved:
        moves = lax.map(system.carry, jnp.eye(size, dtype=system.chain.dtype)).T  # To save memory.
        return eliminate(system, moves, transpose=transpose)

    is_worth_it = request.effort >= float(size) ** 3
    return lax.cond(is_worth_it, invert, lambda: decline(request, transpose=transpose))


def factorise_on_host(request: Request, *, transpose: bool, otherwise: LinearSolver) -> Solved:
    """Sparse elimination, if it is worth the effort. `otherwise` serves a program with no host."""

    def call_host() -> Solved:
        system = request.system
        matrix = capabilities.entries(system.chain), system.discount.gamma, system.leak
        task = system.rewards, jnp.bool_(transpose), request.effort
        like = decline(request, transpose=transpose)
        x, ok, sweeps = host.call("jaxdp.linear.on_host.solver:solve", like, *matrix, *task)
        return Solved(x, ok & jnp.isfinite(x).all(), sweeps)

    return host.either(call_host, functools.partial(otherwise, request, transpose=transpose))
