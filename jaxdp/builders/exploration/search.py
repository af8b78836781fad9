"""The breadth-first search for a simulator's states."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxdp.builders.exploration.growth import SAMPLE_SIZE, Parts, find_continuous, find_growing
from jaxdp.builders.exploration.numbering import Numbering
from jaxdp.builders.rows import Given
from jaxdp.builders.sparse import check_lists_size
from jaxdp.core.checks import check_memory

NOWHERE = -1
"""In place of the number of a next state, for a transition that is done or cannot happen."""


class Expansion(NamedTuple):
    """All that can happen in a step from n states. It is checked, and in NumPy."""

    given: Given
    """Transitions `[n, A, E]`, whose next states are rows, `[n, A, E, W]`."""
    keys: np.ndarray | None = None
    """The keys of the next states, or None if every state is its own key."""
    truncated: Any = np.False_
    """`[n, A, E]`, the transitions that are done only because time has run out."""

    @property
    def possible(self) -> np.ndarray:
        """`[n, A, E]`, the transitions that can happen."""
        used = self.given.mask & ~self.given.terminal[:, None]
        can_happen = self.given.probabilities > 0
        return can_happen if used.all() else used[..., None] & can_happen

    def select(self, where: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """The next states of some transitions, and their keys."""

        def rows(table: np.ndarray) -> np.ndarray:
            return table.reshape(where.size, -1).compress(where.ravel(), 0)

        return rows(self.given.next_states), None if self.keys is None else rows(self.keys)


class Simulator(Protocol):
    """What the search needs of a simulator.

    A state is a row of an array. Its key is a row of 32-bit words, and states with equal keys count
    as one.
    """

    def block_size(self, waiting: int) -> int:
        """How many states to expand at once, if so many are waiting."""

    def expand(self, states: np.ndarray) -> Expansion:
        """Take every action in at most `block_size` states."""

    def finish_checks(self) -> None:
        """Make any checks that `expand` has put off."""

    def terminal(self, states: np.ndarray) -> np.ndarray:
        """Which of these states are terminal."""

    def describe(self, state: np.ndarray) -> str:
        """A state as the user knows it."""

    def parts(self, keys: np.ndarray) -> Parts:
        """The numbers that these keys are made of, by name."""


class Limits(NamedTuple):
    """Where a search stops."""

    horizon: int | None
    max_states: int
    refuses_continuous: bool = False
    """Whether to give up as soon as a part of the state looks continuous."""


class Found:
    """The states found so far, by number. Of those with one key, the first stands for all.

    Another state with the same key is kept as its twin, for `check_identity`. A twin that arrived
    after more steps than the first is preferred, since it differs in any counter of steps.
    """

    def __init__(self, states: np.ndarray, keys: np.ndarray | None, horizon: int | None) -> None:
        self.numbering = Numbering((states if keys is None else keys).shape[1])
        self.horizon = horizon
        self.states, self.twins = states[:0], states[:0]
        self.depths = np.zeros(0, np.int32)
        """The fewest steps in which each state can be reached."""
        self.twin_steps = np.zeros(0, np.int32)
        """After how many steps each twin arrived, or -1 if a state has none."""
        self.starts = self.add(states, keys, 0)

    @property
    def count(self) -> int:
        """How many states have been found. The arrays have room for more."""
        return self.numbering.count

    def add(self, states: np.ndarray, keys: np.ndarray | None, steps: Any) -> np.ndarray:
        """The numbers of states that were reached in so many steps. They may be new."""
        known, numbers = self.count, self.numbering.add(states if keys is None else keys)
        if self.count > len(self.depths):
            self._grow(2 * self.count, has_twins=keys is not None)
        self.depths[known : self.count] = np.max(steps, initial=0)
        if keys is None:
            self.states = self.numbering.words
            return numbers
        new = np.flatnonzero(numbers >= known)[::-1]  # Reversed, so that the first is written last.
        self.states[numbers[new]] = states[new]

        # A twin is replaced by a later one, until one has come later than the state itself.
        steps, before = np.broadcast_to(steps, len(numbers)), self.twin_steps[numbers]
        is_better = (before <= self.depths[numbers]) & (steps > before)
        is_better &= steps != self.horizon  # No action is taken at the horizon, so none can differ.
        at = np.flatnonzero(is_better & (states != self.states[numbers]).any(1))
        self.twins[numbers[at]], self.twin_steps[numbers[at]] = states[at], steps[at]
        return numbers

    def _grow(self, room: int, has_twins: bool) -> None:
        def longer(table: np.ndarray) -> np.ndarray:
            check_memory(f"a table of {self.count:,} states", 2 * room * table[:1].nbytes)
            larger = np.empty((room, *table.shape[1:]), table.dtype)
            larger[: len(table)] = table
            return larger

        self.depths = longer(self.depths)
        if has_twins:
            self.states, self.twins = longer(self.states), longer(self.twins)
            missing = room - len(self.twin_steps)
            self.twin_steps = np.pad(self.twin_steps, (0, missing), constant_values=-1)


def search(simulator: Simulator, found: Found, limits: Limits, merges: bool, bar: Any) -> Given:
    """Expand the states in the order of their depths, and return their transitions `[S, A, K]`.

    If `merges`, the equal outcomes of a row become one. `bar` is a progress bar.
    """
    blocks: list[Given] = []
    begin, end, num_starts, next_look = 0, 0, found.count, 1
    while begin < found.count and found.depths[begin] != limits.horizon:
        if begin == end:  # One depth is finished, so all states of the next are known.
            end, size = found.count, simulator.block_size(found.count - begin)
        states = found.states[begin : min(end, begin + size)]
        expansion = simulator.expand(states)
        successors = number_successors(expansion, found, found.depths[begin] + 1)
        block = expansion.given._replace(next_states=np.maximum(successors, 0))
        blocks.append(_merge(block) if merges else block)
        begin += len(states)
        bar.update(len(states))
        if (reached := found.count - num_starts) >= next_look or found.count > limits.max_states:
            next_look = 1 << reached.bit_length()
            bar.set_postfix_str(_check_growth(simulator, found, limits, reached), refresh=False)
        shape = found.count, *blocks[-1].probabilities.shape[1:]
        check_lists_size(shape, block.probabilities.dtype)
    if begin < found.count:
        terminal = simulator.terminal(found.states[begin : found.count])
        blocks.append(_end_at_horizon(terminal, blocks[-1]))
    return _join(blocks)


def number_successors(expansion: Expansion, found: Found, steps: Any) -> np.ndarray:
    """The next states' numbers `[n, A, E]`, or `NOWHERE`. They are reached after so many steps."""
    goes_on = expansion.possible & ~expansion.given.done
    if np.ndim(steps):
        steps = steps[np.nonzero(goes_on)[0]]
    successors = np.full(goes_on.shape, NOWHERE, np.int32)
    successors[goes_on] = found.add(*expansion.select(goes_on), steps)
    return successors


