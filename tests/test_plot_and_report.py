"""Pictures and the solver report say what the run did."""

import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.quiver import Quiver

import jaxdp
from jaxdp import independent, plot, reference

GRID = jaxdp.envs.gridworld(4, 4, slip=0.1)


@pytest.fixture
def ax():
    yield plt.subplots()[1]
    plt.close("all")


def test_a_grid_shows_ties_and_marks_its_terminal(ax):
    assert plot.grid(GRID, jaxdp.solve(GRID, 0.99), 0.99, ax=ax) is ax
    (arrows,) = [artist for artist in ax.collections if isinstance(artist, Quiver)]
    assert arrows.N == 15 + 3  # The three cells on the diagonal have two best actions.
    assert (len(ax.patches), ax.texts[0].get_text()) == (1, "-6.43")


def test_convergence_draws_the_history_and_keeps_names_as_text(ax):
    solution = jaxdp.value_iteration(GRID, 0.9, history=5)
    plot.convergence({r"$\nonsense$": solution}, ax=ax).figure.canvas.draw()
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), solution.history.residual)
    with pytest.raises(ValueError, match="no history"):
        plot.convergence(jaxdp.solve(GRID, 0.9), ax=ax)


def test_a_heatmap_puts_the_first_axis_across_in_order(ax):
    plot.heatmap([[1, 2, 3], [4, 5, 6]], {"x": [1, 0], "y": [0, 1, 2]}, ax=ax)
    assert ax.collections[0].get_array().tolist() == [[4, 1], [5, 2], [6, 3]]
    assert ax.get_xlabel() == "x"


def test_a_flip_between_tied_actions_is_no_policy_change(ax):
    optimal = np.array([[1, 1, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1]], bool)[:, None]
    regions = plot.policy_regions(optimal)
    assert regions[0] == regions[1] != regions[3]
    assert regions.max() == 1
    plot.policy_changes(
        optimal.reshape(2, 2, 1, 3), {"a": [0, 1], "b": [0, 1]}, ax=ax
    ).figure.canvas.draw()


def test_the_report_states_the_runs_own_figures_and_a_learners():
    exact = jaxdp.solve(GRID, 0.99).value
    text = jaxdp.solver_report(GRID, 0.99, value=exact + 0.25).markdown()
    # log(1e-6 * 0.01) / log(0.99) = 1832.8
    for fact in (
        "solve chose policy iteration",
        "1,833 sweeps",
        "-6.42825187",
        "Converged",
        "values is 0.25",
    ):
        assert fact in text


def test_the_report_flags_gamma_one_and_claims_nothing_unproven():
    assert "outside the contraction guarantee" in jaxdp.solver_report(GRID, 1.0).markdown()
    cut_short = jaxdp.value_iteration(GRID, 0.99, max_iterations=2)
    text = jaxdp.solver_report(GRID, 0.99, cut_short, solver=jaxdp.value_iteration).markdown()
    assert "Not converged" in text
    assert "Converged" not in text
    right = jaxdp.solve(GRID, 0.99)
    wrong = dataclasses.replace(right, value=right.value - 1)
    assert "NOT confirm" in jaxdp.solver_report(GRID, 0.99, wrong).markdown()


def test_the_report_refuses_too_many_states():
    huge = dataclasses.replace(GRID, start=np.broadcast_to(0.0, 10**7 + 1))
    with pytest.raises(ValueError, match="at most 10,000,000 states"):
        jaxdp.solver_report(huge, 0.9)


def test_policy_changes_take_a_slice_of_more_axes(ax):
    axes = {"a": [0, 1], "cost": [1.0, 2.0, 3.0], "b": ["$x", "y"]}
    optimal = np.zeros((2, 3, 2, 1, 2), bool)
    optimal[..., 0] = True
    optimal[1, 1, 0, 0] = False, True
    plot.policy_changes(optimal, axes, at={"cost": 2.1}, ax=ax).figure.canvas.draw()
    assert ax.collections[0].get_array().tolist() == [[1, 2], [1, 1]]
    with pytest.raises(ValueError, match="fix the others with at"):
        plot.policy_changes(optimal, axes, ax=ax)


def test_a_plan_or_a_list_is_refused_with_the_remedy(ax):
    plan = jaxdp.backward_induction(GRID, 2)
    with pytest.raises(ValueError, match=r"shape \(3, 16\). Of a plan, draw one period"):
        plot.grid(GRID, plan, ax=ax)
    assert len(plot.grid(GRID, plan.value[0], policy=plan.policy[0], ax=ax).texts) == 16
    with pytest.raises(ValueError, match="a dict from names"):
        plot.convergence([plan], ax=ax)


def test_the_reports_evaluation_shares_nothing_with_the_solvers(monkeypatch):
    exact, policy = reference.policy_iteration(*reference.gridworld(4, 4, 0.1), 0.99)
    for name in ("expect", "q", "drift", "backups"):
        monkeypatch.setattr(type(GRID), name, None)
    found = independent.evaluate(GRID, policy, 0.99, np.zeros(16))
    assert np.abs(found.value - exact).max() <= found.error_bound < 1e-10


@pytest.mark.parametrize("gamma", [0.9, 1.0])
@pytest.mark.parametrize("method", ["sparse LU", "BiCGSTAB"])
def test_the_independent_evaluation_bounds_its_own_error(monkeypatch, gamma, method):
    if method == "BiCGSTAB":  # As for a large model.
        monkeypatch.setattr(independent, "_MOST_FACTOR_ENTRIES", 0)
        monkeypatch.setattr(independent, "_BLOCK_ENTRIES", 90)
    policy = np.tile([3, 3, 3, 1], 4)
    found = independent.evaluate(GRID, policy, gamma, np.full(16, 5.0))
    exact = reference.evaluate_policy(*reference.gridworld(4, 4, 0.1), policy, gamma)
    assert found.method == method
    assert np.abs(found.value - exact).max() <= found.error_bound < 1e-9


def test_the_independent_evaluation_tells_free_cycles_from_endless_costs():
    mdp = jaxdp.from_transitions([0, 1, 2, 3], [0] * 4, [1, 1, 3, 3], [1.0] * 4, [2.0, 0, 0, -1])
    found = independent.evaluate(mdp, np.zeros(4, int), 1.0, np.zeros(4))
    np.testing.assert_array_equal(found.value, [2, 0, np.nan, np.nan])


def test_the_report_takes_gamma_as_it_was_passed():
    one = jaxdp.dense_mdp(np.ones((1, 1, 1), np.float32), np.ones((1, 1), np.float32))
    text = jaxdp.solver_report(one, 0.999).markdown()
    assert "gamma = 0.999," in text
    assert "that policy is worth 1000 at" in text


@pytest.mark.parametrize("horizon", [None, 2])
def test_the_check_gives_entropy_to_a_state_that_ends_for_nothing_but_is_not_terminal(horizon):
    mdp = jaxdp.dense_mdp(np.zeros((2, 2, 2)), np.zeros(2), may_end=True, terminal=[False, True])
    answer = independent.solve(mdp, 0.9, horizon, temperature=3.0)
    np.testing.assert_allclose(answer.value, [3 * np.log(2), 0], atol=answer.error_bound, rtol=0)
    assert answer.error_bound < 1e-12
