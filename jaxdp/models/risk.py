"""A model whose agent minds risk: one more rule over next states (Howard and Matheson, 1972).

With x the reward plus the discounted value of an outcome, the mean becomes a certainty equivalent,

    q(s, a) = -log E[exp(-aversion x)] / aversion.

That is the robust rule again. Nature may now pick any probabilities, but pays their relative
entropy divided by the aversion. Its best choice tilts each probability by `exp(-aversion x)`.
"""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.cancellation import mean_reward
from jaxdp.core.pytrees import model
from jaxdp.core.reductions import roundoff, top, total
from jaxdp.models.robust import RobustMDP, drop_last_bit
from jaxdp.textbook.model import MDP

_NEAR_ZERO, _SERIES_TERMS = 1 / 8, 10
"""Below this size, so many terms of the series of `(exp(y) - 1) / y` are right to rounding."""


def _growth_rate(y: Array) -> Array:
    """`(exp(y) - 1) / y`, which is 1 at 0 and has all its derivatives there."""
    is_near = abs(y) < _NEAR_ZERO
    near, far, series = jnp.where(is_near, y, 0), jnp.where(is_near, 1, y), jnp.ones_like(y)
    for n in range(_SERIES_TERMS, 1, -1):
        series = 1 + series * near / n
    return jnp.where(is_near, series, jnp.expm1(far) / far)


@model
class RiskSensitiveMDP(RobustMDP):
    """See `risk_sensitive_mdp`."""

    probabilities: Array
    aversion: Array

    @property
    def possible(self) -> Array:
        return self.probabilities > 0

    def _tilt(self, keys: Array) -> tuple[Array, Array, Array]:
        """The key that weighs most, each key's exponent beside it, and the tilted weights.

        No outcome that can happen has a positive exponent, so nothing overflows.
        """
        sign, kind = jnp.where(self.aversion < 0, -1, 1).astype(self.dtype), jnp.finfo(self.dtype)
        anchor = top(jnp.where(self.possible, -sign * keys, -jnp.inf))
        anchor = lax.stop_gradient(jnp.where(anchor == -jnp.inf, 0, -sign * anchor))
        exponents = jnp.minimum(-self.aversion * (keys - anchor[None]), math.log(kind.max) / 2)
        # In this order, a weight underflows only if it is below a rounding of the anchor's.
        root = jnp.exp(exponents / 2)
        return anchor, exponents, self.probabilities / kind.eps * root * root

    def lowest(self, keys: Array) -> Array:
        weights = self._tilt(keys)[2]
        mass = total(weights)
        return weights / jnp.where(mass > 0, mass, 1)[None]

    def lowest_mean(self, keys: Array) -> Array:
        """The certainty equivalent, written with no division by the aversion, which may be 0."""
        anchor, exponents, weights = self._tilt(keys)
        # This is `(1 - mass) / aversion`, where the mass is `E[exp(exponent)]`.
        excess = total(self.probabilities * (keys - anchor[None]) * _growth_rate(exponents))
        lack = self.aversion * excess
        is_small = lack > 1 / 2  # Then `1 - lack` would lose the digits of the mass.
        mass = jnp.where(is_small, total(weights) * jnp.finfo(self.dtype).eps, 1)
        log_mass = jnp.where(is_small, jnp.log(mass), jnp.log1p(-jnp.where(is_small, 0, lack)))
        return anchor + excess / _growth_rate(log_mass)

    @property
    def relative_error(self) -> Array:
        # All terms of each sum have one sign. The excess is off by 2 n + 8 roundings, and the rate
        # that divides it by half as many, and by 8 for its functions. They are roundings of the
        # range of the keys, twice their size. `at` adds a mean of 2 n + 8, and the keys have 16.
        return (8 * self.most_possible + 64).astype(self.dtype) * roundoff(self.start)

    def _worth(self, there: Array, gamma: Array) -> Array:
        later = drop_last_bit(gamma * there)
        return later if self.payoffs is None else self.payoffs + later

    def _q(self, there: Array, gamma: Array) -> Array:
        paid = self.rewards if self.payoffs is None else jnp.where(self.available, 0, self.rewards)
        return paid + self.lowest_mean(self._worth(there, gamma))

    def at(self, value: Array, gamma: Array) -> MDP:
        """The tilted model. Its rewards include what nature pays for the tilt."""
        successors, there = self._there(value)
        steps = there - value[None, None]
        chances = self.lowest(self._worth(steps, gamma))
        rewards = self._q(steps, gamma) - gamma * total(chances * steps)
        errors = None
        if self.payoffs is not None:  # Gains and losses may cancel, and leave their rounding.
            errors = mean_reward(rewards, total(chances * abs(self.payoffs)))[1]
        return dataclasses.replace(self, payoffs=None).fixed(successors, chances, rewards, errors)

    def reward_bounds(self) -> tuple[Array, Array]:
        # The price of the tilt may outweigh any cost, so the upper bound is never below 0.
        return self.rewards, jnp.where(self.available, jnp.maximum(self.rewards, 0), -jnp.inf)
