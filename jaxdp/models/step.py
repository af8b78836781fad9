"""A user's step function, which describes one transition, applied to many transitions at once.

`function_mdp`, both stages of `staged_mdp` and `explore` all evaluate their functions here.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.checks import Input
from jaxdp.core.pytrees import STATIC, model
from jaxdp.unstable.tracing import Traced

BLOCK_ENTRIES = 2**17
"""Transitions computed at a time, so that they stay in a CPU's cache."""


class Results(NamedTuple):
    """What a step returns."""

    probability: Input
    next_state: Input
    reward: Input
    done: Input = None


class Choices(NamedTuple):
    """What the user's `terminal` and `feasible` return."""

    terminal: Input
    feasible: Input


@model
class Step:
    """The traces of a user's `step`, `feasible` and `terminal`.

    The methods take arrays of states, actions and events with equally many axes, and broadcast
    them as NumPy does. The caller so chooses the order of the results' axes. A state's own axes, if
    it has any, come after these.
    """

    function: Traced
    feasible: Traced | None
    terminal: Traced | None
    num_actions: int = dataclasses.field(metadata=STATIC)
    num_events: int = dataclasses.field(metadata=STATIC)

    @property
    def may_end(self) -> bool:
        """Whether the step returns `done`."""
        return len(self.function.program.outputs) == len(Results._fields)

    @property
    def pays_by_event(self) -> bool:
        """False if the reward is computed without the event, and so is the same along a row."""
        return bool(self.function.program.dependence([-1])[0, -2 if self.may_end else -1])

    def result(self, params: Any, state: Any, action: Array, event: Array) -> Results:
        """The results of one transition."""
        results = Results(*_call(self.function, params, state, action, event))
        # Where the state is a vector, the step may return a list of its coordinates.
        next_state = jax.tree.map(lambda _, x: jnp.asarray(x), state, results.next_state)
        done = None if results.done is None else jnp.asarray(results.done, bool)
        return results._replace(next_state=next_state, done=done)

    def results(self, params: Any, states: Any, actions: Array, events: Array) -> Results:
        """The results of many transitions."""
        return _broadcast(partial(self.result, params), actions.ndim, states, actions, events)

    def choices(self, params: Any, states: Any, actions: Array) -> Choices:
        """Which of these states are terminal, and which of these actions are feasible there."""

        def test(function: Traced | None, otherwise: bool, *args: Any) -> Array:
            def one(*args: Any) -> Array:
                answer = otherwise if function is None else _call(function, params, *args)
                return jnp.asarray(answer, bool)

            return _broadcast(one, actions.ndim, *args)

        return Choices(
            test(self.terminal, False, states), test(self.feasible, True, states, actions)
        )

    def table(
        self, params: Any, states: Any, transition: Callable[..., Any] | None = None
    ) -> tuple[Any, Choices]:
        """For n states, the results `[n, A, E]`, and the choices `[n]` and `[n, A]`.

        If it is given, `transition(state, action, event)` is computed in place of the results.
        """
        states = jax.tree.map(lambda x: x[:, None], states)
        terminal, feasible = self.choices(params, states, self.actions)
        results = self.over_events(transition or partial(self.result, params), states, self.actions)
        return results, Choices(terminal[:, 0], feasible)

    def over_events(self, transition: Callable[..., Any], states: Any, actions: Array) -> Any:
        """`transition(state, action, event)`, `[n, A, E]`, for states `[n, 1]` and actions."""
        states, actions = jax.tree.map(lambda x: x[:, :, None], (states, actions))
        events = lax.broadcasted_iota(np.int32, (1, 1, self.num_events), 2)
        return _broadcast(transition, 3, states, actions, events)

    @property
    def actions(self) -> Array:
        """All actions, `[1, A]`."""
        return lax.broadcasted_iota(np.int32, (1, self.num_actions), 1)


def _call(function: Traced, params: Any, *args: Any) -> Any:
    """Call a trace with the types that it was made for. jaxdp's own indices are all int32."""
    types = function.program.arguments[1:]
    return function(params, *jax.tree.map(lambda x, like: x.astype(like.dtype), args, types))


def _broadcast(function: Callable[..., Any], rank: int, *args: Any) -> Any:
    """Map a function over the first `rank` axes of pytrees, where an axis of length 1 is shared."""
    if rank == 0:
        return function(*args)
    lengths = [len(jax.tree.leaves(arg)[0]) for arg in args]
    axes = [0 if length == max(lengths) else None for length in lengths]
    args = tuple(
        jax.tree.map(lambda x: x.squeeze(0), arg) if axis is None else arg
        for arg, axis in zip(args, axes, strict=True)
    )
    return jax.vmap(lambda *args: _broadcast(function, rank - 1, *args), axes)(*args)


