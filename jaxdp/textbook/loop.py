"""The one loop that runs every algorithm."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.control import batch_like, select_active, while_any
from jaxdp.textbook.algorithms import Algorithm, Iterate, Pace
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.stop import Never, StopRule


class Schedule(NamedTuple):
    """How many sweeps to make between two tests of the stop, each of which costs a few sweeps."""

    first: int = 1
    fewest: int = 1
    most: int = 1

    def sweeps_after(self, done: Array) -> Array | int:
        """A quarter of the sweeps so far, so that a run overshoots by an eighth on average."""
        if self.first == self.fewest == self.most:
            return self.first
        return jnp.where(done == 0, self.first, jnp.clip(done // 4, self.fewest, self.most))


class Run(NamedTuple):
    """How far a run has come."""

    value: Array
    policy: Any
    iterations: Array
    sweeps: Array
    is_last: Array
    """Whether the algorithm sees no use in another step."""
    notes: Any
    """What the stop rule has noted, such as the error bound."""
    memory: Any = None


def iterate(
    algorithm: Algorithm,
    bellman: Bellman,
    start: Iterate,
    stop: StopRule = Never(),  # noqa: B008, it is immutable
    limit: Array | int | None = None,
    schedule: Schedule = Schedule(),  # noqa: B008
) -> Run:
    """Take steps until the stop rule, the algorithm or the limit on iterations ends the run."""
    most = algorithm.limit(bellman) if limit is None else limit

    def is_unfinished(run: Run) -> Array:
        return bellman.active & ~stop.is_met(run.notes) & ~run.is_last & (run.iterations < most)

    def advance(state: tuple[Array, Run]) -> tuple[Array, Run]:
        done, run = state
        sweeps = schedule.sweeps_after(done)
        if algorithm.is_sweeping and limit is not None:
            sweeps = jnp.clip(limit - done, 1, sweeps)
        active = is_unfinished(run)
        step = algorithm.step(
            dataclasses.replace(bellman, active=active),
            Iterate(run.value, run.policy, run.memory),
            Pace(sweeps, done, stop.goal(run.notes)),
        )
        new = Run(
            value=step.iterate.value,
            policy=step.iterate.policy,
            iterations=run.iterations + (sweeps if algorithm.is_sweeping else 1),
            sweeps=run.sweeps + step.sweeps,
            is_last=jnp.asarray(step.is_last),
            notes=stop.update(run.notes, step, run.sweeps + step.sweeps),
        )
        # When several problems are solved together, one that has finished keeps its results.
        old = run._replace(memory=None, policy=new.policy if is_first_random else run.policy)
        return done + sweeps, select_active(active, new, old)._replace(memory=step.iterate.memory)

    value, policy, memory = algorithm.start(bellman, start)
    value, zero = jnp.zeros_like(bellman.mdp.start) if value is None else value, jnp.int32(0)
    first = Run(value, policy, zero, zero, jnp.bool_(False), stop.first(), memory)
    state = zero, batch_like(bellman.active, first)
    # A loop's state has one shape, so a random first policy gets a step of its own.
    if is_first_random := policy is not None and policy.ndim > bellman.rule.policy_ndim:
        state, is_first_random = advance(state), False
    return while_any(lambda state: is_unfinished(state[1]), advance, state)[1]
