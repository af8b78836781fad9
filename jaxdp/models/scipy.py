"""Models from SciPy sparse matrices. SciPy itself is never imported."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    as_array,
    check_shape,
    check_size,
    is_traced,
    precision,
)
from jaxdp.models.base import MDP
from jaxdp.models.rows import bad_sum, check_available, spread_rewards
from jaxdp.models.transitions import Transitions, build, by_number


def from_scipy(
    matrices: Sequence[Any],
    rewards: Input,
    *,
    terminal: Input = None,
    action_mask: Input = None,
    start: Input = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model from one SciPy sparse `[S, S]` matrix for each action.

    Args:
        matrices: A matrices, in any sparse format.
        rewards: `[S]` (paid in the state left) or `[S, A]`. `-inf` marks an action unavailable.
        terminal: boolean `[S]`, states worth exactly 0 whatever their rows hold.
        action_mask: boolean `[S, A]`, true where an action is available. Other rows are ignored.
        start: a distribution `[S]` or one state; by default state 0.
        max_states: larger models are refused.

    >>> from scipy import sparse
    >>> jaxdp.from_scipy([sparse.eye_array(3), sparse.eye_array(3)], [0.0, 1.0, 2.0])
    SparseMDP(3 states, 2 actions, up to 1 successors, float64)
    """
    if (
        hasattr(matrices, "tocoo")
        or not len(matrices)
        or not all(hasattr(m, "tocoo") for m in matrices)
    ):
        raise ValueError("matrices must be a list of SciPy sparse matrices, one for each action")
    size = num_states, num_actions = matrices[0].shape[0], len(matrices)
    check_size(num_states, max_states)
    for number, matrix in enumerate(matrices):
        if matrix.shape != (num_states, num_states):
            raise ValueError(
                f"matrices must all be [S, S] = {(num_states,) * 2}, found {matrix.shape} for "
                f"action {number}"
            )
    parts = [matrix.tocoo() for matrix in matrices]
    dtype = precision([part.data for part in parts], rewards)
    rewards = as_array("rewards", rewards, dtype)
    check_shape("rewards", rewards, {"[]": (), "[S]": size[:1], "[S, A]": size})
    checks = Checks()
    terminal = checks.flags("terminal", terminal, "[S]", size[:1], default=False)
    mask = checks.flags("action_mask", action_mask, "[S, A]", size, default=True)
    if is_traced(terminal, mask):
        raise ValueError(
            "terminal and action_mask decide what from_scipy stores, so they cannot be traced"
        )
    rewards = spread_rewards(rewards, size)[..., 0]
    used = mask & ~terminal[:, None]
    if not is_traced(rewards):
        used &= rewards != -np.inf
    check_available(checks, used, terminal)

    state = np.concatenate([part.row for part in parts])
    action = np.repeat(np.arange(num_actions, dtype=np.int32), [len(part.row) for part in parts])
    is_listed = np.zeros(size, bool)
    is_listed[state, action] = True
    checks.require(is_listed | ~used, lambda s, a: bad_sum("matrices", by_number(s, a), 0))
    keep = used[state, action]
    state, action = state[keep], action[keep]
    next_state = np.concatenate([part.col for part in parts])[keep]
    probability = np.concatenate([part.data for part in parts])[keep].astype(dtype)
    entries = Transitions(state, action, next_state, probability, rewards[state, action])
    return build(entries, *size, start, max_states, names=("matrices", "rewards"))
