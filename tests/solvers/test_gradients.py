"""Implicit gradients, against central differences of the NumPy reference."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxdp
from jaxdp import reference
from tests import examples
from tests.examples import KINDS, Knobs, arrays, build, some_policy

WEIGHTS = np.linspace(1, 2, examples.S)


def differences(f, point, step=1e-5):
    return np.array([(f(point + d) - f(point - d)) / (2 * step) for d in step * np.eye(len(point))])


def exact(kind, x, gamma=None, temperature=None):
    gamma = x[2] if gamma is None else gamma
    return (
        WEIGHTS
        @ reference.value_iteration(*arrays(kind, Knobs(*x[:2])), gamma, temperature=temperature)[0]
    )


def planned(solver, kind):
    return lambda x: (
        WEIGHTS @ solver(build(kind, Knobs(*x[:2])), x[2], tol=1e-10, max_gamma=0.99).value
    )


POINT = np.array([0.2, 1.0, 0.9])
SOLVERS = [
    jaxdp.value_iteration,
    jaxdp.policy_iteration,
    jaxdp.modified_policy_iteration,
    jaxdp.solve,
    jaxdp.value_iteration,
]


@pytest.mark.parametrize(("kind", "solver"), list(zip(KINDS, SOLVERS, strict=True)))
@pytest.mark.one_in(3)
def test_probabilities_rewards_and_gamma(kind, solver):
    found = jax.jit(jax.grad(planned(solver, kind)))(POINT)
    np.testing.assert_allclose(found, differences(lambda x: exact(kind, x), POINT), rtol=1e-5)


@pytest.mark.parametrize("kind", ["sparse", "grid"])
@pytest.mark.one_in(2)
def test_temperature_and_the_soft_policy(kind):
    def outputs(x):
        solution = jaxdp.solve(build(kind, Knobs(*x[:2])), x[2], temperature=x[3], tol=1e-11)
        return jnp.stack([WEIGHTS @ solution.value, solution.policy[0, 1]])

    def expected(x):
        problem = arrays(kind, Knobs(*x[:2]))
        value, _ = reference.value_iteration(*problem, x[2], temperature=x[3])
        return np.array(
            [
                WEIGHTS @ value,
                np.exp((reference.q_values(*problem, value, x[2])[0, 1] - value[0]) / x[3]),
            ]
        )

    point = np.append(POINT, 0.5)
    np.testing.assert_allclose(
        jax.jit(jax.jacrev(outputs))(point), differences(expected, point).T, rtol=1e-5
    )


@pytest.mark.parametrize("temperature", [None, 0.5])
@pytest.mark.exhaustive
def test_second_derivatives_in_both_modes(temperature):
    @jax.jit
    def f(slip, gamma):
        return jaxdp.solve(
            build("grid", Knobs(slip)), gamma, temperature=temperature, tol=1e-11, max_gamma=0.99
        ).value[0]

    check_grads(f, (0.2, 0.9), order=2, modes=("fwd", "rev"))


def test_a_stochastic_policy():
    def policy(x):
        return (1 - x[0]) * some_policy("sparse") + x[0] * np.eye(examples.A)[[1] * examples.S]

    found = jax.jit(
        jax.grad(lambda x: WEIGHTS @ jaxdp.evaluate_policy(build("sparse"), policy(x), 0.9).value)
    )(np.array([0.3]))
    expected = differences(
        lambda x: WEIGHTS @ reference.evaluate_policy(*arrays("sparse"), policy(x), 0.9),
        np.array([0.3]),
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.exhaustive
def test_gamma_one_is_a_lane_like_any_other_and_a_doomed_state_has_no_gradient():
    walls = np.isin(np.arange(12), [1, 4]).reshape(3, 4)

    def values(slip, gamma):
        return jaxdp.value_iteration(
            jaxdp.envs.gridworld(3, 4, slip=slip, walls=walls), gamma, tol=1e-10
        ).value

    found = jax.jit(jax.vmap(jax.jacfwd(values), (None, 0)))(0.2, np.array([0.9, 1.0]))
    walls[0, 0] = (
        True  # Nothing changes for the other cells, and the reference needs them all to end.
    )
    for lane, gamma in zip(found, (0.9, 1.0), strict=True):
        expected = differences(
            lambda x, g=gamma: reference.value_iteration(
                *reference.gridworld(3, 4, x[0], walls), g
            )[0],
            np.array([0.2]),
        )
        np.testing.assert_allclose(lane, expected[0], rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize(("size", "gamma"), [(5, 1.0), (300, 0.99)])
@pytest.mark.one_in(2)
def test_the_gradient_by_the_rewards_is_the_occupancy(size, gamma):
    rng = np.random.default_rng(0)
    transitions = rng.dirichlet(np.ones(size), (size, 2))
    rewards = -rng.random((size, 2))
    transitions[-1], rewards[-1] = np.eye(size)[-1], 0  # It absorbs, but is not marked terminal.

    def start_value(rewards):
        solution = jaxdp.solve(jaxdp.dense_mdp(transitions, rewards), gamma)
        return solution.value[0], solution.policy

    gradient, policy = jax.jit(jax.grad(start_value, has_aux=True))(rewards)
    taken = np.eye(2)[policy]
    moves = np.einsum("sa,sat->st", taken, transitions)[:-1, :-1]
    visits = np.linalg.solve(np.eye(size - 1) - gamma * moves.T, np.eye(size - 1)[0])
    occupancy = jaxdp.occupancy(jaxdp.dense_mdp(transitions, rewards), policy, gamma)
    np.testing.assert_allclose(occupancy[:-1], visits[:, None] * taken[:-1], atol=1e-8)
    np.testing.assert_allclose(gradient, occupancy, atol=1e-8)


@pytest.mark.exhaustive
def test_a_function_model_in_several_blocks():
    def start_value(cost, tabulate):
        return jaxdp.solve(
            jaxdp.envs.perishable_inventory(3, 5, 120, waste_cost=cost, tabulate=tabulate), 0.9
        ).value[0]

    problem = [
        jaxdp.to_dense(jaxdp.envs.perishable_inventory(3, 5, 120, waste_cost=c))
        for c in (7.0001, 6.9999)
    ]
    above, below = (reference.policy_iteration(*p, 0.9)[0][0] for p in problem)
    assert jax.jit(jax.grad(start_value), static_argnums=1)(7.0, False) == pytest.approx(
        (above - below) / 0.0002, rel=1e-5
    )


def test_a_training_loop_traces_once_and_an_invalid_lane_has_a_nan_gradient():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def gradients(slips):
        return jax.vmap(
            jax.grad(lambda slip: jaxdp.solve(jaxdp.envs.gridworld(slip=slip), 0.9).value[0])
        )(slips)

    slips = np.array([0.3, 1.5])
    for _ in range(3):
        found = np.asarray(gradients(slips))
        assert found[0] < 0
        assert np.isnan(found[1])
        slips[0] += 0.01 * found[0]


def test_memory_does_not_grow_with_the_iterations():
    def memory(tol):
        def f(slip):
            return jaxdp.value_iteration(
                jaxdp.envs.gridworld(40, 40, slip=slip), 0.99, tol=tol
            ).value[0]

        return jax.jit(jax.grad(f)).lower(0.1).compile().memory_analysis().temp_size_in_bytes

    assert memory(1e-10) < 100 * 8 * 1600


def test_an_infeasible_action_may_compute_nan():
    def step(k, stock, eat, _):
        return 1.0, stock - eat, jnp.sqrt(k * (stock - eat + 0.5))

    def value(k):
        sizes = {"states": 3, "num_actions": 2, "num_events": 1}
        mdp = jaxdp.function_mdp(step, k, **sizes, feasible=lambda _, stock, eat: eat <= stock)
        return jaxdp.solve(mdp, 0.9).value[2]

    # Never eating is best, and is worth 10 sqrt(2.5 k).
    assert jax.jit(jax.grad(value))(2.0) == pytest.approx(5 * (2.5 / 2) ** 0.5)
