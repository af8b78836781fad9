"""Eliminations: of a dense matrix in the program, and of a sparse one on the host."""

import functools

import jax.numpy as jnp
from jax import lax

from jaxdp.linear.system import LinearSolver, Request
from jaxdp.models import capabilities
from jaxdp.textbook.chain import Solved, eliminate
from jaxdp.unstable import host


def invert_small(request: Request, *, transpose: bool) -> Solved:
    """The textbook's elimination."""
    return eliminate(request.system, transpose=transpose)


def decline(request: Request, *, transpose: bool) -> Solved:
    """Stands in where no elimination is possible."""
    return Solved(request.system.rewards, jnp.bool_(False), jnp.int32(0))


def invert_if_worth_it(request: Request, *, transpose: bool) -> Solved:
    """The textbook's elimination of a larger matrix, unless that is more than the effort allows."""
    return lax.cond(
        request.effort >= float(len(request.guess)) ** 3,
        lambda: eliminate(request.system, transpose=transpose, at_once=False),
        lambda: decline(request, transpose=transpose),
    )


def factorise_on_host(request: Request, *, transpose: bool, otherwise: LinearSolver) -> Solved:
    """Sparse elimination, if it is worth the effort. `otherwise` serves a program with no host."""

    def factorise() -> Solved:
        system = request.system
        matrix = capabilities.entries(system.chain), system.discount.gamma, system.leak
        task = system.rewards, jnp.bool_(transpose), request.effort
        like = decline(request, transpose=transpose)
        x, ok, sweeps = host.call("jaxdp.linear.on_host.solver:solve", like, *matrix, *task)
        return Solved(x, ok & jnp.isfinite(x).all(), sweeps)

    return host.either(factorise, functools.partial(otherwise, request, transpose=transpose))
