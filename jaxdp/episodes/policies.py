"""Policies that end: one to start from, and one to return."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.certificate import ties
from jaxdp.core.control import repeat
from jaxdp.core.reductions import (
    anywhere,
    first,
    first_best,
    least_scale,
    norm,
    one_hot,
    peak,
    pick,
    roundoff,
    top,
)
from jaxdp.episodes import graph
from jaxdp.episodes.analysis import Episodes
from jaxdp.episodes.equation import EpisodicBellman, replace_where
from jaxdp.fast.equation import solve_system
from jaxdp.models.ordered import fixed_point
from jaxdp.textbook.algorithms import Iterate, PolicyIteration
from jaxdp.textbook.bellman import TIE_ROUNDINGS
from jaxdp.textbook.loop import iterate
from jaxdp.textbook.stop import ACCURACY

_SAME_LENGTH = 1 / 64
"""Episodes whose expected lengths differ by less than this are equally quick."""
_ROUGHLY = 2**-12
"""A residual that leaves episodes of up to 64 steps right to that."""
_QUICKEST = PolicyIteration(residual=_ROUGHLY, least_gain=2 * _SAME_LENGTH)
_MOST_IMPROVEMENTS = 32
"""Any of the tied policies is optimal, so the search for the quickest may be cut short."""
_LAST_RESORT = 2.0**-40
"""The weight of a step that is taken only if no other leads towards an end."""


def is_sound_start(
    bellman: EpisodicBellman, episodes: Episodes, guess: Array | None, *, rising: bool
) -> Array:
    """Whether sweeps from this guess, or from 0, reach V*. With `rising` they must only go up."""
    mdp = bellman.mdp
    first_change = top(mdp.rewards)
    if guess is None:
        is_below = ~anywhere(first_change < 0)
        return is_below | (not rising and ~(episodes.has_even_cycle & anywhere(mdp.rewards > 0)))
    # Without a discount a wild guess comes down by only one reward a sweep.
    size = norm(first_change)
    is_tame = norm(top(bellman.advantages(guess))) <= size
    is_tame &= roundoff(guess) * norm(guess) <= ACCURACY["float32"] * size
    return is_tame & ~episodes.has_even_cycle & (not rising)


def start_from(bellman: EpisodicBellman, episodes: Episodes, policy: Array) -> Iterate:
    """This policy, changed as little as it takes to end in a countable time, and its value.

    A policy's value is at most V*, and sweeps from it rise to V* whatever the cycles.
    """
    safe = episodes.safe
    if policy.ndim == 1:
        forbidden = ~pick(episodes.allowed, policy)
    else:
        forbidden = top((policy > 0) & ~episodes.allowed)
    policy = bellman.repair(replace_where(forbidden, safe, policy), safe)

    def attempt(n: Array, _: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tried = replace_where(jnp.broadcast_to(n > 0, safe.shape), safe, policy)
        system = bellman.system(tried)
        sides = jnp.stack([system.rewards, jnp.ones_like(system.rewards)])
        (value, steps), ok, _ = lax.map(
            lambda b: solve_system(system._replace(rewards=b), active=bellman.active), sides
        )
        # Beyond this many steps, one step's reward would be lost in the rounding of the value.
        return value, tried, ok.all() & (TIE_ROUNDINGS * roundoff(steps) * norm(steps) < 1)

    begin = jnp.zeros_like(bellman.mdp.start), policy, ~bellman.active
    value, policy, _ = repeat(lambda n, state: (n < 2) & ~state[2], attempt, begin)
    # If nothing gains and every state can pay 0, V* is 0, which sweeps from below never reach.
    is_zero = (top(bellman.mdp.rewards) == 0).all()
    return Iterate(jnp.where(bellman.mdp.terminal | is_zero, 0, value), policy)


def best_actions(bellman: EpisodicBellman, value: Array, margin: Array | float) -> Array:
    """`[A + 1, S]`, weights for choosing a policy that ends.

    An action that ties for best has weight 1. One that could tie if the value is a little off has
    a tiny weight, and is taken only if no other leads to an end. The others have 0.
    """
    advantages, rounding = bellman.advantages(value), bellman.rounding(value)
    unit, floor = roundoff(value), least_scale(value)
    noise = peak(abs(top(advantages)) / (abs(value) + floor))
    share = 2 * unit + jnp.minimum(2 * noise, TIE_ROUNDINGS * unit)
    tied = ties.tied(advantages, rounding, jnp.maximum(margin, share * abs(value)))
    # A tiny value may be right only beside the larger ones, and then so are its ties.
    nearly = ties.tied(advantages, rounding, 2 * (noise + unit) * (abs(value) + floor))
    nearly &= bellman.mdp.available  # Far from the answer, that margin can be infinite.
    return jnp.where(tied, 1, jnp.where(nearly, _LAST_RESORT, 0)).astype(value.dtype)


def ending_policy(bellman: EpisodicBellman, episodes: Episodes, weights: Array) -> Array:
    """A policy that ends, made of the `best_actions` wherever that is possible."""
    policy = bellman.likeliest_way_out(weights)
    is_found = pick(weights, policy) > 0
    return bellman.repair(jnp.where(is_found, policy, first_best(weights)), episodes.safe)


def _shortest_episodes(bellman: EpisodicBellman, tied: Array) -> EpisodicBellman:
    """The equation in which only these actions are allowed, and every step costs 1."""
    mdp = bellman.mdp
    costs = jnp.where(tied, jnp.where(mdp.terminal, 0, -1)[None], -jnp.inf).astype(mdp.dtype)
    return EpisodicBellman.paying(mdp.mdp, costs, bellman.discount, bellman.active)


def _first_quickest(timed: EpisodicBellman, value: Array) -> tuple[Array, Array]:
    """The greedy policy of that equation, and whether it surely ends.

    It does if each of its steps lowers the expected number of remaining steps by over a half.
    """
    saved, margin = timed.advantages(value), _SAME_LENGTH + ties.own_margin(value)
    return first_best(saved, margin), peak(abs(top(saved)) + margin) < 1 / 2


def first_tie(bellman: EpisodicBellman, weights: Array) -> tuple[Array, Array]:
    """The first of the best actions, or "stop" if that is one, and whether that policy ends."""
    tied = weights == 1
    policy = jnp.where(tied[-1], len(tied) - 1, first(tied))
    taken = one_hot(policy, len(tied)) & (bellman.mdp.ending == 0)
    return policy, ~anywhere(graph.closed(bellman.mdp, taken, bellman.active))


def quickest_by_sweeps(
    bellman: EpisodicBellman, weights: Array, most: Array
) -> tuple[Array, Array]:
    """Of the best policies the one that ends soonest, and whether `most` sweeps found it.

    A tie that stalls is not optimal: staking nothing ties with the best bet, and never wins.
    """

    def back_up(timed: EpisodicBellman, value: Array, _: None) -> tuple[Array, None]:
        change = top(timed.advantages(value))
        return jnp.where(change < -_ROUGHLY, value + change, value), None

    timed, zero = _shortest_episodes(bellman, weights == 1), jnp.zeros_like(bellman.mdp.start)
    return _first_quickest(timed, fixed_point(back_up, timed, zero, timed.active, lambda _: most).x)


def quickest(bellman: EpisodicBellman, episodes: Episodes, weights: Array) -> Array:
    """Of the best policies the one that ends soonest, by policy iteration."""
    policy, zero = ending_policy(bellman, episodes, weights), jnp.zeros_like(bellman.mdp.start)
    timed = _shortest_episodes(bellman, (weights == 1) | one_hot(policy, len(weights)))
    run = iterate(_QUICKEST, timed, Iterate(zero, policy), limit=_MOST_IMPROVEMENTS)
    greedy, ends = _first_quickest(timed, run.value)
    return jnp.where(ends, greedy, run.policy)
