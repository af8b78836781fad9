"""The last stage of a staged model: a Markov coordinate that no action steers."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.reductions import first_best, full_precision
from jaxdp.models.base import model
from jaxdp.models.chance import Centred, Through
from jaxdp.models.outcomes import Outcomes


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
        """Each outcome `[A, K]` as one for each draw. One that is done stays where it is."""
        old = before.next_state % self.length
        chances = self.matrix[jnp.minimum(old, len(self.matrix) - 1)]
        state, probability, reward, done = (x[..., None] for x in before)
        drawn = np.arange(self.length, dtype=np.int32)[None, None]
        state = jnp.where(done, state, state - old[..., None] + drawn)
        probability = probability * jnp.where(done, drawn == 0, chances)
        spread = jnp.broadcast_arrays(state, probability, reward, done)
        return Outcomes(*(x.reshape(len(x), -1) for x in spread))
