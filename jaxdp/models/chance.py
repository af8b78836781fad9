"""The two random stages of a staged model, neither of which sees the action.

`Chance` is an event that follows the decision, and `Exogenous` is a Markov coordinate that is drawn
last of all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.pytrees import model
from jaxdp.core.reductions import first_best, full_precision, gather, pick, top, total
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.transitions import Outcomes

Through = Callable[[Array], Array]


class Centred(NamedTuple):
    """A random value, described by its likeliest outcome and by how it differs from that.

    Subtracting before averaging keeps the rounding as small as the differences between values.
    The stages' differences add up to that of the whole step. If `through` is a size, such as `abs`,
    their sum is at least the size of the whole step's difference.
    """

    centre: Array
    """The value of the likeliest outcome."""
    drift: Array
    """The mean of `through(value - centre)`."""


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
        return rows.step.in_blocks(lambda y: read(*(x[:, 0].T for x in rows.lists(y))), 1)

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


@model
class Exogenous:
    """Draws the state's last coordinate anew. Each method maps values `[S]` to values `[S]`."""

    matrix: Array
    """`[Z, Z]`, or `[1, Z]` if the draw does not depend on the old coordinate."""

    saved_as = "exogenous"

    @property
    def length(self) -> int:
        return self.matrix.shape[-1]

    def _spread(self, table: Array) -> Array:
        return jnp.broadcast_to(table, (len(table), self.length)).ravel()

    def expect(self, value: Array) -> Array:
        precision = full_precision(self.matrix)
        grid = value.reshape(-1, self.length)
        return self._spread(jnp.matmul(grid, self.matrix.T, precision=precision))

    def centred(self, value: Array, through: Through) -> Centred:
        grid = value.reshape(-1, self.length)
        centre = grid[:, first_best(self.matrix.T)]
        drift = (self.matrix[None] * through(grid[:, None] - centre[..., None])).sum(-1)
        return Centred(self._spread(centre), self._spread(drift))

    def largest(self, value: Array) -> Array:
        grid = value.reshape(-1, 1, self.length)
        return self._spread(jnp.where(self.matrix[None] > 0, grid, -jnp.inf).max(-1))

    def follow(self, before: Outcomes) -> Outcomes:
        """Split each outcome `[A, K]` into one for each draw. No draw follows one that is done."""
        old = before.next_state % self.length
        chances = self.matrix[jnp.minimum(old, len(self.matrix) - 1)]
        state, probability, reward, done = (x[..., None] for x in before)
        drawn = np.arange(self.length, dtype=np.int32)[None, None]
        state = jnp.where(done, state, state - old[..., None] + drawn)
        probability = probability * jnp.where(done, (drawn == 0).astype(chances.dtype), chances)
        spread = jnp.broadcast_arrays(state, probability, reward, done)
        return Outcomes(*(x.reshape(len(x), -1) for x in spread))
