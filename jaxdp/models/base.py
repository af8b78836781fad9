"""The interface between models and solvers."""

import abc
import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.checks import is_traced
from jaxdp.core.reductions import anywhere, pick, roundoff, top, total
from jaxdp.core.sweeping import sweeps
from jaxdp.models.entries import Entries, state_by_state
from jaxdp.models.outcomes import Outcomes, Transitions, list_outcomes, outcomes

M = TypeVar("M")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def model(cls: type[M]) -> type[M]:
    """Make a class an immutable pytree. Its fields are leaves, unless marked with `STATIC`.

    `register_dataclass` will not do. It gives two classes with like fields equal tree structures,
    so on a collision of their hashes `jit` runs the code of one for the other.
    """
    frozen: Any = dataclasses.dataclass(frozen=True, repr=False, eq=False)(cls)
    static = [field.name for field in dataclasses.fields(frozen) if field.metadata == STATIC]
    leaves = [field.name for field in dataclasses.fields(frozen) if field.name not in static]
    keys = [jax.tree_util.GetAttrKey(name) for name in leaves]

    def flatten(self: M) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(self, n) for n in leaves], tuple(getattr(self, n) for n in static)

    def flatten_with_keys(self: M) -> tuple[list[Any], tuple[Any, ...]]:
        children, constants = flatten(self)
        return list(zip(keys, children, strict=True)), constants

    def unflatten(constants: tuple[Any, ...], children: Iterable[Any]) -> M:
        return frozen(**dict(zip(static + leaves, (*constants, *children), strict=True)))

    jax.tree_util.register_pytree_with_keys(frozen, flatten_with_keys, unflatten, flatten)
    return frozen


STATIC = {"static": True}


