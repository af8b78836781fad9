"""Pictures and the solver report say what the run did."""

import dataclasses

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.quiver import Quiver

import jaxdp
from jaxdp import plot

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
