"""The Bellman equation, computed as fast as the model allows."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.control import when
from jaxdp.core.pytrees import model
from jaxdp.core.reductions import norm
from jaxdp.fast.choice import DIRECT_STATES, choose_linear_solver
from jaxdp.linear.iterative import LONG, ROUGHLY
from jaxdp.linear.system import Request
from jaxdp.models import capabilities
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.chain import Solved, System
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import Maximum
from jaxdp.unstable.fusion import once


def finite_guess(guess: Array, mdp: MDP) -> Array:
    """A caller's guess at the value, with 0 where it is not finite or the state is terminal."""
    return jnp.where(jnp.isfinite(guess) & ~mdp.terminal, guess, 0)


def solve_system(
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
        steps, ok, _ = solve_system(
            system._replace(rewards=ones), enough=ROUGHLY, active=may_be_long
        )
        return jnp.where(ok, norm(steps), jnp.inf)

    return when(may_be_long, count, 0 * ones[0])


@functools.partial(jax.jit, static_argnums=1)  # Traced once, however many places call it.
def _solve(request: Request, transpose: bool) -> Solved:
    return choose_linear_solver(request.system)(request, transpose=transpose)


@model
class FastBellman(Bellman):
    """The same equation, with the model's own kernels and a linear solver that suits its size."""

    def backup(self, value: Array, times: Array | int = 1) -> Array:
        if not isinstance(self.rule, Maximum):  # The kernels have the maximum built in.
            return once(lax.fori_loop(0, times, lambda _, v: self.best(once(self.q(v))), value))
        return once(capabilities.backups(self.mdp, value, self.discount.gamma, times))

    def advantages(self, value: Array) -> Array:  # type: ignore[override]
        return once(super().advantages(value))

    def rounding(self, value: Array) -> Array:  # type: ignore[override]
        return once(super().rounding(value))

    def relax(self, value: Array, passes: Array | int) -> Array:
        """As `backup`, but in place where the model can, which gains on values below the answer."""
        if not isinstance(self.rule, Maximum):
            return self.backup(value, passes)
        return capabilities.relax(self.mdp, value, self.discount.gamma, passes)

    def read_q(self, read: Callable[..., Any], value: Array | None, *own: Array) -> Any:
        """`read(q(value), terminal, *own)`, for which a large model never holds all of `q`."""
        mdp = self.mdp
        return once(capabilities.read_q(mdp, read, value, self.discount.gamma, mdp.terminal, *own))

    def solve(self, system: System, guess: Array | None, enough: Array | float) -> Solved:
        return solve_system(system, guess, enough=enough, active=self.active)

    def repair(self, policy: Array, fallback: Array) -> Array:
        """A policy whose value is finite, given one that is. Under a discount all are."""
        return policy
