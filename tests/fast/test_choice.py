"""`choose_method` says what `solve` runs."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp.core import tiles
from jaxdp.solvers import iterating


def acyclic(seed, size=4096):
    rng, states = np.random.default_rng(seed), np.arange(size)[:, None, None]
    successors = (states * rng.random((size, 2, 2))).astype(int)
    return jaxdp.sparse_mdp(
        successors, np.full((size, 2, 2), 0.5), -1.0, terminal=np.arange(size) == 0
    )


@pytest.mark.parametrize(
    ("build", "name", "algorithm"),
    [
        (lambda: jaxdp.envs.gridworld(8, 8), "policy iteration", "PolicyIteration"),
        (lambda: jaxdp.envs.gridworld(9, 9), "in-place value iteration", "Relaxation"),
        (lambda: jaxdp.envs.forest(100), "adaptive policy iteration", "Adaptive"),
        (lambda: acyclic(0), "value iteration by components", "ByComponents"),
    ],
)
@pytest.mark.usefixtures("on_cpu")
def test_the_named_method_is_the_one_that_runs(build, name, algorithm, monkeypatch):
    def spy(_branches, method, *_):
        raise LookupError(type(method.algorithm).__name__)

    monkeypatch.setattr(iterating, "iterate", spy)
    assert jaxdp.choose_method(build(), 0.9).method == name
    with pytest.raises(LookupError, match=f"^{algorithm}$"):
        jaxdp.solve(build(), 0.9)


def test_acyclic_models_of_one_shape_share_a_program(compilations):
    jaxdp.solve(acyclic(0), 0.9)
    compilations.clear()
    assert all(jaxdp.solve(acyclic(seed), 0.9).converged for seed in range(1, 20))
    assert not compilations


@pytest.mark.parametrize(("gamma", "calls_host"), [(0.99, False), (0.9999, True)])
@pytest.mark.usefixtures("on_cpu")
def test_a_brief_horizon_rules_out_the_host(gamma, calls_host):
    program = jax.jit(lambda mdp: jaxdp.solve(mdp, gamma)).lower(jaxdp.envs.garnet(300))
    assert ("callback" in program.as_text()) == calls_host


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_factored_chain_gives_the_policy_gradient(dtype):
    rng, gamma = np.random.default_rng(0), 0.995
    transitions, rewards = rng.dirichlet(np.full(70, 0.02), (70, 3)), rng.random((70, 3))
    policy = rng.dirichlet(np.ones(3), 70)
    inverse = np.linalg.inv(np.eye(70) - gamma * np.einsum("sa,sat->st", policy, transitions))
    value = inverse @ (policy * rewards).sum(1)
    advantages = rewards + gamma * transitions @ value - value[:, None]

    def start_value(policy, *model):
        return jaxdp.evaluate_policy(jaxdp.dense_mdp(*model), policy, gamma).value[0]

    found, slope = jax.jit(jax.value_and_grad(start_value))(
        *map(dtype, (policy, transitions, rewards))
    )
    share = 1e-3 if dtype == np.float32 else 1e-9
    assert found == pytest.approx(value[0], rel=share)
    expected = inverse[0][:, None] * advantages
    np.testing.assert_allclose(slope, expected, rtol=0, atol=share * abs(expected).max())


def test_large_lanes_that_share_nothing_run_alone_and_come_back_in_order():
    rng = np.random.default_rng(0)
    successors, rewards = rng.integers(700, size=(3, 700, 3)), rng.random((3, 700, 3))
    assert rewards[0].nbytes >= tiles.CPU_ALONE_BYTES
    found = jax.vmap(lambda *x: jaxdp.solve(jaxdp.sparse_mdp(x[0], 1.0, x[1]), 0.5).value)(
        successors, rewards
    )
    expected = np.zeros((3, 700))
    for _ in range(60):
        expected = (rewards + 0.5 * expected[np.arange(3)[:, None, None], successors]).max(-1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)
