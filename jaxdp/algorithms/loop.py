"""The one loop that runs every algorithm."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.algorithms.base import Algorithm, Pace, Start, Step
from jaxdp.bellman.equation import Bellman
from jaxdp.certificate.stop import StopRule
from jaxdp.core.lanes import any_lane, if_live, per_lane
from jaxdp.core.reductions import norm
from jaxdp.core.solution import History, unused


class Run(NamedTuple):
    """How far a run has come."""

    value: Array
    policy: Array | None
    """`greedy(q(value))`, if the algorithm had it at hand."""
    iterations: Array
    sweeps: Array
    is_last: Array
    """The algorithm's own word that it has finished."""
    watch: Any
    """What the stop rule has noted."""
    history: History | None

    @classmethod
    def first(cls, bellman: Bellman, value: Array, stop: StopRule, rows: int = 0) -> "Run":
        """A run that has yet to begin, with room for this many rows of history."""
        zero, history = jnp.int32(0), None
        if rows:
            row = jax.eval_shape(lambda: _row(bellman, Step(value, value, 0)))
            history = jax.tree.map(lambda x: unused(x, (rows,)), row)
        return cls(value, None, zero, zero, jnp.bool_(False), stop.first(), history)


def iterate(
    algorithm: Algorithm,
    bellman: Bellman,
    stop: StopRule,
    start: Start,
    run: Run,
    limit: Array | int | None = None,
) -> tuple[Run, Any]:
    """Step until the stop rule, the algorithm or the limit ends the run. Gives the memory too."""
    most = run.iterations + algorithm.limit(bellman) if limit is None else limit

    def unfinished(run: Run) -> Array:
        return bellman.active & ~stop.is_met(run.watch) & ~run.is_last & (run.iterations < most)

    def advance(carry: tuple[Array, Run, Any]) -> tuple[Array, Run, Any]:
        count, run, memory = carry
        live = dataclasses.replace(bellman, active=unfinished(run))
        # The count is the same in all lanes, so that they can share the loop over their sweeps.
        length = stop.interval(count) if algorithm.is_sweeping else 1
        length = length if limit is None else jnp.minimum(length, jnp.maximum(limit - count, 1))
        step, history = _steps(
            algorithm, live, run, memory, Pace(length, stop.goal(run.watch), count)
        )
        sweeps = run.sweeps + step.sweeps
        watch = stop.update(run.watch, step.value, step.change, _moved(step), sweeps)
        counts = run.iterations + length, sweeps, jnp.asarray(step.is_last)
        new = Run(step.value, step.policy, *counts, watch, None)
        # A finished lane keeps its results, and its memory if that is an answer too.
        kept = if_live(live.active, new, run._replace(history=None))._replace(history=history)
        if algorithm.needs_policy and step.memory.shape == memory.shape:
            return count + length, kept, if_live(live.active, step.memory, memory)
        return count + length, kept, step.memory

    memory = algorithm.start(bellman, start)
    if algorithm.gives_policy:  # Before any step, it is greedy for the start.
        run = run._replace(policy=memory[0])
    carry = jnp.int32(0), *per_lane(bellman.active, (run, memory))
    if start.policy is not None and start.policy.ndim == 2:
        carry = advance(carry)  # Later policies may be actions, and a loop's carry has one shape.
    return lax.while_loop(lambda carry: any_lane(unfinished(carry[1])), advance, carry)[1:]


def _moved(step: Step) -> Array:
    return step.change if step.moved is None else step.moved


def _row(bellman: Bellman, step: Step) -> History:
    return History(norm(_moved(step)), step.value, bellman.greedy(bellman.q(step.value)).T)


def _steps(
    algorithm: Algorithm, bellman: Bellman, run: Run, memory: Any, pace: Pace
) -> tuple[Step, History | None]:
    """One step, or if there is a history, as many single ones with a row for each."""
    if run.history is None:
        return algorithm.step(bellman, run.value, memory, pace), None

    def recorded(i: Array | int, carry: tuple[Step, History]) -> tuple[Step, History]:
        last, history = carry
        step = algorithm.step(bellman, last.value, last.memory, pace._replace(iterations=1))
        index = jnp.where(bellman.active, run.iterations + i, len(history.residual))
        history = lax.cond(
            any_lane(index < len(history.residual)),
            lambda: jax.tree.map(
                lambda rows, row: rows.at[index].set(row, mode="drop"), history, _row(bellman, step)
            ),
            lambda: history,
        )
        return step._replace(sweeps=jnp.int32(last.sweeps + step.sweeps)), history

    first = recorded(0, (Step(run.value, run.value, 0, memory), run.history))
    return lax.fori_loop(1, pace.iterations, recorded, first) if algorithm.is_sweeping else first