class default:
    """A computed attribute that a subclass may replace by a field, which a property forbids."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:  # Or a dataclass would take this for the field's default value.
            raise AttributeError(self.compute.__name__)
        return self.compute(instance)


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

    if TYPE_CHECKING:
        start: Any
        terminal: Any
        reward_error: Any
        row_errors: Any
        valid: Any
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
        def reward_error(self) -> Any:
            """The rounding in `rewards` from gains and losses that cancel, at its largest."""
            return np.zeros((), self.dtype)

        @default
        def row_errors(self) -> Any:
            """`[A, S]`, the same for each row, or None if only the largest is known."""
            return None

        @default
        def valid(self) -> Any:
            """False if traced inputs failed the constructor's checks."""
            return np.True_

    @property
    def num_states(self) -> int:
        """S."""
        return self.start.shape[-1]

    @property
    def num_actions(self) -> int:
        """A."""
        return self.rewards.shape[-2]

    @property
    def row_length(self) -> int:
        """The most terms that one expectation adds up."""
        return self.num_states

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        """`E[through(value(s') - value(s))]`, or for a size such as `abs`, at least that: `[A, S]`.

        A model that subtracts first makes the rounding follow the differences between values.
        """
        return self.expect(through(value)) + (1 - self.ending) * through(-value)[None]

    def successors_of(self, state: Array) -> tuple[Array, Array]:
        """One state's next states and their probabilities, both `[A, K]`."""
        rows = jax.jacrev(lambda v: self.expect(v)[:, state])(jnp.zeros_like(self.start))
        return lax.broadcasted_iota(jnp.int32, rows.shape, 1), rows

    def largest(self, value: Array) -> Array:
        """The largest value among each action's successors, `-inf` if none: `[S] -> [A, S]`."""

        def of_state(state: Array) -> Array:
            successors, chances = self.successors_of(state)
            return jnp.where(chances > 0, value[successors], -jnp.inf).max(1)

        return lax.map(of_state, jnp.arange(self.num_states, dtype=jnp.int32)).T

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

    @property
    def work(self) -> int:
        """About how many multiply-adds one backup takes."""
        return self.num_states * self.num_actions * self.row_length

    @property
    def relative_error(self) -> Array | float:
        """How far rounding can move an expectation. Each term is rounded in two sums."""
        return (2 * self.row_length + 8) * roundoff(self.start)

    @property
    def reward_errors(self) -> Array:
        """`[A, S]`, the `reward_error` of each entry."""
        if self.row_errors is None:
            return jnp.where(self.rewards == 0, 0, self.reward_error)
        return self.row_errors

    @property
    def gross_rewards(self) -> Array:
        """`[A, S]`, at most `E[|reward|]`. The part that cancels shows in its rounding."""
        if self.row_errors is None:
            return abs(self.rewards)
        return abs(self.rewards) + self.row_errors / (
            4 * (self.row_length + 4) * roundoff(self.start)
        )

    def may_gain(self) -> bool:
        """False only if it is known, while tracing, that no reward is positive."""
        return is_traced(self.rewards) or bool((np.asarray(self.rewards) > 0).any())

    def q(self, value: Array, gamma: Array) -> Array:
        """`r(s, a) + gamma E[value(s')]`: `[S] -> [A, S]`."""
        return self.rewards + gamma * self.expect(value)

    def read_q(self, read: Callable[..., Any], value: Array | None, gamma: Array, *own: Any) -> Any:
        """`read(q, *own)`, perhaps a run of states at a time. None stands for a value of 0.

        `read` treats each state by itself. Its arguments and results have states on the last axis.
        """
        return read(self.rewards if value is None else self.q(value, gamma), *own)

    def backup(self, value: Array, gamma: Array) -> Array:
        """The Bellman backup, `max_a q`: `[S] -> [S]`."""
        return top(self.q(value, gamma))

    def backups(self, value: Array, gamma: Array, count: Array | int) -> Array:
        """`count` backups in a row."""
        return sweeps(lambda _, v: self.backup(v, gamma), None, value, count)

    def backs_up_in_lanes(self, varies: Any) -> bool:
        """Whether under `vmap` a backup of all lanes at once beats sweeps under their policies.

        `varies` is this model with True in place of each array that the lanes do not share.
        """
        return False

    relaxes_in_place: ClassVar[bool] = False
    """Whether a pass of `relax` reads values that it has itself just written."""

    def relax(self, value: Array, gamma: Array, count: Array | int) -> Array:
        """`count >= 1` passes of backups, in whichever order gets nearest to V*."""
        return self.backups(value, gamma, count)

    def reward_range(self) -> tuple[Array, Array]:
        """Each state's least and greatest expected reward among its available actions."""
        return -top(jnp.where(self.available, -self.rewards, -jnp.inf)), top(self.rewards)

    def drift_at(self, state: Array, value: Array) -> Array:
        """`drift(value)[:, state]`, at the cost of one state."""
        successors, probabilities = self.successors_of(state)
        return total((probabilities * (value[successors] - value[state])).T)

    def restrict(self, action: Array) -> "MDP | None":
        """The one-action model that takes `action[s]` in state s, if it can be stored cheaply."""
        return None

    @property
    def is_listed(self) -> bool:
        """Whether listing the entries costs no more than a sweep, as when they are stored."""
        return False

    def entries(self) -> Entries | None:
        """The matrix of a one-action model, for sparse elimination. None if it is too large."""
        return state_by_state(self)

    # Another rule over next states than the mean replaces these and `q`, and has no `expect`.

    is_linear: ClassVar[bool] = True

    def at(self, value: Array, gamma: Array) -> "MDP":
        """A linear model that has the same `q` at this value."""
        return self

    def choice_error(self, value: Array, gamma: Array) -> Array | float:
        """`[A, S]`, how far rounding can put the advantages of `at(value)` from this model's."""
        return 0.0

    # Sampling, saving and sharding.

    def outcomes_of(self, state: Array) -> Outcomes:
        """Each action's transitions from one state. By default all pay the expected reward."""
        return outcomes(self, state, *self.successors_of(state))

    def for_solvers(self) -> "MDP":
        """Without what only `outcomes_of` reads, so that models of one shape share a program."""
        return self

    def listed(self) -> Transitions:
        """Every transition of a concrete model."""
        return list_outcomes(self)

    def stored(self) -> "MDP":
        """The model to save in place of this one: the same, but made of arrays alone."""
        return self

    def split(self, mesh: Any) -> "MDP | None":
        """The same model with its states split over devices, if this kind can be."""
        return None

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

    @property
    def work(self) -> int:
        return self.mdp.work

    @property
    def is_listed(self) -> bool:
        return self.mdp.is_listed


@model
class SameTransitions(View):
    """A view that moves and ends as its model does."""

    @property
    def ending(self) -> Array:
        return self.mdp.ending

    def expect(self, value: Array) -> Array:
        return self.mdp.expect(value)

    def drift(self, value: Array, through: Callable[[Array], Array] = jnp.positive) -> Array:
        return self.mdp.drift(value, through)

    def largest(self, value: Array) -> Array:
        return self.mdp.largest(value)


@model
class Table(MDP):
    """The fields shared by models that store their expected rewards."""

    start: Array
    terminal: Array
    rewards: Array
    reward_error: Array
    valid: Array
    done: Array | None
    """`[A, S]`, the chance of a transition marked done, if the model has any."""
    _: dataclasses.KW_ONLY
    row_errors: Array | None = None

    def tables_for(self, action: Array) -> dict[str, Any]:
        """The fields that have a row for each action, with only these actions' rows."""
        tables = {"rewards": self.rewards, "done": self.done, "row_errors": self.row_errors}
        return jax.tree.map(lambda table: pick(table, action)[None], tables)

    @property
    def ending(self) -> Array:
        done = jnp.zeros_like(self.rewards) if self.done is None else self.done
        return jnp.where(self.terminal[None], 1, done)
