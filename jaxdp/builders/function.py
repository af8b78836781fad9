"""A model from a function of state, action and random event."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.builders.dead_ends import end_functions, mark_ended
from jaxdp.builders.rows import Given, Padded, Wording, check_rows
from jaxdp.builders.sparse import check_lists_size, list_fields
from jaxdp.builders.steps import (
    SMALL_ENTRIES,
    Names,
    as_given,
    check_on_host,
    check_space,
    require_passed,
    trace_numbered,
)
from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    check_count,
    check_memory,
    check_size,
    is_traced,
    on_device,
    precision,
)
from jaxdp.models.function import FunctionMDP
from jaxdp.models.sparse import LIST_FIELDS, SparseMDP
from jaxdp.models.step import Choices, NumberedStep, Step
from jaxdp.textbook.model import MDP
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.tracing import snapshot

TABLE_ENTRIES = 2**25
"""Up to this many transitions are stored by default: 400 MB in float64."""
SHORTEN_ENTRIES = 2**20
"""A table with fewer transitions is not worth the pass that finds how short it could be."""

StepFunction = Callable[[Any, Any, Array, Array], tuple[Input, ...]]


def function_mdp(
    step: StepFunction,
    params: Any = None,
    *,
    states: int | Sequence[int],
    num_actions: int,
    num_events: int,
    feasible: Callable[[Any, Array, Array], Input] | None = None,
    terminal: Callable[[Any, Array], Input] | None = None,
    dead_ends: bool = False,
    start: Input = None,
    tabulate: bool | None = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model from a JAX function, the way inventory and queueing problems are written.

    The functions are traced afresh by each call. The model keeps what they computed then, and a
    copy of the arrays that they read. States, actions and events are JAX's default integers.

    Args:
        step: `step(params, state, action, event) -> (probability, next_state, reward)` for one
            transition. A fourth result, `done`, ends the episode after the reward. The next state
            is ignored where the transition is done or has probability 0.
        params: a pytree of numbers. Put here whatever is swept or differentiated.
        states: a count, or a shape: then a state is an integer vector, numbered in C order.
        num_actions: actions run from 0.
        num_events: events run from 0.
        feasible: `feasible(params, state, action)`, whether an action is available.
        terminal: `terminal(params, state)`, whether a state is worth exactly 0.
        dead_ends: as in `dense_mdp`.
        start: a distribution, one state's number or its coordinates; by default state 0.
        tabulate: whether to store all transitions, which is faster. By default they are stored if
            there are at most 2^25. Otherwise each sweep computes them again, a block at a time.
        max_states: larger models are refused.

    >>> def walk(heads, state, action, event):
    ...     chance = jnp.where(event == 1, heads, 1 - heads)
    ...     return chance, jnp.clip(state + 2 * event - 1, 0, 9), state == 9
    >>> jaxdp.function_mdp(walk, 0.6, states=10, num_actions=1, num_events=2)
    SparseMDP(10 states, 1 actions, up to 2 successors, float64)
    """
    space = check_space("states", states)
    sizes = check_count("num_actions", num_actions), check_count("num_events", num_events)
    check_function_size(space.count, *sizes, max_states)
    functions = end_functions(dead_ends, (step, feasible, terminal), sizes)
    traced = trace_numbered(functions, params, sizes, space, space)
    checks = Checks()
    start = checks.start(start, space.extent, precision_of(traced, params))
    mdp = from_step(checks, traced, params, start, Names(), tabulate)
    return mark_ended(mdp, terminal, params, space) if dead_ends else mdp


def precision_of(step: Step, params: Any) -> np.dtype:
    """The float type of a step's model: that of `params`, or else that of the step's results."""
    probability, _, reward, *_ = step.function.program.outputs
    return precision(params, otherwise=precision(probability, reward))


def check_function_size(
    num_states: int, num_actions: int, num_events: int, max_states: int = MAX_STATES
) -> None:
    """Refuse a model that would not fit in memory even without its table."""
    check_size(num_states, max_states)
    # A solver holds two tables [S, A]: the expected rewards and the action values. It also holds
    # at least one state's probabilities, successors and rewards, both before and after the checks.
    numbers = 2 * num_states * num_actions + 2 * 3 * num_actions * num_events
    check_memory(
        f"a model of {num_states:,} states, {num_actions:,} actions and {num_events:,} events",
        numbers * precision().itemsize,
    )


