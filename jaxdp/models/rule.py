"""A user's model functions, applied to a block of states at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.blocks import in_runs
from jaxdp.core.checks import Input
from jaxdp.models.base import STATIC, model
from jaxdp.unstable.tracing import Traced

BLOCK_ENTRIES = 2**17
"""Transitions computed at a time."""


class Results(NamedTuple):
    """What a user's step returns."""

    probability: Input
    next_state: Input
    reward: Input
    done: Input = None

    @classmethod
    def of(cls, returned: Any) -> "Results":
        """Three or four results, as arrays."""
        results = cls(*map(jnp.asarray, returned))
        return results if results.done is None else results._replace(done=results.done != 0)


Space = int | tuple[int, ...]
"""A count of states, or the shape of a grid of them."""


def size_of(space: Space) -> int:
    """How many states there are."""
    return space if isinstance(space, int) else math.prod(space)


class Stage(NamedTuple):
    """A function that leads from one space to another, and what messages call its parts."""

    name: str
    source: str
    into: Space


@model
class Rule:
    """The traces of the user's functions, and the spaces they act on."""

    step: Traced
    feasible: Traced | None
    terminal: Traced | None
    states: Space = dataclasses.field(metadata=STATIC)
    num_actions: int = dataclasses.field(metadata=STATIC)
    num_events: int = dataclasses.field(metadata=STATIC)
    stage: Stage | None = dataclasses.field(default=None, metadata=STATIC)
    """None if the function is a whole step."""

    @property
    def targets(self) -> Space:
        """The space of the next states."""
        return self.states if self.stage is None else self.stage.into

    @property
    def num_states(self) -> int:
        """S."""
        return size_of(self.states)

    @property
    def num_transitions(self) -> int:
        """S times A times the number of events."""
        return self.num_states * self.num_actions * self.num_events

    @property
    def pays_by_event(self) -> bool:
        """False if the reward is computed without the event, and so is the same along a row."""
        return self.step.program.may_depend(result=-2 if self.may_end else -1, argument=-1)

    @property
    def may_end(self) -> bool:
        """Whether the step says which transitions are done."""
        return len(self.step.program.outputs) == 4

    def state(self, number: Array) -> Array:
        """The state with this number, as the user's functions see it."""
        if isinstance(self.states, int):
            return number
        return jnp.stack(jnp.unravel_index(number, self.states))

    def number(self, state: Input) -> Input:
        """The number of a next state, or of each in an array; -1 if there is no such state."""
        xp = np if isinstance(state, np.ndarray) else jnp
        if isinstance(self.targets, int):
            state = state[..., None]
        number, exists = np.int32(0), np.True_
        for axis, size in enumerate(np.ravel(self.targets).tolist()):  # XLA fuses no short sum.
            given = state[..., axis]
            whole = given.astype(np.int32)
            number, exists = number * size + whole, exists & (given == whole)
            exists &= (whole >= 0) & (whole < size)
        return xp.where(exists, number, -1)

    def all_actions(self, numbers: Array) -> Array:
        """Every action for each of these states, `[n, A]`."""
        return lax.broadcasted_iota(jnp.int32, (len(numbers), self.num_actions), 1)

    def choices(self, params: Any, numbers: Array) -> tuple[Array, Array]:
        """Which of these states are terminal, `[n]`, and which actions are feasible, `[n, A]`."""
        states, actions = jax.vmap(self.state)(numbers), self.all_actions(numbers)
        terminal, mask = jnp.zeros(len(numbers), bool), jnp.ones(actions.shape, bool)
        if self.terminal is not None:
            terminal = jax.vmap(functools.partial(self.terminal, params))(states)
        if self.feasible is not None:
            over_actions = jax.vmap(functools.partial(self.feasible, params), (None, 0))
            mask = jax.vmap(over_actions)(states, actions)
        return terminal.astype(bool), mask.astype(bool)

    def rows(self, params: Any, numbers: Array, actions: Array, used: Array) -> Results:
        """The step's results `[n, A, E]` for states `[n]` and actions `[n, A]`, states by number.

        A pair that is not `used` gets the results of one that is. Its own may be NaN, which would
        reach a gradient even through a mask.
        """
        if self.feasible is not None or self.terminal is not None:
            is_live = used.any(1)
            row = jnp.where(is_live, jnp.arange(len(numbers)), is_live.argmax())
            numbers, actions, used = numbers[row], actions[row], used[row]
            stand_in = jnp.take_along_axis(actions, used.argmax(1)[:, None], 1)
            actions = jnp.where(used, actions, stand_in)

        def one(number: Array, action: Array, event: Array) -> Results:
            results = Results.of(self.step(params, self.state(number), action, event))
            return results._replace(next_state=self.number(results.next_state))

        events = jnp.arange(self.num_events, dtype=jnp.int32)
        over_actions = jax.vmap(jax.vmap(one, (None, None, 0)), (None, 0, None))
        return jax.vmap(over_actions, (0, 0, None))(numbers, actions, events)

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

        return in_runs(block, count, -(-count * width * self.num_events // BLOCK_ENTRIES))
