"""Numbering states that are pytrees of arrays: each is packed into words, and found by its hash."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.checks import Input, check_memory, namespace

ABSENT = -1
_SHOWN_ENTRIES = 8
_SLOTS_A_STATE = 2
"""A table that is at most half full finds most states in its first or second slot."""
_MULTIPLIERS = np.array([0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35], np.uint32)
"""The golden ratio, which tells a row's places apart, and the two multipliers of MurmurHash3."""


class Packing(NamedTuple):
    """Turns states into rows of 32-bit words, which are equal exactly if the states are."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, state: Any) -> "Packing":
        """The packing of states like this one."""
        leaves, structure = jax.tree.flatten(state)
        dtypes = tuple(jax.dtypes.canonicalize_dtype(x.dtype) for x in leaves)
        return cls(structure, tuple(x.shape for x in leaves), dtypes)

    @classmethod
    def of_stacked(cls, states: Any) -> "Packing":
        """The packing of each of these states, which are stacked along a first axis."""
        return cls.of(jax.tree.map(lambda x: x[0], states))

    @property
    def width(self) -> int:
        """How many words a state takes."""
        return max(1, sum(self._widths))

    @property
    def _widths(self) -> list[int]:
        pairs = zip(self.shapes, self._wide, strict=True)
        return [math.prod(shape) * dtype.itemsize // 4 for shape, dtype in pairs]

    @property
    def like(self) -> Any:
        """The shapes and types of one state."""
        return self.structure.unflatten(map(jax.ShapeDtypeStruct, self.shapes, self.dtypes))

    @property
    def _wide(self) -> list[np.dtype]:
        """The types, each widened to a whole number of words."""
        narrow = (np.float32 if jnp.issubdtype(x, jnp.floating) else np.int32 for x in self.dtypes)
        return [
            x if x.itemsize >= 4 else np.dtype(n) for x, n in zip(self.dtypes, narrow, strict=True)
        ]

    def leaves(self, state: Any, name: str) -> list[Array]:
        """The arrays of one state, which must have this structure and these shapes."""
        try:
            leaves = [jnp.asarray(x) for x in self.structure.flatten_up_to(state)]
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must have the structure of start: {error}") from None
        if (found := tuple(x.shape for x in leaves)) != self.shapes:
            raise ValueError(f"{name} must have arrays of shapes {self.shapes}, found {found}")
        return leaves

    def pack(self, leaves: list[Array]) -> tuple[Array, Array]:
        """One state's words `[W]`, and whether they hold each leaf exactly. NaN is never exact."""
        words, is_exact = [], []
        for leaf, dtype, wide in zip(leaves, self.dtypes, self._wide, strict=True):
            cast = leaf.astype(dtype)
            with jax.numpy_dtype_promotion("standard"):
                is_exact.append((cast == leaf).all())
                cast = jnp.where(cast == 0, 0, cast).astype(wide)  # Or -0.0 would differ from 0.0.
            words.append(lax.bitcast_convert_type(cast, np.uint32).ravel())
        return jnp.concatenate(words or [jnp.zeros(1, np.uint32)]), jnp.array(is_exact, bool)

    def unpack(self, words: Input) -> Any:
        """The states of words `[..., W]`, in NumPy or JAX."""
        leaves, begin = [], 0
        fields = self.shapes, self.dtypes, self._wide, self._widths
        for shape, dtype, wide, width in zip(*fields, strict=True):
            part = words[..., begin : begin + width].copy().view(wide)
            leaves.append(part.astype(dtype).reshape(words.shape[:-1] + shape))
            begin += width
        return self.structure.unflatten(leaves)


def describe_state(state: Any) -> str:
    """A state of NumPy arrays, for a message. Of a long array it gives only the shape."""

    def brief(x: np.ndarray) -> Any:
        return x.tolist() if x.size <= _SHOWN_ENTRIES else f"{x.dtype}{list(x.shape)}"

    return repr(jax.tree.map(brief, state))


def _first_slot(words: Input, num_slots: int) -> Input:
    """Where the search for each row of `words[N, W]` begins, the same in NumPy and in JAX."""

    def mixed(x: Input) -> Input:
        x = (x ^ (x >> 16)) * _MULTIPLIERS[1]
        x = (x ^ (x >> 13)) * _MULTIPLIERS[2]
        return x ^ (x >> 16)

    places = np.arange(1, words.shape[1] + 1, dtype=np.uint32)[None] * _MULTIPLIERS[0]
    hashes = mixed(namespace(words).einsum("nw->n", mixed(words + places)).astype(np.uint32))
    return hashes & np.uint32(num_slots - 1)


def _as_items(rows: np.ndarray) -> np.ndarray:
    """Each row as one item, which NumPy moves and compares faster than a short axis."""
    return np.ascontiguousarray(rows).view(f"S{rows.shape[1] * rows.itemsize}")[:, 0]


class Numbering:
    """A hash table on the host that numbers rows of words as they come, many at a time."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self.words = np.zeros((0, width), np.uint32)
        self.slots = np.zeros(0, np.int32)

    def add(self, rows: np.ndarray) -> np.ndarray:
        """The number of each row. Those that are new take the next numbers."""
        if self.count + len(rows) > len(self.words):
            self._grow(self.count + len(rows))
        numbers, last = np.empty(len(rows), np.int32), len(self.slots) - 1
        waiting, slot = np.arange(len(rows)), _first_slot(rows, len(self.slots)).astype(np.intp)
        items, known = _as_items(rows), _as_items(self.words)
        while len(waiting):
            found = self.slots[slot]
            if len(empty := (found == ABSENT).nonzero()[0]):
                # The rows that meet in an empty slot all write their place in it, in reverse, so
                # that the first one's is left. That row gets the slot.
                wanted = slot[empty]
                self.slots[wanted[::-1]] = empty[::-1]
                new = empty[self.slots[wanted] == empty]
                begin, self.count = self.count, self.count + len(new)
                self.slots[slot[new]] = np.arange(begin, self.count)
                known[begin : self.count] = items[waiting[new]]
                found[empty] = self.slots[wanted]
            numbers[waiting] = found
            differs = (known[found] != items[waiting]).nonzero()[0]  # These try the next slot.
            waiting, slot = waiting[differs], (slot[differs] + 1) & last
        return numbers

    def _grow(self, least: int) -> None:
        room, width, known = 1 << least.bit_length(), self.words.shape[1], self.words[: self.count]
        check_memory(f"a table of {least:,} states", 4 * room * (width + _SLOTS_A_STATE))
        self.words = np.empty((room, width), np.uint32)
        self.words[: self.count] = known
        self.slots = np.full(_SLOTS_A_STATE * room, ABSENT, np.int32)
        waiting, slot = np.arange(self.count), _first_slot(known, len(self.slots))
        while len(waiting):
            is_empty = self.slots[slot] == ABSENT
            self.slots[slot[is_empty]] = waiting[is_empty]
            left = self.slots[slot] != waiting
            waiting, slot = waiting[left], (slot[left] + 1) & (len(self.slots) - 1)


def look_up(slots: Array, known: Array, words: Array) -> Array:
    """The number that a `Numbering`, with these slots and known words, gave to one row."""

    def is_taken_by_another(slot: Array) -> Array:
        return (slots[slot] != ABSENT) & (known[slots[slot]] != words).any()

    first, last = _first_slot(words[None], len(slots))[0], np.uint32(len(slots) - 1)
    return slots[lax.while_loop(is_taken_by_another, lambda slot: (slot + 1) & last, first)]
