"""A model with an order for its states, so that a fixed point takes about one pass."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.checks import is_traced
from jaxdp.core.control import any_lane, repeat
from jaxdp.core.pytrees import STATIC, model
from jaxdp.core.reductions import anywhere, gather
from jaxdp.models import capabilities
from jaxdp.models.base import SameTransitions
from jaxdp.models.order import Order, find_order
from jaxdp.models.sparse import SparseMDP
from jaxdp.textbook.model import MDP

Update = Callable[[Any, Array, Any], tuple[Array, Any]]
"""`update(tables, x, notes) -> (x, notes)`. It may take means of `x` alone."""


def with_order(mdp: MDP) -> "Ordered | None":
    """The model with its order, if its successors are concrete and the order would pay."""
    if not isinstance(mdp, SparseMDP) or not mdp.has_concrete_successors():
        return None
    if (found := find_order(mdp)) is None:
        return None
    lists: Any = capabilities.for_solvers(mdp)
    return Ordered(lists, *found, is_exact=not is_traced(mdp.probabilities))


@model
class Ordered(SameTransitions):
    """The same model in every respect, with an order."""

    mdp: SparseMDP
    order: Order
    width: int = dataclasses.field(metadata=STATIC)
    length: int = dataclasses.field(metadata=STATIC)
    """The most states and the most entries of a block."""
    is_exact: bool = dataclasses.field(metadata=STATIC)
    """False if the order may ignore some transitions. A pass then proves nothing."""

    @property
    def rewards(self) -> Array:
        return self.mdp.rewards

    @property
    def row_errors(self) -> Array | None:
        return self.mdp.row_errors

    def restrict(self, action: Array) -> MDP:
        return self.mdp.restrict(action)


@model
class _Rows(MDP):
    """The rows of a block's states. The values of their successors are already looked up."""

    rewards: Array
    ending: Array
    terminal: Array
    row_errors: Array | None
    reward_error: Array
    rounding: Array
    state: Array
    row: Array
    chance: Array
    there: Array
    """For each entry: its state and row in the block, its probability, its successor's value."""

    @property
    def relative_error(self) -> Array:
        return self.rounding

    def _by_row(self, start: float) -> Any:
        return jnp.full(self.rewards.size, start, self.dtype).at[self.row]

    def expect(self, value: Array) -> Array:
        sums = self._by_row(0).add(self.chance * self.there, mode="promise_in_bounds")
        return sums.reshape(self.rewards.shape)

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        steps = through(self.there - gather(value, self.state))
        return dataclasses.replace(self, there=steps).expect(value)

    def largest(self, value: Array) -> Array:
        there = jnp.where(self.chance > 0, self.there, -jnp.inf)
        return (
            self._by_row(-np.inf).max(there, mode="promise_in_bounds").reshape(self.rewards.shape)
        )


