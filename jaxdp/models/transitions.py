"""Models from flat lists of transitions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    as_array,
    check_count,
    check_shape,
    check_size,
    is_traced,
    namespace,
    on_device,
    precision,
    sum_tolerance,
)
from jaxdp.models.base import MDP
from jaxdp.models.ragged import Layout, RaggedMDP
from jaxdp.models.rows import bad_sum, mark_unavailable, mean_reward
from jaxdp.models.sparse import SparseMDP


class Transitions(NamedTuple):
    """One entry for each transition."""

    state: Input
    action: Input
    next_state: Input
    probability: Input
    reward: Input
    done: Input = None


def by_number(state: int, action: int | None = None) -> str:
    """Name a state, or a row, in a message."""
    return f"state {state}" + ("" if action is None else f", action {action}")


def from_transitions(
    state: Input,
    action: Input,
    next_state: Input,
    probability: Input,
    reward: Input,
    *,
    done: Input = None,
    num_states: int | None = None,
    num_actions: int | None = None,
    start: Input = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model from 1-D arrays with one entry for each transition, in any order.

    A state-action pair with no entry is unavailable, and a state with none is terminal. Repeated
    transitions add up. Memory follows the number of transitions, plus one number for each pair.

    Args:
        state: the state left, numbered from 0.
        action: the action taken, numbered from 0.
        next_state: the state entered.
        probability: each pair's probabilities are scaled to sum to 1.
        reward: `-inf` marks the action unavailable.
        done: true where the episode ends after this transition's reward.
        num_states: by default one more than the largest state named.
        num_actions: by default one more than the largest action named.
        start: a distribution `[S]` or one state; by default state 0.
        max_states: larger models are refused.

    >>> jaxdp.from_transitions([0, 0], [0, 0], [0, 1], [0.5, 0.5], [0.0, 1.0])
    SparseMDP(2 states, 1 actions, up to 2 successors, float64)
    """
    entries = Transitions(state, action, next_state, probability, reward, done)
    return build(entries, num_states, num_actions, start, max_states)


def build(
    entries: Transitions,
    num_states: int | None,
    num_actions: int | None,
    start: Input,
    max_states: int,
    describe: Callable[..., str] = by_number,
    names: tuple[str, str] = ("probability values", "reward"),
) -> MDP:
    """`from_transitions`, with `describe(state, action)` naming a row in messages.

    `names` are what the caller calls the probabilities and the rewards.
    """
    checks, dtype = Checks(), precision(entries.probability, entries.reward)
    entries, num_states, num_actions = _check_entries(
        checks, entries, dtype, num_states, num_actions, max_states
    )
    state, action, next_state, probability, reward, done = entries
    layout = Layout.of(state, action, num_states, num_actions)
    xp = namespace(*entries)

    def at(i: int) -> str:
        return describe(state[i], action[i])

    def count(flags: Input) -> Input:
        return layout.row_sums(flags.astype(np.int32))

    def of_row(table: Input) -> Input:
        return namespace(table, state, action).asarray(table)[action, state]

    listed = count(np.ones(len(state), bool))
    terminal = ~(listed > 0).any(0)
    available = (listed > 0) & (count((reward == -np.inf) & (probability > 0)) == 0)
    checks.require(
        available.any(0) | terminal,
        lambda s: f"{describe(s)} has no available action: a reward of -inf rules out all of them",
    )
    used = of_row(available)
    checks.require(
        (reward < np.inf) | ~used,
        lambda i: f"{names[1]} must be finite or -inf, found {reward[i]} at {at(i)}",
    )
    checks.require(
        ((probability >= 0) & (probability < np.inf)) | ~used,
        lambda i: f"{names[0]} must be finite and not negative, found {probability[i]} at {at(i)}",
    )
    probability = namespace(used, probability).where(used, probability, 0)
    mass = layout.row_sums(probability)
    checks.require(
        ((abs(mass - 1) <= sum_tolerance(listed)) | ~available).T,
        lambda s, a: bad_sum(names[0], describe(s, a), mass[a, s], hint=False),
    )
    probability = probability / of_row(xp.where(mass > 0, mass, 1))
    terms = probability * xp.where(used & xp.isfinite(reward), reward, 0)
    mean, size = layout.row_sums(terms), layout.row_sums(abs(terms))
    mean, error = mean_reward(mean, size, layout.row_length)

    onward = probability if done is None else xp.where(done, 0, probability)
    exists = (next_state >= 0) & (next_state < num_states)
    checks.require(
        exists | (onward == 0),
        lambda i: (
            f"next_state must be from 0 to {num_states - 1}, found {next_state[i]} at {at(i)}"
        ),
    )
    successors, piece_successors = layout.place(xp.where(exists, next_state, 0).astype(np.int32))
    probabilities, piece_probabilities = layout.place(onward)
    fields = {
        "start": checks.start(start, num_states, dtype),
        "terminal": terminal,
        "rewards": mark_unavailable(mean.T, available.T).T,
        "reward_error": error,
        "done": None if done is None else layout.row_sums(xp.where(done, probability, 0)),
        "successors": successors,
        "probabilities": probabilities,
        "valid": checks.valid,
    }
    if not layout.most_pieces:
        return on_device(SparseMDP(**fields))
    return on_device(
        RaggedMDP(
            **fields,
            piece_successors=piece_successors,
            piece_probabilities=piece_probabilities,
            piece_state=layout.piece_state,
            piece_action=layout.piece_action,
            most_pieces=layout.most_pieces,
        )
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
    # Every pair takes memory, so one stray action number could otherwise fill the machine.
    if num_states * num_actions > max(10 * max_states, 4 * len(state)):
        raise ValueError(
            f"{num_states:,} states with {num_actions:,} actions are too many pairs for "
            f"{len(state):,} transitions; number each state's actions from 0, or raise max_states"
        )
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
