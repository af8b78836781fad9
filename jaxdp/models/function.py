"""A model given as a function of state, action and random event."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxdp.core.checks import check_memory, keep_possible
from jaxdp.core.pytrees import STATIC, model
from jaxdp.core.reductions import gather
from jaxdp.models import capabilities
from jaxdp.models.base import Table
from jaxdp.models.sharded import AXIS, distribute, in_parts
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.step import NumberedStep
from jaxdp.models.transitions import Outcomes, outcomes
from jaxdp.textbook.model import MDP
from jaxdp.unstable.compiling import compiled


@model
class FunctionMDP(Table):
    """See `function_mdp`. It stores expected rewards, and computes transitions as it needs them."""

    params: Any
    actions: Array | None
    """`[1, S]`, each state's only action if the model follows a policy."""
    step: NumberedStep

    @property
    def row_length(self) -> int:
        return self.step.num_events

    def lists(self, numbers: Array) -> tuple[Array, Array]:
        """Successors and scaled probabilities, `[n, A, E]`."""
        return self._transitions(numbers)[:2]

    def _transitions(self, numbers: Array) -> tuple[Array, Array, Array, Array | None]:
        """`lists`, each transition's reward, and the probabilities of those that are done."""
        actions = self.step.actions if self.actions is None else self.actions[:, numbers].T
        used = (self.rewards[:, numbers] > -jnp.inf).T & ~self.terminal[numbers][:, None]
        chances, successors, payoffs, done = self.step.rows(
            self.params, numbers, actions, used if self.step.has_choices else None
        )
        chances = jnp.where(used[..., None], chances.astype(self.dtype), 0)
        mass = chances.sum(-1, keepdims=True)
        payoffs = jnp.where(chances > 0, payoffs.astype(self.dtype), 0)
        chances, ended = keep_possible(chances, chances / jnp.where(mass > 0, mass, 1)), None
        if done is not None:
            chances, ended = jnp.where(done, 0, chances), jnp.where(done, chances, 0)
        return jnp.maximum(successors, 0), chances, payoffs, ended

    def _over_states(self, rows: Callable[[Any, Array, Array], Array], value: Array) -> Array:
        """`rows(model, value, numbers)` over all states. A sharded model runs it in parts."""
        return self.step.in_blocks(functools.partial(rows, self, value), self.num_actions)

    def _reduce(self, value: Array, over_events: Callable[[Array, Array, Array], Array]) -> Array:
        def rows(mdp: FunctionMDP, value: Array, numbers: Array) -> Array:
            successors, chances = mdp.lists(numbers)
            # Without the barrier XLA fuses the step into the gather, and cannot vectorise it.
            successors = lax.optimization_barrier(successors)
            return over_events(chances, gather(value, successors), value[numbers][:, None, None]).T

        return self._over_states(rows, value)

    def expect(self, value: Array) -> Array:
        return self._reduce(value, lambda p, there, _: (p * there).sum(-1))

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        return self._reduce(value, lambda p, there, here: (p * through(there - here)).sum(-1))

    def largest(self, value: Array) -> Array:
        return self._reduce(value, lambda p, there, _: jnp.where(p > 0, there, -jnp.inf).max(-1))

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        successors, chances = self.lists(jnp.int32(state)[None])
        return successors[0], chances[0]

    def restrict(self, action: Array) -> MDP:
        if self.actions is not None:
            return self
        return dataclasses.replace(self, actions=action[None], **self.tables_for(action))

    def outcomes_of(self, state: Array) -> Outcomes:
        rows = self._transitions(jnp.int32(state)[None])
        return outcomes(self, state, *jax.tree.map(lambda x: x[0], rows))

    def stored(self) -> MDP:
        # Each transition has a successor, a probability and a reward, and saving copies them.
        size = 2 * capabilities.work(self) * (np.dtype(np.int32).itemsize + 2 * self.dtype.itemsize)
        check_memory(f"a table of {capabilities.work(self):,} transitions", size)
        successors, chances, payoffs, ended, differ = _tabulated(self)
        if not np.asarray(differ).any():
            payoffs = ended = None
        return SparseMDP(
            **{field.name: getattr(self, field.name) for field in dataclasses.fields(Table)},
            successors=successors,
            probabilities=chances,
            payoffs=payoffs,
            done_probabilities=ended,
        )

    def split(self, mesh: Mesh) -> MDP | None:
        return distribute(self, ShardedFunctionMDP, mesh)


@compiled
def _tabulated(mdp: FunctionMDP) -> list[Any]:
    """The lists `[E, A, S]`, and whether the rewards differ within each row."""

    def lists(numbers: Array) -> list[Any]:
        successors, chances, payoffs, ended = mdp._transitions(numbers)
        can_happen = (chances if ended is None else chances + ended) > 0
        most, least = (jnp.where(can_happen, x, -jnp.inf).max(-1) for x in (payoffs, -payoffs))
        return jax.tree.map(jnp.transpose, [successors, chances, payoffs, ended, most > -least])

    return mdp.step.in_blocks(lists, mdp.num_actions)


@model
class ShardedFunctionMDP(FunctionMDP):
    """Each device computes the transitions of its share of the states."""

    mesh: Mesh = dataclasses.field(metadata=STATIC)

    def _over_states(self, rows: Callable[[Any, Array, Array], Array], value: Array) -> Array:
        count = -(-self.num_states // self.mesh.size)

        def share(mdp: FunctionMDP, value: Array) -> Array:
            first = lax.axis_index(AXIS) * count
            return mdp.step.in_blocks(
                lambda numbers: rows(mdp, value, numbers), mdp.num_actions, first, count
            )

        return in_parts(self.mesh, share, P(), P())(self, value)[:, : self.num_states]
