"""The linear system of a Markov chain."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.models.base import MDP

Operator = Callable[[Array], Array]


class System(NamedTuple):
    """`x = rewards + discount * P x`, with P the transitions of a one-action model."""

    chain: MDP
    discount: Array
    """Gamma, or `[S]` with 0 in the states where the process is stopped."""
    rewards: Array

    @property
    def leak(self) -> Array:
        """`[S]`, the share of a state's value that one step loses to discounting or ending."""
        return 1 - self.discount + self.discount * self.chain.ending[0]

    def carry(self, x: Array) -> Array:
        """`discount * P x`."""
        return self.discount * self.chain.expect(x)[0]

    def apply(self, x: Array) -> Array:
        """`x - carry(x)`, without subtracting two large and nearly equal numbers."""
        return self.leak * x - self.discount * self.chain.drift(x)[0]

    def residual(self, x: Array) -> Array:
        """What one sweep would add to `x`."""
        return self.rewards - self.apply(x)

    def diagonal(self) -> Array:
        """The diagonal of `I - discount * P`, as a sum that keeps a tiny chance of leaving."""
        numbers = jnp.arange(self.chain.num_states, dtype=self.chain.dtype)
        numbers = lax.optimization_barrier(numbers)  # Or XLA folds it into huge constants.
        leaving = self.chain.drift(numbers, lambda step: (step != 0).astype(step.dtype))[0]
        return self.leak + self.discount * leaving

    def matrix(self, *, at_once: bool) -> Array:
        """`I - discount * P`, with its diagonal summed in the same way.

        Columns are computed all at once, or one by one to save memory.
        """
        identity = jnp.eye(self.chain.num_states, dtype=self.chain.dtype)
        columns = jax.vmap(self.carry)(identity) if at_once else lax.map(self.carry, identity)
        moves = columns.T * (1 - identity)
        return jnp.diag(self.leak + moves.sum(1)) - moves
