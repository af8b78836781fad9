"""`sweep`, on one device."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest

import jaxdp
from jaxdp import reference

AXES = {"y": np.arange(7.0), "x": [1, 2, 3], "z": np.linspace(0, 1, 5)}
Y, X, Z = np.meshgrid(*AXES.values(), indexing="ij")


def simple(x, y, z):
    return {"sum": 100 * x + 10 * y + z, "pair": jnp.stack([x, x + 1])}


@pytest.mark.parametrize("chunk_size", [None, 1, 4, 13, 1000])
def test_any_number_of_settings_in_any_chunks(chunk_size):
    found = jaxdp.sweep(simple, AXES, chunk_size=chunk_size)
    chex.assert_trees_all_close(
        found, {"sum": 100 * X + 10 * Y + Z, "pair": np.stack([X, X + 1], -1)}
    )


def test_an_empty_axis_gives_empty_results():
    assert jaxdp.sweep(simple, AXES | {"y": []})["pair"].shape == (0, 3, 5, 2)


def test_it_traces_once_and_a_second_call_compiles_nothing(compilations):
    once = chex.assert_max_traces(simple, n=1)
    jaxdp.sweep(once, AXES)
    compilations.clear()
    np.testing.assert_allclose(
        jaxdp.sweep(once, AXES | {"y": AXES["y"] + 1})["sum"], 100 * X + 10 * Y + 10 + Z
    )
    assert not compilations


def test_under_jit_and_grad():
    def total(scale, x):
        return jaxdp.sweep(
            lambda x, y: scale * x * y, {"x": x, "y": [1.0, 2.0]}, chunk_size=4
        ).sum()

    x = np.arange(5.0)
    assert jax.jit(total)(2.0, x) == 60
    assert jax.grad(total)(2.0, x) == 30
    assert jax.jit(lambda: total(2.0, x))() == 60


def test_keys_can_be_an_axis():
    keys = jax.random.split(jax.random.key(0), 5)
    np.testing.assert_array_equal(
        jaxdp.sweep(jax.random.uniform, {"key": keys}),
        jax.vmap(jax.random.uniform)(keys),
    )


def test_progress_goes_to_standard_error(capsys):
    jaxdp.sweep(simple, AXES, progress=True)
    printed = capsys.readouterr()
    assert "105/105" in printed.err
    assert not printed.out
    with pytest.raises(ValueError, match="progress"):
        jax.jit(lambda: jaxdp.sweep(simple, AXES, progress=True))()


@pytest.mark.parametrize("axes", [{}, {"x": 1.0}, {"x": [[1.0]]}, {"x": ["a"]}])
def test_bad_axes(axes):
    with pytest.raises(ValueError, match=r"ax[ie]s"):
        jaxdp.sweep(lambda x: x, axes)


def test_sweep_and_nested_vmap_match_the_reference_on_a_grid():
    axes = {
        "gamma": np.array([0.5, 0.9, 0.999]),
        "slip": np.linspace(0, 1, 5),
        "cost": np.array([1.0, 3.0]),
    }

    def values(gamma, slip, cost):
        return jaxdp.value_iteration(
            jaxdp.envs.gridworld(3, 5, slip=slip, rewards=-cost), gamma, max_gamma=0.999
        ).value

    expected = [
        [
            [
                reference.policy_iteration(*reference.gridworld(3, 5, slip, rewards=-cost), gamma)[
                    0
                ]
                for cost in axes["cost"]
            ]
            for slip in axes["slip"]
        ]
        for gamma in axes["gamma"]
    ]
    nested = jax.vmap(jax.vmap(jax.vmap(values, (None, None, 0)), (None, 0, None)), (0, None, None))
    for found in (jaxdp.sweep(values, axes, chunk_size=7), jax.jit(nested)(*axes.values())):
        np.testing.assert_allclose(found, expected, atol=1e-6, rtol=0)


def test_results_become_a_labelled_table():
    table = pandas.DataFrame(jaxdp.sweep_table(jaxdp.sweep(simple, AXES), AXES))
    assert list(table) == ["y", "x", "z", "pair[0]", "pair[1]", "sum"]
    np.testing.assert_allclose(table["sum"], 100 * table.x + 10 * table.y + table.z)
