"""A gridworld that stores no transitions: a move is a shift of the value vector."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.cancellation import CANCELLING_ROUNDINGS, mean_reward
from jaxdp.core.checks import is_traced
from jaxdp.core.pytrees import STATIC, model
from jaxdp.core.reductions import anywhere, peaks, roundoff, stacked
from jaxdp.core.sweeping import wide_sweeps
from jaxdp.models import stencil
from jaxdp.models.transitions import Outcomes
from jaxdp.textbook.model import MDP

MOVES = ((-1, 0), (1, 0), (0, -1), (0, 1))
"""The change in (row, column) for up, down, left and right."""
WAYS = ((0, 2, 3), (1, 2, 3), (2, 0, 1), (3, 0, 1))
"""For each action, the move that it means and the two to its sides."""


@model
class GridMDP(MDP):
    """See `jaxdp.envs.gridworld`."""

    start: Array
    terminal: Array
    """`[S]`, true for exits and also for walls, which are worth 0."""
    walls: Array
    can_move: Array
    """`[4, S]`, false where an edge or a wall is in the way."""
    cell_rewards: Array
    slip: Array
    valid: Array
    rows: int = dataclasses.field(metadata=STATIC)
    cols: int = dataclasses.field(metadata=STATIC)

    saved_as = "grid"

    @property
    def num_actions(self) -> int:
        return 4

    @property
    def row_length(self) -> int:
        return 3

    @property
    def is_listed(self) -> bool:
        return True  # Its entries follow from a cell's number, at the cost of a sweep.

    @jax.jit
    def _landings(self, value: Array) -> list[Array]:
        return stencil.landings(value, self.can_move, self.cols)

    @jax.jit
    def _slipped(self, landings: Sequence[Array]) -> Array:
        """The mean over where each action really goes: as meant, or to either side."""
        up, down, left, right = landings
        ahead = stacked(up, down, left, right)
        aside = stacked(left + right, left + right, up + down, up + down)
        return jnp.where(self.terminal[None], 0, (1 - self.slip) * ahead + self.slip / 2 * aside)

    def expect(self, value: Array) -> Array:
        return self._slipped(self._landings(value))

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        return self._slipped([through(x - value) for x in self._landings(value)])

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        strides = np.array([down * self.cols + right for down, right in MOVES], np.int32)
        landings = jnp.where(self.can_move[:, state], state + strides, state)
        chances = jnp.stack([1 - self.slip, self.slip / 2, self.slip / 2])
        chances = jnp.where(self.terminal[state], 0, jnp.broadcast_to(chances, (4, 3)))
        return landings[np.array(WAYS)], chances

    def outcomes_of(self, state: Array) -> Outcomes:
        cells, chances = self.successors_of(state)
        # A terminal cell's one outcome is to end. `self.rewards` would compute every cell's.
        done = jnp.broadcast_to(self.terminal[state], cells.shape)
        chances = jnp.where(done, np.eye(1, 3, dtype=self.dtype), chances)
        paid = jnp.where(done, 0, self.cell_rewards[cells])
        return Outcomes(jnp.where(done, state, cells), chances, paid, done)

    def largest(self, value: Array) -> Array:
        up, down, left, right = self._landings(value)
        across, along = jnp.maximum(left, right), jnp.maximum(up, down)
        ahead = jnp.where(self.slip < 1, stacked(up, down, left, right), -jnp.inf)
        aside = jnp.where(self.slip > 0, stacked(across, across, along, along), -jnp.inf)
        return jnp.where(self.terminal[None], -jnp.inf, jnp.maximum(ahead, aside))

    def q(self, value: Array, gamma: Array) -> Array:
        return self.expect(self.cell_rewards + gamma * value)

    def _best(self, worth: Array) -> Array:
        best = stencil.best_move(self._landings(worth), 1 - self.slip, self.slip / 2)
        return jnp.where(self.terminal, 0, best)

    def _backup(self, value: Array, gamma: Array) -> Array:
        return self._best(self.cell_rewards + gamma * value)

    def _stencil(self, gamma: Array) -> stencil.Stencil:
        return stencil.Stencil(self.can_move, self.terminal, self.cell_rewards, self.slip, gamma)

    relaxes_in_place = True

    def relax(self, value: Array, gamma: Array, count: Array | int) -> Array:
        worth = self.cell_rewards + gamma * value
        return self._best(
            stencil.sweep_red_black(self._stencil(gamma), worth, self.cols, count - 1)
        )

    def backups(self, value: Array, gamma: Array, count: Array | int) -> Array:
        worth = self.cell_rewards + gamma * value
        if isinstance(count, int) and count <= 1:
            return self._best(worth) if count else value
        worth = wide_sweeps(stencil.worth_sweep(self.cols), self._stencil(gamma), worth, count - 1)
        return jnp.where(count > 0, self._best(worth), value)

    def reward_range(self) -> tuple[Array, Array]:
        zero = jnp.zeros_like(self.cell_rewards)
        negated = dataclasses.replace(self, cell_rewards=-self.cell_rewards)
        return -negated._backup(zero, zero[0]), self._backup(zero, zero[0])

    @property
    def rewards(self) -> Array:
        mean, size = self.expect(self.cell_rewards), self.expect(abs(self.cell_rewards))
        return mean_reward(mean, size)[0]

    @property
    def reward_error(self) -> Array:
        gain, loss = peaks(self.cell_rewards, -self.cell_rewards)
        return 2 * CANCELLING_ROUNDINGS * roundoff(gain) * jnp.maximum(jnp.minimum(gain, loss), 0)

    @property
    def row_errors(self) -> Array:
        # What cancels is twice the smaller of the expected gain and the expected loss.
        gain, loss = (self.expect(jnp.maximum(sign * self.cell_rewards, 0)) for sign in (1, -1))
        return 2 * CANCELLING_ROUNDINGS * roundoff(gain) * jnp.minimum(gain, loss)

    @property
    def available(self) -> Array:
        return np.broadcast_to(True, (4, self.num_states))  # type: ignore[return-value]

    @property
    def ending(self) -> Array:
        return jnp.broadcast_to(self.terminal.astype(self.dtype), (4, self.num_states))

    @property
    def has_end(self) -> Array:
        return anywhere(self.terminal & ~self.walls)

    def may_gain(self) -> bool:
        return is_traced(self.cell_rewards) or bool((np.asarray(self.cell_rewards) > 0).any())
