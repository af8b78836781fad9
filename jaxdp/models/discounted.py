"""A model whose discount depends on the state and the action."""

import dataclasses
from typing import Any

from jax import Array

from jaxdp.core.pytrees import model
from jaxdp.core.reductions import pick, roundoff
from jaxdp.models import capabilities
from jaxdp.models.scaled import SCALING_ROUNDINGS, Scaled
from jaxdp.models.transitions import Outcomes
from jaxdp.textbook.model import MDP


@model
class Discounted(Scaled):
    """To a solver, but not to a sampler, the share that a factor takes is a chance of ending."""

    factors: Array
    """`[A, S]`, or `[1, S]` if all actions share them."""
    complements: Array
    """`1 - factors`, taken before they were rounded to the model's precision."""
    is_valid: Array

    @property
    def chances(self) -> tuple[Array, Array]:
        return self.factors, self.complements

    @property
    def valid(self) -> Array:
        return self.mdp.valid & self.is_valid

    @property
    def num_actions(self) -> int:
        return self.mdp.num_actions

    @property
    def rewards(self) -> Array:
        return self.mdp.rewards

    @property
    def available(self) -> Array:
        return self.mdp.available

    @property
    def row_errors(self) -> Array | None:
        return self.mdp.row_errors

    @property
    def relative_error(self) -> Array | float:
        return self.mdp.relative_error + SCALING_ROUNDINGS * roundoff(self.start)

    def reward_range(self) -> tuple[Array, Array]:
        return self.mdp.reward_range()

    def expect(self, value: Array) -> Array:
        return self.factors * self.mdp.expect(value)

    def drift_at(self, state: Array, value: Array) -> Array:
        return self.factors[:, state] * capabilities.drift_at(self.mdp, state, value)

    def restrict(self, action: Array) -> MDP | None:
        if (chain := self.mdp.restrict(action)) is None:
            return None
        factors, complements = (pick(x, action)[None] for x in (self.factors, self.complements))
        return Discounted(chain, factors, complements, self.is_valid)

    def outcomes_of(self, state: Array) -> Outcomes:
        return capabilities.outcomes_of(self.mdp, state)

    def for_solvers(self) -> MDP:
        return dataclasses.replace(self, mdp=capabilities.for_solvers(self.mdp))

    def stored(self) -> MDP:
        refuse_discounts(self, "A file or a list of transitions", "It has no place for them")
        return self

    def split(self, mesh: Any) -> MDP | None:
        split = capabilities.split(self.mdp, mesh)
        return split and dataclasses.replace(self, mdp=split)


def without_discounts(mdp: MDP) -> MDP:
    """The transitions as they are sampled."""
    while isinstance(mdp, Discounted):
        mdp = mdp.mdp
    return mdp


def refuse_discounts(mdp: MDP, what: str, reason: str) -> None:
    """Say that something cannot take discounts, if the model has any."""
    if isinstance(mdp, Discounted):
        raise ValueError(
            f"{what} does not take a model from with_discounts. {reason}, so pass the model "
            "without its discounts"
        )
