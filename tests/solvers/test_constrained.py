"""One budget, against the linear program over occupancies."""

from fractions import Fraction

import jax
import numpy as np
import pytest
from scipy.optimize import linprog

import jaxdp
from jaxdp import ConvergenceWarning, Status, reference

S, A, GAMMA = 8, 3, 0.95
TERMINAL, START = np.arange(S) == S - 1, np.r_[0.75, 0.25, np.zeros(S - 2)]


def draw(seed, size=S):
    """Sparse rows, masks, and on even seeds whole numbers, so that many policies tie."""
    rng = np.random.default_rng(seed)
    transitions = np.eye(size)[rng.integers(size, size=(size, A, 2))].mean(2)
    rewards, costs = rng.normal(size=(size, A)), rng.random((size, A)) * 2
    if seed % 2 == 0:
        rewards, costs = rewards.round(), np.floor(costs)
    mask = (rng.random((size, A)) < 0.8) | (np.arange(A) == 2)
    return transitions, np.where(mask, rewards, -np.inf), costs


def by_program(transitions, rewards, costs, budget, terminal=TERMINAL, start=START):
    size, live = len(start), ~terminal[:, None]
    flows = np.repeat(np.eye(size), A, 0) - GAMMA * (transitions * live[..., None]).reshape(
        -1, size
    )
    most = np.where(rewards > -np.inf, np.inf, 0).ravel()
    paid = np.where((rewards > -np.inf) & live, rewards, 0).ravel()
    limits = np.c_[np.zeros_like(most), most]
    return linprog(-paid, [(costs * live).ravel()], [budget], flows.T, start, limits)


def solve(transitions, rewards, costs, budget):
    mdp = jaxdp.dense_mdp(transitions, rewards, terminal=TERMINAL, start=START)
    return jaxdp.solve_constrained(mdp, GAMMA, costs, budget)


over_budgets = jax.jit(jax.vmap(solve, (None, None, None, 0)))


@pytest.mark.parametrize(
    "dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.exhaustive)]
)
def test_the_answer_is_that_of_the_linear_program(dtype):
    budgets, seen = np.array([0, 1.1, 3.3, 7.7, 1e3]), set()
    atol = 1e-9 if dtype == np.float64 else 1e-3
    for seed in range(30):
        case = transitions, rewards, costs = [x.astype(dtype).astype(float) for x in draw(seed)]
        lanes = over_budgets(*(x.astype(dtype) for x in (*case, budgets)))
        moves = transitions * ~TERMINAL[:, None, None]
        for lane, budget in enumerate(budgets.astype(dtype)):
            found = jax.tree.map(lambda x, lane=lane: np.asarray(x[lane]), lanes)
            program = by_program(*case, budget)
            assert found.status == (Status.CONVERGED if program.success else Status.INFEASIBLE)
            seen.add((int(found.status), bool(found.multiplier > 0)))
            value, cost = (
                reference.evaluate_policy(
                    moves, np.where(TERMINAL[:, None], 0, x), found.policy, GAMMA
                )
                for x in (rewards, costs)
            )
            np.testing.assert_allclose(found.value, value, atol=atol)
            assert found.cost == pytest.approx(START @ cost, abs=atol)
            if not program.success:
                cheapest = by_program(
                    transitions, np.where(rewards > -np.inf, -costs, rewards), costs, 1e3
                )
                assert found.cost == pytest.approx(cheapest.fun, abs=atol)
                continue
            assert abs(START @ found.value + program.fun) <= found.error_bound + 1e-12
            assert START @ value == pytest.approx(-program.fun, abs=atol)
            assert found.cost <= budget + atol
            if budget > 0:  # At the least cost, every price above the last slope is a multiplier.
                assert found.multiplier == pytest.approx(
                    -program.ineqlin.marginals[0], abs=10 * atol
                )
    assert seen == {(Status.CONVERGED, False), (Status.CONVERGED, True), (Status.INFEASIBLE, True)}


def test_a_priced_value_of_zero_converges():
    lever = jaxdp.dense_mdp(np.ones((1, 3, 1)), [[0.0, 1.0, 1.5]])
    found = jaxdp.solve_constrained(lever, 0.9, [[0.0, 1.0, 3.0]], 5.0)
    assert found.converged
    assert abs(found.value[0] - 5) <= found.error_bound < 1e-12


