"""Searches over which transitions are possible at all. Sets of actions are boolean `[A, S]`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp import linear
from jaxdp.core.control import repeat
from jaxdp.core.reductions import anywhere, first_best, peak, top
from jaxdp.models.fixed_points import fixed_point
from jaxdp.models.ordered import pass_in_order
from jaxdp.textbook.model import MDP

_LIKELY = 4
"""One round of `attract` takes the steps that are within this factor of the likeliest."""
_SAME_CHANCE = 2**-10
"""Chances that differ by less than this share are tied, however they were rounded."""


def _until_unchanged(step: Callable[[Array], Array], start: Array, active: Array) -> Array:
    return fixed_point(lambda _, x, __: (step(x), None), None, start, active).x


def leads_to(mdp: MDP, states: Array) -> Array:
    """The actions that may move into these states."""
    # Beside a value this large, even the product of two tiny chances does not underflow.
    return mdp.expect(states.astype(mdp.dtype) / jnp.finfo(mdp.dtype).tiny) > 0


def closed(mdp: MDP, actions: Array, active: Array, targets: Array | bool = False) -> Array:
    """The most of these actions that never lead to a state with none left, `targets` aside."""

    def has_none(tables: Any, lost: Array, _: None) -> tuple[Array, None]:
        mdp, actions, targets = tables
        return (~(top(actions & ~leads_to(mdp, lost)) | targets)).astype(lost.dtype), None

    start = (~(top(actions) | targets)).astype(mdp.dtype)
    lost = fixed_point(has_none, (mdp, actions, targets), start, active).x
    return actions & ~leads_to(mdp, lost)


class Reach(NamedTuple):
    """The states that can reach a goal, and an action in each that makes progress."""

    states: Array
    action: Array


def attract(mdp: MDP, weights: Array, goal: Array, targets: Array | bool, active: Array) -> Reach:
    """Search backwards from `targets`, and from the actions that meet a goal with chance `goal`.

    Steps are taken in the order of their chance times the action's weight. A path made of unlikely
    ones would end too, but only after a time that is exponential in its length.
    """

    def chances(tables: Any, reached: Array) -> Array:
        mdp, weights, goal = tables[:3]
        return jnp.where(reached[None] > 0, 0, weights * (goal + mdp.expect(reached)))

    def take(table: Array, least: Array, reached: Array, action: Array) -> tuple[Array, Array]:
        chance = top(table)
        new = (chance > 0) & (chance >= least)
        action = jnp.where(new, first_best(table, chance * _SAME_CHANCE), action)
        return jnp.where(new, 1, reached), action

    def take_in_order(tables: Any, reached: Array, action: Array) -> tuple[Array, Array]:
        return take(chances(tables, reached), tables[3], reached, action)

    def grow(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        table = chances((mdp, weights, goal), state[0])
        table = jax.lax.optimization_barrier(table)  # Or XLA computes it again for each use.
        least = peak(top(table)) / _LIKELY
        found, tables = take(table, least, *state[:2]), (mdp, weights, goal, least)
        found = pass_in_order(take_in_order, tables, *found, least > 0, mdp.num_states)[:2]
        return *found, least > 0

    reached = jnp.broadcast_to(targets, mdp.num_states).astype(mdp.dtype)
    start = reached, jnp.zeros(mdp.num_states, jnp.int32), active
    reached, action, _ = repeat(lambda _, state: state[2], grow, start)
    return Reach(reached > 0, action)


def almost_surely(
    mdp: MDP, actions: Array, goal: Array, targets: Array, active: Array
) -> tuple[Array, Reach]:
    """Where a goal can be met with probability 1, and the actions that keep that possible."""

    def narrow(_: Array, state: tuple[Array, Reach, Array]) -> tuple[Array, Reach, Array]:
        kept, reach, live = state
        kept = closed(mdp, kept & reach.states[None], live, targets)
        reach = attract(mdp, kept, goal, targets, live)
        return kept, reach, anywhere(top(kept) & ~reach.states)

    everywhere = Reach(jnp.ones_like(targets), jnp.zeros(targets.shape, jnp.int32))
    return repeat(lambda _, state: state[2], narrow, (actions, everywhere, active))[:2]


def may_reach(mdp: MDP, states: Array, active: Array) -> Array:
    """The states from which some policy may reach these."""

    def grow(mdp: MDP, reached: Array, _: None) -> tuple[Array, None]:
        return jnp.where(top(leads_to(mdp, reached)), 1, reached), None

    return fixed_point(grow, mdp, states.astype(mdp.dtype), active).x > 0


def may_follow(chain: MDP, states: Array, active: Array) -> Array:
    """The states that a chain may reach from these."""

    def spread(reached: Array) -> Array:
        return reached | (linear.arriving(chain, reached.astype(chain.dtype)) > 0)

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
