"""From a model at gamma 1 to one in which every state has a finite value and a way to end."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.reductions import anywhere, first, top
from jaxdp.episodes import graph
from jaxdp.episodes.cycles import Cycles
from jaxdp.models.stopping import Stoppable
from jaxdp.textbook.model import MDP


class Episodes(NamedTuple):
    """How to change a model so that every state can end.

    It gains an action "stop", which pays 0 and ends. That is allowed where reward 0 can be kept
    forever anyway, and where the true value is infinite and is put back afterwards.
    """

    allowed: Array
    """`[A + 1, S]`, the actions that risk no state worth `-inf`, and "stop"."""
    infinite: Array
    """`[S]`, the value if that is `inf` or `-inf`, and else 0."""
    instead: Array
    """`[S]`, the action that does what "stop" stands for."""
    safe: Array
    """`[S]`, a policy that surely ends or stops."""
    has_even_cycle: Array
    """Whether a cycle costs nothing, so that a value which is too high never comes down."""
    cancelling: Array
    has_end: Array

    def transform(self, mdp: MDP, near_one: Array | None) -> Stoppable:
        """The model to solve."""
        rewards = jnp.concatenate([mdp.rewards, jnp.zeros_like(mdp.start)[None]])
        rewards = jnp.where(self.allowed, rewards, -jnp.inf)
        # If no state may stop, no action has been taken away either.
        differs = (self.allowed[-1].any() | self.cancelling) & (near_one is None or near_one)
        return Stoppable(mdp, rewards, mdp.terminal | (self.infinite != 0), near_one, differs)

    def restore(self, value: Array, policy: Array) -> tuple[Array, Array]:
        """A value and a policy of the original model. They may have a leading axis."""
        instead, infinite = (
            jnp.broadcast_to(x, value.shape) for x in (self.instead, self.infinite)
        )
        return value + infinite, jnp.where(policy == len(self.allowed) - 1, instead, policy)


def analyse(mdp: MDP, cycles: Cycles, undiscounted: Array, active: Array) -> Episodes:
    """Find the states that must pay forever. Below gamma 1 there are none."""
    available, may_rest = jnp.asarray(mdp.available), top(cycles.free)
    goals = may_rest | cycles.gaining
    kept, reach = graph.almost_surely(mdp, available, mdp.ending, goals, active)
    loses = undiscounted & ~reach.states
    kept = jnp.where(undiscounted, kept, available)
    stops = may_rest | loses
    onward = jnp.where(reach.states, reach.action, first(available))
    return Episodes(
        allowed=jnp.concatenate([kept, stops[None]]),
        infinite=jnp.where(loses, -jnp.inf, 0).astype(mdp.dtype),
        instead=first(jnp.where(may_rest[None], cycles.free, available)),
        safe=jnp.where(stops, mdp.num_actions, onward),
        has_even_cycle=anywhere(may_rest) | cycles.cancelling,
        cancelling=cycles.cancelling,
        has_end=mdp.has_end | anywhere(may_rest),
    )


def with_gains(mdp: MDP, cycles: Cycles, episodes: Episodes) -> Episodes:
    """Stop, as worth `inf`, the states that can reach a gaining cycle at no risk of `-inf`."""
    nothing = jnp.zeros_like(mdp.rewards)
    reach = graph.attract(
        mdp, episodes.allowed[:-1], nothing, cycles.gaining, anywhere(cycles.gaining)
    )
    gains, action = reach.states, jnp.where(cycles.gaining, cycles.action, reach.action)
    only_stop = jnp.arange(mdp.num_actions + 1)[:, None] == mdp.num_actions
    return episodes._replace(
        allowed=jnp.where(gains[None], only_stop, episodes.allowed),
        infinite=jnp.where(gains, jnp.inf, episodes.infinite),
        instead=jnp.where(gains, action, episodes.instead),
        safe=jnp.where(gains, mdp.num_actions, episodes.safe),
    )
