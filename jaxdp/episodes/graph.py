"""Searches over which transitions are possible at all. Sets of actions are boolean `[A, S]`.

A sweep takes a search one step further, so a chain of S states in a row would cost S sweeps of S
states each. A large model's search that is still going on after a while is finished on the host.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

from jaxdp.core.control import repeat
from jaxdp.core.reductions import anywhere, first_best, peak, pick, top
from jaxdp.fast.choice import LARGE_STATES, sweeps_worth_a_search
from jaxdp.linear.system import arriving
from jaxdp.models.ordered import fixed_point, pass_in_order
from jaxdp.models.transitions import can_list, knows_rows, list_successors
from jaxdp.textbook.model import MDP
from jaxdp.unstable import host
from jaxdp.unstable.fusion import once

T = TypeVar("T")

_LIKELY = 4
"""One round of `attract` takes the steps that are within this factor of the likeliest."""
_SAME_CHANCE = 2**-10
"""Chances that differ by less than this share are tied, however they were rounded."""


def _sweep_budget(mdp: MDP) -> Callable[[Array], Array] | None:
    """From the states found, the sweeps after which the host takes over. None if it never does."""
    if mdp.num_states <= LARGE_STATES or not can_list(mdp):
        return None
    never = host.either(lambda: jnp.float32(0), lambda: jnp.float32(2**30))
    return lambda found: (sweeps_worth_a_search(found) + never).astype(jnp.int32)


def _finish_on_host(name: str, is_unfinished: Array, so_far: T, mdp: MDP, *arguments: Any) -> T:
    """The search of that name in `on_host`, in the lanes that need it."""

    def search(mdp: MDP, so_far: T, *arguments: Any) -> T:
        return host.call(
            f"jaxdp.episodes.on_host:{name}", so_far, *list_successors(mdp), *arguments
        )

    return host.lane_by_lane(is_unfinished, search, so_far, mdp, so_far, *arguments)


def leads_to(mdp: MDP, states: Array) -> Array:
    """The actions that may move into these states."""
    # Beside a value this large, even the product of two tiny chances does not underflow.
    # A user's own expectation needs room above it, since it may add up before it divides.
    kind = jnp.finfo(mdp.dtype)
    small = kind.tiny if knows_rows(mdp) else kind.tiny / kind.eps**2
    return mdp.expect(states.astype(mdp.dtype) / small) > 0


def closed(mdp: MDP, actions: Array, active: Array, targets: Array | bool = False) -> Array:
    """The most of these actions that never lead to a state with none left, `targets` aside."""

    def has_none(tables: Any, lost: Array, _: None) -> tuple[Array, None]:
        mdp, actions, targets = tables
        return (~(top(actions & ~leads_to(mdp, lost)) | targets)).astype(lost.dtype), None

    start, most = (~(top(actions) | targets)).astype(mdp.dtype), _sweep_budget(mdp)
    lost, is_settled = fixed_point(has_none, (mdp, actions, targets), start, active, most)
    if most is not None:
        safe = jnp.asarray(targets)
        lost = _finish_on_host("lose", ~is_settled, lost > 0, mdp, actions, safe, lost > 0)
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
        table = once(chances((mdp, weights, goal), state[0]))
        least = peak(top(table)) / _LIKELY
        found, tables = take(table, least, *state[:2]), (mdp, weights, goal, least)
        found = pass_in_order(take_in_order, tables, *found, least > 0, mdp.num_states)[:2]
        return *found, least > 0

    reached, most = jnp.broadcast_to(targets, mdp.num_states).astype(mdp.dtype), _sweep_budget(mdp)
    start = reached, jnp.zeros(mdp.num_states, jnp.int32), active
    reached, action, grows = repeat(
        lambda n, state: state[2] & (most is None or n < most(state[0])), grow, start
    )
    found = Reach(reached > 0, action)
    if most is None:
        return found
    later = _finish_on_host("attract", grows, found, mdp, weights, goal, found.states)
    return Reach(later.states, jnp.where(found.states, action, later.action))


def almost_surely(
    mdp: MDP, actions: Array, goal: Array, targets: Array, active: Array
) -> tuple[Array, Reach]:
    """Where a goal can be met with probability 1, and the actions that keep that possible."""

    def narrow(_: Array, state: tuple[Array, Reach, Array]) -> tuple[Array, Reach, Array]:
        kept, live = state[0], state[2]
        reach = attract(mdp, kept, goal, targets, live)
        kept = closed(mdp, kept & reach.states[None], live, targets)
        # If a step of the way that was found risks a state with no way, another must be found.
        return kept, reach, anywhere(reach.states & ~targets & ~pick(kept, reach.action))

    everywhere = Reach(jnp.ones_like(targets), jnp.zeros(targets.shape, jnp.int32))
    return repeat(lambda _, state: state[2], narrow, (actions, everywhere, active))[:2]


def _spread(mdp: MDP, states: Array, active: Array, *, back: bool) -> Array:
    def grow(tables: Any, reached: Array, _: None) -> tuple[Array, None]:
        if back:
            is_next = top(tables.available & leads_to(tables, reached))
        else:
            is_next = arriving(mdp, reached) > 0
        return jnp.where(is_next, 1, reached), None

    # The order of a model's components serves only a search that goes back.
    tables, most = mdp if back else None, _sweep_budget(mdp)
    reached, is_settled = fixed_point(grow, tables, states.astype(mdp.dtype), active, most)
    if most is None:
        return reached > 0
    task = jnp.asarray(mdp.available), reached > 0, jnp.bool_(back)
    return _finish_on_host("spread", ~is_settled, reached > 0, mdp, *task)


def may_reach(mdp: MDP, states: Array, active: Array) -> Array:
    """The states from which some policy may reach these."""
    return _spread(mdp, states, active, back=True)


def may_follow(chain: MDP, states: Array, active: Array) -> Array:
    """The states that a chain may reach from these."""
    return _spread(chain, states, active, back=False)


def class_heads(chain: MDP, rank: Array, active: Array) -> Array:
    """The state of highest `rank` in each class to which a chain, once there, returns forever."""
    trapped = ~may_reach(chain, chain.ending[0] > 0, active)
    if not knows_rows(chain):
        return _heads_one_by_one(chain, rank, trapped & active)

    def highest_ahead(label: Array) -> Array:
        def pass_back(_: None, x: Array, __: None) -> tuple[Array, None]:
            return jnp.where(trapped, jnp.maximum(x, chain.largest(x)[0]), x), None

        return fixed_point(pass_back, None, label, active).x

    # A state heads a closed class if every state that it can reach names it as the highest ahead.
    rank = rank.astype(chain.dtype)
    head = highest_ahead(rank)
    return trapped & (head == rank) & (highest_ahead(-head) == -rank)


def _heads_one_by_one(chain: MDP, rank: Array, trapped: Array) -> Array:
    """The same without `largest`, which here would cost a backup for each rank.

    A state is in a closed class if every state ahead of it can lead back. Either way, none of the
    other states that lead to it heads a class. If it is in none, the search goes on ahead of it.
    """

    def try_highest(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        heads, left, ahead = state
        candidates = jnp.where(ahead.any(), ahead, left)
        is_tried, live = candidates & (rank == jnp.where(candidates, rank, -1).max()), left.any()
        behind = may_reach(chain, is_tried, live)
        ahead = may_follow(chain, is_tried, live) & ~behind
        return heads | (is_tried & ~ahead.any()), left & ~behind, ahead & left

    none = jnp.zeros_like(trapped)
    return repeat(lambda _, state: state[1].any(), try_highest, (none, trapped, none))[0]


def recurrent(chain: MDP, active: Array) -> Array:
    """The states to which a chain, once there, returns forever without ending."""
    return may_follow(chain, class_heads(chain, jnp.arange(chain.num_states), active), active)
