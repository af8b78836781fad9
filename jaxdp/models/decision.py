"""The first stage of a staged model: an action pays a reward and leads to an afterstate.

A decision is a step with one event. `Moves` stores it, and `ComputedMoves` computes it when asked.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.checks import Input
from jaxdp.core.pytrees import STATIC, model
from jaxdp.core.reductions import pick
from jaxdp.models.step import NumberedStep


@model
class Moves:
    """A decision as tables, `[A, S]`."""

    paid: Input
    """The rewards: `-inf` where the action is unavailable."""
    after: Input
    """The afterstates. Where there is none, because the action is unavailable or done or the state
    is terminal, this is one past the last afterstate."""
    done: Input = None
    """Where the action ends the episode, if any can."""

    saved_as = "decision"

    @property
    def num_actions(self) -> int:
        return self.paid.shape[-2]

    @property
    def may_end(self) -> bool:
        """Whether the tables include `done`."""
        return self.done is not None

    def moves(self) -> "Moves":
        """The whole tables."""
        return self

    def block(self, begin: Array | int, size: int) -> "Moves":
        """The tables of `size` states, from `begin` on."""
        return jax.tree.map(lambda table: lax.dynamic_slice_in_dim(table, begin, size, 1), self)

    def restrict(self, action: Array) -> "Moves":
        """The tables of one action in each state."""
        return jax.tree.map(lambda table: pick(table, action)[None], self)


@model
class ComputedMoves:
    """A decision that is too large to store. It has the methods of `Moves`."""

    step: NumberedStep
    dtype: np.dtype = dataclasses.field(metadata=STATIC)

    @property
    def num_actions(self) -> int:
        return self.step.num_actions

    @property
    def may_end(self) -> bool:
        return self.step.may_end

    def moves(self) -> Moves:
        return self.block(0, self.step.num_states)

    def block(self, begin: Array | int, size: int) -> Moves:
        numbers = begin + jnp.arange(size, dtype=jnp.int32)
        return _tabulate(self, numbers, self.step.actions.T)

    def restrict(self, action: Array) -> Moves:
        numbers = jnp.arange(self.step.num_states, dtype=jnp.int32)
        return _tabulate(self, numbers, action[None].astype(jnp.int32))


@jax.custom_jvp
def _tabulate(decision: ComputedMoves, numbers: Array, actions: Array) -> Moves:
    """The moves of states `[n]`, under actions `[A, 1]` or `[1, n]`.

    They are not checked: an afterstate that does not exist has the number -1.
    """
    step = decision.step
    states = step.states.state(numbers[None])
    results = step.results(None, states, actions, jnp.zeros((1, 1), jnp.int32))
    terminal, feasible = step.choices(None, states, actions)
    reward = results.reward.astype(decision.dtype)
    available = feasible & (reward != -np.inf)
    used = available & ~terminal
    if step.terminal is not None:  # A terminal state with no action is given them all.
        available |= terminal & ~available.any(0, keepdims=True)
    paid = jnp.where(available, jnp.where(terminal, 0, reward), -np.inf)
    done = None if results.done is None else used & results.done
    goes_on = used if done is None else used & ~done
    after = jnp.where(goes_on, step.targets.number(results.next_state), step.targets.count)
    return Moves(paid, after, done)


@_tabulate.defjvp
def _tabulate_jvp(primals: Any, tangents: Any) -> tuple[Moves, Moves]:
    """Differentiate only the pairs that are used, since the slopes of the others may be NaN."""
    decision, numbers, actions = primals
    moves = _tabulate(*primals)
    used = moves.after < decision.step.targets.count
    used = used if moves.done is None else used | moves.done

    def paid(decision: ComputedMoves) -> Array:
        rewards = decision.step.rows(None, numbers, actions.T, used.T).reward[..., 0].T
        return jnp.where(used, rewards.astype(decision.dtype), 0)

    slope = jax.jvp(paid, (decision,), tangents[:1])[1]
    zeros = jax.tree.map(jax.custom_derivatives.zero_from_primal, moves)
    return moves, dataclasses.replace(zeros, paid=slope)
