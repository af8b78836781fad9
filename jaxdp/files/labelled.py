"""A model as files hold it: names for its states and actions, and a flat list of transitions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdp.models import capabilities
from jaxdp.models.transitions import Transitions
from jaxdp.textbook.model import MDP


@dataclasses.dataclass(frozen=True)
class Labelled:
    """What `load` returns. State i of `mdp` is `states[i]`, and action j is `actions[j]`."""

    mdp: MDP
    states: Sequence[Any] = dataclasses.field(repr=False)
    actions: Sequence[Any] = dataclasses.field(repr=False)

    @classmethod
    def by_number(cls, mdp: MDP) -> "Labelled":
        """Label states and actions with their own numbers."""
        return cls(mdp, range(mdp.num_states), range(mdp.num_actions))


def kind_of(cls: type) -> str | None:
    """The name under which a class saves its fields. A subclass does not inherit it."""
    return vars(cls).get("saved_as") if cls.__module__.startswith("jaxdp.") else None


def transitions_of(mdp: MDP) -> Transitions:
    """Every transition. A kind of model from outside is refused if they do not describe it."""
    mdp = capabilities.stored(mdp)
    entries = capabilities.listed(mdp)
    if kind_of(type(mdp)) is None and not _adds_up(entries, mdp):
        raise ValueError(
            f"a {type(mdp).__name__} cannot be saved: the transitions that its successors_of and "
            "outcomes_of give do not add up to its expect and rewards"
        )
    return entries


def _adds_up(entries: Transitions, mdp: MDP) -> bool:
    """Whether the list gives the model's rewards, and its expectations of a random vector."""
    probe = np.random.default_rng(0).uniform(1, 2, mdp.num_states).astype(mdp.dtype)
    row = entries.action.astype(np.int64) * mdp.num_states + entries.state
    onward = np.where(entries.done, 0, probe[entries.next_state])
    *tables, rounding = jax.device_get(_tables(mdp, probe))
    is_used = (tables[1] > -np.inf) & ~np.asarray(mdp.terminal)[None]
    for terms, table in zip((onward, entries.reward), tables, strict=True):
        mean, size = (
            np.bincount(row, entries.probability * x, table.size).reshape(table.shape)
            for x in (terms, abs(terms))
        )
        if not (abs(mean - table) <= 2 * rounding * size)[is_used].all():  # Both sides round.
            return False
    return True


@jax.jit
def _tables(mdp: MDP, probe: Array) -> tuple[Array, Array, Array | float]:
    return mdp.expect(probe), mdp.rewards, mdp.relative_error
