"""A model with other rewards."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.pytrees import model
from jaxdp.core.reductions import pick
from jaxdp.models import capabilities
from jaxdp.models.base import SameTransitions
from jaxdp.models.dense import DenseMDP
from jaxdp.models.discounted import Discounted
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.transitions import Entries
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import ActionRule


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
        return dataclasses.replace(capabilities.for_solvers(mdp), **fields)
    return Rewarded(capabilities.for_solvers(mdp), **fields)


def with_bonus(mdp: MDP, rule: ActionRule, policy: Array) -> MDP:
    """The model whose rewards include what a rule pays for this policy, such as its entropy."""
    if rule.policy_ndim == 1 or policy.ndim == 1:
        return mdp
    bonus = jnp.asarray(rule.bonus(policy, mdp.terminal))[None]
    # The sum rounds by a share of the bonus even where the two cancel.
    error = mdp.reward_errors + jnp.where(bonus > 0, rule.rounding(mdp.num_actions), 0)
    return rewarded(mdp, mdp.rewards + bonus, lax.stop_gradient(error), mdp.valid)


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
        return capabilities.drift_at(self.mdp, state, value)

    def entries(self) -> Entries | None:
        return capabilities.entries(self.mdp)

    def restrict(self, action: Array) -> MDP | None:
        if (chain := self.mdp.restrict(action)) is None:
            return None
        tables = {"rewards": self.rewards, "row_errors": self.row_errors}
        taken = jax.tree.map(lambda table: pick(table, action)[None], tables)
        return dataclasses.replace(self, mdp=chain, **taken)
