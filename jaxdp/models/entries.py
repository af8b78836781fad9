"""The transition matrix of a chain, as a flat list of its entries."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

MOST_COMPUTED = 2**25
"""A model that computes its transitions lists no more than this many, half a gigabyte."""
_BLOCK = 2**17
"""Entries computed at a time."""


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


def _width(mdp: Any) -> int:
    return jax.eval_shape(lambda mdp: mdp.successors_of(jnp.int32(0)), mdp)[0].size


def can_list(mdp: Any) -> bool:
    """Whether `list_successors` would be small enough."""
    return _width(mdp) * mdp.num_states <= MOST_COMPUTED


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


def has_entries(chain: Any) -> bool:
    """Whether a chain can list its entries, which is known without computing them."""
    return jax.eval_shape(lambda c: c.entries(), chain) is not None
