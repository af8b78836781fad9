"""Policy iteration."""

from typing import Unpack

import jax.numpy as jnp
from jax import Array

from jaxdp import linear
from jaxdp.bellman.bounds import Reading
from jaxdp.bellman.operator import Bellman, Start
from jaxdp.core.checks import Input
from jaxdp.core.solution import Solution
from jaxdp.models.base import MDP, model
from jaxdp.solvers import driver
from jaxdp.solvers.arguments import check_model, check_policy
from jaxdp.solvers.loop import Iterate, Method


@model
class PolicyIteration(Method):
    """Evaluate the policy exactly, then improve it. The memory is the next policy to evaluate."""

    def start(self, bellman: Bellman, start: Start) -> Iterate:
        # The value is only a guess for the linear solver, so it is not worth a policy's evaluation.
        zero = jnp.zeros_like(bellman.mdp.start)
        guess = zero if bellman.is_episodic else bellman.first_value(start)
        return Iterate.first(guess, bellman.first_policy(start))

    def step(self, bellman: Bellman, state: Iterate, target: Array) -> Iterate:
        policy = state.memory
        system = bellman.system(policy)
        solved = linear.solve(system, state.value, active=bellman.active & ~state.settled)
        value = bellman.pin(solved.x)
        better, change, stable = bellman.improve(system, policy, value)
        better = bellman.repair(better, policy)
        if better.shape == policy.shape:
            stable |= (better == policy).all()
        reading = Reading.of(value, change)
        sweeps = state.sweeps + solved.sweeps + 1
        return Iterate(value, reading, reading.residual, sweeps, stable, better)

    def limit(self, bellman: Bellman) -> Array:
        return jnp.int32(min(1000 + bellman.mdp.num_states * bellman.mdp.num_actions, 2**30))


def policy_iteration(
    mdp: MDP, gamma: Input, *, init_policy: Input = None, **options: Unpack[driver.Options]
) -> Solution:
    """Solve `V = r + gamma P V` for a policy, make the policy greedy, and repeat (Howard, 1960).

    No state's value ever falls, and the number of steps hardly grows with gamma. With a temperature
    this is Newton's method on the soft Bellman equation.

    Args:
        mdp: the model.
        gamma: the discount, in [0, 1].
        init_policy: the first policy, in any form that `evaluate_policy` takes. By default it is
            greedy for `init`. At gamma 1 it is changed wherever it would never end.
        **options: see `Options`. Row i of the history holds the value of policy i, counting from 0,
            and the policy that is greedy for it.

    >>> grid = jaxdp.envs.gridworld(4, 4, slip=0.1)
    >>> round(float(jaxdp.policy_iteration(grid, 1.0).value[0]), 8)
    -6.61699933
    """
    checks = check_model(mdp)
    if init_policy is not None:
        init_policy = check_policy(checks, "init_policy", init_policy, mdp)
    return driver.run(PolicyIteration(), mdp, gamma, checks, init_policy=init_policy, **options)
