"""Modified policy iteration: make the policy greedy, sweep under it k times, and repeat."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.algorithms.base import Algorithm, Pace, Start, Step, sweep_limit
from jaxdp.bellman.equation import Bellman
from jaxdp.models.base import model


@model
class ModifiedPolicyIteration(Algorithm):
    """The memory is the greedy policy, and `T v`, which is the first sweep under that policy."""

    evaluation_sweeps: Array

    is_synchronous = True
    gives_policy = True
    needs_rising_start = True

    def start(self, bellman: Bellman, start: Start) -> tuple[Array, Array]:
        q = bellman.q(start.value)
        return bellman.greedy(q), bellman.best(q)

    def step(self, bellman: Bellman, value: Array, memory: tuple[Array, Array], pace: Pace) -> Step:
        policy, value = memory
        system = bellman.system(policy)
        value = lax.fori_loop(1, self.evaluation_sweeps, lambda _, v: system.sweep(v), value)
        policy, ahead = self.start(bellman, Start(value, None))
        return Step(value, ahead - value, self.evaluation_sweeps, (policy, ahead), policy=policy)

    def limit(self, bellman: Bellman) -> Array:
        # A contraction promises one sweep's progress for each improvement, and no more.
        sweeps = sweep_limit(bellman)
        is_contraction = bellman.discount.complement > 0
        return jnp.where(is_contraction, sweeps, sweeps // self.evaluation_sweeps + 1000)
