"""The contracts on gridworlds: lanes, ties and float32."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import ConvergenceWarning, Status, reference
from jaxdp.envs import gridworld


def test_each_lane_stands_alone():
    open_, cut_off = np.zeros((4, 4), bool), np.isin(np.arange(16), [1, 4]).reshape(4, 4)
    lanes = [
        (1, 0.1, open_),
        (1, 0.1, cut_off),
        (0.9, 0.1, cut_off),
        (0.9, 1.5, open_),
        (np.nan, 0, open_),
    ]

    def solve(gamma, slip, walls):
        return jaxdp.value_iteration(gridworld(4, 4, slip=slip, walls=walls), gamma)

    found = jax.device_get(jax.jit(jax.vmap(solve))(*map(np.array, zip(*lanes, strict=True))))
    assert found.status.tolist() == [Status.CONVERGED] * 3 + [Status.INVALID_INPUT] * 2
    assert found.value[0, 0] == pytest.approx(-6.61699933, abs=1e-6)
    assert found.value[1, 0] == -np.inf
    assert found.value[2, 0] == pytest.approx(-10, abs=1e-6)
    cut_off[0, 0] = True
    expected, _ = reference.value_iteration(*reference.gridworld(4, 4, 0.1, cut_off), 1.0)
    np.testing.assert_allclose(found.value[1, 1:], expected[1:], atol=1e-6)
    assert np.isnan(found.value[3:]).all()


@pytest.mark.parametrize(("side", "slip"), [(4, 0.0), (4, 0.001)])
def test_policy_iteration_recovers_from_a_first_policy_that_never_or_hardly_ends(side, slip):
    solution = jaxdp.policy_iteration(
        gridworld(side, side, slip=slip), 1.0, init_policy=np.zeros(side**2, int)
    )
    np.testing.assert_allclose(
        solution.value, reference.value_iteration(*reference.gridworld(side, side, slip), 1.0)[0]
    )


def test_a_policy_that_pays_forever_is_worth_minus_infinity_there():
    value = jaxdp.evaluate_policy(gridworld(4, 4), np.full(16, 3), 1.0).value
    assert value.tolist() == [-np.inf] * 12 + [-3, -2, -1, 0]


@pytest.mark.exhaustive
def test_solvers_agree_on_symmetric_ties_and_policy_iteration_is_quick():
    side, axes = 9, {"gamma": [0.5, 0.9, 0.999], "slip": [0.0, 0.1, 0.3, 0.5]}
    solvers = (
        jaxdp.policy_iteration,
        jaxdp.value_iteration,
        jaxdp.modified_policy_iteration,
        jaxdp.solve,
    )

    def solve(gamma, slip):
        grid = gridworld(side, side, slip=slip)
        solutions = [solver(grid, gamma, max_gamma=0.999) for solver in solvers]
        return solutions, jaxdp.optimal_actions(grid, solutions[0], gamma)

    solutions, ties = jax.device_get(jaxdp.sweep(solve, axes, chunk_size=12))
    assert solutions[0].iterations.max() <= 2 * side
    diagonal = np.arange(side - 1) * (side + 1)
    assert ties[:, :, diagonal, 1::2].all()
    assert not ties[1:, :, diagonal, ::2].any()
    for i, j in np.ndindex(3, 4):
        problem = reference.gridworld(side, side, axes["slip"][j])
        value, policy = reference.policy_iteration(*problem, axes["gamma"][i])
        q = reference.q_values(*problem, value, axes["gamma"][i])
        gaps = q.max(1, keepdims=True) - q
        is_clear = ((gaps < 1e-12) | (gaps > 2e-6)).all(1)
        for solution in solutions:
            np.testing.assert_array_equal(solution.policy[i, j][is_clear], policy[is_clear])


@pytest.mark.parametrize("gamma", [0.9, 0.9999, 1.0])
@pytest.mark.parametrize("solver", [jaxdp.value_iteration, jaxdp.solve])
@pytest.mark.one_in(4)
def test_float32_converges_by_default(solver, gamma):
    side = 50
    goal = np.zeros((side, side), np.float32)
    goal[-1, -1] = 1
    for rewards in (np.full_like(goal, -1), goal):
        solution = solver(gridworld(side, side, slip=0.25, rewards=rewards), gamma)
        assert solution.converged
        assert solution.value.dtype == np.float32
        if gamma == 1 and rewards is goal:
            assert np.abs(solution.value[:-1] - 1).max() <= solution.error_bound


def test_an_unreachable_tolerance_ends_soon_and_warns():
    with pytest.warns(ConvergenceWarning, match="PRECISION_LIMIT") as caught:
        solution = jaxdp.value_iteration(gridworld(4, 4, slip=np.float32(0.1)), 0.99, tol=1e-12)
    assert caught[0].filename == __file__
    assert solution.iterations < 200
    assert abs(solution.value[0] + 6.42825187) <= solution.error_bound


def test_overflow_is_not_an_answer():
    with pytest.warns(ConvergenceWarning):
        solution = jaxdp.value_iteration(gridworld(4, 4, rewards=np.float32(3e38)), 0.99, tol=1e-12)
    assert solution.error_bound == np.inf


@pytest.mark.parametrize("mdp", [jaxdp.envs.gambler, lambda: jaxdp.envs.frozen_lake("8x8")])
@pytest.mark.parametrize("solver", [jaxdp.value_iteration, jaxdp.solve])
@pytest.mark.one_in(4)
def test_the_policy_earns_the_value_where_argmax_would_stall(mdp, solver):
    solution = solver(mdp(), 1.0)
    earned = reference.evaluate_policy(*jaxdp.to_dense(mdp()), np.asarray(solution.policy), 1.0)
    np.testing.assert_allclose(earned, solution.value, atol=1e-9)
