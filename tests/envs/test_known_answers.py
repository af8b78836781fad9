"""Published figures for the classic problems."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import envs, reference


def optimal(mdp, gamma):
    """The reference's answer, so that these tests pin the models and compile no solver."""
    solver = reference.policy_iteration if gamma < 1 else reference.value_iteration
    return solver(*jaxdp.to_dense(mdp), gamma)


def test_jacks_car_rental():
    solution = jaxdp.solve(envs.car_rental(), 0.9)
    np.testing.assert_allclose(
        solution.value[np.array([0, -1])], [421.414063, 636.989607], atol=1.5e-6, rtol=0
    )
    assert (solution.policy[-21:] - 5).tolist() == [
        5,
        5,
        5,
        5,
        4,
        4,
        3,
        3,
        3,
        3,
        2,
        2,
        2,
        2,
        2,
        1,
        1,
        1,
        0,
        0,
        0,
    ]


def test_gambler():
    np.testing.assert_allclose(optimal(envs.gambler(), 1)[0][[25, 50, 75]], [0.16, 0.4, 0.64])


def test_russell_and_norvig():
    expected = [
        0.811558,
        0.867808,
        0.917808,
        0,
        0.761558,
        0,
        0.660274,
        0,
        0.705308,
        0.655308,
        0.611416,
        0.387925,
    ]
    np.testing.assert_allclose(jaxdp.solve(envs.text_map(), 1.0).value, expected, atol=1.5e-6)


def test_saitoh():
    mdp = envs.text_map("...G\n.#.X\nS...", slip=0, step_reward=0)
    assert mdp.start @ jaxdp.solve(mdp, 0.9).value == pytest.approx(0.6561)
    assert jaxdp.evaluate_policy(mdp, np.full((12, 4), 0.25), 0.9).value[8] == pytest.approx(
        -0.103433, abs=5e-7
    )


def test_slippery_walk():
    left = jaxdp.evaluate_policy(envs.slippery_walk(), [0] * 7, 1.0, tol=1e-10)
    np.testing.assert_allclose(
        left.value, np.array([0, 1, 4, 13, 40, 121, 0]) / 364, atol=1e-10, rtol=0
    )
    assert optimal(envs.slippery_walk(), 1)[0][1] == pytest.approx(0.667582, abs=5e-7)


def test_forest():
    np.testing.assert_allclose(optimal(envs.forest(), 0.9)[0], [26.244, 29.484, 33.484])


@pytest.mark.parametrize(
    ("issue", "tabulate", "value", "orders"),
    [
        ("lifo", True, -1603.597427, [3, 3, 3, 2, 1, 0, 0, 0, 0]),
        ("fifo", False, -1510.470057, [4, 4, 4, 3, 3, 2, 2, 1, 1]),
    ],
)
def test_perishable_inventory(issue, tabulate, value, orders):
    solution = jaxdp.solve(envs.perishable_inventory(issue=issue, tabulate=tabulate), 0.99)
    assert solution.value[0] == pytest.approx(value, abs=1.5e-6)
    assert solution.policy.reshape(11, 11)[:9, 0].tolist() == orders


@pytest.mark.parametrize(
    ("mdp", "value"),
    [
        (envs.frozen_lake, 0.54202593),
        (lambda: envs.frozen_lake("8x8"), 0.41464036),
        (envs.cliff_walking, -12.24789770),
        (lambda: envs.cliff_walking(slip=2 / 3), -46.35267218),
    ],
)
def test_the_lake_and_the_cliff_are_gymnasiums(mdp, value):
    assert mdp().start @ optimal(mdp(), 0.99)[0] == pytest.approx(value, abs=5e-9)


def test_river_swim():
    assert optimal(envs.river_swim(), 0.9)[0][0] == pytest.approx(1530.963998231)


SWEPT = {
    "access_control": ("release", 0.1),
    "car_rental": ("returns_1", 2.5),
    "cliff_walking": ("slip", 0.1),
    "forest": ("fire", 0.3),
    "frozen_lake": ("slip", 0.1),
    "gambler": ("heads", 0.3),
    "garnet": ("seed", 3),
    "gridworld": ("slip", 0.1),
    "inventory": ("price", 9.0),
    "perishable_inventory": ("demand_shape", 3.0),
    "river_swim": ("forward", 0.2),
    "savings": ("persistence", 0.8),
    "slippery_walk": ("stay", 0.1),
    "text_map": ("step_reward", -0.2),
}


@pytest.mark.parametrize("name", envs.__all__)
def test_every_environment_takes_a_traced_parameter_and_names_a_bad_one(name):
    parameter, value = SWEPT[name]

    def make(x):
        return getattr(envs, name)(**{parameter: x})

    traced = jax.jit(make)(value)
    assert traced.valid
    # A concrete model leaves out the table of rounding errors if that is all 0.
    found, expected = (dict(jax.tree.leaves_with_path(mdp)) for mdp in (traced, make(value)))
    assert found.keys() >= expected.keys()
    for path, leaf in found.items():
        np.testing.assert_allclose(np.float64(leaf), np.float64(expected.get(path, 0)), atol=1e-9)
    with pytest.raises(ValueError, match=parameter):
        make(np.nan)


@pytest.mark.parametrize(
    ("layout", "message"),
    [(["..", "."], "row 1 has 1 cells"), (".?", r"'\?'"), ("", "no free cell")],
)
def test_a_bad_map_is_named(layout, message):
    with pytest.raises(ValueError, match=message):
        envs.text_map(layout)
