"""The Bellman equation, computed as fast as the model allows."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdp import linear
from jaxdp.core.pytrees import model
from jaxdp.models import capabilities
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.chain import Solved, System
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import Maximum


def finite_guess(guess: Array, mdp: MDP) -> Array:
    """A caller's guess at the value, with 0 where it is not finite or the state is terminal."""
    return jnp.where(jnp.isfinite(guess) & ~mdp.terminal, guess, 0)


@model
class FastBellman(Bellman):
    """The same equation, with the model's own kernels and a linear solver that suits its size."""

    def backup(self, value: Array, times: Array | int = 1) -> Array:
        if not isinstance(self.rule, Maximum):  # The kernels have the maximum built in.
            return super().backup(value, times)
        return capabilities.backups(self.mdp, value, self.discount.gamma, times)

    def relax(self, value: Array, passes: Array | int) -> Array:
        """As `backup`, but in place where the model can, which gains on values below the answer."""
        if not isinstance(self.rule, Maximum):
            return self.backup(value, passes)
        return capabilities.relax(self.mdp, value, self.discount.gamma, passes)

    def read_q(self, read: Callable[..., Any], value: Array | None, *own: Array) -> Any:
        """`read(q(value), terminal, *own)`, for which a large model never holds all of `q`."""
        mdp = self.mdp
        return capabilities.read_q(mdp, read, value, self.discount.gamma, mdp.terminal, *own)

    def solve(self, system: System, guess: Array | None, enough: Array | float) -> Solved:
        return linear.solve(system, guess, enough=enough, active=self.active)

    def repair(self, policy: Array, fallback: Array) -> Array:
        """A policy whose value is finite, given one that is. Under a discount all are."""
        return policy
