"""Policies that end: one to start from, and one to return."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp import linear
from jaxdp.algorithms.base import Start
from jaxdp.algorithms.loop import Run, iterate
from jaxdp.algorithms.policy_iteration import PolicyIteration
from jaxdp.bellman.equation import TIE_ROUNDINGS
from jaxdp.certificate import ties
from jaxdp.certificate.stop import ACCURACY, Never
from jaxdp.core.lanes import repeat
from jaxdp.core.reductions import first_best, norm, one_hot, peak, pick, roundoff, top
from jaxdp.episodes.analysis import Episodes
from jaxdp.episodes.equation import EpisodicBellman, replace_where

_SAME_LENGTH = 1 / 64
"""Episodes whose expected lengths differ by less than this are equally quick."""
_QUICKEST = PolicyIteration(residual=1e-4, least_gain=2 * _SAME_LENGTH)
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
        is_below = (first_change >= 0).all()
        return is_below | (not rising and ~(episodes.has_even_cycle & (mdp.rewards > 0).any()))
    # Without a discount a wild guess comes down by only one reward a sweep.
    size = norm(first_change)
    is_tame = norm(top(bellman.advantages(guess))) <= size
    is_tame &= roundoff(guess) * norm(guess) <= ACCURACY["float32"] * size
    return is_tame & ~episodes.has_even_cycle & (not rising)


def usable(bellman: EpisodicBellman, episodes: Episodes, policy: Array) -> Start:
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
        (value, steps), ok, _ = jax.vmap(
            lambda b: linear.solve(system._replace(rewards=b), active=bellman.active)
        )(sides)
        # One step's reward must show beside the rounding of the value.
        return value, tried, ok.all() & (TIE_ROUNDINGS * roundoff(steps) * norm(steps) < 1)

    first = jnp.zeros_like(bellman.mdp.start), policy, ~bellman.active
    value, policy, _ = repeat(lambda n, state: (n < 2) & ~state[2], attempt, first)
    # If nothing gains and every state can pay 0, V* is 0, which sweeps from below never reach.
    is_zero = (top(bellman.mdp.rewards) == 0).all()
    return Start(jnp.where(bellman.mdp.terminal | is_zero, 0, value), policy)


def ending_ties(
    bellman: EpisodicBellman, episodes: Episodes, value: Array, margin: Array | float
) -> tuple[Array, Array]:
    """The actions that tie for best, `[A + 1, S]`, and a policy of them that ends.

    A tie that stalls is not optimal: staking nothing ties with the best bet, and never wins.
    """
    advantages, rounding = bellman.advantages(value), bellman.rounding(value)
    unit, floor = roundoff(value), jnp.clip(norm(value), jnp.finfo(value.dtype).tiny, 1)
    noise = peak(abs(top(advantages)) / (abs(value) + floor))
    share = 2 * unit + jnp.minimum(2 * noise, TIE_ROUNDINGS * unit)
    tied = ties.tied(advantages, rounding, jnp.maximum(margin, share * abs(value)))
    # A tiny value may be right only beside the larger ones, and then so are its ties.
    nearly = ties.tied(advantages, rounding, 2 * (noise + unit) * (abs(value) + floor))
    weights = jnp.where(tied, 1, jnp.where(nearly, _LAST_RESORT, 0)).astype(value.dtype)
    policy = bellman.likeliest_way_out(weights)
    is_found = pick(weights, policy) > 0
    policy = bellman.repair(jnp.where(is_found, policy, first_best(weights)), episodes.safe)
    return tied | one_hot(policy, len(tied)), policy


def quickest(
    bellman: EpisodicBellman, episodes: Episodes, value: Array, margin: Array | float
) -> Array:
    """Of the best policies, the one that ends soonest, and then the first."""
    tied, policy = ending_ties(bellman, episodes, value, margin)
    costs = jnp.where(tied, jnp.where(bellman.mdp.terminal, 0, -1)[None], -jnp.inf)
    race = EpisodicBellman.paying(
        bellman.mdp.mdp, costs.astype(value.dtype), bellman.discount, bellman.active
    )
    zero = jnp.zeros_like(value)
    first = Run.first(race, zero, Never())
    run, policy = iterate(_QUICKEST, race, Never(), Start(zero, policy), first, _MOST_IMPROVEMENTS)
    saved = race.advantages(run.value)
    margin = _SAME_LENGTH + ties.own_margin(run.value)
    # A step towards the end saves one step. A policy that always saves most of one ends too.
    is_sure = run.is_last & ((abs(top(saved)) + margin) < 1 / 2).all()
    return jnp.where(is_sure, first_best(saved, margin), policy)
