"""A model whose rows differ widely in length, built from a flat list of transitions."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.checks import Input, is_traced, namespace
from jaxdp.core.reductions import one_hot
from jaxdp.models.base import MDP, STATIC, model
from jaxdp.models.sparse import SparseMDP, gather


@model
class RaggedMDP(SparseMDP):
    """Successor lists as in `SparseMDP`, with what does not fit cut into B pieces of W entries.

    Memory follows the number of transitions, however long one row is. Pieces are in state order.
    """

    piece_successors: Array
    """`[B, W]`."""
    piece_probabilities: Array
    piece_state: Array
    """`[B]`, with `piece_action` the row to which each piece belongs."""
    piece_action: Array
    most_pieces: int = dataclasses.field(metadata=STATIC)
    """The most pieces that one state has."""

    @property
    def row_length(self) -> int:
        return self.successors.shape[-3] + self.piece_successors.shape[-1] + self.most_pieces

    @property
    def work(self) -> int:
        return self.successors.size + self.piece_successors.size

    def _rows(self, table: Array) -> Any:
        return table.at[self.piece_action, self.piece_state]

    def expect(self, value: Array) -> Array:
        terms = self.piece_probabilities * gather(value, self.piece_successors)
        return self._rows(super().expect(value)).add(terms.sum(1))

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        steps = gather(value, self.piece_successors) - gather(value, self.piece_state)[:, None]
        terms = self.piece_probabilities * through(steps)
        return self._rows(super().drift(value, through)).add(terms.sum(1))

    def largest(self, value: Array) -> Array:
        there = gather(value, self.piece_successors)
        there = jnp.where(self.piece_probabilities > 0, there, -jnp.inf)
        return self._rows(super().largest(value)).max(there.max(1))

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        successors, chances = super().successors_of(state)
        pieces = jnp.searchsorted(self.piece_state, state) + jnp.arange(self.most_pieces)
        is_own = (pieces < len(self.piece_state)) & (self.piece_state[pieces] == state)
        owns = is_own[None] & one_hot(self.piece_action[pieces], self.num_actions)
        more = owns[..., None] * self.piece_probabilities[pieces][None]
        more = more.reshape(self.num_actions, -1)
        beyond = jnp.broadcast_to(self.piece_successors[pieces].ravel(), more.shape)
        return jnp.hstack([successors, beyond]), jnp.hstack([chances, more])

    def drift_at(self, state: Array, value: Array) -> Array:
        def add_piece(piece: Array, drift: Array) -> Array:
            steps = value[self.piece_successors[piece]] - value[state]
            share = (self.piece_probabilities[piece] * steps).sum()
            return drift.at[self.piece_action[piece]].add(share)

        successors, chances = super().successors_of(state)
        begin, end = jnp.searchsorted(self.piece_state, jnp.stack([state, state + 1]))
        listed = (chances * (value[successors] - value[state])).sum(1)
        return lax.fori_loop(begin, end, add_piece, listed)

    def restrict(self, action: Array) -> MDP:
        is_taken = gather(action, self.piece_state) == self.piece_action
        return dataclasses.replace(
            super().restrict(action),  # type: ignore[type-var]
            piece_probabilities=jnp.where(is_taken[:, None], self.piece_probabilities, 0),
            piece_action=jnp.zeros_like(self.piece_action),
        )


class Layout(NamedTuple):
    """Where each of N transitions goes. An index of N marks an empty place."""

    lists: Input
    """`[K, A, S]`."""
    pieces: Input
    """`[B, W]`."""
    piece_state: Input
    piece_action: Input
    most_pieces: int

    @classmethod
    def of(cls, state: Input, action: Input, num_states: int, num_actions: int) -> "Layout":
        """Lay out transitions in at most about four places each."""
        count = len(state)
        if is_traced(state, action):  # Row lengths are unknown: each transition is its own piece.
            order: Input = jnp.argsort(state).astype(jnp.int32)
            empty = np.full((1, num_actions, num_states), count, np.int32)
            state, action = jnp.asarray(state)[order], jnp.asarray(action)[order]
            return cls(empty, order[:, None], state, action, count)

        row = state.astype(np.int64) * num_actions + action
        order = np.append(np.argsort(row, kind="stable"), count).astype(np.int32)
        length = np.bincount(row, minlength=num_states * num_actions)
        end = np.cumsum(length)

        def places(begin: np.ndarray, end: np.ndarray, width: int) -> np.ndarray:
            position = begin[:, None] + np.arange(width)
            return order[np.where(position < end[:, None], position, count)]

        fair = max(1, 2 * count // len(length))
        fitting = length if length.max() <= 2 * fair else length[length <= fair]
        width = int(fitting.max(initial=1))
        lists = places(end - length, end, width).reshape(num_states, num_actions, width).T

        long = np.flatnonzero(length > width)
        excess = length[long] - width
        piece_width = int(np.clip(excess.sum() // max(len(long), 1), 1, 1024))
        pieces_each = -(-excess // piece_width)
        owner = np.repeat(long, pieces_each)
        first_piece = np.cumsum(pieces_each) - pieces_each
        number = np.arange(len(owner)) - np.repeat(first_piece, pieces_each)
        begin = (end - length)[owner] + width + number * piece_width
        pieces = places(begin, end[owner], piece_width)
        piece_state, piece_action = (x.astype(np.int32) for x in np.divmod(owner, num_actions))
        most_pieces = int(np.bincount(piece_state).max(initial=0))
        return cls(lists, pieces, piece_state, piece_action, most_pieces)

    @property
    def row_length(self) -> int:
        """The most terms in one sum of `row_sums`."""
        overflow = self.pieces.shape[1] + self.most_pieces if self.most_pieces else 0
        return len(self.lists) + overflow

    def place(self, entries: Input) -> tuple[Input, Input]:
        """One number for each transition, as the lists and the pieces, with 0 in empty places."""
        xp = namespace(entries, self.pieces)
        padded = xp.concatenate([entries, xp.zeros(1, entries.dtype)])
        return padded[self.lists], padded[self.pieces]

    def row_sums(self, entries: Input) -> Input:
        """The sum of one number for each transition over each row, `[A, S]`."""
        lists, pieces = self.place(entries)
        sums, rows = lists.sum(0), (self.piece_action, self.piece_state)
        if isinstance(sums, jax.Array):
            return sums.at[rows].add(pieces.sum(1))
        np.add.at(sums, rows, pieces.sum(1))
        return sums
