"""One pass over every transition of a user's function, to check it and perhaps to store it.

A small concrete model is only evaluated by XLA, and checked by NumPy, which compiles nothing. Any
other is checked in the same program, a block of states at a time.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.builders.rows import Given, Padded, Rows, Wording, check_rows
from jaxdp.builders.sparse import check_lists_size, list_fields
from jaxdp.core.checks import Checks, Input, is_traced, namespace
from jaxdp.models.rule import BLOCK_ENTRIES, Results, Rule, size_of

SMALL_ENTRIES = 2**18
"""NumPy checks this many transitions in 20 ms. Compiling the checks takes 20 times as long."""
SHORTEN_ENTRIES = 2**20
"""A table with fewer transitions is not worth the pass that finds how short it could be."""
_LONG_PASS = 2**28
"""A pass over this many transitions takes about a second."""


def describe(rule: Rule, number: int) -> str:
    """Name a state in a message, with its coordinates if it has any."""
    name = f"{'state' if rule.stage is None else rule.stage.source} {number}"
    if isinstance(rule.states, int):
        return name
    return f"{name} = {np.array(np.unravel_index(number, rule.states))}"


def _name(rule: Rule) -> str:
    return "step" if rule.stage is None else rule.stage.name


def _given(rule: Rule, dtype: np.dtype, results: Results, terminal: Input, mask: Input) -> Given:
    """The validator's input, from what the user's functions returned."""
    chances, successors, rewards, done = results
    xp = namespace(chances, rewards)
    if rule.pays_by_event:
        # An impossible event may well compute nonsense, such as the logarithm of a negative stock.
        rewards = xp.where((chances == 0) & ~xp.isfinite(rewards), 0, rewards)
    else:
        rewards = rewards[..., 0]
    return Given(chances.astype(dtype), rewards.astype(dtype), terminal, mask, successors, done)


@jax.jit
def _evaluate(rule: Rule, params: Any, states: Array, actions: Array, events: Array) -> Any:
    """The user's functions on every combination, with nothing else to compile."""

    def over(function: Any, *axes: Array) -> Any:
        if function is None:
            return None
        function = functools.partial(function, params)
        for mapped in reversed(range(len(axes))):
            function = jax.vmap(function, [0 if i == mapped else None for i in range(len(axes))])
        return function(*axes)

    def step(*args: Any) -> Results:
        return Results.of(rule.step(*args))

    tests = over(rule.terminal, states), over(rule.feasible, states, actions)
    return over(step, states, actions, events), *tests


@np.errstate(invalid="ignore", over="ignore")  # Pairs that are not used may compute anything.
def on_host(rule: Rule, params: Any, dtype: np.dtype, begin: int, end: int) -> Rows:
    """The checked rows of a run of states of a concrete model. Raises their first fault."""
    states = np.arange(begin, end, dtype=np.int32)
    if not isinstance(rule.states, int):
        states = np.stack(np.unravel_index(states, rule.states), -1).astype(np.int32)
    actions, events = (np.arange(n, dtype=np.int32) for n in (rule.num_actions, rule.num_events))
    with jax.core.eval_context():  # Now, even under the caller's jit.
        raw = jax.device_get(_evaluate(rule, params, states, actions, events))
    results, terminal, mask = raw
    next_states = results.next_state
    terminal = np.zeros(len(states), bool) if terminal is None else terminal.astype(bool)
    mask = np.ones(results.reward.shape[:2], bool) if mask is None else mask.astype(bool)
    successors = rule.number(next_states)
    given = _given(
        rule, dtype, results._replace(next_state=np.maximum(successors, 0)), terminal, mask
    )
    name, wording = _name(rule), Wording(mask="feasible").from_state(begin)
    if rule.stage is not None:
        wording = Wording(mask=None, describe=lambda s, *_: describe(rule, begin + s))
    try:
        rows = check_rows(
            Checks(), Padded(len(events)), given, wording, num_states=size_of(rule.targets)
        )
    except ValueError as error:
        raise ValueError(f"{name} is invalid: {error}") from None

    def fault(s: int, a: int, e: int) -> str:
        where = describe(rule, begin + s) + (f", action {a}" if rule.stage is None else "")
        return (
            f"{name} returns next_state {next_states[s, a, e]} at {where}, event {e}, which is "
            f"outside states={rule.targets}"
        )

    Checks().require((successors >= 0) | (rows.probabilities == 0), fault)
    return rows


