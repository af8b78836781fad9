"""Tracing a user's step, and checking what it returns.

Concrete results are checked by NumPy, which names the first fault. Results that are traced, or too
many to bring to the host, are checked inside their own program. That only tells which states
failed, so those states are then checked again by NumPy for the message.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxdp.builders.rows import Given, Padded, Rows, Wording, check_rows
from jaxdp.core.checks import Checks, Input, check_count, is_traced, namespace
from jaxdp.models.step import BLOCK_ENTRIES, Choices, NumberedStep, Results, Space, Step
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.internals import fetch
from jaxdp.unstable.tracing import Traced, trace

SMALL_ENTRIES = 2**18
"""NumPy checks this many transitions in 20 ms. Compiling the checks takes 20 times as long."""

Function = Callable[..., Any]
Functions = tuple[Function, Function | None, Function | None]
"""A user's step, feasible and terminal."""


@dataclasses.dataclass(frozen=True)
class Names:
    """What messages call a user's function, the states that it leaves and those that it enters."""

    function: str = "step"
    source: str = "state"
    result: str = "next_state"
    space: str = "states"
    has_actions: bool = True
    has_events: bool = True

    def state(self, space: Space, number: int) -> str:
        """A state, with its coordinates if it has any."""
        coordinates = "" if isinstance(space.extent, int) else f" = {space.state(np.array(number))}"
        return f"{self.source} {number}{coordinates}"

    def missing(self, space: Space, next_state: np.ndarray, where: str) -> str:
        """Why a next state is not in this space."""
        cause = f"is outside {self.space}={space.extent}"
        if next_state.dtype.kind not in "biu" and (next_state != np.floor(next_state)).any():
            cause = "is not a whole number"
        return f"{self.function} returns {self.result} {next_state} at {where}, which {cause}"


def check_space(name: str, extent: Any) -> Space:
    """Require a count or a shape."""
    if is_traced(extent):
        check_count(name, extent)
    sizes = tuple(check_count(name, size) for size in np.ravel(extent).tolist() or [extent])
    return Space(sizes if np.ndim(extent) else sizes[0])


def trace_numbered(
    functions: Functions,
    params: Any,
    sizes: tuple[int, int],
    states: Space,
    targets: Space,
    name: str = "step",
) -> NumberedStep:
    """Trace the functions on JAX's default integers. `sizes` is `(A, E)`."""
    index = jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(np.int64))
    traces = trace_functions(functions, params, index.update(shape=np.shape(states.extent)), index)
    shapes = {"probability": (), "next_state": np.shape(targets.extent), "reward": ()}
    check_results(name, traces[0].program.outputs, shapes)
    return NumberedStep(*traces, *sizes, states, targets)


def trace_functions(
    functions: Functions, params: Any, state: Any, index: jax.ShapeDtypeStruct
) -> tuple[Traced, Traced | None, Traced | None]:
    """Trace the functions for one transition, whose action and event have the type of `index`."""

    def trace_test(function: Function | None, *args: Any) -> Traced | None:
        traced = None if function is None else trace(function, params, *args)
        if traced is not None and getattr(traced.program.outputs, "shape", None) != ():
            raise ValueError("terminal and feasible must each return one boolean")
        return traced

    step, feasible, terminal = functions
    traced = trace(step, params, state, index, index)
    return traced, trace_test(feasible, state, index), trace_test(terminal, state)


def check_results(name: str, results: Any, shapes: Mapping[str, tuple[int, ...] | None]) -> None:
    """Require results of these names and shapes, and optionally `done`. None allows any shape."""
    wanted = f"{name} must return ({', '.join(shapes)})"
    if not isinstance(results, Sequence) or len(results) - len(shapes) not in (0, 1):
        raise ValueError(f"{wanted}, and optionally done")
    found = tuple(map(_shape_of, results))
    pairs = zip(found, [*shapes.values(), ()], strict=False)
    if found != (expected := tuple(given if shape is None else shape for given, shape in pairs)):
        raise ValueError(f"{wanted} of shapes {expected}, found {found}")


def _shape_of(result: Any) -> tuple[int, ...] | None:
    """The shape of a number, an array, or a list of those stacked. None for anything else."""
    if not isinstance(result, list | tuple):
        return () if isinstance(result, int | float) else getattr(result, "shape", None)
    shapes = set(map(_shape_of, result))
    inner = shapes.pop() if len(shapes) == 1 else None
    return None if inner is None else (len(result), *inner)


def as_given(results: Results, choices: Choices, dtype: np.dtype, pays_by_event: bool) -> Given:
    """A step's results `[n, A, E]`, in the form that `check_rows` takes."""
    chances, rewards = results.probability.astype(dtype), results.reward.astype(dtype)
    xp = namespace(chances, rewards)
    if pays_by_event:
        # An impossible event may well compute nonsense, such as the logarithm of a negative stock.
        rewards = xp.where((chances == 0) & ~xp.isfinite(rewards), 0, rewards)
    else:
        rewards = rewards[..., 0]
    return Given(chances, rewards, *choices, results.next_state, results.done)


def check_given(given: Given, names: Names, describe: Callable[..., str], num_states: int) -> Rows:
    """Check concrete rows. `describe(state, action)` names a row, or without an action a state."""
    length = given.probabilities.shape[-1]
    advice = f". Events run from 0 to num_events - 1, and num_events is {length}"
    mask = "feasible" if names.has_actions else None
    wording = Wording(mask=mask, describe=describe, if_short=advice)
    try:
        return check_rows(Checks(), Padded(length), given, wording, num_states=num_states)
    except ValueError as error:
        raise ValueError(f"{names.function} is invalid: {error}") from None


_table = compiled(Step.table)


@np.errstate(invalid="ignore", over="ignore")  # Pairs that are not used may compute anything.
def check_on_host(
    step: NumberedStep, params: Any, dtype: np.dtype, names: Names, states: range
) -> Rows:
    """The checked rows of some states of a concrete step. Raises their first fault."""
    numbers = np.arange(states.start, states.stop, dtype=np.int32)
    results, choices = fetch(lambda: _table(step, params, step.states.state(numbers)))

    def describe(state: int, action: int | None = None) -> str:
        row = f", action {action}" if names.has_actions and action is not None else ""
        return names.state(step.states, states[state]) + row

    def describe_missing(s: int, a: int, e: int) -> str:
        where = describe(s, a) + (f", event {e}" if names.has_events else "")
        return names.missing(step.targets, results.next_state[s, a, e], where)

    successors = step.targets.number(results.next_state)
    numbered = results._replace(next_state=np.maximum(successors, 0))
    given = as_given(numbered, choices, dtype, step.pays_by_event)
    rows = check_given(given, names, describe, step.targets.count)
    Checks().require((successors >= 0) | (rows.probabilities == 0), describe_missing)
    return rows


def require_passed(
    checks: Checks, passed: Input, step: NumberedStep, params: Any, dtype: np.dtype, names: Names
) -> None:
    """Require that every state `passed` its checks, and otherwise name the first fault."""
    if is_traced(passed):
        checks.require(passed, str)
    elif not np.all(passed := np.asarray(passed)):
        # A whole block is marked if one of its states fails.
        begin = int(passed.argmin())
        size = 1 + BLOCK_ENTRIES // (step.num_actions * step.num_events)
        step, params = lax.stop_gradient((step, params))  # Under `grad` alone these are concrete.
        if not is_traced(step, params):
            check_on_host(step, params, dtype, names, range(step.num_states)[begin : begin + size])
        first = names.state(step.states, begin)
        raise ValueError(f"{names.function} gives invalid transitions from {first} on")