@pytest.mark.exhaustive
def test_the_bound_covers_a_bet_that_is_fair_up_to_rounding():
    chances, rewards = np.array([[[0.3, 0.7]] * 2]), np.array([[[0, 0], [7.0, -3.0]]])
    bet = jaxdp.sparse_mdp(np.zeros((1, 2, 2), int), chances, rewards)
    found = jaxdp.solve_constrained(bet, 0.5, [[0.0, 1.0]], 5.0)
    best = 2 * (7 * Fraction(0.3) - 3 * Fraction(0.7))
    assert found.converged
    assert abs(best - Fraction(float(found.value[0]))) <= float(found.error_bound) < 1e-12


@pytest.mark.parametrize(
    "dtype", [np.float64, pytest.param(np.float32, marks=pytest.mark.exhaustive)]
)
def test_small_budgets_beside_a_free_idle_action(dtype):
    budgets = np.array([0, 1e-3, 0.1, 1, 4], dtype)
    for seed in range(40):
        transitions, rewards, costs = (x.astype(dtype) for x in draw(seed))
        rewards[:, 0], costs[:, 0], costs[:, 1:] = 0, 0, costs[:, 1:] + 0.5
        if seed % 4 < 2:  # Idling stays in place, or else moves on as any action does.
            transitions[:, 0] = np.eye(S)
        lanes = over_budgets(transitions, rewards, costs, budgets)
        assert lanes.converged.all(), seed
        for value, bound, budget in zip(lanes.value, lanes.error_bound, budgets, strict=True):
            best = -by_program(transitions.astype(float), rewards, costs, budget).fun
            assert abs(START @ value - best) <= bound + 1e-12, seed


@pytest.mark.exhaustive
def test_a_model_too_large_for_elimination():
    size = 300
    case, start = draw(1, size), np.eye(size)[0]
    found = jaxdp.solve_constrained(jaxdp.dense_mdp(*case[:2]), GAMMA, case[2], 13.0)
    program = by_program(*case, 13.0, np.zeros(size, bool), start)
    assert found.multiplier > 0
    assert abs(found.value[0] + program.fun) <= found.error_bound + 1e-12 < 1e-8


def test_gradients_match_finite_differences_of_the_linear_program():
    transitions, rewards, costs = draw(1)
    other, push = draw(3)[0], np.sin(np.arange(S * A)).reshape(S, A)

    def moved(x):
        return (
            transitions + x[0] * (other - transitions),
            rewards + x[1] * push,
            costs + x[2] * push,
            x[3],
        )

    def earned(x):
        found = solve(*moved(x))
        return START @ found.value, found.multiplier

    x = np.array([0.1, 0.2, 0.1, by_program(*moved([0.1, 0.2, 0.1, 1e3])).slack[0]])
    x[3] = 0.8 * (1e3 - x[3])
    slopes, multiplier = jax.jit(jax.grad(earned, has_aux=True))(x)
    steps = [
        by_program(*moved(x - h)).fun - by_program(*moved(x + h)).fun for h in 1e-6 * np.eye(4)
    ]
    np.testing.assert_allclose(slopes, np.array(steps) / 2e-6, rtol=1e-5)
    assert 0 < float(multiplier) == pytest.approx(float(slopes[3]))


def test_bad_input_and_an_impossible_budget_are_loud():
    case = transitions, rewards, costs = draw(1)
    lanes = over_budgets(*case, np.array([np.nan, np.inf, -1, -np.inf, 50]))
    assert [Status(int(x)).name[:3] for x in lanes.status] == ["INV", "CON", "INF", "INV", "CON"]
    with pytest.raises(ValueError, match="costs must be finite, found nan at state 0"):
        solve(transitions, rewards, costs * np.nan, 1.0)
    with pytest.raises(ValueError, match="needs gamma below 1"):
        jaxdp.solve_constrained(jaxdp.dense_mdp(transitions, rewards), 1.0, costs, 1.0)
    lever = jaxdp.dense_mdp(np.ones((1, 2, 1)), [[0.0, 3.0]])
    with pytest.warns(ConvergenceWarning, match="No policy is within the budget"):
        assert jaxdp.solve_constrained(lever, 0.5, [[1.0, 2.0]], 1.0).cost == 2
