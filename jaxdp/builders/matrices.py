"""Models from matrices whose rows are transitions, as SciPy stores them. It is never imported."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxdp.builders.arguments import by_row, check_not_empty, check_rewards, pays_terminal
from jaxdp.builders.dead_ends import end_rows, mark
from jaxdp.builders.layout import Layout
from jaxdp.builders.rows import Given, Wording, by_number
from jaxdp.builders.transitions import check_flat_size, check_pairs, from_layout
from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    as_array,
    check_memory,
    check_shape,
    check_size,
    is_traced,
    precision,
)
from jaxdp.textbook.model import MDP


def from_scipy(
    matrices: Sequence[Any],
    rewards: Input,
    *,
    terminal: Input = None,
    pay_terminal: bool | None = None,
    action_mask: Input = None,
    dead_ends: bool = False,
    start: Input = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model from one SciPy sparse `[S, S]` matrix for each action.

    Args:
        matrices: A matrices, in any sparse format.
        rewards: `[S]` (paid in the state left) or `[S, A]`, or a sparse `[S, S]` matrix for each
            action. `-inf` marks an action unavailable.
        terminal: boolean `[S]`, states worth exactly 0 whatever their rows hold.
        pay_terminal: True makes a terminal state take one last step, which pays its reward and is
            done. False leaves it worth 0. Required if `[S]` rewards would be lost, or are traced.
        action_mask: boolean `[S, A]`, true where an action is available. Other rows are ignored.
        dead_ends: as in `dense_mdp`.
        start: a distribution `[S]` or one state; by default state 0.
        max_states: larger models are refused.

    >>> from scipy import sparse
    >>> jaxdp.from_scipy([sparse.eye_array(3), sparse.eye_array(3)], [0.0, 1.0, 2.0])
    SparseMDP(3 states, 2 actions, up to 1 successors, float64)
    """
    if not _are_sparse(matrices):
        raise ValueError("matrices must be a list of SciPy sparse matrices, one for each action")
    size = num_states, num_actions = matrices[0].shape[0], len(matrices)
    check_size(num_states, max_states)
    _check_squares("matrices", matrices, size)
    check_not_empty("matrices", size)
    is_by_transition = _are_sparse(rewards)
    dtype = precision(list(matrices), list(rewards) if is_by_transition else rewards)
    check_flat_size(*size, sum(matrix.nnz for matrix in matrices), dtype)
    checks = Checks()
    terminal = checks.flags("terminal", terminal, "[S]", size[:1], default=False)
    mask = checks.flags("action_mask", action_mask, "[S, A]", size, default=True)
    if is_traced(terminal, mask):
        raise ValueError(
            "terminal and action_mask decide what from_scipy stores, so they cannot be traced"
        )

    parts = [matrix.tocoo() for matrix in matrices]
    state = np.concatenate([part.row for part in parts])
    action = np.repeat(np.arange(num_actions, dtype=np.int32), [len(part.row) for part in parts])
    used = mask & ~terminal[:, None]
    if is_by_transition:
        _check_squares("rewards", rewards, size)
        paid = [_entries_at(matrix, part) for matrix, part in zip(rewards, parts, strict=True)]
        rewards = as_array("rewards", np.concatenate(paid), dtype)[used[state, action]]
        pays = pays_terminal(checks, pay_terminal, rewards[None, None], terminal)
    else:
        rewards = check_rewards(rewards.toarray() if _is_sparse(rewards) else rewards, dtype, size)
        pays = pays_terminal(checks, pay_terminal, rewards, terminal)
        rewards = by_row(rewards, size)
        if not is_traced(rewards):
            used &= rewards != -np.inf
    keep = used[state, action]
    next_state = np.concatenate([part.col for part in parts])[keep]
    probability = as_array("matrices", np.concatenate([part.data for part in parts])[keep], dtype)
    layout = Layout.of(state[keep], action[keep], *size)
    given = Given(probability, rewards, terminal, mask, next_state)
    given, is_dead = end_rows(dead_ends, layout, given)
    return mark(from_layout(checks, layout, given, start, Wording("matrices"), pays), is_dead)


