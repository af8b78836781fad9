"""Policy iteration: find the policy's value, make the policy greedy for it, and repeat."""

from jax import Array

from jaxdp.algorithms.base import MOST_ITERATIONS, Algorithm, Pace, Start, Step
from jaxdp.bellman.equation import Bellman
from jaxdp.core.reductions import anywhere
from jaxdp.models.base import model


@model
class PolicyIteration(Algorithm):
    """The memory is the next policy to evaluate."""

    residual: Array | float = 0.0
    """How well each policy is evaluated. At 0 it is exactly."""
    least_gain: Array | float = 0.0
    """The smallest advantage for which an action is changed."""

    needs_policy = True
    is_exact = True

    def start(self, bellman: Bellman, start: Start) -> Array:
        return bellman.greedy(bellman.q(start.value)) if start.policy is None else start.policy

    def step(self, bellman: Bellman, value: Array, policy: Array, pace: Pace) -> Step:
        value, sweeps = bellman.evaluate(policy, value, self.residual)
        better, change = bellman.improve(policy, value, self.least_gain)
        is_stable = better.shape == policy.shape and ~anywhere(better != policy)
        return Step(value, change, sweeps + 1, better, is_last=is_stable)

    def limit(self, bellman: Bellman) -> int:
        # No natural model is known to need as many improvements as it has state-action pairs.
        return min(1000 + bellman.mdp.num_states * bellman.mdp.num_actions, MOST_ITERATIONS)
