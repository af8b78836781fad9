"""The linear system of a Markov chain."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.discount import Discount
from jaxdp.models.base import MDP
from jaxdp.models.entries import Entries
from jaxdp.models.sparse import gather
from jaxdp.models.stopping import Stopped

Operator = Callable[[Array], Array]


class System(NamedTuple):
    """`x = rewards + gamma P x`, with P the transitions of a one-action model."""

    chain: MDP
    discount: Discount
    rewards: Array

    @property
    def leak(self) -> Array:
        """`[S]`, the share of a state's value that one step loses to discounting or ending."""
        return self.discount.leak(self.chain.ending[0])

    def stopped(self, states: Array) -> "System":
        """The same system, with the chain ending after a step from any of these states."""
        return self._replace(chain=Stopped(self.chain, states, self.chain.rewards))

    def carry(self, x: Array) -> Array:
        """`gamma P x`."""
        return self.discount.gamma * self.chain.expect(x)[0]

    def sweep(self, x: Array) -> Array:
        """One sweep of policy evaluation."""
        return self.rewards + self.carry(x)

    def apply(self, x: Array) -> Array:
        """`x - carry(x)`, without subtracting two large and nearly equal numbers."""
        return self.leak * x - self.discount.gamma * self.chain.drift(x)[0]

    def residual(self, x: Array) -> Array:
        """What one sweep would add to `x`."""
        return self.rewards - self.apply(x)

    def magnitude(self, x: Array) -> Array:
        """`[S]`, the size of the terms of each state's equation, which its rounding follows."""
        return abs(self.rewards) + abs(x) + self.carry(abs(x))

    def diagonal(self) -> Array:
        """The diagonal of `I - gamma P`, as a sum that keeps a tiny chance of leaving."""
        leaving = self._mean_jump(lambda step: (step != 0).astype(step.dtype))
        return jnp.minimum(self.leak + self.discount.gamma * leaving, 1)

    def crossing(self) -> Array:
        """About how many steps it takes to get from one end of the states to the other, or to end.

        No method that only applies the matrix needs fewer. A poor numbering makes it too small.
        """
        rates = jnp.maximum(self._mean_jump(jnp.abs) / len(self.rewards), self.leak)
        return 1 / rates.mean()

    def _mean_jump(self, through: Operator) -> Array:
        numbers = jnp.arange(1, self.chain.num_states + 1, dtype=self.chain.dtype)
        numbers = lax.optimization_barrier(numbers)  # Or XLA folds it into huge constants.
        return self.chain.drift(numbers, through)[0]

    def operator(self, transpose: bool) -> Operator:
        """`apply`, or its transpose."""
        if not transpose:
            return self.apply
        if not self.chain.is_listed or (entries := self.chain.entries()) is None:
            return transposed(self.apply, self.rewards)
        state, successor, chance = entries
        flow = jnp.where(state == successor, 0, -self.discount.gamma * chance)
        leaving, diagonal = entries._replace(probability=flow), self.diagonal()
        return lambda x: _scattered(leaving, x, diagonal * x)

    def moves(self, *, at_once: bool) -> Array:
        """`gamma P` as a matrix. Columns are computed all at once, or one by one to save memory."""
        identity = jnp.eye(self.chain.num_states, dtype=self.chain.dtype)
        return (jax.vmap(self.carry)(identity) if at_once else lax.map(self.carry, identity)).T


def transposed(operator: Operator, like: Array) -> Operator:
    """The transpose of a linear map on vectors like this one."""
    return lambda y: jax.vjp(operator, jnp.zeros_like(like))[1](y)[0]


def arriving(chain: MDP, mass: Array) -> Array:
    """`mass @ P`: where one step of the chain takes a distribution."""
    if not chain.is_listed or (entries := chain.entries()) is None:
        return transposed(lambda x: chain.expect(x)[0], mass)(mass)
    return _scattered(entries, mass, jnp.zeros_like(mass))


def _scattered(entries: Entries, mass: Array, onto: Array) -> Array:
    """`onto + mass @ P`. One scatter is twice as fast as transposing a gather for each list."""
    flow = entries.probability * gather(mass, entries.state)
    return onto.at[entries.successor].add(
        flow, mode="promise_in_bounds", wrap_negative_indices=False
    )
