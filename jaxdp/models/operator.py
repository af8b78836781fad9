"""A model given by its expectation: a linear function from values to action values."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.pytrees import STATIC, model
from jaxdp.core.reductions import peaks, roundoff
from jaxdp.textbook.model import MDP
from jaxdp.unstable.tracing import Traced

_MOST_COPIES = 4
"""Up to this many, copies of a vector cost less than a broadcast does when it is transposed."""


@model
class Operator:
    """A user's `expect` with its `params`, as a function of flat values."""

    function: Traced
    params: Any

    def __call__(self, value: Array) -> Array:
        """`[S] -> [*states, A]`."""
        like = self.function.program.arguments[-1]
        table = self.function(self.params, value.reshape(like.shape).astype(like.dtype))
        return table.astype(like.dtype)


@model
class OperatorMDP(MDP):
    """See `operator_mdp`. Its tables lie as the operator's results do, with the actions last."""

    start: Array
    terminal: Array
    valid: Array
    paid: Array
    """`[S, A]`, the rewards."""
    done: Array | None
    """`[S, A]`, the chance of ending, if a row may lack any."""
    operator: Operator
    scale: Array
    """`[*states, A]`, the factors that make the rows sum to 1. An axis along which the operator
    repeats itself may have length 1."""
    terms: int = dataclasses.field(metadata=STATIC)
    """The most roundings in one result of the operator."""
    work: int = dataclasses.field(metadata=STATIC)

    @property
    def num_actions(self) -> int:
        return self.paid.shape[-1]

    @property
    def rewards(self) -> Array:
        return self.paid.mT

    @property
    def ending(self) -> Array:
        done = jnp.zeros_like(self.paid) if self.done is None else self.done
        return jnp.where(self.terminal[:, None], 1, done).T

    @property
    def relative_error(self) -> float:
        return (2 * self.terms + 8) * roundoff(self.start)

    def _means(self, value: Array) -> Array:
        """`[S, A]`. Those of terminal states and unavailable actions are any finite numbers."""
        return (self.scale * self.operator(value)).reshape(self.num_states, -1)

    def q(self, value: Array, gamma: Array) -> Array:
        return (self.paid + jnp.where(self.terminal, 0, gamma)[:, None] * self._means(value)).T

    def expect(self, value: Array) -> Array:
        return jnp.where(self.available & ~self.terminal[None], self._means(value).T, 0)

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        # What all values share changes no difference, so it is kept out of the rounding. That
        # would not help a row that ends, whose chance of doing so is itself a rounded sum.
        value = value - _shared_part(value) if self.done is None else value
        onward = jnp.where(self.available, 1 - self.ending, 0)
        own = jnp.stack([through(-value)] * (len(onward) if len(onward) <= _MOST_COPIES else 1))
        return self.expect(through(value)) + onward * own

    def __repr__(self) -> str:
        return super().__repr__().replace(f"up to {self.row_length:,} successors, ", "")


def _shared_part(value: Array) -> Array:
    """`[S]`, the number nearest to 0 in the range of the values.

    It is not linear, but `drift` is, whatever constant it subtracts. A linear solve is JAX's one
    linear operation whose transpose we may write ourselves, so it stands in for this one.
    """

    def nearest_to_zero(_: Any, x: Array) -> Array:
        depth, height = peaks(-x, x, checked=0)
        return jnp.full_like(x, jnp.clip(0, -depth, height))

    return lax.custom_linear_solve(lambda x: x, value, nearest_to_zero, lambda _, x: 0 * x)
