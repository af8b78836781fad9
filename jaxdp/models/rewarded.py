"""A model with other rewards."""

import dataclasses
from typing import Any

import jax
from jax import Array

from jaxdp.core.pytrees import model
from jaxdp.core.reductions import pick
from jaxdp.models.base import SameTransitions
from jaxdp.models.dense import DenseMDP
from jaxdp.models.discounted import Discounted
from jaxdp.models.entries import Entries
from jaxdp.models.sparse import SparseMDP
from jaxdp.textbook.model import MDP


def rewarded(mdp: MDP, rewards: Array, error: Array, valid: Array) -> MDP:
    """The same transitions, paying `rewards[A, S]` whatever the outcome.

    `error` is the most that the rewards are off: one number, or a table `[A, S]`.
    """
    if isinstance(mdp, Discounted):  # It stays outermost, where samplers and refusals find it.
        return dataclasses.replace(mdp, mdp=rewarded(mdp.mdp, rewards, error, valid))
    fields: dict[str, Any] = {
        "rewards": rewards,
        "reward_error": error.max(),
        "valid": mdp.valid & valid,
    }
    fields["row_errors"] = error if error.ndim else None
    if isinstance(mdp, SparseMDP | DenseMDP):  # These keep their own kernels and their files.
        return dataclasses.replace(mdp.for_solvers(), **fields)
    return Rewarded(mdp.for_solvers(), **fields)


@model
class Rewarded(SameTransitions):
    """Lends the transitions of a model that computes its own rewards."""

    rewards: Array
    reward_error: Array
    valid: Array
    row_errors: Array | None

    @property
    def has_end(self) -> Array:
        return self.mdp.has_end

    def drift_at(self, state: Array, value: Array) -> Array:
        return self.mdp.drift_at(state, value)

    def entries(self) -> Entries | None:
        return self.mdp.entries()

    def restrict(self, action: Array) -> MDP | None:
        if (chain := self.mdp.restrict(action)) is None:
            return None
        tables = {"rewards": self.rewards, "row_errors": self.row_errors}
        taken = jax.tree.map(lambda table: pick(table, action)[None], tables)
        return dataclasses.replace(self, mdp=chain, **taken)
