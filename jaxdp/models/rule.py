"""A user's model functions, applied to a block of states at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.checks import (
    Input,
)

BLOCK_ENTRIES = 2**17
"""Transitions computed at a time."""


Step = Callable[[Any, Array, Array, Array], tuple[Input, Input, Input]]


class Rule(NamedTuple):
    """The user's functions, and the spaces they act on."""

    step: Step
    feasible: Callable[[Any, Array, Array], Input] | None
    terminal: Callable[[Any, Array], Input] | None
    states: int | tuple[int, ...]
    num_actions: int
    num_events: int

    @property
    def num_states(self) -> int:
        """S."""
        return self.states if isinstance(self.states, int) else math.prod(self.states)

    def state(self, number: Array) -> Array:
        """The state with this number, as the user's functions see it."""
        if isinstance(self.states, int):
            return number
        return jnp.stack(jnp.unravel_index(number, self.states))

    def number(self, state: Array) -> Array:
        """The number of a state, or -1 if there is no such state."""
        sizes = np.asarray(self.states, np.int32)
        whole = state.astype(jnp.int32)
        exists = ((state >= 0) & (state < sizes) & (state == whole)).all()
        strides = np.cumprod([1, *np.atleast_1d(sizes)[:0:-1]])[::-1].reshape(sizes.shape)
        return jnp.where(exists, (whole * strides.astype(np.int32)).sum(), -1)

    def outcome(
        self, params: Any, number: Array, action: Array, event: Array
    ) -> tuple[Array, Array, Array]:
        """The user's `(probability, next_state, reward)`, with their shapes checked."""
        result = self.step(params, self.state(number), action, event)
        if not isinstance(result, Sequence) or len(result) != 3:
            raise ValueError("step must return (probability, next_state, reward)")
        probability, next_state, reward = map(jnp.asarray, result)
        wanted = ((), np.shape(self.states), ())
        if (found := (probability.shape, next_state.shape, reward.shape)) != wanted:
            raise ValueError(
                f"step must return (probability, next_state, reward) of shapes {wanted}, "
                f"found {found}"
            )
        return probability, next_state, reward

    def rows(
        self, params: Any, numbers: Array, actions: Array, used: Array
    ) -> tuple[Array, Array, Array]:
        """Probabilities, successors and rewards `[n, A, E]` of states `[n]`, actions `[n, A]`.

        A pair that is not `used` gets the results of one that is. Its own may be NaN, which would
        reach a gradient even through a mask.
        """
        if self.feasible is not None or self.terminal is not None:
            is_live = used.any(1)
            row = jnp.where(is_live, jnp.arange(len(numbers)), is_live.argmax())
            numbers, actions, used = numbers[row], actions[row], used[row]
            actions = jnp.where(
                used, actions, jnp.take_along_axis(actions, used.argmax(1)[:, None], 1)
            )

        def one(number: Array, action: Array, event: Array) -> tuple[Array, Array, Array]:
            probability, next_state, reward = self.outcome(params, number, action, event)
            return probability, self.number(next_state), reward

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
        size = -(-count // min(count, -(-count * width * self.num_events // BLOCK_ENTRIES)))

        def block(begin: Array | int) -> Any:
            return compute(
                jnp.minimum(first + begin + jnp.arange(size, dtype=jnp.int32), self.num_states - 1)
            )

        def join(parts: Array) -> Array:
            return jnp.moveaxis(parts, 0, -2).reshape(*parts.shape[1:-1], -1)[..., :count]

        if size == count:
            return block(0)
        # With the checkpoint a gradient computes each block again, and so stores none.
        return jax.tree.map(
            join, lax.map(jax.checkpoint(block), jnp.arange(0, count, size, dtype=jnp.int32))
        )
