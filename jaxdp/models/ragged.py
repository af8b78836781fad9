"""A model whose rows differ widely in length, built from a flat list of transitions."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh

from jaxdp.core.checks import is_traced, on_device
from jaxdp.core.pytrees import STATIC, model
from jaxdp.core.reductions import gather, one_hot
from jaxdp.models import capabilities
from jaxdp.models.sharded import distribute
from jaxdp.models.sparse import LIST_FIELDS, ShardedSparseMDP, SparseMDP
from jaxdp.models.transitions import Entries, Transitions, joined
from jaxdp.textbook.model import MDP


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
    _: dataclasses.KW_ONLY
    piece_payoffs: Array | None = None
    piece_done_probabilities: Array | None = None

    saved_as = "ragged"

    @property
    def row_length(self) -> int:
        return self.successors.shape[-3] + self.piece_successors.shape[-1] + self.most_pieces

    @property
    def work(self) -> int:
        return self.successors.size + self.piece_successors.size

    def has_concrete_successors(self) -> bool:
        pieces = self.piece_successors, self.piece_state, self.piece_action
        return super().has_concrete_successors() and not is_traced(pieces)

    def flat_entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
        *listed, chances = super().flat_entries()
        width = self.piece_successors.shape[1]
        rows = (np.repeat(np.asarray(x), width) for x in (self.piece_state, self.piece_action))
        state, action, successor = map(
            np.append, listed, (*rows, np.asarray(self.piece_successors))
        )
        if chances is not None:
            chances = np.append(chances, np.asarray(self.piece_probabilities))
        return state, action, successor, chances

    def flat_probabilities(self) -> Array:
        return jnp.append(self.probabilities, self.piece_probabilities)

    def ended(self, rows: np.ndarray) -> Self:
        is_ended = rows[np.asarray(self.piece_action), np.asarray(self.piece_state)]
        chances = on_device(np.where(is_ended[:, None], 0, self.piece_probabilities))
        return dataclasses.replace(super().ended(rows), piece_probabilities=chances)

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
        return self._row("successors", state), self._row("probabilities", state)

    def entries(self) -> Entries:
        pieces = self.piece_state[:, None], self.piece_successors, self.piece_probabilities
        return jax.tree.map(jnp.append, super().entries(), Entries.of_rows(*pieces))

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

    def _row(self, field: str, state: Array) -> Any:
        if (listed := super()._row(field, state)) is None:
            return None
        pieces = jnp.searchsorted(self.piece_state, state) + jnp.arange(self.most_pieces)
        is_own = (pieces < len(self.piece_state)) & (self.piece_state[pieces] == state)
        owns = is_own[None] & one_hot(self.piece_action[pieces], self.num_actions)
        more = jnp.where(owns[..., None], getattr(self, f"piece_{field}")[pieces][None], 0)
        return jnp.hstack([listed, more.reshape(self.num_actions, -1)])

    def for_solvers(self) -> Self:
        lean = super().for_solvers()
        return dataclasses.replace(lean, piece_payoffs=None, piece_done_probabilities=None)

    def listed(self) -> Transitions:
        # The default would give every state as many places as the one with the most pieces has.
        host = jax.device_get(self)
        chances, ended = host.piece_probabilities, host.piece_done_probabilities
        chances = chances if ended is None else chances + ended
        at = np.nonzero(chances)
        state, action = host.piece_state[at[0]], host.piece_action[at[0]]
        done = host.piece_probabilities[at] == 0
        next_state = np.where(done, state, host.piece_successors[at])
        paid = host.rewards[action, state] if host.payoffs is None else host.piece_payoffs[at]
        lists = SparseMDP(**{f.name: getattr(self, f.name) for f in dataclasses.fields(SparseMDP)})
        return joined(
            capabilities.listed(lists), (state, action, next_state, chances[at], paid, done)
        )

    def split(self, mesh: Mesh) -> MDP | None:
        return distribute(self, ShardedRaggedMDP, mesh, LIST_FIELDS)


@model
class ShardedRaggedMDP(RaggedMDP, ShardedSparseMDP):
    """Only the lists are split. Every device has the pieces of the long rows."""