def from_pairs(
    states: Input,
    actions: Input,
    transitions: Any,
    rewards: Input,
    *,
    terminal: Input = None,
    start: Input = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model from its L feasible pairs of state and action, as QuantEcon takes them.

    Args:
        states: `[L]`, each pair's state, in any order. A state with no pair is refused.
        actions: `[L]`, each pair's action, numbered from 0.
        transitions: `[L, S]`, dense or in any of SciPy's sparse formats. Rows are scaled to sum
            to 1.
        rewards: `[L]`. `-inf` marks the action unavailable.
        terminal: boolean `[S]`, states worth exactly 0, which need no pair.
        start: a distribution `[S]` or one state; by default state 0.
        max_states: larger models are refused.

    >>> jaxdp.from_pairs([0, 0, 1], [0, 1, 0], [[0.5, 0.5], [0, 1], [0, 1]], [5, 10, -1])
    SparseMDP(2 states, 2 actions, up to 2 successors, float64)
    """
    dtype = precision(transitions, rewards)
    if not _is_sparse(transitions):
        transitions = as_array("transitions", transitions)
    if len(transitions.shape) != 2:
        raise ValueError(f"transitions must have shape [L, S], found {transitions.shape}")
    check_not_empty("transitions", transitions.shape)
    count, num_states = transitions.shape
    check_size(num_states, max_states)
    stored = transitions.nnz if _is_sparse(transitions) else transitions.size
    check_memory(f"transitions of {stored:,} entries", stored * dtype.itemsize)
    states = _check_numbers("states", states, count)
    actions = _check_numbers("actions", actions, count)
    rewards = as_array("rewards", rewards, dtype)
    check_shape("rewards", rewards, {"[L]": (count,)})
    checks = Checks()
    checks.require(
        states < num_states,
        lambda i: f"states must be from 0 to {num_states - 1}, found {states[i]} at pair {i}",
    )
    pair, next_state, probability = _nonzero(transitions)
    size = num_states, int(actions.max()) + 1
    check_pairs(*size, len(pair), max_states)
    check_flat_size(*size, len(pair), dtype)

    pair_of = np.full(size, -1)
    pair_of[states, actions] = np.arange(count)
    checks.require(
        pair_of[states, actions] == np.arange(count),
        lambda i: f"states and actions name {by_number(states[i], actions[i])} more than once",
    )
    mask = pair_of >= 0
    terminal = checks.flags("terminal", terminal, "[S]", size[:1], default=False)
    checks.require(
        mask.any(-1) | terminal,
        lambda s: (
            f"state {s} has no pair, and so no feasible action. Give it one, or if it is worth "
            "exactly 0, mark it in terminal"
        ),
    )
    layout = Layout.of(states[pair], actions[pair], *size)
    probability = as_array("transitions", probability, dtype)
    given = Given(probability, rewards[pair_of], terminal, mask, next_state)
    return from_layout(checks, layout, given, start, Wording("transitions", mask=None))


def _is_sparse(matrix: Any) -> bool:
    return hasattr(matrix, "tocoo")


def _are_sparse(matrices: Any) -> bool:
    """Whether this is a list of sparse matrices. The MDP toolboxes use arrays of objects."""
    is_list = isinstance(matrices, Sequence) or (
        isinstance(matrices, np.ndarray) and matrices.ndim == 1
    )
    return is_list and len(matrices) > 0 and all(map(_is_sparse, matrices))


def _check_squares(name: str, matrices: Sequence[Any], size: tuple[int, int]) -> None:
    num_states, num_actions = size
    if len(matrices) != num_actions:
        raise ValueError(f"{name} has {len(matrices)} matrices for {num_actions} actions")
    for number, matrix in enumerate(matrices):
        if matrix.shape != (num_states, num_states):
            raise ValueError(
                f"{name} must all be [S, S] = {(num_states,) * 2}, found {matrix.shape} for "
                f"action {number}"
            )


def _entries_at(matrix: Any, places: Any) -> np.ndarray:
    """The entries of a sparse matrix where another, in coordinate form, has its own."""
    if not len(places.row):  # SciPy would answer with a sparse matrix.
        return np.zeros(0, matrix.dtype)
    return np.asarray(matrix.tocsr()[places.row, places.col]).ravel()


def _check_numbers(name: str, numbers: Input, count: int) -> np.ndarray:
    """The states or the actions of the pairs."""
    if is_traced(numbers):
        raise ValueError(f"{name} decide what from_pairs stores, so they cannot be traced")
    array = as_array(name, numbers)
    check_shape(name, array, {"[L]": (count,)})
    Checks().require(
        (array >= 0) & (array < np.iinfo(np.int32).max) & (array == array.round()),
        lambda i: f"{name} must be numbered from 0, found {array[i]} at pair {i}",
    )
    return array.astype(np.int32)


def _nonzero(matrix: Any) -> tuple[np.ndarray, np.ndarray, Input]:
    """The row, column and value of every entry that may not be 0."""
    if _is_sparse(matrix):
        entries = matrix.tocoo()
        return entries.row, entries.col, entries.data
    rows, columns = np.nonzero(np.ones(matrix.shape, bool) if is_traced(matrix) else matrix)
    return rows, columns, matrix[rows, columns]
