"""What several kinds of model have in common."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.pytrees import model
from jaxdp.core.reductions import pick
from jaxdp.textbook.model import MDP, View


@model
class SameTransitions(View):
    """A view that moves and ends as its model does."""

    @property
    def ending(self) -> Array:
        return self.mdp.ending

    def expect(self, value: Array) -> Array:
        return self.mdp.expect(value)

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        return self.mdp.drift(value, through)

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        return self.mdp.successors_of(state)

    def largest(self, value: Array) -> Array:
        return self.mdp.largest(value)


@model
class Table(MDP):
    """The fields shared by models that store their expected rewards."""

    start: Array
    terminal: Array
    rewards: Array
    reward_error: Array
    valid: Array
    done: Array | None
    """`[A, S]`, the chance of a transition marked done, if the model has any."""
    _: dataclasses.KW_ONLY
    row_errors: Array | None = None

    stores_policies = True

    def tables_for(self, action: Array) -> dict[str, Any]:
        """The fields that have a row for each action, with only these actions' rows."""
        tables = {"rewards": self.rewards, "done": self.done, "row_errors": self.row_errors}
        return jax.tree.map(lambda table: pick(table, action)[None], tables)

    @property
    def ending(self) -> Array:
        done = jnp.zeros_like(self.rewards) if self.done is None else self.done
        return jnp.where(self.terminal[None], 1, done)
