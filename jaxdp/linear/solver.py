"""Choosing how to solve a system."""

import functools

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.control import when
from jaxdp.core.reductions import norm
from jaxdp.linear.iterative import LONG, ROUGHLY, solve_by_rounds
from jaxdp.linear.system import LinearSolver, Request
from jaxdp.models.entries import has_entries
from jaxdp.textbook.chain import Solved, System, eliminate
from jaxdp.textbook.model import MDP
from jaxdp.unstable import host

DIRECT_STATES = 128
"""Up to this many states, inverting the matrix costs no more than iterating would."""
RESCUE_STATES = 1024
"""Up to this many, inverting it takes about a second, which is better than failing."""


def _dense_elimination(request: Request, *, transpose: bool) -> Solved:
    """Invert the matrix, if it is small enough and worth the effort."""
    b = request.system.rewards
    declined = Solved(b, jnp.bool_(False), jnp.int32(0))
    if len(b) > RESCUE_STATES:
        return declined
    invert = functools.partial(eliminate, request.system, transpose=transpose, at_once=False)
    return lax.cond(request.effort >= float(len(b)) ** 3, invert, lambda: declined)


def _sparse_elimination(request: Request, *, transpose: bool) -> Solved:
    """Factorise the matrix on the host, if that is worth the effort."""
    system = request.system
    matrix = system.chain.entries(), system.discount.gamma, system.leak
    like = system.rewards, jnp.bool_(False), jnp.int32(0)
    task = system.rewards, jnp.bool_(transpose), request.effort
    x, ok, sweeps = host.call("jaxdp.linear.on_host.solver:solve", like, *matrix, *task)
    return Solved(x, ok & jnp.isfinite(x).all(), sweeps)


def _any_elimination(request: Request, *, transpose: bool) -> Solved:
    """Sparse elimination where the program can call the host, and dense elimination elsewhere."""
    sparse, dense = (
        functools.partial(solver, request, transpose=transpose)
        for solver in (_sparse_elimination, _dense_elimination)
    )
    return host.either(sparse, dense)


def solver_for(chain: MDP) -> LinearSolver:
    """The solver that suits a chain of this size and kind."""
    if chain.num_states <= DIRECT_STATES:
        return lambda request, transpose: eliminate(request.system, transpose=transpose)
    if has_entries(chain):
        return functools.partial(solve_by_rounds, eliminate=_any_elimination)
    is_small = chain.num_states <= RESCUE_STATES
    return functools.partial(solve_by_rounds, eliminate=_dense_elimination if is_small else None)


def solve(
    system: System,
    guess: Array | None = None,
    *,
    enough: Array | float = 0.0,
    active: Array | bool = True,
    steps: Array | float = 0.0,
    transpose: bool = False,
) -> Solved:
    """Solve a system. See `Request` for the arguments."""
    b = system.rewards
    chex.assert_shape(b, (system.chain.num_states,))
    guess = jnp.zeros_like(b) if guess is None else guess
    enough, steps = jnp.asarray(enough, b.dtype), jnp.asarray(steps, b.dtype)
    return _solve(Request(system, guess, enough, jnp.asarray(active), steps), transpose)


def longest_episode(system: System, active: Array) -> Array:
    """About the most discounted steps that any state can expect, or 0 where that cannot matter.

    A small residual alone proves nothing. If part of a chain is entered and left only once in 10^20
    steps, an answer that misses that part altogether has one. No part can be missed in the system
    for the steps themselves, since there every state pays 1.
    """
    ones = jnp.ones_like(system.rewards)
    if len(ones) <= DIRECT_STATES:
        return 0 * ones[0]
    may_be_long = active & (system.discount.complement * LONG[ones.dtype.name] < 1)

    def count() -> Array:
        steps, ok, _ = solve(system._replace(rewards=ones), enough=ROUGHLY, active=may_be_long)
        return jnp.where(ok, norm(steps), jnp.inf)

    return when(may_be_long, count, 0 * ones[0])


@functools.partial(jax.jit, static_argnums=1)  # Traced once, however many places call it.
def _solve(request: Request, transpose: bool) -> Solved:
    return solver_for(request.system.chain)(request, transpose=transpose)
