"""A model's transitions one by one: for sampling and saving, and for algorithms on the host."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.checks import Input, check_memory
from jaxdp.textbook.model import MDP, View

MOST_COMPUTED = 2**25
"""A model that computes its transitions lists no more than this many, half a gigabyte."""
_BLOCK = 2**17
"""Entries computed at a time."""


class Outcomes(NamedTuple):
    """What each action can lead to in one state, `[A, K]`. Available rows sum to 1."""

    next_state: Array
    """The state itself where `done`."""
    probability: Array
    reward: Array
    done: Array


class Transitions(NamedTuple):
    """One entry for each transition, `[N]`."""

    state: Input
    action: Input
    next_state: Input
    probability: Input
    reward: Input
    done: Input = None


def outcomes(
    mdp: Any,
    state: Array,
    successors: Array,
    probabilities: Array,
    payoffs: Array | None = None,
    done_probabilities: Array | None = None,
) -> Outcomes:
    """A state's ways to continue, `[A, K]`, joined by a last column for its chance of ending.

    Without `payoffs`, every outcome pays the expected reward. With them, ending pays nothing,
    unless `done_probabilities` tell which of the K transitions it consists of.
    """
    expected, ending = (jnp.asarray(x)[:, state, None] for x in (mdp.rewards, mdp.ending))
    done = jnp.zeros(probabilities.shape, bool)
    if done_probabilities is not None:
        done = done_probabilities > 0
        probabilities = probabilities + done_probabilities
        ending = jnp.where(mdp.terminal[state], ending, 0)
    done = jnp.hstack([done, jnp.ones(ending.shape, bool)])
    reward = jnp.broadcast_to(expected, done.shape)
    if payoffs is not None:
        reward = jnp.where(reward > -jnp.inf, jnp.pad(payoffs, ((0, 0), (0, 1))), reward)
    next_state = jnp.where(done, state, jnp.pad(successors, ((0, 0), (0, 1))))
    return Outcomes(next_state.astype(jnp.int32), jnp.hstack([probabilities, ending]), reward, done)


def check_listing(count: int, dtype: np.dtype) -> None:
    """Refuse to list transitions that would not fit in memory, in blocks and then joined."""
    entry = 3 * np.dtype(np.int32).itemsize + 2 * dtype.itemsize
    check_memory(f"a list of {count:,} transitions", 2 * count * entry)


def joined(*parts: tuple[Any, ...]) -> Transitions:
    """Several lists as one."""
    return Transitions(*map(np.concatenate, zip(*parts, strict=True)))


class Entries(NamedTuple):
    """`[N]` each. A pair of states may appear several times, and a probability may be 0."""

    state: Array
    successor: Array
    probability: Array

    @classmethod
    def of_rows(cls, state: Array, successor: Array, probability: Array) -> "Entries":
        """From arrays that broadcast to one shape."""
        return cls(*(x.ravel() for x in jnp.broadcast_arrays(state, successor, probability)))

    def scaled(self, factors: Array) -> "Entries":
        """With each row multiplied by its state's factor."""
        return self._replace(probability=self.probability * factors[self.state])


def knows_rows(mdp: MDP) -> bool:
    """False for a model that has only `expect`, so that each single row costs a whole backup."""
    if isinstance(mdp, View):
        return knows_rows(mdp.mdp)
    return type(mdp).successors_of is not MDP.successors_of


def _width(mdp: Any) -> int:
    return jax.eval_shape(lambda mdp: mdp.successors_of(jnp.int32(0)), mdp)[0].size


def can_list(mdp: Any) -> bool:
    """Whether `list_successors` would be small and quick enough."""
    return knows_rows(mdp) and _width(mdp) * mdp.num_states <= MOST_COMPUTED


def list_successors(mdp: Any) -> tuple[Array, Array]:
    """Every state's successors and their probabilities, both `[S, A, K]`."""
    states = jnp.arange(mdp.num_states, dtype=jnp.int32)
    return lax.map(mdp.successors_of, states, batch_size=max(_BLOCK // _width(mdp), 1))


def state_by_state(chain: Any) -> Entries | None:
    """The entries from `successors_of`, unless they would be too many."""
    if not can_list(chain):
        return None
    states = jnp.arange(chain.num_states, dtype=jnp.int32)
    return Entries.of_rows(states[:, None, None], *list_successors(chain))
