"""Choosing how to solve a system."""

import functools

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.lanes import when
from jaxdp.linear.base import LinearSolver, Request, Solved
from jaxdp.linear.direct import elimination
from jaxdp.linear.iterative import iteration
from jaxdp.linear.system import System

DIRECT_STATES = 128
"""Up to this many states, inverting the matrix costs no more than iterating would."""
RESCUE_STATES = 1024
"""Up to this many, inverting it takes about a second, which is better than failing."""


def iteration_or_elimination(request: Request, *, transpose: bool) -> Solved:
    """Iterate, and eliminate where that fails, as on several nearly closed groups of states."""
    solved = iteration(request, transpose=transpose)
    failed = request.active & ~solved.ok

    @jax.custom_batching.sequential_vmap  # One matrix at a time, however many lanes there are.
    def rescue(request: Request, solved: Solved) -> Solved:
        eliminate = functools.partial(elimination, request, transpose=transpose, at_once=False)
        return lax.cond(request.active, eliminate, lambda: solved)

    return when(failed, lambda: rescue(request._replace(active=failed), solved), solved)


def solver_for(num_states: int) -> LinearSolver:
    """The solver that suits a system of this size."""
    if num_states <= DIRECT_STATES:
        return elimination
    return iteration_or_elimination if num_states <= RESCUE_STATES else iteration


def solve(
    system: System,
    guess: Array | None = None,
    *,
    enough: Array | float = 0.0,
    active: Array | bool = True,
    transpose: bool = False,
) -> Solved:
    """Solve a system. See `Request` for the arguments."""
    b = system.rewards
    chex.assert_shape(b, (system.chain.num_states,))
    guess = jnp.zeros_like(b) if guess is None else guess
    request = Request(system, guess, jnp.asarray(enough, b.dtype), jnp.asarray(active))
    return _solve(solver_for(len(b)), request, transpose)


@functools.partial(jax.jit, static_argnums=(0, 2))  # Traced once, however many stages call it.
def _solve(solver: LinearSolver, request: Request, transpose: bool) -> Solved:
    return solver(request, transpose=transpose)
