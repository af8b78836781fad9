"""A model stored as successor lists of one length."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxdp.core.checks import is_traced, on_device
from jaxdp.core.device import is_cpu
from jaxdp.core.pytrees import STATIC, model
from jaxdp.core.reductions import UNROLL, gather, pick, top, total
from jaxdp.core.sweeping import wide_sweeps
from jaxdp.models import capabilities
from jaxdp.models.base import Table
from jaxdp.models.capabilities import plain_backups
from jaxdp.models.sharded import AXIS, LISTS, distribute, in_parts
from jaxdp.models.transitions import Entries, Outcomes, outcomes
from jaxdp.textbook.model import MDP

SMALL_TABLE = 2**14
"""With at most this many state-action pairs, compiling matters more than memory traffic. Rows that
are too long to unroll make one pass over the table slow, so then the limit is on its entries."""
_MOST_UNROLLED = 32
"""Entries of one state that a kernel reads side by side. More would overrun a core's prefetcher."""
_CACHED = 2**21
"""Beyond this many entries the lists come from memory, where fewer streams at once are faster."""
LIST_FIELDS = ("successors", "probabilities", "payoffs", "done_probabilities")
"""The fields with one number for each transition."""


def _mean(
    term: Callable[[Array, Array], Array],
    successors: Array,
    probabilities: Array,
    value: Array,
    own: Array,
) -> Array:
    """`E[term(value(s'), own(s))]`, `[A, S]`."""

    def terms(k: int | slice | Array) -> Array:
        there = gather(value, successors[k])
        return probabilities[k] * term(there, jnp.broadcast_to(own, there.shape))

    length, actions, _ = successors.shape
    # On an accelerator each turn of a loop would be a launch of its own.
    if not is_cpu() or (successors[0] if length <= UNROLL else successors).size <= SMALL_TABLE:
        return total(terms(slice(None)))
    if actions == 1 and length <= 4:
        return functools.reduce(jnp.add, map(terms, range(length)))
    # A loop keeps few streams of memory open, and stops XLA from repeating the gathers for each use
    # of the result.
    zero = jnp.zeros_like(probabilities[0])
    unroll = min(4, max(1, length // 2))
    return lax.fori_loop(0, length, lambda k, sum_: sum_ + terms(k), zero, unroll=unroll)


def _backup(tables: tuple[Array, ...], value: Array) -> Array:
    """A backup as one kernel, in which all but the successors may have a last axis of lanes."""
    successors, probabilities, rewards, gamma = tables

    def q(action: int) -> Array:
        terms = zip(probabilities[:, action], successors[:, action], strict=True)
        mean = functools.reduce(jnp.add, (p * gather(value, there) for p, there in terms))
        return rewards[action] + gamma[None] * mean

    return functools.reduce(jnp.maximum, map(q, range(len(rewards))))


@model
class SparseMDP(Table):
    """See `sparse_mdp`. Successors come first so that each of the K gathers is one flat pass."""

    successors: Array
    """`[K, A, S]`."""
    probabilities: Array
    """`[K, A, S]`, 0 for a transition marked done."""
    _: dataclasses.KW_ONLY
    payoffs: Array | None = None
    """`[K, A, S]`, each transition's reward, if they differ within a row."""
    done_probabilities: Array | None = None
    """`[K, A, S]`, the transitions marked done, if there are any and `payoffs` too."""
    source: MDP | None = None
    """In place of `payoffs`, a model that computes them. The lists may then merge transitions."""

    saved_as = "sparse"

    @property
    def row_length(self) -> int:
        return self.successors.shape[-3]

    def _over_lists(self, rows: Callable[..., Array], value: Array) -> Array:
        """`rows(successors, probabilities, value, own value)`. A sharded model runs it in parts."""
        return rows(self.successors, self.probabilities, value, value)

    def expect(self, value: Array) -> Array:
        return self._over_lists(functools.partial(_mean, lambda there, _: there), value)

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        rows = functools.partial(_mean, lambda there, here: through(there - here))
        return self._over_lists(rows, value)

    def largest(self, value: Array) -> Array:
        def rows(successors: Array, probabilities: Array, value: Array, _: Array) -> Array:
            return top(jnp.where(probabilities > 0, gather(value, successors), -jnp.inf))

        return self._over_lists(rows, value)

    @property
    def _has_one_kernel(self) -> bool:
        is_small = (
            self.row_length * self.num_actions <= _MOST_UNROLLED
            and capabilities.work(self) <= _CACHED
        )
        return is_small and type(self) is SparseMDP  # A subclass has more than these lists.

    def backups(self, value: Array, gamma: Array, count: Array | int) -> Array:
        if not self._has_one_kernel:
            return plain_backups(self, value, gamma, count)
        tables = self.successors, self.probabilities, self.rewards, gamma
        return wide_sweeps(_backup, tables, value, count)

    def backs_up_in_lanes(self, varies: Any) -> bool:
        return self._has_one_kernel and not varies.successors

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        return self.successors[..., state].T, self.probabilities[..., state].T

    @property
    def is_listed(self) -> bool:
        return not isinstance(self, ShardedSparseMDP)

    def entries(self) -> Entries:
        lists = (x[:, 0, : self.num_states].T for x in (self.successors, self.probabilities))
        return Entries.of_rows(jnp.arange(self.num_states, dtype=jnp.int32)[:, None], *lists)

    def _lists_of(self, lists: Array, action: Array) -> Array:
        return jax.vmap(pick, (0, None))(lists, action)[:, None]

    def restrict(self, action: Array) -> MDP:
        return dataclasses.replace(
            self.for_solvers(),
            successors=self._lists_of(self.successors, action),
            probabilities=self._lists_of(self.probabilities, action),
            **self.tables_for(action),
        )

    def has_concrete_successors(self) -> bool:
        """Whether `flat_entries` can be read."""
        return not is_traced(self.successors)

    def flat_entries(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray | None]:
        """Each stored entry's state, action, successor and, unless it is traced, probability."""
        _, action, state = np.indices(self.successors.shape, np.int32).reshape(3, -1)
        chances = None if is_traced(self.probabilities) else np.asarray(self.probabilities).ravel()
        return state, action, np.asarray(self.successors).ravel(), chances

    def flat_probabilities(self) -> Array:
        """The probabilities, in the order of `flat_entries`."""
        return self.probabilities.ravel()

    def ended(self, rows: np.ndarray) -> Self:
        """The concrete model in which these rows `[A, S]` end the episode."""
        done = np.where(rows, 1, np.zeros((), self.dtype) if self.done is None else self.done)
        chances, done = on_device((np.where(rows, 0, self.probabilities), done))
        return dataclasses.replace(self.for_solvers(), probabilities=chances, done=done)

    def _row(self, field: str, state: Array) -> Any:
        """One state's entries in one of the `LIST_FIELDS`: `[A, K]`, or None."""
        lists = getattr(self, field)
        return None if lists is None else lists[..., state].T

    def outcomes_of(self, state: Array) -> Outcomes:
        if self.source is not None:
            return capabilities.outcomes_of(self.source, state)
        extras = self._row("payoffs", state), self._row("done_probabilities", state)
        return outcomes(self, state, *self.successors_of(state), *extras)

    def for_solvers(self) -> Self:
        return dataclasses.replace(self, payoffs=None, done_probabilities=None, source=None)

    def stored(self) -> MDP:
        return self if self.source is None else capabilities.stored(self.source)

    def split(self, mesh: Mesh) -> MDP | None:
        return distribute(self, ShardedSparseMDP, mesh, LIST_FIELDS)


@model
class ShardedSparseMDP(SparseMDP):
    """The lists are padded with empty states, so that every device has as many."""

    mesh: Mesh = dataclasses.field(metadata=STATIC)

    def has_concrete_successors(self) -> bool:
        return False  # They are on several devices, and perhaps hosts.

    def _padded(self, per_state: Array) -> Array:
        return jnp.pad(per_state, (0, self.successors.shape[-1] - self.num_states))

    def _over_lists(self, rows: Callable[..., Array], value: Array) -> Array:
        split = in_parts(self.mesh, rows, LISTS, LISTS, P(), P(AXIS))
        table = split(self.successors, self.probabilities, value, self._padded(value))
        return table[:, : self.num_states]

    def _lists_of(self, lists: Array, action: Array) -> Array:
        return super()._lists_of(lists, self._padded(action))
