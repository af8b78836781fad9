"""A model whose step is a decision, then chance, then a Markov coordinate that nothing steers.

An expectation is taken from the last stage back, so it costs the sum of the stages.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxdp.core.cancellation import mean_reward
from jaxdp.core.checks import check_memory, is_traced
from jaxdp.core.device import is_cpu
from jaxdp.core.pytrees import STATIC, model
from jaxdp.core.reductions import anywhere, gather, roundoff, top
from jaxdp.models import capabilities
from jaxdp.models.chance import Centred, Chance, Exogenous, Through
from jaxdp.models.decision import ComputedMoves, Moves
from jaxdp.models.sharded import AXIS, distribute
from jaxdp.models.step import join_blocks
from jaxdp.models.transitions import Outcomes
from jaxdp.textbook.model import MDP
from jaxdp.unstable.compiling import compiled

BLOCK_PAIRS = 2**15
"""State-action pairs taken at a time, so that their action values stay in a CPU's cache."""
ACCELERATOR_PAIRS = 2**24
"""The same on an accelerator, where blocks only save memory, and each costs kernel launches."""


@model
class StagedMDP(MDP):
    """See `staged_mdp`."""

    start: Array
    terminal: Array
    valid: Array
    reward_error: Array
    decision: Moves | ComputedMoves
    num_afterstates: int = dataclasses.field(metadata=STATIC)
    _: dataclasses.KW_ONLY
    chance: Chance | None = None
    exogenous: Exogenous | None = None

    saved_as = "staged"
    stores_policies = True

    @property
    def num_actions(self) -> int:
        return self.decision.num_actions

    @property
    def _lengths(self) -> tuple[int, int]:
        """The outcomes of chance and of the exogenous draw; 0 for a stage that is absent."""
        events = 0 if self.chance is None else self.chance.rows.row_length
        return events, 0 if self.exogenous is None else self.exogenous.length

    @property
    def row_length(self) -> int:
        events, draws = self._lengths
        return max(events, 1) * max(draws, 1)

    @property
    def work(self) -> int:
        events, draws = self._lengths
        return self.num_states * (self.num_actions + draws) + self.num_afterstates * events

    @property
    def relative_error(self) -> float:
        """Each stage rounds as a model of its own would, and the errors add up."""
        return sum(2 * length + 8 for length in (0, *self._lengths)) * roundoff(self.start)

    def _before(self, method: str, value: Array) -> Array:
        """Take a value back through the random stages, by one of their methods: `[S] -> [Y]`."""
        for stage in (self.exogenous, self.chance):
            value = value if stage is None else getattr(stage, method)(value)
        return value

    def _paid(self, moves: Moves) -> tuple[Array, Array | None]:
        """Expected rewards, and the rounding left by gains and losses that cancel."""
        if self.chance is None:
            return moves.paid, None
        rows, available = self.chance.rows, moves.paid > -jnp.inf
        now, later = jnp.where(available, moves.paid, 0), _at(rows.rewards[0], moves.after)
        mean, error = mean_reward(now + later, abs(now) + abs(later))
        error += _at(rows.reward_errors[0], moves.after)
        return jnp.where(available, mean, -jnp.inf), error

    @property
    @compiled  # Or reading it off a concrete model would run one operation at a time.
    def rewards(self) -> Array:
        return self._paid(self.decision.moves())[0]

    @property
    def available(self) -> Array:
        if isinstance(self.decision, Moves) and not is_traced(self.decision):
            return np.asarray(self.decision.paid) > -np.inf  # type: ignore[return-value]
        return _available(self.decision)

    @property
    def row_errors(self) -> Array | None:
        return None if self.chance is None else self._paid(self.decision.moves())[1]

    @property
    def _done(self) -> Array | None:
        """`[1, Y]`, the chance that the event ends the episode, if it can."""
        return None if self.chance is None else self.chance.rows.done

    @property
    def ending(self) -> Array:
        done = jnp.zeros((self.num_actions, self.num_states), self.dtype)
        if self._done is not None:
            done = _at(self._done[0], self.decision.moves().after)
        if self.decision.may_end:
            done = jnp.where(self.decision.moves().done, 1, done)
        return jnp.where(self.terminal[None], 1, done)

    @property
    def has_end(self) -> Array:
        by_chance = self._done is not None and anywhere(self._done > 0)
        by_decision = self.decision.may_end and _any_done(self.decision)
        return anywhere(self.terminal) | by_chance | by_decision

    def expect(self, value: Array) -> Array:
        return _at(self._before("expect", value), self.decision.moves().after)

    def largest(self, value: Array) -> Array:
        return _at(self._before("largest", value), self.decision.moves().after, -np.inf)

    def drift(self, value: Array, through: Through = jnp.positive) -> Array:
        later, after = Centred(value, jnp.zeros_like(value)), self.decision.moves().after
        if self.exogenous is not None:
            later = self.exogenous.centred(value, through)
        if self.chance is not None:
            later = self.chance.centred(later, through)
        onward = jnp.where(after < self.num_afterstates, 1 - self.ending, 0)
        return _at(later.drift, after) + onward * through(_at(later.centre, after) - value[None])

    def _worth(self, value: Array, gamma: Array) -> Array:
        """`[Y]`, the value of each afterstate."""
        later = gamma * self._before("expect", value)
        return later if self.chance is None else self.chance.rows.rewards[0] + later

    def q(self, value: Array, gamma: Array) -> Array:
        moves = self.decision.moves()
        return moves.paid + _at(self._worth(value, gamma), moves.after)

    def read_q(self, read: Callable[..., Any], value: Array | None, gamma: Array, *own: Any) -> Any:
        worth = None if value is None else self._worth(value, gamma)

        def read_block(moves: Moves, *own: Any) -> Any:
            q = self._paid(moves)[0] if worth is None else moves.paid + _at(worth, moves.after)
            return read(q, *own)

        return self._over_states(read_block, *own)

    def _over_states(self, read: Callable[..., Any], *own: Array) -> Any:
        """`read(moves, *own)` over all states. A sharded model runs it in parts."""
        return read_moves(read, self.decision, own, 0, self.num_states)

    def reward_range(self) -> tuple[Array, Array]:
        def ends(rewards: Array) -> tuple[Array, Array]:
            return -top(jnp.where(rewards > -jnp.inf, -rewards, -jnp.inf)), top(rewards)

        return self.read_q(ends, None, jnp.zeros(()))

    def restrict(self, action: Array) -> MDP:
        return dataclasses.replace(self.for_solvers(), decision=self.decision.restrict(action))

    def for_solvers(self) -> "StagedMDP":
        return dataclasses.replace(
            self, chance=self.chance and Chance(capabilities.for_solvers(self.chance.rows))
        )

    def stored(self) -> MDP:
        pairs = self.num_states * self.num_actions
        check_memory(f"a table of {pairs:,} decisions", pairs * (4 + self.dtype.itemsize))
        chance = self.chance and Chance(capabilities.stored(self.chance.rows))
        return dataclasses.replace(self, decision=_moves(self.decision), chance=chance)

    def split(self, mesh: Mesh) -> MDP | None:
        return distribute(self, ShardedStagedMDP, mesh)

    def outcomes_of(self, state: Array) -> Outcomes:
        moves = self.decision.block(jnp.int32(state), 1)
        is_used = moves.after < self.num_afterstates
        paid, after = moves.paid, jnp.where(is_used, moves.after, 0)
        found = Outcomes(after, jnp.ones_like(paid), jnp.zeros_like(paid), ~is_used)
        if self.chance is not None:
            found = Outcomes(
                *(x[:, 0] for x in jax.vmap(self.chance.rows.outcomes_of)(after[:, 0]))
            )
        is_first = np.arange(found.done.shape[1])[None] == 0
        done, is_over = found.done | ~is_used, self.terminal[state]
        is_over = is_over if moves.done is None else is_over | moves.done
        found = Outcomes(
            jnp.where(done, state, found.next_state).astype(jnp.int32),
            jnp.where(is_used, found.probability, (is_first & is_over).astype(self.dtype)),
            paid + jnp.where(is_used, found.reward, 0),
            done,
        )
        return found if self.exogenous is None else self.exogenous.follow(found)

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        found = self.for_solvers().outcomes_of(state)
        return found.next_state, jnp.where(found.done, 0, found.probability)