def _merge(block: Given) -> Given:
    """Add up the outcomes of each row that have the same next state, reward and `done`."""
    order = np.lexsort((block.rewards, block.next_states, block.done))
    entries = block.probabilities, block.rewards, block.next_states, block.done
    chances, *outcomes = (np.take_along_axis(x, order, -1) for x in entries)
    is_new = np.ones(order.shape, bool)
    is_new[..., 1:] = np.any([x[..., 1:] != x[..., :-1] for x in outcomes], 0)
    # Rows that are ignored may hold anything, and must not make the others longer.
    is_new[~block.mask | block.terminal[:, None], 1:] = False
    places = *np.nonzero(is_new)[:2], is_new.cumsum(-1)[is_new] - 1

    def table(kept: np.ndarray, like: np.ndarray) -> np.ndarray:
        merged = np.zeros((*order.shape[:2], places[2].max() + 1), like.dtype)
        merged[places] = kept
        return merged

    sums = np.add.reduceat(chances.ravel(), np.flatnonzero(is_new), dtype=np.float64)
    rewards, successors, done = (table(x[is_new], x) for x in outcomes)
    return Given(table(sums, chances), rewards, block.terminal, block.mask, successors, done)


def _end_at_horizon(terminal: np.ndarray, like: Given) -> Given:
    """Rows for the states at the horizon, in which every action ends the episode and pays 0.

    Making those states terminal would not do, since a plan's `final_value` must count there.
    """
    ones = np.ones((len(terminal), like.mask.shape[1], 1), like.probabilities.dtype)
    flags = ones > 0
    return Given(ones, 0 * ones, terminal, flags[..., 0], np.zeros_like(ones, np.int32), flags)


def _join(blocks: list[Given]) -> Given:
    """All blocks as one. Short rows are padded with transitions that cannot happen."""
    length = max(block.probabilities.shape[-1] for block in blocks)

    def padded(x: np.ndarray) -> np.ndarray:
        is_short = x.ndim == 3 and x.shape[-1] < length
        return np.pad(x, ((0, 0), (0, 0), (0, length - x.shape[-1]))) if is_short else x

    return Given(
        *(np.concatenate([padded(x) for x in field]) for field in zip(*blocks, strict=True))
    )


def _check_growth(simulator: Simulator, found: Found, limits: Limits, reached: int) -> str:
    """Say which part of the state keeps growing, and refuse a search that has gone too far."""
    keys = found.numbering.words[: found.count]
    is_over = found.count > limits.max_states
    if reached >= SAMPLE_SIZE:  # The starts do not count, as they are finitely many.
        cause = find_continuous(simulator.parts(keys[-SAMPLE_SIZE:]))
        if cause and (is_over or limits.refuses_continuous):
            raise ValueError(
                f"the simulator's states seem to be continuous: {cause}. An exact model needs "
                "finitely many, so round the state to a grid, or pass a horizon. If they are "
                f"finitely many, pass a max_states above the {found.count:,} found so far"
            )
        if cause:
            return cause
    cause = find_growing(simulator.parts(keys[:: 1 + found.count // SAMPLE_SIZE]))
    if is_over:
        newest = simulator.describe(found.states[found.count - 1])
        raise ValueError(
            f"explore has found more than max_states = {limits.max_states:,} states, the newest "
            f"being {newest}{cause and ', and '}{cause}. Pass a horizon or a higher max_states, "
            "or use identify to leave out a counter or a running total that the step does not read"
        )
    return cause