def from_step(
    checks: Checks,
    step: NumberedStep,
    params: Any,
    start: Input,
    names: Names,
    tabulate: bool | None = None,
) -> MDP:
    """Check every transition of a traced step, and store them if `tabulate` says so."""
    dtype = start.dtype
    if tabulate is None:
        tabulate = step.num_transitions <= TABLE_ENTRIES
    is_small = step.num_transitions <= SMALL_ENTRIES
    if is_small and not is_traced(step, params):
        fields = list_fields(check_on_host(step, params, dtype, names, range(step.num_states)))
    else:
        length = _table_length(step, params, dtype) if tabulate else 0
        check_lists_size((step.num_states, step.num_actions, length), dtype)
        fields, passed = _check_in_blocks(step, params, dtype=dtype, length=length)
        require_passed(checks, passed, step, params, dtype, names)
    lists = {name: fields.pop(name, None) for name in LIST_FIELDS}
    table = on_device(fields | {"start": start, "valid": checks.valid})

    def untabulated() -> MDP:
        return FunctionMDP(**table, params=on_device(snapshot(params)), actions=None, step=step)

    if not tabulate:
        return untabulated()
    # Only sampling and saving need each transition's own reward. Storing those would double a large
    # table and keep its entries from being merged, so the function computes them when asked.
    source = untabulated() if step.pays_by_event and not is_small else None
    return SparseMDP(**table, **on_device(lists), source=source)


def _block(step: NumberedStep, params: Any, numbers: Array, dtype: np.dtype) -> Given:
    """The transitions of these states, in a form that is safe to differentiate."""
    terminal, feasible = step.choices(params, step.states.state(numbers[:, None]), step.actions)
    used = feasible & ~terminal if step.has_choices else None
    results = step.rows(params, numbers, step.actions, used)
    return as_given(results, Choices(terminal[:, 0], feasible), dtype, step.pays_by_event)


@compiled
def _check_in_blocks(
    step: NumberedStep, params: Any, *, dtype: np.dtype, length: int
) -> tuple[dict[str, Any], Array]:
    """The model's fields, with lists of this `length`, and whether each state's block is valid."""

    def compute(numbers: Array) -> tuple[dict[str, Any], Array]:
        checks, given = Checks(), _block(step, params, numbers, dtype)
        grouping = Padded(step.num_events)
        rows = check_rows(checks, grouping, given, Wording(), num_states=step.targets.count)
        if length == 0 or step.num_transitions > SMALL_ENTRIES:
            rows = rows._replace(payoffs=None, done_probabilities=None)
        fields = list_fields(rows)
        lists = _shorten(fields["successors"], fields["probabilities"], fields["done"], length)
        fields["successors"], fields["probabilities"] = lists
        fields["reward_error"] = jnp.broadcast_to(fields["reward_error"], numbers.shape)
        return fields, jnp.broadcast_to(checks.valid, numbers.shape)

    fields, passed = step.in_blocks(compute, step.num_actions)
    return fields | {"reward_error": fields["reward_error"].max()}, passed


def _table_length(step: NumberedStep, params: Any, dtype: np.dtype) -> int:
    """How many successors to store for each state and action.

    An unbounded draw, such as a demand, is usually cut off far into its tail. All the last events
    then lead to one state, such as the empty shelf, and can share one entry.
    """
    if step.num_transitions < SHORTEN_ENTRIES or is_traced(step, params):
        return step.num_events

    def length(stride: int) -> int:
        needed = _needed_length(step, params, dtype=dtype, stride=stride)
        return step.num_events if is_traced(needed) else int(needed)

    try:
        check_lists_size((step.num_states, step.num_actions, step.num_events), dtype)
    except ValueError:
        # A pass over so many transitions is slow, and a sample of the states may already show that
        # not even the shortened table fits.
        stride = min(step.num_states, step.num_transitions // SHORTEN_ENTRIES)
        check_lists_size((step.num_states, step.num_actions, length(stride)), dtype)
    return length(1)


@compiled
def _needed_length(step: NumberedStep, params: Any, *, dtype: np.dtype, stride: int) -> Array:
    """How many entries every `stride`-th state needs, if the last events share one."""

    def compute(numbers: Array) -> Array:
        successors = _block(step, params, stride * numbers, dtype).next_states
        counts = jnp.arange(1, step.num_events + 1, dtype=jnp.int32)[None, None]
        return jnp.where(successors != successors[..., -1:], counts, 0).max((1, 2))

    return 1 + step.in_blocks(compute, step.num_actions, count=step.num_states // stride).max()


def _shorten(
    successors: Array, probabilities: Array, ending: Array | None, length: int
) -> tuple[Any, Any]:
    """Keep `length` entries, the last of which stands for all the events from there on."""
    if length == 0:
        return None, None
    if length == len(successors):
        return successors, probabilities
    head, tail = jnp.split(probabilities, [length - 1])
    merged = jnp.concatenate([head, tail.sum(0, keepdims=True)])
    # That long sum may round more than the error bound allows a short row, so scale the row again.
    mass = merged.sum(0, keepdims=True) + (0 if ending is None else ending[None])
    return successors[:length], merged / jnp.where(mass > 0, mass, 1)
