"""Value iteration in turns of the model's own kind of pass, which hands over if they are slow."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from jaxdp.algorithms.base import MOST_ITERATIONS, Algorithm, Pace, Start, Step
from jaxdp.algorithms.look_ahead import LookAhead
from jaxdp.bellman.equation import Bellman
from jaxdp.core.reductions import peak
from jaxdp.models.base import STATIC, model

_FIRST_TURN, _LONGEST_TURN = 16, 256
"""Passes between two tests. They double every other turn, within these limits."""
_LONG_ROWS, _FIRST_TURN_OF_LONG_ROWS = 16, 5
"""With this many successors a model mixes in a few passes, and a test costs little beside them."""


@model
class InPlace(Algorithm):
    """The choice where a sweep under one policy would be no faster. The memory counts passes."""

    passes: int | None = dataclasses.field(default=None, metadata=STATIC)
    """A fixed length for every turn."""

    is_synchronous = True

    def guess(self, bellman: Bellman) -> Array | None:
        if not bellman.mdp.relaxes_in_place:
            return None
        # Such passes gain only from below: from above, a maximum picks the stalest values.
        worst = -peak(-bellman.mdp.reward_range()[1]) / bellman.discount.complement
        return jnp.where(bellman.mdp.terminal | ~bellman.mdp.has_end, 0, worst)

    def start(self, bellman: Bellman, start: Start) -> Array:
        return jnp.int32(0)

    def step(self, bellman: Bellman, value: Array, done: Array, pace: Pace) -> Step:
        side = math.isqrt(bellman.mdp.num_states)  # Values take this long to cross a grid.
        first = min(max(side, _FIRST_TURN), _LONGEST_TURN // 4)
        if bellman.mdp.row_length >= _LONG_ROWS:
            first = _FIRST_TURN_OF_LONG_ROWS
        doublings = jnp.minimum(jnp.maximum(pace.done - 1, 0) // 2, _LONGEST_TURN.bit_length())
        later = jnp.minimum(min(first, _FIRST_TURN) << doublings, _LONGEST_TURN)
        passes = self.passes or jnp.where(pace.done == 0, first, later)
        value = bellman.relax(value, passes)
        is_slow = done + passes > patience(bellman)
        return Step(value, bellman.backup(value) - value, passes, done + passes, is_last=is_slow)

    def successor(self, goal: Array) -> Algorithm:
        return LookAhead(goal / 4)

    def limit(self, bellman: Bellman) -> int:
        return MOST_ITERATIONS  # It hands over long before.


def patience(bellman: Bellman) -> int:
    """Sweeps that cost about as much as policy iteration would: several crossings of a grid."""
    return 1024 + 16 * math.isqrt(bellman.mdp.num_states)
