"""Upper bounds on the best gains. A lower bound is one on a single policy with negated rewards.

Take any h, and call `r(s, a) + E[h(s')] - h(s)` the rate of a pair. Along a path the terms in h
cancel, so the average reward is the average rate. Hence no gain exceeds the highest rate (Odoni,
1969). State by state, no gain exceeds a vector G for which

    E[G(s')] <= G(s) under every action, and
    rate(s, a) <= G(s) wherever the action surely leads to states of the same G,

since a path ends up taking only actions of the second kind. Both are checked directly, rounding
included, so the bounds trust neither policy iteration nor a linear solve.
"""

import jax.numpy as jnp
from jax import Array

from jaxdp.average.classes import closed_classes
from jaxdp.average.equation import slope_noise, slopes, undiscounted
from jaxdp.average.evaluation import sum_until
from jaxdp.core.control import repeat, when
from jaxdp.core.reductions import peak, peaks, pick, roundoff, top
from jaxdp.fast.equation import solve_system
from jaxdp.textbook.chain import follow
from jaxdp.textbook.model import MDP

_FEWEST_RAISES = 4096
"""Raising a bound may take this many sweeps, and one more for each state that it must cross."""
_WIDTH = 8
"""Gains that are within this many margins of each other are taken to be the same."""


def rates(mdp: MDP, bias: Array) -> Array:
    """At least each pair's rate, `[A, S]`."""
    bellman = undiscounted(mdp, jnp.bool_(True))
    return bellman.advantages(bias) + bellman.rounding(bias)


def add_up(a: Array, b: Array) -> Array:
    """At least `a + b`, even if `a` was rounded once."""
    size = jnp.where(a == -jnp.inf, 0, abs(a) + abs(b))
    return a + b + 4 * roundoff(size) * size


def bound_all(mdp: MDP, rate: Array) -> Array:
    """One bound for all states. An action that may end is not taken forever, and an end gains 0."""
    return peak(jnp.where(mdp.available & (mdp.ending > 0), 0, rate))


def drop_passing(mdp: MDP, rate: Array, enough: Array, active: Array) -> Array:
    """The rates, with `-inf` for pairs that cannot recur, as far as any exceeds `enough[S]`.

    A huge reward that is paid only once leaves a huge rounding in its rate, but adds to no gain. To
    find such pairs, label each state with the largest excess over `enough` that it can reach. An
    action that may lead to a lower label cannot be taken forever, since there is no way back.
    """

    def own(kept: Array) -> Array:
        return top(jnp.where(kept, rate - enough[None], 0)).clip(min=0)

    def advance(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        kept, label, _ = state
        ahead = jnp.maximum(label, top(jnp.where(kept, mdp.largest(label), 0)))
        is_spreading = (ahead != label).any()
        leaves = ~is_spreading & kept & (-mdp.largest(-label) < label[None])
        kept &= ~leaves
        return kept, jnp.where(is_spreading, ahead, own(kept)), is_spreading | leaves.any()

    def unfinished(n: Array, state: tuple[Array, Array, Array]) -> Array:
        return state[2] & (state[1] > 0).any() & (n < _FEWEST_RAISES)

    stays = mdp.available & (mdp.ending == 0)
    return jnp.where(repeat(unfinished, advance, (stays, own(stays), active))[0], rate, -jnp.inf)


def bound_each(mdp: MDP, policy: Array, gains: Array, rate: Array, active: Array) -> Array:
    """`[S]`, a bound for each state. It is tight if the policy is optimal and has these gains."""
    common = jnp.full_like(gains, bound_all(mdp, rate))
    fall, rise = peaks(-gains, gains)
    differ = active & ((rise > -fall) | (mdp.ending > 0).any())
    own = when(differ, lambda: _raise_until_valid(mdp, policy, gains, rate, differ), common)
    return jnp.where(mdp.terminal, 0, jnp.fmin(own, common))


def _raise_until_valid(mdp: MDP, policy: Array, gains: Array, rate: Array, active: Array) -> Array:
    """Guess the vector G of this file's opening, and raise it until it meets both conditions.

    In a closed class of the policy the guess is the highest rate there. In a transient state it is
    the gain plus a margin, which covers the rounding of each step on the way to a class.
    """
    chain = follow(mdp, policy)
    classes = closed_classes(chain, active)
    rates_kept = jnp.where(classes.is_recurrent, pick(rate, policy), -jnp.inf)
    in_class = classes.spread(jnp.full_like(gains, -jnp.inf).at[classes.head].max(rates_kept))
    slope, size = slopes(chain, gains)
    slack = (abs(slope) + slope_noise(chain, gains, size))[0]
    sides = jnp.where(classes.is_recurrent, jnp.maximum(in_class - gains, 0), slack)
    margin = solve_system(sum_until(chain, classes.is_recurrent, sides), active=active).x
    guess = jnp.where(classes.is_recurrent, in_class, gains + jnp.fmax(margin, 0))
    scale = abs(gains) + jnp.finfo(gains.dtype).tiny
    blur = roundoff(gains) * scale + jnp.minimum(peak(margin), scale * peak(margin / scale))
    stays = mdp.available & (mdp.ending == 0)

    def raise_once(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        bound = state[0]
        slope, size = slopes(mdp, bound)
        excess = slope + mdp.relative_error * size
        ahead = mdp.largest(bound)
        ahead = jnp.where(mdp.ending > 0, jnp.maximum(ahead, 0), ahead)
        # Around a cycle the first condition holds only if G is exactly level. So a state that is
        # nearly level with its highest successor is raised all the way to it.
        step = bound[None] + 2 * excess + 4 * roundoff(bound) * abs(bound)[None]
        step = jnp.where(ahead <= (bound + _WIDTH * blur)[None], ahead, jnp.minimum(step, ahead))
        needed = jnp.where((excess <= 0) | ~mdp.available, -jnp.inf, step)
        may_be_level = stays & (excess >= 0) & (ahead <= bound[None])
        needed = jnp.maximum(needed, jnp.where(may_be_level, rate, -jnp.inf))
        new = jnp.maximum(bound, top(needed))
        return new, (new != bound).any()

    def unfinished(n: Array, state: tuple[Array, Array]) -> Array:
        return state[1] & (n < _FEWEST_RAISES + len(gains))

    bound, failed = repeat(unfinished, raise_once, (guess, active))
    return jnp.where(failed, jnp.inf, bound)
