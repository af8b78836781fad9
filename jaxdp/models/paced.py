"""A model whose actions take different times."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxdp.core.pytrees import model
from jaxdp.core.reductions import peak, pick, roundoff
from jaxdp.models.entries import Entries
from jaxdp.textbook.chain import follow
from jaxdp.textbook.model import MDP, View

_PACING_ROUNDINGS = 4
"""A pace is a quotient, and multiplies a mean. A mixed policy's duration is a rounded sum."""


@model
class Paced(View):
    """A semi-Markov model as an ordinary one with the same gains (Schweitzer, 1971).

    A step lasts one `tick`. It pays the action's reward per unit of time, and the action finishes
    in it with chance `tick / duration`. The bias comes out in ticks.
    """

    durations: Array
    """`[A, S]`."""
    tick: Array
    """No longer than any duration."""

    @property
    def _pace(self) -> Array:
        return self.tick / self.durations

    @property
    def rewards(self) -> Array:
        # Masking comes after the division, whose derivative at -inf would be NaN.
        available = self.mdp.available
        rates = jnp.where(available, self.mdp.rewards, 0) / self.durations
        return jnp.where(available, rates, -jnp.inf)

    @property
    def reward_errors(self) -> Array:
        return self.mdp.reward_errors / self.durations

    @property
    def reward_error(self) -> Array:
        return peak(self.reward_errors)

    @property
    def relative_error(self) -> Array | float:
        return 2 * self.mdp.relative_error + _PACING_ROUNDINGS * roundoff(self.start)

    @property
    def ending(self) -> Array:
        return jnp.where(self.terminal[None], 1, self._pace * self.mdp.ending)

    def expect(self, value: Array) -> Array:
        waiting = jnp.where(self.terminal[None], 0, (1 - self._pace) * value[None])
        return waiting + self._pace * self.mdp.expect(value)

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        return self._pace * self.mdp.drift(value, through)

    def largest(self, value: Array) -> Array:
        waits = (self._pace < 1) & ~self.terminal[None]
        return jnp.maximum(self.mdp.largest(value), jnp.where(waits, value[None], -jnp.inf))

    def entries(self) -> Entries | None:
        """Without the waiting, which neither moves the chain nor joins its states."""
        entries = self.mdp.entries()
        return entries and entries.scaled(self._pace[0])

    def restrict(self, action: Array) -> MDP:
        return Paced(follow(self.mdp, action), pick(self.durations, action)[None], self.tick)
