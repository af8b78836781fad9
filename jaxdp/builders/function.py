"""A model from a function of state, action and random event."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxdp.builders.sparse import check_lists_size, list_fields
from jaxdp.builders.survey import SMALL_ENTRIES, on_host, survey, table_length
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
from jaxdp.models.base import MDP
from jaxdp.models.function import FunctionMDP
from jaxdp.models.rule import Rule, Space, size_of
from jaxdp.models.sparse import LIST_FIELDS, SparseMDP
from jaxdp.unstable.tracing import Traced, snapshot, trace

TABLE_ENTRIES = 2**25
"""Up to this many transitions are stored by default: 400 MB in float64."""

Step = Callable[[Any, Any, Array, Array], tuple[Input, ...]]


def function_mdp(
    step: Step,
    params: Any = None,
    *,
    states: int | Sequence[int],
    num_actions: int,
    num_events: int,
    feasible: Callable[[Any, Array, Array], Input] | None = None,
    terminal: Callable[[Any, Array], Input] | None = None,
    start: Input = None,
    tabulate: bool | None = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model from a JAX function, the way inventory and queueing problems are written.

    The functions are traced afresh by each call. The model keeps what they computed then, and a
    copy of the arrays that they read.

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
        start: a distribution `[S]` or one state's number; by default state 0.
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
    num_actions = check_count("num_actions", num_actions)
    num_events = check_count("num_events", num_events)
    check_function_size(size_of(space), num_actions, num_events, max_states)
    rule = _rule(step, feasible, terminal, params, space, num_actions, num_events)
    chance, _, reward, *_ = rule.step.program.outputs
    dtype = precision(params, otherwise=precision(chance, reward))
    checks = Checks()
    return from_rule(checks, rule, params, checks.start(start, rule.num_states, dtype), tabulate)


def from_rule(checks: Checks, rule: Rule, params: Any, start: Input, tabulate: bool | None) -> MDP:
    """Check every transition of traced functions, and store them if `tabulate` says so."""
    dtype = start.dtype
    if tabulate is None:
        tabulate = rule.num_transitions <= TABLE_ENTRIES
    is_small = rule.num_transitions <= SMALL_ENTRIES
    if is_small and not is_traced(rule, params):
        fields = list_fields(on_host(rule, params, dtype, 0, rule.num_states))
    else:
        length = table_length(rule, params, dtype) if tabulate else 0
        check_lists_size((rule.num_states, rule.num_actions, length), dtype)
        fields = survey(checks, rule, params, dtype, length)
    lists = {name: fields.pop(name, None) for name in LIST_FIELDS}
    table = on_device(fields | {"start": start, "valid": checks.valid})

    def untabulated() -> MDP:
        return FunctionMDP(**table, params=on_device(snapshot(params)), actions=None, rule=rule)

    if not tabulate:
        return untabulated()
    # Payoffs would double a large table, and undo its shortening, so it computes them on demand.
    source = untabulated() if rule.pays_by_event and not is_small else None
    return SparseMDP(**table, **on_device(lists), source=source)


def check_space(name: str, space: Any) -> Space:
    """Require a count or a shape."""
    if is_traced(space):
        check_count(name, space)
    sizes = tuple(check_count(name, size) for size in np.ravel(space).tolist())
    return sizes if np.ndim(space) else sizes[0]


def check_function_size(
    num_states: int, num_actions: int, num_events: int, max_states: int = MAX_STATES
) -> None:
    """Refuse a model that would not fit in memory even without its table."""
    check_size(num_states, max_states)
    # There are the expected rewards and a table of action values. A block is at least one
    # state, with a probability, a successor and a reward for each transition, raw and checked.
    numbers = 2 * num_states * num_actions + 2 * 3 * num_actions * num_events
    check_memory(
        f"a model of {num_states:,} states, {num_actions:,} actions and {num_events:,} events",
        numbers * precision().itemsize,
    )


def _rule(
    step: Step,
    feasible: Callable[..., Input] | None,
    terminal: Callable[..., Input] | None,
    params: Any,
    states: Space,
    num_actions: int,
    num_events: int,
) -> Rule:
    """Trace the user's functions for one transition, and check the shapes of their results."""
    state, index = (jax.ShapeDtypeStruct(shape, np.int32) for shape in (np.shape(states), ()))

    traced = trace(step, params, state, index, index)
    check_results(traced.program.outputs, state.shape)
    tests = trace_test(feasible, params, state, index), trace_test(terminal, params, state)
    return Rule(traced, *tests, states, num_actions, num_events)


def trace_test(function: Callable[..., Input] | None, *args: Any) -> Traced | None:
    """Trace `feasible` or `terminal`, if it is given."""
    traced = None if function is None else trace(function, *args)
    if traced is not None and getattr(traced.program.outputs, "shape", None) != ():
        raise ValueError("terminal and feasible must each return one boolean")
    return traced


def check_results(results: Any, state_shape: tuple[int, ...] | None, name: str = "step") -> None:
    """Check what a step returns. With no `state_shape`, the next state is left to the caller."""
    wanted = f"{name} must return (probability, next_state, reward)"
    if not isinstance(results, Sequence) or len(results) not in (3, 4):
        raise ValueError(f"{wanted}, and optionally done")
    found = tuple(map(shape_of, results))
    shapes = ((), found[1] if state_shape is None else state_shape, (), ())[: len(results)]
    if found != shapes:
        raise ValueError(f"{wanted} of shapes {shapes}, found {found}")


def shape_of(result: Any) -> tuple[int, ...] | None:
    """The shape of an array, or of a list of arrays stacked. None for anything else."""
    if not isinstance(result, Sequence):
        return getattr(result, "shape", None)
    shapes = set(map(shape_of, result))
    inner = shapes.pop() if len(shapes) == 1 else None
    return None if inner is None else (len(result), *inner)
