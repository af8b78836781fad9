"""Bounds for each state that need no contraction, for long horizons and gamma 1."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.certificate.statewise import MOST_BACKUPS, Errors
from jaxdp.core.reductions import least_scale, peak, roundoff
from jaxdp.models.capabilities import work
from jaxdp.models.ordered import fixed_point
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.bounds import round_up

_ENCLOSING_WORK, _FEWEST_BACKUPS = 2**28, 1024
"""The multiply-adds that `enclose` may spend, unless they would be fewer backups than this."""
_WIDTH = 4
"""A bound may be this many times looser than it has to be, to be found sooner."""


def _slack(bellman: Bellman, value: Array, policy: Array) -> Array:
    """`[S]`, how far one backup may move each value, with its rounding and that of a bound."""
    advantages, rounding = bellman.advantages(value), bellman.rounding(value)
    high = bellman.best(advantages + rounding)
    low = bellman.rule.earned(advantages - rounding, policy, bellman.mdp.terminal)
    return jnp.maximum(high, -low).clip(min=0) + 2 * roundoff(value) * abs(value)


def forecast(bellman: Bellman, value: Array, policy: Array) -> Array:
    """`[S]`, the slack summed over the policy's episodes, which is about what `enclose` finds."""
    unit = roundoff(value)
    rewards = _slack(bellman, value, policy) / unit
    system = bellman.linearise(value).system(policy)._replace(rewards=rewards)
    guess = unit * bellman.solve(system, jnp.zeros_like(value), 0.0).x
    return jnp.where(jnp.isfinite(guess), guess, 0).clip(min=0)


@functools.singledispatch
def raise_bound(bellman: Bellman, bound: Array, excess: Array, slack: Array, width: Array) -> Array:
    """`bound`, raised by `slack` beyond `T bound` wherever it may be below that.

    `excess[A, S]` is at least its advantages. A state may be raised by up to `width` instead.
    """
    most = bellman.best(excess)
    return jnp.where(most > 0, bound + most + slack, bound)


def enclose(bellman: Bellman, value: Array, policy: Array, guess: Array) -> Errors:
    """Some U just above the value with `T U <= U`, and some L just below it with `T_pi L >= L`.

    No policy can beat U, and a policy that ends earns at least L. Both are checked directly,
    rounding included, so neither trusts the algorithm or the guess. From a guess of 0 they take
    about two backups for each step of an episode.
    """
    slack, unit = _slack(bellman, value, policy), roundoff(value)
    scale = abs(value) + least_scale(value)
    budget = min(MOST_BACKUPS, max(_FEWEST_BACKUPS, _ENCLOSING_WORK // work(bellman.mdp)))

    def widen(tables: Any, bound: Array, _: None) -> tuple[Array, None]:
        bellman, policy, value, slack, width, is_upper = tables
        advantages, rounding = bellman.advantages(bound), bellman.rounding(bound)
        step = slack + 2 * unit * abs(bound)
        least = bellman.rule.earned(advantages - rounding, policy, bellman.mdp.terminal)
        lower = jnp.where(least >= 0, bound, bound + least - step)
        width = jnp.maximum(width, _WIDTH * (bound - value))
        upper = raise_bound(bellman, bound, advantages + rounding, step, width)
        return jnp.where(is_upper, upper, lower), None

    def side(sign: Array) -> Array:
        tables = bellman, policy, value, slack, width, sign > 0
        end = fixed_point(widen, tables, value + sign * guess, bellman.active, lambda _: budget)
        return round_up(jnp.where(end.is_settled, sign * (end.x - value), jnp.inf))

    width = _WIDTH * scale * peak(guess / scale)
    below, above = lax.map(side, jnp.array([-1, 1], value.dtype))
    return Errors(below, above, jnp.maximum(abs(value) - below - above, 0))
