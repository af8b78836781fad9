"""The closed classes of a chain: the sets of states in which, once there, it stays forever."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.control import repeat
from jaxdp.core.discount import Discount
from jaxdp.episodes import graph
from jaxdp.fast.choice import DIRECT_STATES
from jaxdp.fast.equation import solve_system
from jaxdp.linear.iterative import ROUGHLY
from jaxdp.models import capabilities
from jaxdp.models.capabilities import has_entries
from jaxdp.textbook.chain import System
from jaxdp.textbook.model import MDP
from jaxdp.unstable import host

_FAINT = {"float64": 2.0**-30, "float32": 2.0**-18}
"""`1 - gamma` for a long horizon. A value then still has seven right digits, or in float32 two."""


def faint_discount(dtype: np.dtype) -> Discount:
    """A discount under which a model acts nearly as in the long run, and every chain is regular."""
    complement = np.array(_FAINT[dtype.name], dtype)
    return Discount(np.array(1 - complement, dtype), complement)


class Classes(NamedTuple):
    """Each closed class is named by its head, a state that it visits often."""

    head: Array
    """`[S]`, the head of each state's class, or -1 for a transient state."""

    @property
    def is_recurrent(self) -> Array:
        """`[S]`, whether a state is in a class."""
        return self.head >= 0

    @property
    def is_head(self) -> Array:
        """`[S]`, true for one state of each class."""
        return self.head == jnp.arange(len(self.head), dtype=self.head.dtype)

    def spread(self, at_heads: Array) -> Array:
        """What its head holds in each recurrent state, and 0 in the others."""
        return jnp.where(self.is_recurrent, at_heads[self.head], 0)


def closed_classes(chain: MDP, active: Array) -> Classes:
    """Find the classes, each with its most visited state as the head.

    Evaluation sums over round trips from a head. From a rare state they would be far too long.
    """
    chain = lax.stop_gradient(chain)
    system = System(chain, faint_discount(chain.dtype), jnp.ones_like(chain.start))
    visits = solve_system(system, enough=ROUGHLY, active=active, transpose=True).x
    if chain.num_states <= DIRECT_STATES or not has_entries(chain):
        return Classes(_by_sweeps(chain, visits, active))
    none = jnp.full(chain.num_states, -1, jnp.int32)

    def by_scipy(chain: MDP, visits: Array) -> Array:
        return host.call(
            "jaxdp.linear.on_host.matrix:find_heads",
            none,
            capabilities.entries(chain),
            chain.ending[0],
            visits,
        )

    return Classes(
        host.either(
            lambda: host.lane_by_lane(active, by_scipy, none, chain, visits),
            lambda: _by_sweeps(chain, visits, active),
        )
    )


def _by_sweeps(chain: MDP, visits: Array, active: Array) -> Array:
    """Takes as many sweeps as the longest of the shortest paths has steps."""
    order = jnp.argsort(visits).astype(jnp.int32)
    numbers = jnp.arange(len(order), dtype=chain.dtype)
    rank = jnp.zeros_like(numbers).at[order].set(numbers)
    is_head = graph.class_heads(chain, rank, active)

    def pass_back(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        head = jnp.maximum(state[0], chain.largest(state[0])[0])
        return head, (head != state[0]).any()

    head = repeat(lambda _, state: state[1], pass_back, (jnp.where(is_head, numbers, -1), active))
    return jnp.where(graph.may_follow(chain, is_head, active), head[0], -1).astype(jnp.int32)
