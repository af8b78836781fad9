"""Searches over which transitions are possible at all. Sets of actions are boolean `[A, S]`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.lanes import repeat
from jaxdp.core.reductions import first_best, peak, top
from jaxdp.models.base import MDP

_LIKELY = 4
"""One round of `attract` takes the steps that are within this factor of the likeliest."""
_SAME_CHANCE = 2**-10
"""Chances that differ by less than this share are tied, however they were rounded."""


def _until_unchanged(step: Callable[[Array], Array], start: Array, active: Array) -> Array:
    def advance(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        new = step(state[0])
        return new, (new != state[0]).any()

    return repeat(lambda _, state: state[1], advance, (start, active))[0]


def leads_to(mdp: MDP, states: Array) -> Array:
    """The actions that may move into these states."""
    return mdp.expect(states.astype(mdp.dtype)) > 0


def closed(mdp: MDP, actions: Array, active: Array, targets: Array | bool = False) -> Array:
    """The most of these actions that never lead to a state with none left, `targets` aside."""

    def prune(kept: Array) -> Array:
        return kept & ~leads_to(mdp, ~(top(kept) | targets))

    return _until_unchanged(prune, actions, active)


class Reach(NamedTuple):
    """The states that can reach a goal, and an action in each that makes progress."""

    states: Array
    action: Array


def attract(mdp: MDP, weights: Array, goal: Array, targets: Array | bool, active: Array) -> Reach:
    """Search backwards from `targets`, and from the actions that meet a goal with chance `goal`.

    Steps are taken in the order of their chance times the action's weight. A path made of unlikely
    ones would end too, but only after a time that is exponential in its length.
    """

    def grow(_: Array, state: tuple[Reach, Array]) -> tuple[Reach, Array]:
        reached, action = state[0]
        chances = goal + mdp.expect(reached.astype(mdp.dtype))
        chances = jnp.where(reached[None], 0, weights * chances)
        chance = top(chances)
        likeliest = peak(chance)
        new = (chance > 0) & (chance >= likeliest / _LIKELY)
        action = jnp.where(new, first_best(chances, chance * _SAME_CHANCE), action)
        return Reach(reached | new, action), likeliest > 0

    start = Reach(jnp.broadcast_to(targets, mdp.num_states), jnp.zeros(mdp.num_states, jnp.int32))
    return repeat(lambda _, state: state[1], grow, (start, active))[0]


def almost_surely(
    mdp: MDP, actions: Array, goal: Array, targets: Array, active: Array
) -> tuple[Array, Reach]:
    """Where a goal can be met with probability 1, and the actions that keep that possible."""

    def narrow(_: Array, state: tuple[Array, Reach, Array]) -> tuple[Array, Reach, Array]:
        kept, reach, live = state
        kept = closed(mdp, kept & reach.states[None], live, targets)
        reach = attract(mdp, kept, goal, targets, live)
        return kept, reach, (top(kept) & ~reach.states).any()

    everywhere = Reach(jnp.ones_like(targets), jnp.zeros(targets.shape, jnp.int32))
    return repeat(lambda _, state: state[2], narrow, (actions, everywhere, active))[:2]


def may_reach(mdp: MDP, states: Array, active: Array) -> Array:
    """The states from which some policy may reach these."""
    return _until_unchanged(lambda reached: reached | top(leads_to(mdp, reached)), states, active)


def may_follow(chain: MDP, states: Array, active: Array) -> Array:
    """The states that a chain may reach from these."""
    _, push = jax.vjp(lambda x: chain.expect(x)[0], jnp.zeros_like(chain.start))

    def spread(reached: Array) -> Array:
        return reached | (push(reached.astype(chain.dtype))[0] > 0)

    return _until_unchanged(spread, states, active)


def class_heads(chain: MDP, rank: Array, active: Array) -> Array:
    """The state of highest `rank` in each class to which a chain, once there, returns forever."""
    trapped = ~may_reach(chain, chain.ending[0] > 0, active)

    def highest_ahead(label: Array) -> Array:
        def spread(x: Array) -> Array:
            return jnp.where(trapped, jnp.maximum(x, chain.largest(x)[0]), x)

        return _until_unchanged(spread, label, active)

    # A state heads a closed class if every state that it can reach names it as the highest ahead.
    rank = rank.astype(chain.dtype)
    head = highest_ahead(rank)
    return trapped & (head == rank) & (highest_ahead(-head) == -rank)


def recurrent(chain: MDP, active: Array) -> Array:
    """The states to which a chain, once there, returns forever without ending."""
    return may_follow(chain, class_heads(chain, jnp.arange(chain.num_states), active), active)
