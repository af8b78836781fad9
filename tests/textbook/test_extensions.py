"""A kind of model and an algorithm from outside the package work as the built-in ones do."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import Status
from jaxdp.builders.arguments import check_model
from jaxdp.solvers import driver
from jaxdp.textbook.algorithms import Algorithm, Iterate, Step
from tests import exact
from tests.contracts import oracle


@jaxdp.model
class Ring(jaxdp.MDP):
    """Action 0 moves one place round a ring, or slips and stays. Action 1 ends the episode."""

    slip: jax.Array
    rewards: jax.Array

    @property
    def ending(self):
        return jnp.zeros_like(self.rewards).at[1].set(1)

    def expect(self, value):
        onward = (1 - self.slip) * jnp.roll(value, -1) + self.slip * value
        return jnp.stack([onward, jnp.zeros_like(value)])


@jaxdp.model
class Damped(Algorithm):
    """`v <- v + rate (T v - v)`."""

    rate: jax.Array

    def step(self, bellman, old, pace):
        value = old.value + self.rate * (bellman.backup(old.value) - old.value)
        return Step(Iterate(value), bellman.backup(value) - value, sweeps=2)


def damped(mdp, gamma, **options):
    return driver.run(Damped(0.75), mdp, gamma, check_model(mdp), options)


SLIP = 0.25
REWARDS = np.array([[-1.0, 0.5, -1, 0, -2], [0, -3, 1, 9, 2]])
LISTS = exact.Lists(
    np.broadcast_to((np.arange(5)[:, None, None] + [0, 1]) % 5, (5, 2, 2)),
    np.broadcast_to([SLIP, 1 - SLIP], (5, 2, 2)),
    REWARDS.T,
    np.broadcast_to([[False], [True]], (5, 2, 2)),
    np.zeros(5, bool),
    np.ones((5, 2), bool),
)
slow = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
SOLVERS = [
    pytest.param(damped, id="damped"),
    pytest.param(jaxdp.solve, id="solve"),
    slow(jaxdp.value_iteration, id="jacobi"),
    slow(functools.partial(jaxdp.value_iteration, update="gauss_seidel"), id="gauss_seidel"),
    slow(jaxdp.modified_policy_iteration, id="modified"),
]


def ring(slip=SLIP):
    return Ring(jnp.asarray(slip), jnp.asarray(REWARDS))


def assert_solves(truth, solution):
    assert solution.converged
    assert not oracle.faults(truth, jax.device_get(solution))


@pytest.mark.parametrize("gamma", [0.9, 1])
@pytest.mark.parametrize("solver", SOLVERS)
def test_values_policies_and_bounds(solver, gamma):
    assert_solves(oracle.Optimal(LISTS, gamma), solver(ring(), gamma))


def test_the_bound_of_a_run_that_is_cut_short():
    solution = damped(ring(), 0.9, max_iterations=3, history=3)
    error = exact.distance(solution.value, oracle.Optimal(LISTS, 0.9).value)
    assert solution.status == Status.MAX_ITERATIONS
    assert 0.1 < error <= float(solution.error_bound) < 100
    assert np.isfinite(solution.history.value).all()


def test_evaluation_soft_control_and_a_finite_horizon():
    policy = np.full((5, 2), 0.5)
    assert_solves(oracle.Optimal(LISTS, 1, policy), jaxdp.evaluate_policy(ring(), policy, 1))
    assert_solves(oracle.Soft(LISTS, 0.9, 0.5), damped(ring(), 0.9, temperature=0.5))
    assert_solves(oracle.Finite(LISTS, 1, 4, np.zeros(5)), jaxdp.backward_induction(ring(), 4))


@pytest.mark.parametrize("gamma", [slow(0.9), 1.0])
@pytest.mark.one_in(2)
def test_gradients_in_every_lane(gamma):
    # State 2 pays 1 a step until it reaches the exit worth 9.
    def expected(slip):
        return (-1 + gamma * (1 - slip) * 9) / (1 - gamma * slip)

    def solved(slip):
        return damped(ring(slip), gamma).value[2]

    slips = np.array([0.1, 0.25, 0.5])
    ours, theirs = (jax.vmap(jax.value_and_grad(f))(slips) for f in (solved, expected))
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)
