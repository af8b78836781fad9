"""The textbook's files solve a model with nothing from the rest of the package."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdp import reference
from jaxdp.core.discount import Discount
from jaxdp.core.pytrees import model
from jaxdp.textbook import algorithms
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.bounds import Bounds
from jaxdp.textbook.chain import eliminate
from jaxdp.textbook.gradient import differentiate_value
from jaxdp.textbook.loop import iterate
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import Maximum
from jaxdp.textbook.stop import Accurate, Tolerance

RNG = np.random.default_rng(0)
TRANSITIONS, REWARDS = RNG.dirichlet(np.full(6, 0.2), (6, 3)), RNG.normal(size=(6, 3))
VALUE, POLICY = reference.policy_iteration(TRANSITIONS, REWARDS, 0.9)


@model
class Plain(MDP):
    rewards: jax.Array
    ending = property(lambda self: jnp.zeros_like(self.rewards))

    def expect(self, value):
        return (TRANSITIONS @ value).T


class NeverStalls:
    def first(self):
        return Watch(jnp.bool_(False))

    def update(self, old, reading):
        return old


@model
class Watch:
    stalled: jax.Array


def equation(gamma):
    return Bellman(Plain(jnp.asarray(REWARDS.T)), Discount(gamma, 1 - gamma), Maximum(), True)


@pytest.mark.parametrize(
    "algorithm",
    [
        algorithms.ValueIteration(),
        algorithms.PolicyIteration(),
        algorithms.ModifiedPolicyIteration(5),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_each_algorithm_stops_with_a_true_bound(algorithm):
    @jax.jit
    def solve(gamma, tol):
        bounds = Bounds.of(bellman := equation(gamma))
        stop = Accurate(bounds, Tolerance(tol, bounds.reward_size), NeverStalls())
        run = iterate(algorithm, bellman, algorithms.Iterate(None), stop)
        return run.value, run.notes.unpack().estimate

    value, estimate = solve(0.9, 1e-4)
    assert abs(value + estimate.shift - VALUE).max() <= estimate.bound <= 1e-4


def test_the_gradient_is_that_of_the_optimal_value():
    slope = differentiate_value(
        equation,
        0.9,
        1.0,
        VALUE,
        jnp.int32(POLICY),
        lambda system: eliminate(system, system.matrix()).x,
    )
    above, below = (
        reference.policy_iteration(TRANSITIONS, REWARDS, 0.9 + h)[0] for h in (1e-6, -1e-6)
    )
    np.testing.assert_allclose(slope, (above - below) / 2e-6, rtol=1e-6)