def pass_in_order(
    update: Update, tables: Any, x: Array, notes: Any, active: Array, most: Array | int
) -> tuple[Array, Any, Array | bool]:
    """Update block after block in place, and each cycle of blocks until it changes no more.

    `tables` holds the model, and other arrays with a last axis of states. Nothing is done unless
    the model is `Ordered`. The work is at `most` that of so many sweeps. The last result
    is whether `x` is now surely a fixed point.
    """
    leaves, structure = jax.tree.flatten(tables, lambda node: isinstance(node, Ordered))
    mdp = next((leaf for leaf in leaves if isinstance(leaf, Ordered)), None)
    if mdp is None:
        return x, notes, False
    order, width, length = mdp.order, mdp.width, mdp.length

    def has_states(table: Any) -> bool:
        return np.shape(table)[-1:] == x.shape

    def arranged(table: Any) -> Any:
        places = jnp.pad(order.states, (0, width))
        return jnp.take(table, places, -1, mode="clip") if has_states(table) else table

    own = mdp.rewards, mdp.ending, mdp.terminal, mdp.row_errors
    others = [None if leaf is mdp else leaf for leaf in leaves]
    own, others, state = jax.tree.map(arranged, (own, others, (x, notes)))
    chances = gather(mdp.mdp.flat_probabilities(), order.source)
    count = order.count

    def part(table: Any, number: Array) -> Any:
        if np.shape(table)[-1:] != (len(x) + width,):
            return table
        return lax.dynamic_slice_in_dim(table, order.blocks[number, 0], width, -1)

    def one_block(carry: tuple[Array, Array, Array, Any, Any]) -> tuple[Any, ...]:
        # The block's old values come in the carry. If they were read here, XLA would copy the whole
        # vector before writing to it.
        number, done, moved, old, state = carry
        (begin, first, back), (end, last, _) = lax.dynamic_slice_in_dim(order.blocks, number, 2)

        listed = order.action, order.place, order.next_place, chances
        action, place, next_place, chance = (
            lax.dynamic_slice_in_dim(column, first, length) for column in listed
        )
        is_own = np.arange(length, dtype=np.int32) < last - first
        local = jnp.where(is_own, place - begin, 0)
        rewards, ending, terminal, row_errors = (part(table, number) for table in own)
        rows = _Rows(
            rewards,
            ending,
            terminal,
            row_errors,
            mdp.reward_error,
            jnp.asarray(mdp.relative_error, mdp.dtype),
            local,
            action * width + local,
            jnp.where(is_own, chance, 0),
            gather(state[0], next_place),
        )
        parts = [rows if leaf is None else part(leaf, number) for leaf in others]
        new = update(jax.tree.unflatten(structure, parts), *old)
        inside = active & (np.arange(width, dtype=np.int32) < end - begin)
        new = jax.tree.map(lambda a, b: jnp.where(inside, a, b), new, old)
        moved = (moved | any_lane(anywhere(new[0] != old[0]))) & (back != -1)
        state = jax.tree.map(lambda a, b: lax.dynamic_update_slice(a, b, (begin,)), state, new)
        again = moved & (back >= 0) & any_lane(done < budget)
        number = jnp.where(again, back, number + 1)
        old = jax.tree.map(lambda table: part(table, number), state)
        return number, done + 1, moved & (back < 0), old, state

    budget = count * jnp.minimum(jnp.maximum(most, 1), np.iinfo(np.int32).max // (2 * count))
    start = jnp.where(any_lane(active), 0, count).astype(jnp.int32), jnp.int32(0), jnp.bool_(False)
    old = jax.tree.map(lambda table: table[:width], state)
    end = lax.while_loop(lambda carry: carry[0] < count, one_block, (*start, old, state))
    x, notes = jax.tree.map(lambda table: gather(table, order.places), end[-1])
    return x, notes, mdp.is_exact and end[1] <= budget


class FixedPoint(NamedTuple):
    """Where an iteration ended."""

    x: Array
    is_settled: Array


def fixed_point(
    update: Update, tables: Any, x: Array, active: Array, most: Callable[[Array], Any] | None = None
) -> FixedPoint:
    """Update the states until none changes, for at `most(x)` sweeps. See `pass_in_order`."""
    budget = np.iinfo(np.int32).max if most is None else most(x)
    x, _, is_settled = pass_in_order(update, tables, x, None, active, budget)

    # The loop carries the last two vectors, and compares them as they were stored. XLA would
    # compute an update again for a comparison beside it, and might round that copy differently.
    def unfinished(n: Array, pair: tuple[Array, Array]) -> Array:
        return active & anywhere(pair[0] != pair[1]) & (most is None or n < most(pair[1]))

    start = jnp.where(is_settled, x, jnp.nan), x
    previous, x = repeat(
        unfinished, lambda _, pair: (pair[1], update(tables, pair[1], None)[0]), start
    )
    return FixedPoint(x, ~(active & anywhere(previous != x)))
