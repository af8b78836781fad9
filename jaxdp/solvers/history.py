"""Recording the iterations of any algorithm."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.control import any_lane
from jaxdp.core.pytrees import model
from jaxdp.core.reductions import norm
from jaxdp.core.solution import History, unused
from jaxdp.textbook.algorithms import Algorithm, Iterate, Pace, Step
from jaxdp.textbook.bellman import Bellman


class Record(NamedTuple):
    """The memory of a recorded algorithm."""

    history: History
    row: Array
    """The next row to write. Those beyond the end are dropped."""
    memory: Any = None
    """The algorithm's own."""

    @classmethod
    def empty(cls, bellman: Bellman, rows: int) -> "Record":
        """Room for this many iterations."""
        value = bellman.mdp.start
        row = jax.eval_shape(lambda: _row(bellman, Step(Iterate(value), value, 0)))
        return cls(jax.tree.map(lambda x: unused(x, (rows,)), row), jnp.int32(0))


def _row(bellman: Bellman, step: Step) -> History:
    value, moved = step.iterate.value, step.change if step.moved is None else step.moved
    return History(norm(moved), value, bellman.greedy(bellman.q(value)).T)


@model
class Recorded(Algorithm):
    """An algorithm that takes its iterations one at a time, and writes a row for each."""

    algorithm: Algorithm
    record: Record

    @property
    def is_sweeping(self) -> bool:  # type: ignore[override]
        return self.algorithm.is_sweeping

    def limit(self, bellman: Bellman) -> Array | int:
        return self.algorithm.limit(bellman)

    def start(self, bellman: Bellman, given: Iterate) -> Iterate:
        first = self.algorithm.start(bellman, given)
        return first._replace(memory=self.record._replace(memory=first.memory))

    def step(self, bellman: Bellman, old: Iterate, pace: Pace) -> Step:
        if not self.is_sweeping:
            return self._iterate_once(bellman, old, pace)
        one = pace._replace(sweeps=1)
        first = self._iterate_once(bellman, old, one)
        last = lax.fori_loop(
            1, pace.sweeps, lambda _, step: self._iterate_once(bellman, step.iterate, one), first
        )
        return last._replace(sweeps=pace.sweeps)

    def _iterate_once(self, bellman: Bellman, old: Iterate, pace: Pace) -> Step:
        history, row, memory = old.memory
        step = self.algorithm.step(bellman, old._replace(memory=memory), pace)
        room = len(history.residual)
        place = jnp.where(bellman.active, row, room)

        def write() -> History:
            new = _row(bellman, step)
            return jax.tree.map(lambda rows, x: rows.at[place].set(x, mode="drop"), history, new)

        history = lax.cond(any_lane(place < room), write, lambda: history)
        record = Record(history, row + 1, step.iterate.memory)
        return step._replace(iterate=step.iterate._replace(memory=record))
