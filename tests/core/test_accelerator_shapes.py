"""The loops that an accelerator gets, with their fixed counts, run on whichever device is here."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import reference
from jaxdp.core import device
from jaxdp.fast.choice import ACCELERATOR_SWEEPS
from tests.examples import arrays, build


@pytest.fixture(autouse=True)
def _as_on_an_accelerator(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(device, "platform", lambda: "gpu")


@pytest.mark.parametrize(("kind", "gamma"), [("grid", 0.9), ("sparse", 1.0), ("dense", 0.9)])
@pytest.mark.one_in(3)
def test_value_iteration_tests_at_fixed_intervals(kind, gamma):
    solution = jaxdp.value_iteration(build(kind), gamma)
    expected, _ = reference.value_iteration(*arrays(kind), gamma)
    np.testing.assert_allclose(solution.value, expected, rtol=0, atol=1e-6)
    assert solution.iterations % ACCELERATOR_SWEEPS == 0


@pytest.mark.parametrize("kind", ["grid", "sparse"])
@pytest.mark.exhaustive
def test_lanes_of_solve(kind):
    gammas = np.array([0.5, 0.95])
    found = jax.vmap(lambda gamma: jaxdp.solve(build(kind), gamma, tol=1e-8))(gammas)
    for value, gamma in zip(found.value, gammas, strict=True):
        expected, _ = reference.policy_iteration(*arrays(kind), gamma)
        np.testing.assert_allclose(value, expected, rtol=0, atol=1e-8)
    assert (found.sweeps % ACCELERATOR_SWEEPS == 0).all()


def test_a_large_model_is_swept_under_its_policies():
    rng, shape = np.random.default_rng(0), (140_000, 4, 4)
    successors, rewards = rng.integers(shape[0], size=shape), rng.random(shape[:2])
    solution = jaxdp.solve(jaxdp.sparse_mdp(successors, np.full(shape, 0.25), rewards), 0.9)
    value = np.asarray(solution.value)
    change = (rewards + 0.9 * value[successors].mean(-1)).max(1) - value
    assert np.abs(change).max() / (1 - 0.9) <= 2e-5
    assert solution.converged
