"""A planner inside a training step: build and solve 128 dense models, in float32."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdp
from experiments.benchmark import textbook
from experiments.benchmark.suites import Figures, Runs, once, warm
from experiments.benchmark.versus import seconds

MODELS, ACTIONS, GAMMA, TOL = 128, 4, 0.99, 1e-2


def planner(states: int) -> Figures:
    """Under `jit` and `vmap`, beside the textbook loop, which checks nothing."""
    rng, shape = np.random.default_rng(0), (MODELS, states, ACTIONS)
    arrays = rng.dirichlet(np.ones(states), shape), rng.random(shape)
    transitions, rewards = (jnp.asarray(x, jnp.float32) for x in arrays)

    def plan(transitions: Array, rewards: Array) -> tuple[Array, Array]:
        solution = jaxdp.solve(jaxdp.dense_mdp(transitions, rewards), GAMMA, tol=TOL)
        return solution.value, solution.converged

    by_hand = partial(textbook.value_iteration, gamma=GAMMA, tol=TOL)
    ours, theirs = (partial(jax.jit(jax.vmap(f)), transitions, rewards) for f in (plan, by_hand))
    first, (values, converged) = once(ours)
    assert converged.all()
    assert np.abs(values - theirs()).max() <= 2 * TOL
    own, rival = warm(ours), warm(theirs)
    times = f"{seconds(own)}, by hand {seconds(rival)}: {rival / own:.2f}x"
    return {f"planner, {states} states": f"{times}; first call {seconds(first)}"}


RUNS: Runs = [partial(planner, states) for states in (8, 32, 64, 120)]
