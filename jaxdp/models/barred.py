"""Models with dead ends, which are states with no action, and models that steer clear of them."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxdp.core.pytrees import model
from jaxdp.core.reductions import pick
from jaxdp.models import capabilities
from jaxdp.models.scaled import Scaled
from jaxdp.models.transitions import Outcomes
from jaxdp.textbook.model import MDP


def _bar(table: Array, is_barred: Array, terminal: Array) -> Array:
    return jnp.where(is_barred, -jnp.inf, jnp.where(terminal[None], 0, table))


@model
class Barred(Scaled):
    """A model with fewer actions, and with other terminal states."""

    is_barred: Array
    """`[A, S]`, or `[1, S]` if it is the same for all actions."""
    terminal: Array

    has_dead_ends: ClassVar[bool] = False

    @property
    def num_actions(self) -> int:
        return self.mdp.num_actions

    @property
    def rewards(self) -> Array:
        return _bar(self.mdp.rewards, self.is_barred, self.terminal)

    @property
    def row_errors(self) -> Array | None:
        return self.mdp.row_errors

    @property
    def chances(self) -> tuple[Array, Array]:
        ending = self.terminal[None].astype(self.dtype)
        return 1 - ending, ending

    def expect(self, value: Array) -> Array:
        return jnp.where(self.terminal[None], 0, self.mdp.expect(value))

    def drift_at(self, state: Array, value: Array) -> Array:
        return jnp.where(self.terminal[state], 0, capabilities.drift_at(self.mdp, state, value))

    def q(self, value: Array, gamma: Array) -> Array:
        return _bar(self.mdp.q(value, gamma), self.is_barred, self.terminal)

    def read_q(self, read: Callable[..., Any], value: Array | None, gamma: Array, *own: Any) -> Any:
        def read_barred(q: Array, is_barred: Array, terminal: Array, *own: Any) -> Any:
            return read(_bar(q, is_barred, terminal), *own)

        tables = self.is_barred, self.terminal, *own
        return capabilities.read_q(self.mdp, read_barred, value, gamma, *tables)

    def restrict(self, action: Array) -> MDP | None:
        if (chain := self.mdp.restrict(action)) is None:
            return None
        return dataclasses.replace(self, mdp=chain, is_barred=pick(self.is_barred, action)[None])

    def for_solvers(self) -> MDP:
        return dataclasses.replace(self, mdp=capabilities.for_solvers(self.mdp))


@model
class DeadEnds(Barred):
    """See `dead_ends` in `dense_mdp`. In the inner model, the episode ends in those states."""

    has_dead_ends: ClassVar[bool] = True

    def outcomes_of(self, state: Array) -> Outcomes:
        found = capabilities.outcomes_of(self.mdp, state)
        return found._replace(reward=jnp.where(self.is_barred[0, state], -jnp.inf, found.reward))

    def split(self, mesh: Any) -> MDP | None:
        split = capabilities.split(self.mdp, mesh)
        return split and dataclasses.replace(self, mdp=split)


def find_dead_ends(mdp: MDP) -> Array:
    """`[S]`, the states that have no available action."""
    return ~mdp.available.any(0)


def without_choice(mdp: MDP) -> Array:
    """`[S]`, the states in which no action is taken: terminal ones and dead ends."""
    return mdp.terminal | find_dead_ends(mdp) if capabilities.has_dead_ends(mdp) else mdp.terminal
