"""The loops that an accelerator gets, with their fixed counts, run on whichever device is here."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import mlir

import jaxdp
from jaxdp import reference
from jaxdp.core import device, tiles
from jaxdp.fast.choice import ACCELERATOR_SWEEPS
from jaxdp.sweeps.chunks import chunking
from jaxdp.sweeps.program import trace_setting
from jaxdp.unstable import host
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
    assert (found.sweeps == (ACCELERATOR_SWEEPS + 1) * found.iterations).all()  # One is the test.


def test_a_large_model_is_swept_under_its_policies():
    rng, shape = np.random.default_rng(0), (140_000, 4, 4)
    successors, rewards = rng.integers(shape[0], size=shape), rng.random(shape[:2])
    solution = jaxdp.solve(jaxdp.sparse_mdp(successors, np.full(shape, 0.25), rewards), 0.9)
    value = np.asarray(solution.value)
    change = (rewards + 0.9 * value[successors].mean(-1)).max(1) - value
    assert np.abs(change).max() / (1 - 0.9) <= 2e-5
    assert solution.converged


def test_a_limit_on_iterations_is_kept_to_the_sweep():
    transitions, rewards = arrays("sparse")
    expected = [np.zeros(len(rewards))]
    for _ in range(43):
        expected.append((rewards + 0.999 * transitions @ expected[-1]).max(1))
    for limit in (1, 9, 32, 43):
        run = jaxdp.value_iteration(build("sparse"), 0.999, tol=1e-30, max_iterations=limit)
        assert run.iterations == limit
        np.testing.assert_allclose(
            run.residual, np.abs(expected[limit] - expected[limit - 1]).max()
        )


@pytest.mark.parametrize("lanes", [16, pytest.param(8, marks=pytest.mark.exhaustive)])
def test_a_chunk_holds_several_models_that_their_gammas_share(monkeypatch, lanes):
    rng, shape = np.random.default_rng(0), (5, 70, 2, 2)
    successors, rewards = rng.integers(70, size=shape), rng.random(shape[:3])
    axes = {"number": np.arange(5), "gamma": np.array([0.5, 0.8, 0.9])}
    monkeypatch.setattr(tiles, "ACCELERATOR_VECTOR_BYTES", lanes * 70 * 8)
    monkeypatch.setattr("jaxdp.sweeps.program._cores", lambda: 1)
    monkeypatch.setattr("jaxdp.fast.choice.ACCELERATOR_SWEEPS", 2)  # Less to compile.

    def values(number, gamma):
        own = jnp.asarray(successors)[number], np.full(shape[1:], 0.5), jnp.asarray(rewards)[number]
        return jaxdp.solve(jaxdp.sparse_mdp(*own), gamma, tol=1e-8).value

    jaxpr = trace_setting(values, axes).program.jaxpr
    assert chunking(jaxpr, (5, 3), list(axes.values()), 1) == ({16: 15, 8: 6}[lanes], 1)
    found = jaxdp.sweep(values, axes)
    for number, place in np.ndindex(5, 3):
        dense = np.eye(70)[successors[number]].mean(2)
        expected, _ = reference.policy_iteration(dense, rewards[number], axes["gamma"][place])
        np.testing.assert_allclose(found[number, place], expected, rtol=0, atol=1e-8)


def test_components_are_ordered_only_on_a_cpu(monkeypatch):
    below = np.maximum(np.arange(4096) - 64, 0)[:, None, None]
    layers = jaxdp.sparse_mdp(below, np.ones(below.shape), -1.0, terminal=np.arange(4096) < 64)
    assert jaxdp.choose_method(layers).method == "value iteration"
    monkeypatch.setattr(device, "platform", lambda: "cpu")
    assert jaxdp.choose_method(layers).method == "value iteration by components"


@pytest.mark.parametrize(("platform", "calls"), [("cuda", True), ("tpu", False)])
def test_a_gpu_calls_the_host_and_a_tpu_does_not(platform, calls):
    def flip(x):
        return host.either(lambda: host.call("numpy:flip", x, x), lambda: x[::-1])

    with mock.patch.object(mlir.ModuleContext, "get_backend"):  # As if the device were here.
        lowered = jax.jit(flip).trace(np.ones(3)).lower(lowering_platforms=(platform,))
    assert ("callback" in lowered.as_text(debug_info=False)) == calls