def _block(rule: Rule, params: Any, numbers: Array, dtype: np.dtype) -> Given:
    """The validator's input for these states, safe to differentiate."""
    terminal, mask = rule.choices(params, numbers)
    rows = rule.rows(params, numbers, rule.all_actions(numbers), mask & ~terminal[:, None])
    return _given(rule, dtype, rows, terminal, mask)


@functools.partial(jax.jit, static_argnames=("dtype", "stride"))
def _last_distinct(rule: Rule, params: Any, dtype: np.dtype, stride: int = 1) -> Array:
    """The last event whose successor is not the final event's in every `stride`-th state, or -1."""

    def compute(numbers: Array) -> Array:
        successors = _block(rule, params, stride * numbers, dtype).next_states
        events = jnp.arange(rule.num_events, dtype=jnp.int32)
        return jnp.where(successors != successors[..., -1:], events, -1).max((1, 2))

    return rule.in_blocks(compute, rule.num_actions, count=rule.num_states // stride).max()


def table_length(rule: Rule, params: Any, dtype: np.dtype) -> int:
    """How many successors to store for each state and action.

    An unbounded draw is usually cut off far into its tail, and all those events lead to one state,
    such as the empty shelf. They can share an entry.
    """
    if rule.num_transitions < SHORTEN_ENTRIES or is_traced(rule, params):
        return rule.num_events

    def length(stride: int) -> int:
        last = _last_distinct(rule, params, dtype, stride)
        return rule.num_events if is_traced(last) else int(last) + 2

    if rule.num_transitions > _LONG_PASS:  # A sample may already show that the table cannot fit.
        stride = min(rule.num_states, rule.num_transitions // SHORTEN_ENTRIES)
        check_lists_size((rule.num_states, rule.num_actions, length(stride)), dtype)
    return length(1)


def _shortened(
    successors: Array, probabilities: Array, ending: Array | None, length: int
) -> tuple[Any, Any]:
    """Keep `length` entries, the last of which stands for all the events from there on."""
    if length == 0:
        return None, None
    if length == len(successors):
        return successors, probabilities
    head, tail = jnp.split(probabilities, [length - 1])
    merged = jnp.concatenate([head, tail.sum(0, keepdims=True)])
    # The rounding of that long sum must not leak more mass than a list of this length may.
    mass = merged.sum(0, keepdims=True) + (0 if ending is None else ending[None])
    return successors[:length], merged / jnp.where(mass > 0, mass, 1)


@functools.partial(jax.jit, static_argnames=("dtype", "length"))
def _survey(rule: Rule, params: Any, dtype: np.dtype, length: int) -> tuple[dict[str, Any], Array]:
    """The model's fields, and for each state whether its block passed the checks."""

    def compute(numbers: Array) -> tuple[dict[str, Any], Array]:
        checks, given = Checks(), _block(rule, params, numbers, dtype)
        grouping = Padded(rule.num_events)
        rows = check_rows(checks, grouping, given, Wording(), num_states=size_of(rule.targets))
        is_small = length and rule.num_transitions <= SMALL_ENTRIES
        fields = list_fields(
            rows if is_small else rows._replace(payoffs=None, done_probabilities=None)
        )
        lists = _shortened(fields["successors"], fields["probabilities"], fields["done"], length)
        fields["successors"], fields["probabilities"] = lists
        fields["reward_error"] = jnp.broadcast_to(fields["reward_error"], numbers.shape)
        return fields, jnp.broadcast_to(checks.valid, numbers.shape)

    fields, passed = rule.in_blocks(compute, rule.num_actions)
    return fields | {"reward_error": fields["reward_error"].max()}, passed


def survey(checks: Checks, rule: Rule, params: Any, dtype: np.dtype, length: int) -> dict[str, Any]:
    """The fields of a checked model. `length` is the `table_length`, or 0 to store no lists."""
    fields, passed = _survey(rule, params, dtype, length)
    if is_traced(passed):
        checks.require(passed, str)
    elif not (passed := np.asarray(passed)).all():
        begin = int(passed.argmin())
        size = 1 + BLOCK_ENTRIES // (rule.num_actions * rule.num_events)
        rule, params = lax.stop_gradient((rule, params))  # Concrete under `grad` alone.
        if not is_traced(rule, params):
            on_host(rule, params, dtype, begin, min(begin + size, rule.num_states))
        raise ValueError(f"{_name(rule)} gives invalid transitions from {describe(rule, begin)} on")
    return fields
