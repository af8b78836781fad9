"""What a model is."""

import abc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.pytrees import default, model
from jaxdp.core.reductions import anywhere, peak, roundoff, top
from jaxdp.textbook.rules import Mean, NextStateRule


class MDP(abc.ABC):
    """A finite Markov decision process without its discount: an immutable pytree.

    Users need only `num_states`, `num_actions`, `start` and `terminal`. The rest is what solvers
    ask of a model. Its tables are action-major, `[A, S]`.

    A kind of model needs `rewards`, `ending` and `expect`. All else follows from those, and is
    replaced only to be faster or to round less.

    A row of transitions holds only the ways to continue. The remainder, `ending`, is the chance
    that the episode ends with this step. A terminal state pays 0 and surely ends.
    """

    rewards: Any
    """`[A, S]`, expected rewards; `-inf` where an action is unavailable. A field or a property."""
    ending: Any
    """`[A, S]`, the chance of ending with this step. A field or a property."""

    @abc.abstractmethod
    def expect(self, value: Array) -> Array:
        """`E[value(s')]` for every action: `[S] -> [A, S]`, linear in `value`."""

    def q(self, value: Array, gamma: Array) -> Array:
        """The action values, `r(s, a) + gamma E[value(s')]`: `[S] -> [A, S]`."""
        return self.rewards + gamma * self.expect(value)

    next_state_rule: ClassVar[NextStateRule] = Mean()
    """How `q` weighs the next states. A model with another rule than the mean replaces `q`."""

    # A subclass may replace any of these five by a field.
    if TYPE_CHECKING:
        start: Any
        terminal: Any
        valid: Any
        reward_error: Any
        row_errors: Any
    else:

        @default
        def start(self) -> Any:
            """`[S]`, the distribution of the first state."""
            return np.eye(1, self.rewards.shape[-1], dtype=self.rewards.dtype)[0]

        @default
        def terminal(self) -> Any:
            """`[S]`, true for states worth exactly 0."""
            return jnp.zeros(self.num_states, bool)

        @default
        def valid(self) -> Any:
            """False if the model was built from bad input under `jit`, where nothing can raise."""
            return np.True_

        @default
        def reward_error(self) -> Any:
            """The most that an expected reward is off because its gains and losses cancelled."""
            return np.zeros((), self.dtype)

        @default
        def row_errors(self) -> Any:
            """`[A, S]`, the same for each expected reward, or None if only the largest is known."""
            return None

    @property
    def num_states(self) -> int:
        """S."""
        return self.start.shape[-1]

    @property
    def num_actions(self) -> int:
        """A."""
        return self.rewards.shape[-2]

    @property
    def dtype(self) -> np.dtype:
        """The precision of the model, and so of every result."""
        return self.start.dtype

    @property
    def available(self) -> Array:
        """`[A, S]`, true where an action may be taken."""
        return self.rewards > -jnp.inf

    @property
    def has_end(self) -> Array:
        """Whether there is a terminal state or a transition marked done."""
        return anywhere(self.ending > 0)

    def reward_range(self) -> tuple[Array, Array]:
        """Each state's least and greatest expected reward among its available actions."""
        return -top(jnp.where(self.available, -self.rewards, -jnp.inf)), top(self.rewards)

    # Where each action can lead.

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        """One state's next states and their probabilities, both `[A, K]`."""
        _, transpose = jax.vjp(lambda v: self.expect(v)[:, state], jnp.zeros_like(self.start))
        actions = jnp.arange(self.num_actions)
        rows = lax.map(lambda a: transpose((actions == a).astype(self.dtype))[0], actions)
        return lax.broadcasted_iota(jnp.int32, rows.shape, 1), jnp.where(rows < 0, 0, rows)

    def largest(self, value: Array) -> Array:
        """The largest value among each action's successors, `-inf` if none: `[S] -> [A, S]`."""

        def descend(state: tuple[Array, Array]) -> tuple[Array, Array]:
            """Mark the actions that may reach this level of value, and go on to the next one."""
            level, found = state
            reaches = self.expect((value == level).astype(self.dtype)) > 0
            found = jnp.maximum(found, jnp.where(reaches, level, -jnp.inf))
            return peak(jnp.where(value < level, value, -jnp.inf)), found

        none = jnp.full((self.num_actions, self.num_states), -jnp.inf, value.dtype)
        return lax.while_loop(lambda state: state[0] > -jnp.inf, descend, (peak(value), none))[1]

    def restrict(self, action: Array) -> "MDP | None":
        """The one-action model that takes `action[s]` in state s, if it can be stored cheaply."""
        return None

    def blend(self, policy: Array) -> "MDP | None":
        """The same for a policy that draws its actions with probabilities `[A, S]`."""
        return None

    # What the error bound needs to know of rounding.

    @property
    def row_length(self) -> int:
        """The most terms that one expectation adds up."""
        return self.num_states

    @property
    def relative_error(self) -> Array | float:
        """How far rounding can move an expectation, as a share of the size of its terms.

        A row's terms are added up twice: to scale the row to 1, and in the expectation. Eight more
        roundings cover the products, the discount and the reward.
        """
        return (2 * self.row_length + 8) * roundoff(self.start)

    @property
    def reward_errors(self) -> Array:
        """`[A, S]`, the `reward_error` of each entry.

        A model with no `row_errors` takes a reward of 0 to be exact, as that of a fair gamble.
        """
        if self.row_errors is None:
            return jnp.where(self.rewards == 0, 0, self.reward_error)
        return self.row_errors

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        """The sum of `p(s') (value(s') - value(s))` over the ways to continue, `[A, S]`.

        With `through=abs`, it is at least the sum of the sizes of those terms.

        Values can be huge while neighbours differ little. A model that subtracts before it averages
        then rounds far less than this default does.
        """
        return self.expect(through(value)) + (1 - self.ending) * through(-value)[None]

    def __repr__(self) -> str:
        name = type(self).__name__
        if not hasattr(self.start, "shape"):
            return f"{name}(...)"
        batch = f", batch of {self.start.shape[:-1]}" if self.start.ndim > 1 else ""
        return (
            f"{name}({self.num_states:,} states, {self.num_actions:,} actions, "
            f"up to {self.row_length:,} successors, {self.dtype}{batch})"
        )


@model
class View(MDP):
    """A model that is made from another, on the same states."""

    mdp: MDP

    if not TYPE_CHECKING:
        start = default(lambda self: self.mdp.start)
        terminal = default(lambda self: self.mdp.terminal)
        reward_error = default(lambda self: self.mdp.reward_error)
        valid = default(lambda self: self.mdp.valid)

    @property
    def row_length(self) -> int:
        return self.mdp.row_length

    @property
    def relative_error(self) -> Array | float:
        return self.mdp.relative_error
