"""A model with names for its states and actions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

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
