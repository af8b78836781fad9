"""jaxdp's primitives and its `jit`, where JAX's own tools and caches meet them."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxdp
from jaxdp.unstable import compiling, host
from tests.unstable.under_tools import FUNCTIONS, ring


def run_python(*words):
    done = subprocess.run(
        [sys.executable, *words],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("part", range(4))
@pytest.mark.exhaustive
def test_every_function_under_every_tool(part):
    run_python("-m", "tests.unstable.under_tools", *list(FUNCTIONS)[part::4])


def test_a_plan_under_every_tool():
    run_python("-m", "tests.unstable.under_tools", "backward_induction")


def test_the_first_use_under_jit_makes_nothing_compile_twice():
    run_python(
        "-c",
        """
import jax, numpy as np
traces = []
other = jax.jit(lambda x: traces.append("other") or x + 1)
@jax.jit
def first(p):
    import jaxdp
    traces.append("first")
    return jaxdp.q_values(jaxdp.envs.forest(fire=p), np.zeros(3), 0.9)
for _ in range(2):
    other(1.0), first(0.1)
assert traces == ["other", "first"], traces
""",
    )


@pytest.mark.parametrize("limit", ["MOST_TRACES", "MOST_MAPPINGS"])
def test_programs_are_not_kept_without_limit(limit, monkeypatch, compilations):
    if limit == "MOST_MAPPINGS" and sys.platform != "linux":
        pytest.skip("only Linux limits the mappings")
    monkeypatch.setattr(compiling, "kept", type(compiling.kept)())
    monkeypatch.setattr(compiling, limit, 3)
    ours, theirs = compiling.compiled(lambda x: x + 1), jax.jit(lambda x: x + 2)
    theirs(np.ones(1))
    for size in range(1, 12):
        ours(np.ones(size))
    compilations.clear()
    theirs(np.ones(1))
    assert not compilations
    ours(np.ones(1))
    assert len(compilations) == 1


@pytest.mark.exhaustive
def test_a_sweep_shows_its_function_only_real_results():
    seen = []

    def steps_to_the_goal(gamma):
        grid = jaxdp.envs.gridworld(3, 3)
        solution = jaxdp.solve(grid, gamma)
        jax.debug.callback(seen.append, solution.converged)

        def step(walk):
            return jaxdp.sample_step(
                grid, walk[0], solution.policy[walk[0]], jax.random.key(0)
            ).next_state, walk[1] + 1

        return lax.while_loop(
            lambda walk: (walk[0] != 8) & (walk[1] < 100), step, (jnp.int32(0), 0)
        )[1]

    assert jaxdp.sweep(steps_to_the_goal, {"gamma": [0.9, 1.0]}).tolist() == [4, 4]
    assert len(seen) >= 2
    assert all(seen)


@pytest.mark.usefixtures("on_cpu")
def test_the_host_returns_every_digit_and_is_not_called_from_an_export():
    def root(x):
        return host.either(lambda: host.call("numpy:sqrt", x, x), lambda: -x)

    assert jax.jit(root)(2.0) == np.sqrt(2.0)
    assert jax.export.export(jax.jit(root))(2.0).call(2.0) == -2


@pytest.mark.exhaustive
def test_a_slow_chain_is_solved_again_and_again_under_a_local_x64():
    run_python(
        "-c",
        f"""
import jax, jaxdp, numpy as np
from tests.unstable.under_tools import {ring.__name__} as ring
for p in np.linspace(0.1, 0.9, 12):
    with jax.enable_x64(True):
        value = jaxdp.policy_iteration(ring(p), 1 - 1e-7).value[0]
    lap = (1 - 1e-7) ** np.arange(301)
    np.testing.assert_allclose(float(value), (1 + (1 - p) * lap[1:300].sum()) / (1 - (1 - p) *
    lap[300]), 1e-10)
""",
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda x: jaxdp.envs.gridworld(3, 3, slip=x, rewards=-x),
        lambda x: jaxdp.envs.frozen_lake(slip=x),
        lambda x: jaxdp.envs.forest(fire=x),
        lambda x: jaxdp.envs.gambler(10, heads=x),
        lambda x: jaxdp.envs.garnet(10, seed=x.astype(int)),
        lambda x: jaxdp.dense_mdp(
            jnp.full((2, 1, 2), x), jnp.full((2, 1, 2), x), may_end=True, start=x.astype(int)
        ),
        lambda x: jaxdp.sparse_mdp(
            [[0], [1]], x, [1, 0], terminal=[0, 1], pay_terminal=True, done=[[1], [0]]
        ),
    ],
)
def test_models_are_built_under_strict_promotion(build):
    with jax.numpy_dtype_promotion("strict"):
        assert jax.eval_shape(build, 0.5).start.dtype == np.float64
