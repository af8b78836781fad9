"""Arranging a flat list of transitions as the lists and pieces of a `RaggedMDP`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.core.checks import Input, is_traced, namespace


class Layout(NamedTuple):
    """Where each of N transitions goes: a `Grouping`. An index of N marks an empty place."""

    lists: Input
    """`[K, A, S]`."""
    pieces: Input
    """`[B, W]`."""
    piece_state: Input
    piece_action: Input
    most_pieces: int
    state: Input
    """`[N]`, with `action` the row of each transition."""
    action: Input
    length: Input
    """`[S, A]`."""

    @classmethod
    def of(cls, state: Input, action: Input, num_states: int, num_actions: int) -> "Layout":
        """Lay out transitions in at most about four places each."""
        count = len(state)
        if is_traced(state, action):  # Row lengths are unknown: each transition is its own piece.
            order: Input = jnp.argsort(state).astype(jnp.int32)
            empty = np.full((1, num_actions, num_states), count, np.int32)
            state, action = jnp.asarray(state), jnp.asarray(action)
            length: Input = jnp.zeros((num_states, num_actions), jnp.int32).at[state, action].add(1)
            owners = state[order], action[order]
            return cls(empty, order[:, None], *owners, count, state, action, length)

        row = state.astype(np.int64) * num_actions + action
        order = np.append(np.argsort(row, kind="stable"), count).astype(np.int32)
        length = np.bincount(row, minlength=num_states * num_actions)
        end = np.cumsum(length)

        def places(begin: np.ndarray, end: np.ndarray, width: int) -> np.ndarray:
            position = begin[:, None] + np.arange(width)
            return order[np.where(position < end[:, None], position, count)]

        # The lists are as wide as the longest row, unless that is over four times the mean. Then
        # they fit the rows of up to twice the mean, and the rest of a longer row goes into pieces.
        twice_mean = max(1, 2 * count // len(length))
        fitting = length if length.max() <= 2 * twice_mean else length[length <= twice_mean]
        width = int(fitting.max(initial=1))
        lists = places(end - length, end, width).reshape(num_states, num_actions, width).T

        # A piece is as wide as the mean excess of a long row, which keeps the padding small.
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
        length = length.astype(np.int32).reshape(num_states, num_actions)
        return cls(lists, pieces, piece_state, piece_action, most_pieces, state, action, length)

    @property
    def depth(self) -> int:
        overflow = self.pieces.shape[1] + self.most_pieces if self.most_pieces else 0
        return len(self.lists) + overflow

    def place(self, entries: Input, empty: float = 0) -> tuple[Input, Input]:
        """One number for each transition, as the lists and the pieces."""
        xp = namespace(entries, self.pieces)
        padded = xp.pad(entries, (0, 1), constant_values=entries.dtype.type(empty))
        return padded[self.lists], padded[self.pieces]

    def total(self, entries: Input) -> Input:
        lists, pieces = self.place(entries)
        sums, rows = lists.sum(0).T, (self.piece_state, self.piece_action)
        if isinstance(sums, jax.Array):
            return sums.at[rows].add(pieces.sum(1))
        np.add.at(sums, rows, pieces.sum(1))
        return sums

    def tally(self, probabilities: Input) -> tuple[Input, Input]:
        checked = namespace(probabilities).where(probabilities >= 0, probabilities, np.nan)
        return self.total(checked), self.total((probabilities != 0).astype(np.int32))

    def top(self, entries: np.ndarray) -> np.ndarray:
        lists, pieces = self.place(entries, -np.inf)
        largest = lists.max(0).T
        np.maximum.at(largest, (self.piece_state, self.piece_action), pieces.max(1))
        return largest

    def spread(self, table: Input) -> Input:
        return namespace(table, self.state).asarray(table)[self.state, self.action]

    def row_of(self, *index: int) -> tuple[int, int]:
        return self.state[index], self.action[index]
