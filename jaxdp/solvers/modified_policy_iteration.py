"""Modified policy iteration."""

from typing import Unpack

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.bellman.bounds import Reading
from jaxdp.bellman.operator import Bellman, Start
from jaxdp.core.checks import Input
from jaxdp.core.solution import Solution
from jaxdp.models.base import MDP, model
from jaxdp.solvers import driver
from jaxdp.solvers.arguments import check_limit, check_model
from jaxdp.solvers.loop import Iterate, Method


def look_ahead(bellman: Bellman, value: Array) -> tuple[Array, Array]:
    """The greedy policy and `T value`, which is the first sweep of that policy's evaluation."""
    q = bellman.q(value)
    return bellman.greedy(q), bellman.best(q, bellman.mdp.terminal)


@model
class ModifiedPolicyIteration(Method):
    """Evaluate each greedy policy by a fixed number of sweeps. The memory is `look_ahead`."""

    evaluation_sweeps: Array

    def start(self, bellman: Bellman, start: Start) -> Iterate:
        value = bellman.first_value(start, from_below=True)
        return Iterate.first(value, look_ahead(bellman, value))

    def step(self, bellman: Bellman, state: Iterate, target: Array) -> Iterate:
        policy, value = state.memory
        system = bellman.system(policy)
        value = lax.fori_loop(
            1, self.evaluation_sweeps, lambda _, v: bellman.policy_backup(system, v), value
        )
        policy, ahead = look_ahead(bellman, value)
        reading = Reading.of(value, ahead - value)
        sweeps = state.sweeps + self.evaluation_sweeps
        return Iterate(value, reading, reading.residual, sweeps, state.settled, (policy, ahead))

    def limit(self, bellman: Bellman) -> Array:
        by_sweeps = super().limit(bellman)
        return jnp.where(bellman.gamma == 1, by_sweeps // self.evaluation_sweeps + 1000, by_sweeps)


def modified_policy_iteration(
    mdp: MDP, gamma: Input, *, evaluation_sweeps: Input = 20, **options: Unpack[driver.Options]
) -> Solution:
    """Make the policy greedy, evaluate it by k sweeps, and repeat (Puterman and Shin, 1978).

    One sweep is value iteration, and very many are policy iteration. A sweep under a fixed policy
    looks at one action in place of A.

    Args:
        mdp: the model.
        gamma: the discount, in [0, 1].
        evaluation_sweeps: k, the sweeps from one improvement to the next.
        **options: see `Options`.

    >>> grid = jaxdp.envs.gridworld(4, 4, slip=0.1)
    >>> round(float(jaxdp.modified_policy_iteration(grid, 0.9, evaluation_sweeps=5).value[0]), 5)
    -4.98878
    """
    checks = check_model(mdp)
    count = check_limit(checks, "evaluation_sweeps", evaluation_sweeps, least=1)
    return driver.run(ModifiedPolicyIteration(count), mdp, gamma, checks, **options)
