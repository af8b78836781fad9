"""The second stage of a staged model: a random event, which does not see the action."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.reductions import first_best, pick, top, total
from jaxdp.models.base import model
from jaxdp.models.sparse import SparseMDP, gather

Through = Callable[[Array], Array]


class Centred(NamedTuple):
    """A random value, as one of its likeliest outcomes and the mean of `through(value - that)`.

    Differences taken stage by stage add up to the whole step's, and their sizes to no less.
    """

    centre: Array
    drift: Array


@model
class Chance:
    """Leads from afterstates to states. Each method maps values `[S]` to values `[Y]`."""

    rows: Any
    """A sparse or a function model with one action for each afterstate. One that no decision leads
    to is marked terminal."""

    saved_as = "chance"

    def _over_rows(self, read: Callable[[Array, Array], Any]) -> Any:
        """`read(successors, probabilities)`, which are `[E, n]`, for all afterstates."""
        rows = self.rows
        if isinstance(rows, SparseMDP):
            return read(rows.successors[:, 0], rows.probabilities[:, 0])
        return rows.rule.in_blocks(lambda y: read(*(x[:, 0].T for x in rows.lists(y))), 1)

    def expect(self, value: Array) -> Array:
        return self._over_rows(lambda states, p: total(p * gather(value, states)))

    def centred(self, later: Centred, through: Through) -> Centred:
        def read(states: Array, p: Array) -> Centred:
            there, drift = (gather(x, states) for x in later)
            centre = pick(there, first_best(p))
            return Centred(centre, total(p * (drift + through(there - centre[None]))))

        return self._over_rows(read)

    def largest(self, value: Array) -> Array:
        return self._over_rows(lambda states, p: top(jnp.where(p > 0, value[states], -jnp.inf)))
