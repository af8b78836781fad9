"""A bound on the expected length of an episode that holds for every policy.

Where there is one, it does at gamma 1 all that `1 / (1 - gamma)` does below: the Bellman operator
is a contraction in a weighted norm, every policy ends, and errors add up over no more steps.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxdp.core.checks import is_traced
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.structure import components, remembered, transitions
from jaxdp.textbook.model import MDP

_HALF = 0.4
"""A computed chance below this is below 1/2, however the probabilities were rounded."""
_MOST_WORK, _SWEEP_WORK = 2**29, 2**14
"""Entries to read before giving up, in about half a second, and the overhead of a sweep in them."""
_CERTAIN, _PATIENCE = 1 - 1e-6, 32
"""If for so many steps the same states can stay with this chance, they probably can forever."""


class Finite(NamedTuple):
    """A model with the same optimal values and policies, in which every policy ends."""

    mdp: SparseMDP
    most_steps: float


def as_finite(mdp: MDP) -> Finite | None:
    """None unless the transitions are concrete, and show that no policy goes on for long.

    An action that stays in its state and pays nothing is worth 0 to a policy that takes it, as an
    end is. It is the usual way to write a terminal state, and becomes an end here. If such an
    action pays something, or its reward is traced, the result is None.
    """
    if not isinstance(mdp, SparseMDP) or not mdp.has_concrete_successors():
        return None
    if is_traced(transitions(mdp)):
        return None
    stays, most_steps = _survey(mdp)
    if most_steps == math.inf:
        return None
    if not stays.any():
        return Finite(mdp, most_steps)
    paid = [table for table in (mdp.rewards, mdp.row_errors) if table is not None]
    if is_traced(paid) or any(np.asarray(table)[stays].any() for table in paid):
        return None
    return Finite(mdp.ended(stays), most_steps)


@remembered
def _survey(mdp: SparseMDP) -> tuple[np.ndarray, float]:
    """The rows `[A, S]` that surely stay in their state, and the bound if those were ends."""
    state, action, successor, chance = mdp.flat_entries()
    assert chance is not None
    stays, is_edge = np.zeros((mdp.num_actions, mdp.num_states), bool), chance != 0
    for flag, entries in ((True, is_edge), (False, is_edge & (state != successor))):
        stays[action[entries], state[entries]] = flag
    if mdp.done is not None:
        stays &= np.asarray(mdp.done) == 0
    if (parts := components(mdp)) is None:
        return stays, math.inf
    inside = is_edge & ~stays[action, state] & (parts.label[state] == parts.label[successor])
    is_alone = (np.bincount(parts.label) == 1)[parts.label[state]]
    entries = state, action, successor, chance.astype(float)
    steps = np.maximum(
        _steps_in_a_state(mdp.num_states, *(x[inside & is_alone] for x in entries)),
        _steps_in_a_component(mdp.num_states, *(x[inside & ~is_alone] for x in entries)),
    )
    # An episode passes through at most one component of each level.
    by_level = np.ones(parts.level.max() + 1)
    np.maximum.at(by_level, parts.level, steps)
    return stays, by_level.sum()


def _steps_in_a_state(
    size: int, state: np.ndarray, action: np.ndarray, _: np.ndarray, chance: np.ndarray
) -> np.ndarray:
    """`[S]`, twice the mean wait where a row stays with some chance, which covers its rounding."""
    rows, row = np.unique(action.astype(np.int64) * size + state, return_inverse=True)
    steps, leaving = np.zeros(size), 1 - np.bincount(row, chance)
    with np.errstate(divide="ignore"):
        np.maximum.at(steps, rows % size, 2 / leaving.clip(min=0))
    return steps


def _steps_in_a_component(
    size: int, state: np.ndarray, action: np.ndarray, successor: np.ndarray, chance: np.ndarray
) -> np.ndarray | float:
    """`[S]`, whose largest entry in each component bounds the stay, from the transitions inside.

    If no policy can stay for n steps with a chance of over 1/2, none can expect to for over 2 n.
    """
    from scipy.sparse import csr_array  # noqa: PLC0415, importing jaxdp does not load SciPy

    if not len(state):
        return 0.0
    cyclic, places = np.unique(np.r_[state, successor], return_inverse=True)
    (here, there), count = places.reshape(2, -1), len(cyclic)
    shape = (int(action.max()) + 1) * count, count
    moves = csr_array((chance, (action.astype(np.int64) * count + here, there)), shape)
    staying, times, certain = np.ones(count), np.zeros(count), math.inf
    for sweep in range(_MOST_WORK // (len(state) + shape[0] + _SWEEP_WORK)):
        if not (is_likely := staying > _HALF).any():
            return np.bincount(cyclic, 2 * times, size)
        if sweep % _PATIENCE == 0:
            before, certain = certain, (staying > _CERTAIN).sum()
            if certain == before > 0:
                break
        times += is_likely
        staying = (moves @ staying).reshape(-1, count).max(0)
    return math.inf
