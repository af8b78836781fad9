"""`sweep`, on one device."""

import dataclasses
import functools
import gc
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas
import pytest

import jaxdp
from jaxdp import reference
from jaxdp.sweeps.chunks import chunking
from jaxdp.sweeps.sweep import prepare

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


def test_a_plain_function_is_traced_afresh_and_an_equal_trace_compiles_nothing(compilations):
    read = {"power": 1, "weights": np.array([1.0, 2.0])}

    def run(x):
        return jaxdp.sweep(lambda x: x ** read["power"] * read["weights"], {"x": x}).tolist()

    assert run([3.0]) == [[3, 6]]
    compilations.clear()
    read["weights"][0] = 5
    assert run([4.0]) == [[20, 8]]
    assert not compilations
    read["power"] = 2
    assert run([3.0]) == [[45, 18]]


def test_a_jitted_function_is_traced_once(compilations):
    once = jax.jit(chex.assert_max_traces(simple, n=1))
    jaxdp.sweep(once, AXES)
    compilations.clear()
    np.testing.assert_allclose(
        jaxdp.sweep(once, AXES | {"y": AXES["y"] + 1})["sum"], 100 * X + 10 * Y + 10 + Z
    )
    assert not compilations


def test_a_kept_program_holds_no_captured_array():
    weights = jnp.arange(3.0)
    jaxdp.sweep(functools.partial(lambda w, y: w * y, weights), {"y": [1.0]})
    alive = weakref.ref(weights)
    del weights
    gc.collect()
    assert alive() is None


def test_axes_side_by_side():
    axes = {"x": [1, 2, 3], "y": [0.5, 0.25, 0.0], "z": [7, 8, 9]}
    found = jaxdp.sweep(simple, axes, product=False, chunk_size=2)
    assert found["sum"].tolist() == [112, 210.5, 309]
    chex.assert_trees_all_equal(jax.jit(lambda: jaxdp.sweep(simple, axes, product=False))(), found)
    table = jaxdp.sweep_table(found, axes, product=False)
    assert (table["z"].tolist(), table["pair[1]"].tolist()) == ([7, 8, 9], [2, 3, 4])
    data = jaxdp.sweep_dataset(found, axes, product=False)
    assert (data["pair"].dims, data["y"].dims) == (("setting", "pair_dim_0"), ("setting",))
    with pytest.raises(ValueError, match="one length"):
        jaxdp.sweep(simple, AXES, product=False)


def test_integers_neither_wrap_nor_round_without_x64():
    with jax.enable_x64(False):
        for axis in ([5 * 10**9, 10**10], [2**24 + 1, 2**31 - 1]):
            assert jaxdp.sweep(lambda x: x, {"x": axis}).tolist() == axis
        with pytest.raises(ValueError, match="'x' holds 5000000001, which does not fit int32"):
            jaxdp.sweep(lambda x: x, {"x": [1, 5 * 10**9 + 1]})


def test_results_too_large_for_memory_are_refused_before_compiling(compilations):
    with pytest.raises(ValueError, match=r"1,000,000 settings would need .* JAXDP_MAX_BYTES"):
        jaxdp.sweep(lambda x: jnp.full(10**9, x), {"x": np.arange(10**6)})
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


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_keys_can_be_an_axis_and_a_column(make):
    axes = {"key": jnp.stack([make(seed) for seed in (3, 2**40 + 1)])}
    found = jaxdp.sweep(jax.random.uniform, axes)
    np.testing.assert_array_equal(found, jax.vmap(jax.random.uniform)(axes["key"]))
    assert pandas.DataFrame(jaxdp.sweep_table(found, axes))["key"].tolist() == [3, 2**40 + 1]
    assert jaxdp.sweep_dataset(found, axes)["result"].sel(key=3) == found[0]


@pytest.mark.parametrize("count", [7, 36])
@pytest.mark.usefixtures("on_cpu")
def test_a_chunk_holds_its_seed_fixed_if_that_costs_no_lanes(count):
    def fn(seed, x):
        # A loop over this much memory makes chunks of 8.
        wide = jax.lax.fori_loop(0, 1, lambda _, y: y + x, jnp.zeros(2048))
        return 100 * seed + wide[0]

    axes = {"seed": np.arange(5), "x": np.arange(count) / 2}
    jaxpr = jax.make_jaxpr(fn)(0, 0.0).jaxpr
    found = chunking(jaxpr, (5, count), list(axes.values()), 2)
    assert found == {7: (7, 1), 36: (8, 0)}[count]
    np.testing.assert_array_equal(jaxdp.sweep(fn, axes), 100 * axes["seed"][:, None] + axes["x"])


@pytest.mark.exhaustive
def test_lanes_that_share_a_seeded_model_match_the_reference():
    axes = {"seed": np.arange(3), "gamma": np.linspace(0.5, 0.95, 20)}
    model = functools.partial(jaxdp.envs.garnet, 200, 5, 5)
    found = jaxdp.sweep(lambda seed, gamma: jaxdp.solve(model(seed=seed), gamma).value, axes)
    for seed, k in np.ndindex(found.shape[:2]):
        expected, _ = reference.policy_iteration(
            *jaxdp.to_dense(model(seed=seed)), axes["gamma"][k]
        )
        np.testing.assert_allclose(found[seed, k], expected, rtol=0, atol=1e-6)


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


def test_blocks_are_joined_alike_on_the_device_and_on_the_host():
    axes, shape = {"a": np.arange(5.0), "b": np.arange(7.0)}, (5, 7)
    program = prepare(lambda a, b: jnp.stack([a, b]), axes, shape, 2, None)
    blocks = [block for _, block in program.run(list(axes.values()), range(program.num_blocks))]
    expected = np.stack(np.meshgrid(*axes.values(), indexing="ij"), -1)
    for on_device in (False, True):
        joined = dataclasses.replace(program, joins_on_device=on_device).join(blocks)
        np.testing.assert_array_equal(joined, expected)