@dataclasses.dataclass(frozen=True)
class Space:
    """States that are the integers below a count, or the integer vectors within a shape."""

    extent: int | tuple[int, ...]

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many values each coordinate has."""
        return (self.extent,) if isinstance(self.extent, int) else self.extent

    @property
    def count(self) -> int:
        """How many states there are."""
        return math.prod(self.sizes)

    def state(self, numbers: Input) -> Input:
        """The states with these numbers, in C order. Coordinates are on a last axis."""
        if isinstance(self.extent, int):
            return numbers
        xp: Any = np if isinstance(numbers, np.ndarray) else jnp
        return xp.stack(xp.unravel_index(numbers, self.extent), -1).astype(np.int32)

    def number(self, states: Input) -> Input:
        """The number of each state, or -1 where there is no such state."""
        xp = np if isinstance(states, np.ndarray) else jnp
        if isinstance(self.extent, int):
            states = states[..., None]
        number, exists = np.int32(0), np.True_
        for axis, size in enumerate(self.sizes):  # XLA fuses this loop, but not a short sum.
            given = states[..., axis]
            whole = given.astype(np.int32)
            exists &= (whole.astype(given.dtype) == given) & (whole >= 0) & (whole < size)
            number = number * size + whole
        return xp.where(exists, number, -1)


@model
class NumberedStep(Step):
    """A step from the states of one space to those of another, which are known by number."""

    states: Space = dataclasses.field(metadata=STATIC)
    targets: Space = dataclasses.field(metadata=STATIC)
    """The space of the next states. It differs from `states` only in a staged model."""

    @property
    def num_states(self) -> int:
        """S."""
        return self.states.count

    @property
    def num_transitions(self) -> int:
        """S times A times the number of events."""
        return self.num_states * self.num_actions * self.num_events

    @property
    def has_choices(self) -> bool:
        """Whether `feasible` or `terminal` was given."""
        return self.feasible is not None or self.terminal is not None

    def rows(self, params: Any, numbers: Array, actions: Array, used: Array | None) -> Results:
        """The results `[n, A, E]` of states `[n]`, and of actions `[1, A]` or `[n, A]`.

        Next states are given by number. If `used[n, A]` is given, a pair that is not used gets the
        results of one that is. Its own may be NaN, and no mask keeps that out of a gradient.
        """
        if used is not None:
            is_live = used.any(1)
            row = jnp.where(is_live, jnp.arange(len(numbers)), is_live.argmax())
            actions = jnp.broadcast_to(actions, used.shape)
            numbers, actions, used = numbers[row], actions[row], used[row]
            stand_in = jnp.take_along_axis(actions, used.argmax(1)[:, None], 1)
            actions = jnp.where(used, actions, stand_in)
        states = self.states.state(numbers[:, None])
        results = self.over_events(partial(self.result, params), states, actions)
        return results._replace(next_state=self.targets.number(results.next_state))

    def in_blocks(
        self,
        compute: Callable[[Array], Any],
        width: int,
        first: Array | int = 0,
        count: int | None = None,
    ) -> Any:
        """`compute(numbers)` a block of states at a time, joined on its outputs' last axis.

        It covers `count` states from `first`, by default all, each with `width` actions.
        """
        count = count or self.num_states

        def block(begin: Array | int, size: int) -> Any:
            numbers = first + begin + jnp.arange(size, dtype=jnp.int32)
            return compute(jnp.minimum(numbers, self.num_states - 1))

        return join_blocks(block, count, -(-count * width * self.num_events // BLOCK_ENTRIES))


def join_blocks(compute: Callable[[Array | int, int], Any], count: int, blocks: int) -> Any:
    """`compute(begin, size)` for `count` states in about so many blocks, joined on the last axis.

    The blocks have one size, so the last may overlap the one before it. Each is written straight
    into the result, so no second copy of the result is ever held.
    """
    size = -(-count // min(blocks, count))
    if size == count:
        return compute(0, count)
    # The checkpoint makes a gradient compute each block again instead of storing them all.
    part = jax.checkpoint(lambda begin: compute(begin, size), prevent_cse=False)

    def fill(whole: Any, begin: Array) -> tuple[Any, None]:
        def write(table: Array, new: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(table, new, begin, -1)

        return jax.tree.map(write, whole, part(begin)), None

    shapes = jax.eval_shape(part, jnp.int32(0))
    empty = jax.tree.map(lambda x: jnp.zeros((*x.shape[:-1], count), x.dtype), shapes)
    begins = jnp.minimum(jnp.arange(0, count, size, dtype=jnp.int32), count - size)
    return lax.scan(fill, empty, begins)[0]
