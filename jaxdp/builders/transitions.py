"""Models from flat lists of transitions."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdp.builders.layout import Layout
from jaxdp.builders.rows import Given, Wording, by_number, check_rows, table_fields
from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    as_array,
    check_count,
    check_memory,
    check_shape,
    check_size,
    is_traced,
    namespace,
    on_device,
    precision,
)
from jaxdp.models.ragged import RaggedMDP
from jaxdp.models.sparse import LIST_FIELDS, SparseMDP
from jaxdp.models.transitions import Transitions, check_listing
from jaxdp.textbook.model import MDP

_WORDING = Wording("probability values", "reward", "next_state", mask=None)


def from_transitions(
    state: Input,
    action: Input,
    next_state: Input,
    probability: Input,
    reward: Input,
    *,
    done: Input = None,
    terminal: Input = None,
    num_states: int | None = None,
    num_actions: int | None = None,
    start: Input = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model from 1-D arrays with one entry for each transition, in any order.

    A state-action pair with no entry is unavailable. Repeated transitions add up. Memory follows
    the number of transitions, plus one number for each pair.

    Args:
        state: the state left, numbered from 0.
        action: the action taken, numbered from 0.
        next_state: the state entered.
        probability: each pair's probabilities are scaled to sum to 1.
        reward: `-inf` marks the action unavailable.
        done: true where the episode ends after this transition's reward.
        terminal: boolean `[S]`, states worth exactly 0 whatever their entries hold. Any other state
            without entries is then refused. By default the states without entries are terminal.
        num_states: by default the length of `terminal`, or one more than the largest state named.
        num_actions: by default one more than the largest action named.
        start: a distribution `[S]` or one state; by default state 0.
        max_states: larger models are refused.

    >>> jaxdp.from_transitions([0, 0], [0, 0], [0, 1], [0.5, 0.5], [0.0, 1.0])
    SparseMDP(2 states, 1 actions, up to 2 successors, float64)
    """
    entries = Transitions(state, action, next_state, probability, reward, done)
    if terminal is not None and num_states is None:
        terminal = as_array("terminal", terminal)
        check_shape("terminal", terminal, {"[S]": (None,)})
        num_states = len(terminal)
    return build(entries, num_states, num_actions, start, max_states, terminal=terminal)


def build(
    entries: Transitions,
    num_states: int | None,
    num_actions: int | None,
    start: Input,
    max_states: int,
    describe: Callable[..., str] = by_number,
    terminal: Input = None,
) -> MDP:
    """`from_transitions`, with `describe(state, action)` naming a row in messages."""
    checks, dtype = Checks(), precision(entries.probability, entries.reward)
    entries, num_states, num_actions = _check_entries(
        checks, entries, dtype, num_states, num_actions, max_states
    )
    layout = Layout.of(entries.state, entries.action, num_states, num_actions)
    mask = layout.length > 0
    if terminal is None:
        terminal = ~mask.any(-1)
    else:
        terminal = checks.flags("terminal", terminal, "[S]", (num_states,), default=False)
        checks.require(
            mask.any(-1) | terminal,
            lambda s: f"{describe(s)} has no transitions; give it some, or mark it in terminal",
        )
    given = Given(
        entries.probability, entries.reward, terminal, mask, entries.next_state, entries.done
    )
    return from_layout(checks, layout, given, start, _WORDING._replace(describe=describe))


def from_layout(
    checks: Checks,
    layout: Layout,
    given: Given,
    start: Input,
    wording: Wording,
    pay_terminal: bool = False,
) -> MDP:
    """Check flat entries, and store them as lists, with pieces if some rows are long."""
    num_states = len(given.terminal)
    rows = check_rows(
        checks, layout, given, wording, num_states=num_states, pay_terminal=pay_terminal
    )
    start = checks.start(start, num_states, rows.probabilities.dtype)
    fields = table_fields(rows) | {"start": start, "valid": checks.valid}
    pieces = {"piece_state": layout.piece_state, "piece_action": layout.piece_action}
    for name in LIST_FIELDS:
        if (entries := getattr(rows, name)) is not None:
            fields[name], pieces[f"piece_{name}"] = layout.place(entries)
    if not layout.most_pieces:
        return on_device(SparseMDP(**fields))
    return on_device(RaggedMDP(**fields, **pieces, most_pieces=layout.most_pieces))


def check_flat_size(num_states: int, num_actions: int, count: int, dtype: np.dtype) -> None:
    """Refuse `count` flat transitions that would not fit in memory.

    Each pair has at least one place in the lists, and a place is made from an index of 64 bits.
    """
    place = dtype.itemsize + np.dtype(np.int32).itemsize + np.dtype(np.int64).itemsize
    check_memory(
        f"a model of {num_states:,} states, {num_actions:,} actions and {count:,} transitions",
        (num_states * num_actions + count) * place,
    )


def _check_entries(
    checks: Checks,
    entries: Transitions,
    dtype: np.dtype,
    num_states: int | None,
    num_actions: int | None,
    max_states: int,
) -> tuple[Transitions, int, int]:
    """Arrays of one length and the right types, and the model's size."""
    state = as_array("state", entries.state)
    check_shape("state", state, {"[N]": (None,)})
    check_listing(len(state), dtype)

    def column(name: str, dtype: Any = None) -> Input:
        array = as_array(name, getattr(entries, name), dtype)
        check_shape(name, array, {"[N]": state.shape})
        if dtype is None and not jnp.issubdtype(array.dtype, jnp.integer):
            checks.require(
                abs(array - array.round()) == 0,
                lambda i: f"{name} must hold whole numbers, found {array[i]} at entry {i}",
            )
        return array

    def size(name: str, given: int | None, *columns: Input) -> int:
        if given is not None:
            return check_count(name, given)
        if is_traced(columns) or not len(state):
            raise ValueError(f"pass {name}: it cannot be read from traced or empty arrays")
        return max(1, *(int(x.max()) + 1 for x in columns))

    def index(name: str, array: Input, count: int) -> Input:
        exists = (array >= 0) & (array < count)
        checks.require(
            exists, lambda i: f"{name} must be from 0 to {count - 1}, found {array[i]} at entry {i}"
        )
        return namespace(array).where(exists, array, 0).astype(np.int32)

    with np.errstate(invalid="ignore"):
        state, action, next_state = column("state"), column("action"), column("next_state")
    num_states = size("num_states", num_states, state, next_state)
    num_actions = size("num_actions", num_actions, action)
    check_size(num_states, max_states)
    check_pairs(num_states, num_actions, len(state), max_states)
    check_flat_size(num_states, num_actions, len(state), dtype)
    done = entries.done
    checked = Transitions(
        index("state", state, num_states),
        index("action", action, num_actions),
        next_state,
        column("probability", dtype),
        column("reward", dtype),
        None if done is None else checks.flags("done", done, "[N]", state.shape, default=False),
    )
    return checked, num_states, num_actions


def check_pairs(num_states: int, num_actions: int, count: int, max_states: int) -> None:
    """Every pair takes memory, so one stray action number could otherwise fill the machine."""
    if num_states * num_actions > max(10 * max_states, 4 * count):
        raise ValueError(
            f"{num_states:,} states with {num_actions:,} actions are too many pairs for "
            f"{count:,} transitions; number each state's actions from 0, or raise max_states"
        )
