"""Value iteration by components: finish each one before those that lead into it."""

import jax.numpy as jnp
from jax import Array

from jaxdp.algorithms.base import Algorithm, Pace, Step
from jaxdp.algorithms.look_ahead import LookAhead
from jaxdp.bellman.equation import Bellman
from jaxdp.core.reductions import norm
from jaxdp.models.base import model
from jaxdp.models.ordered import pass_in_order

MOST_SWEEPS = 256
"""Cycles that need more work than this many sweeps of the whole model are left to elimination."""


@model
class InOrder(Algorithm):
    """Topological value iteration (Dai and Goldsmith, 2007). An acyclic part costs one pass."""

    is_exact = True

    def step(self, bellman: Bellman, value: Array, memory: None, pace: Pace) -> Step:
        unit = jnp.minimum(norm(bellman.best(bellman.q(None))), 1)

        def back_up(bellman: Bellman, value: Array, _: None) -> tuple[Array, None]:
            new = bellman.best(bellman.q(value))
            return jnp.where(
                abs(new - value) > bellman.mdp.relative_error * (abs(new) + unit) / 4, new, value
            ), None

        value = pass_in_order(back_up, bellman, value, None, bellman.active, MOST_SWEEPS)[0]
        return Step(value, bellman.backup(value) - value, 2, is_last=True)

    def successor(self, goal: Array) -> Algorithm:
        return LookAhead(goal / 4)
