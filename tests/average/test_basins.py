"""A Metropolis walk between two wells, whose shares follow from detailed balance."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp.fast import choice

pytestmark = pytest.mark.usefixtures("on_cpu")
ACCURACY = {np.float64: 1e-6, np.float32: 1e-3}


def walk(size, barrier, dtype):
    """The lists of a walk with the energy `barrier (x^2 - 1)^2`, and its long-run shares."""
    energy = barrier * (np.linspace(-1.6, 1.6, size) ** 2 - 1) ** 2
    moves = np.clip(np.arange(size)[:, None] + [1, -1, 0], 0, size - 1)
    chances = np.exp(np.minimum(energy[:, None] - energy[moves], 0)) / 2
    chances[:, 2] = 1 - chances[:, :2].sum(1)
    return (moves[:, None], chances[:, None].astype(dtype)), np.exp(-energy) / np.exp(-energy).sum()


def shares(*lists):
    size = len(lists[0])
    mdp = jaxdp.sparse_mdp(*lists, np.zeros(size, lists[1].dtype))
    return jaxdp.stationary_distribution(mdp, np.zeros(size, int))


def exported(function, *arguments):
    """With no host to call, only dense elimination can help."""
    return jax.export.export(jax.jit(function))(*arguments).call(*arguments)


@pytest.mark.parametrize("dtype", ACCURACY)
@pytest.mark.parametrize("size", [200, 100, 2000], ids=["iterative", "direct", "sparse only"])
@pytest.mark.one_in(6)
def test_no_well_is_lost(size, dtype):
    for barrier in (1, 3, 10, 20, 30, 60):
        lists, expected = walk(size, barrier, dtype)
        assert abs(shares(*lists) - expected).sum() <= ACCURACY[dtype], barrier


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ACCURACY)
def test_dense_elimination_loses_no_well(dtype):
    lists, expected = walk(200, 30, dtype)
    assert abs(exported(shares, *lists) - expected).sum() <= ACCURACY[dtype]


@pytest.mark.exhaustive
def test_a_chain_that_no_solver_can_cross_gives_nan(monkeypatch):
    with pytest.warns(jaxdp.ConvergenceWarning, match="The stationary distribution is NaN"):
        assert np.isnan(shares(*walk(200, 120, np.float32)[0])).all()
    monkeypatch.setattr(choice, "RESCUE_STATES", 0)
    assert np.isnan(exported(shares, *walk(150, 60, np.float64)[0])).all()


@pytest.mark.exhaustive
def test_the_slope_of_the_gain_covers_both_wells():
    lists, expected = walk(200, 30, np.float64)
    rewards = np.linspace(0, 1, 200)
    slope = jax.grad(lambda r: jaxdp.average_reward(jaxdp.sparse_mdp(*lists, r)).gain)(rewards)
    assert abs(slope - expected).sum() <= ACCURACY[np.float64]


@pytest.mark.exhaustive
def test_visits_before_an_end_cover_both_wells():
    (moves, chances), expected = walk(200, 40, np.float64)
    end = 35
    mdp = jaxdp.sparse_mdp(moves, chances, np.zeros(200), terminal=np.arange(200) == end)
    visits = jaxdp.occupancy(mdp, np.zeros(200, int), 1.0, start=end + 1)[end + 1 :, 0]
    # Beyond the start no net flow passes, so detailed balance holds there too.
    at_start = 1 / chances[end + 1, 0, 1]
    np.testing.assert_allclose(visits, at_start * expected[end + 1 :] / expected[end + 1], 1e-6)
