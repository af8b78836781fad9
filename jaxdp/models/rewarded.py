"""A model with other rewards."""

import dataclasses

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
    """The same transitions, paying `rewards[A, S]` whatever the outcome."""
    if isinstance(mdp, Discounted):  # It stays outermost, where samplers and refusals find it.
        return dataclasses.replace(mdp, mdp=rewarded(mdp.mdp, rewards, error, valid))
    fields = {"rewards": rewards, "reward_error": error, "valid": mdp.valid & valid}
    if isinstance(mdp, SparseMDP | DenseMDP):  # These keep their own kernels and their files.
        return dataclasses.replace(mdp.for_solvers(), **fields, row_errors=None)
    return Rewarded(mdp.for_solvers(), **fields)


@model
class Rewarded(SameTransitions):
    """Lends the transitions of a model that computes its own rewards."""

    rewards: Array
    reward_error: Array
    valid: Array

    @property
    def has_end(self) -> Array:
        return self.mdp.has_end

    def drift_at(self, state: Array, value: Array) -> Array:
        return self.mdp.drift_at(state, value)

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        return self.mdp.successors_of(state)

    def entries(self) -> Entries | None:
        return self.mdp.entries()

    def restrict(self, action: Array) -> MDP | None:
        if (chain := self.mdp.restrict(action)) is None:
            return None
        return dataclasses.replace(self, mdp=chain, rewards=pick(self.rewards, action)[None])
