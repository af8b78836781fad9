"""Views that scale the rows of a model's transitions: to stop it, to discount it or to slow it."""

import abc
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxdp.core.pytrees import model
from jaxdp.core.reductions import peak, pick, roundoff
from jaxdp.models import capabilities
from jaxdp.models.transitions import Entries
from jaxdp.textbook.chain import follow
from jaxdp.textbook.model import MDP, View

SCALING_ROUNDINGS = 4
"""A factor and its complement are rounded as they are stored, and then multiply or add."""


@model
class Scaled(View):
    """A step moves as in the model with some chance, ends with another, and otherwise waits."""

    @property
    @abc.abstractmethod
    def chances(self) -> tuple[Array, Array]:
        """Those of moving and of ending: `[A, S]`, or `[1, S]` if all actions share them."""

    @property
    def ending(self) -> Array:
        moving, ending = self.chances
        return jnp.where(self.terminal[None], 1, ending + moving * self.mdp.ending)

    def expect(self, value: Array) -> Array:
        return (1 - self.ending) * value[None] + self.drift(value)

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        return self.chances[0] * self.mdp.drift(value, through)

    # These four leave out the waiting, which takes the chain to no other state.

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        successors, chances = self.mdp.successors_of(state)
        return successors, self.chances[0][:, state, None] * chances

    def largest(self, value: Array) -> Array:
        return jnp.where(self.chances[0] > 0, self.mdp.largest(value), -jnp.inf)

    def moves(self) -> Array:
        return self.chances[0].T * capabilities.moves(self.mdp)

    def entries(self) -> Entries | None:
        entries = capabilities.entries(self.mdp)
        return entries and entries.scaled(self.chances[0][0])


@model
class Stopped(Scaled):
    """A chain that ends after a step from any of some states."""

    states: Array
    rewards: Array

    @property
    def chances(self) -> tuple[Array, Array]:
        ending = self.states[None].astype(self.dtype)
        return 1 - ending, ending


@model
class Paced(Scaled):
    """A model whose actions take time, as an ordinary one with the same gains (Schweitzer, 1971).

    A step lasts one `tick`. It pays the action's reward per unit of time, and the action finishes
    in it with chance `tick / duration`. The bias comes out in ticks.
    """

    durations: Array
    """`[A, S]`, all positive."""
    tick: Array
    """No longer than any duration."""
    duration_error: Array
    """The largest share by which a duration may be off."""

    @property
    def chances(self) -> tuple[Array, Array]:
        return self.tick / self.durations, jnp.zeros_like(self.durations)

    @property
    def rewards(self) -> Array:
        return self.mdp.rewards / self.durations

    @property
    def row_errors(self) -> Array:
        return self.mdp.reward_errors / self.durations

    @property
    def reward_error(self) -> Array:
        return peak(self.row_errors)

    @property
    def relative_error(self) -> Array | float:
        # A mixed policy's duration is a rounded sum, as its expectations are.
        scaling = SCALING_ROUNDINGS * roundoff(self.start) + self.duration_error
        return 2 * self.mdp.relative_error + scaling

    def restrict(self, action: Array) -> MDP:
        durations = pick(self.durations, action)[None]
        return Paced(follow(self.mdp, action), durations, self.tick, self.duration_error)