@model
class ShardedStagedMDP(StagedMDP):
    """Every device holds the stages, and chooses the actions of its share of the states."""

    mesh: Mesh = dataclasses.field(metadata=STATIC)

    def _over_states(self, read: Callable[..., Any], *own: Array) -> Any:
        count = -(-self.num_states // self.mesh.size)
        begins = np.minimum(count * np.arange(self.mesh.size), self.num_states - count)

        def share(begin: Array) -> Any:
            found = read_moves(read, self.decision, own, begin[0], count)
            return jax.tree.map(jnp.transpose, found)

        split: Any = jax.shard_map(
            share, mesh=self.mesh, in_specs=P(AXIS), out_specs=P(AXIS), check_vma=False
        )
        states = np.arange(self.num_states)
        places = states + (count * np.arange(self.mesh.size) - begins)[states // count]
        return jax.tree.map(lambda x: x[places].T, split(begins.astype(np.int32)))


@compiled
def _moves(decision: Moves | ComputedMoves) -> Moves:
    return decision.moves()


@compiled
def _available(decision: Moves | ComputedMoves) -> Array:
    return decision.moves().paid > -jnp.inf


@compiled
def _any_done(decision: Moves | ComputedMoves) -> Array:
    return decision.moves().done.any()


def _at(worth: Array, after: Array, nowhere: float = 0.0) -> Array:
    """Each pair's entry of a vector over afterstates, or `nowhere` if it has no afterstate."""
    return gather(jnp.append(worth, np.array([nowhere], worth.dtype)), after)


def read_moves(
    read: Callable[..., Any],
    decision: Moves | ComputedMoves,
    own: tuple[Array, ...],
    first: Array | int,
    count: int,
) -> Any:
    """`read(moves, *own)` for `count` states, a block at a time. States are on the last axis."""
    pairs = BLOCK_PAIRS if is_cpu() else ACCELERATOR_PAIRS

    def part(begin: Array | int, size: int) -> Any:
        parts = (lax.dynamic_slice_in_dim(x, first + begin, size, -1) for x in own)
        return read(decision.block(first + begin, size), *parts)

    return join_blocks(part, count, -(-count * decision.num_actions // pairs))
