"""A model from a full transition array."""

import numpy as np

from jaxdp.builders.arguments import (
    by_row,
    check_not_empty,
    check_rewards,
    check_switch,
    pays_terminal,
)
from jaxdp.builders.dead_ends import end_rows, mark
from jaxdp.builders.rows import Given, Padded, Wording, check_rows, table_fields
from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    as_array,
    check_memory,
    check_shape,
    check_size,
    is_traced,
    on_device,
    precision,
)
from jaxdp.models.dense import DenseMDP
from jaxdp.textbook.model import MDP

_WORDING = Wording(
    "transitions", if_short=". If what a row lacks is its chance of ending, pass may_end=True"
)


def dense_mdp(
    transitions: Input,
    rewards: Input,
    *,
    terminal: Input = None,
    pay_terminal: bool | None = None,
    action_mask: Input = None,
    may_end: bool = False,
    dead_ends: bool = False,
    start: Input = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model from a full transition array.

    Args:
        transitions: `[S, A, S]`, the probability of each next state. Rows are scaled to sum to 1.
        rewards: `[S]` (paid in the state left), `[S, A]` or `[S, A, S]`. `-inf` marks an action
            unavailable.
        terminal: boolean `[S]`, states worth exactly 0 whatever their rows hold.
        pay_terminal: True makes a terminal state take one last step, which pays its reward and is
            done. False leaves it worth 0. Required if `[S]` rewards would be lost, or are traced.
        action_mask: boolean `[S, A]`, true where an action is available. Other rows are ignored.
        may_end: whether what a row lacks of 1 is its chance of ending, as in what `to_dense`
            returns. With rewards `[S, A, S]`, ending pays nothing.
        dead_ends: whether a state may have no available action. It is worth `-inf` wherever a
            decision must be taken there, and so is a state that cannot avoid one. A policy means
            nothing in those states. `average_reward`, `save`, `solver_report`, `robust_mdp` and
            `risk_sensitive_mdp` refuse the result.
        start: a distribution `[S]` or one state; by default state 0.
        max_states: larger models are refused.

    >>> jaxdp.dense_mdp([[[0.5, 0.5]], [[0.0, 1.0]]], [1.0, 0.0])
    DenseMDP(2 states, 1 actions, up to 2 successors, float64)
    """
    dtype = precision(transitions, rewards)
    transitions = as_array("transitions", transitions)
    if transitions.ndim == 2 and len(transitions) == transitions.shape[1]:
        raise ValueError(
            f"transitions must be [S, A, S], but shape {transitions.shape} has no axis of actions. "
            "For a Markov chain, which has one action, pass transitions[:, None]"
        )
    check_shape("transitions", transitions, {"[S, A, S]": (None, None, None)})
    shape = num_states, num_actions, columns = transitions.shape
    if num_states != columns and num_actions == columns:
        raise ValueError(
            f"transitions must be [S, A, S], but shape {shape} looks like [A, S, S]: "
            "transpose it with np.transpose(transitions, (1, 0, 2))"
        )
    check_size(num_states, max_states)
    check_shape("transitions", transitions, {"[S, A, S]": (num_states, num_actions, num_states)})
    check_not_empty("transitions", shape)
    check_dense_size(num_states, num_actions, dtype)
    rewards = check_rewards(rewards, dtype, shape, "[S, A, S]")

    checks = Checks()
    terminal = checks.flags("terminal", terminal, "[S]", shape[:1], default=False)
    mask = checks.flags("action_mask", action_mask, "[S, A]", shape[:2], default=True)
    start = checks.start(start, num_states, dtype)
    given = Given(
        as_array("transitions", transitions, dtype), by_row(rewards, shape), terminal, mask
    )
    given, is_dead = end_rows(dead_ends, Padded(num_states), given)
    rows = check_rows(
        checks,
        Padded(num_states),
        given,
        _WORDING,
        num_states=num_states,
        pay_terminal=pays_terminal(checks, pay_terminal, rewards, terminal),
        may_end=check_switch("may_end", may_end),
        keep_barred=is_traced(rewards),
    )
    mdp = DenseMDP(
        **table_fields(rows),
        start=start,
        valid=checks.valid,
        most_nonzero=rows.nonzero.max(),
        matrix=rows.probabilities.reshape(-1, num_states),
        payoffs=rows.payoffs,
    )
    return mark(on_device(mdp), is_dead)


def check_dense_size(num_states: int, num_actions: int, dtype: np.dtype) -> None:
    """Refuse a dense model that would not fit in memory beside the array it is made from."""
    check_memory(
        f"a dense model of {num_states:,} states and {num_actions:,} actions",
        2 * num_states**2 * num_actions * dtype.itemsize,
    )
