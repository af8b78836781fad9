"""What gets compiled: programs stay small, and rare branches wait until the data asks for them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import reference
from jaxdp.core import device, tiles
from jaxdp.envs import garnet, gridworld
from jaxdp.sweeps.chunks import chunk_size_for
from jaxdp.unstable.on_demand import Rarity, run_jaxpr
from jaxdp.unstable.tracing import trace


def size(function, *arguments, compiled=Rarity.RAREST):
    """The operations and the loops of a program. A function that it calls twice counts once."""
    jaxpr = jax.make_jaxpr(function)(*arguments)
    program = jax.jit(lambda *leaves: run_jaxpr(compiled, jaxpr.jaxpr, (*jaxpr.consts, *leaves)))
    text = program.lower(*jax.tree.leaves(arguments)).as_text()
    return text.count(" = stablehlo."), text.count("stablehlo.while")


@pytest.mark.parametrize(
    ("solver", "mdp", "gamma", "compiled", "operations", "loops"),
    [
        (jaxdp.value_iteration, gridworld(32, 32), None, Rarity.COMMON, 1350, 2),
        (jaxdp.solve, gridworld(32, 32), None, Rarity.COMMON, 1600, 2),
        (jaxdp.solve, gridworld(4, 4), None, Rarity.COMMON, 2400, 3),
        (jaxdp.solve, garnet(3000), None, Rarity.COMMON, 1550, 3),
        (jaxdp.solve, garnet(50), 0.95, Rarity.RAREST, 2900, 4),
        (jaxdp.solve, garnet(3000), None, Rarity.RAREST, 13500, 36),
    ],
)
@pytest.mark.usefixtures("on_cpu")
def test_the_main_programs_keep_to_their_budgets(solver, mdp, gamma, compiled, operations, loops):
    """A gamma of None is traced. Compiling takes about a millisecond for each operation."""
    found = size(lambda mdp, traced: solver(mdp, gamma or traced), mdp, 0.9, compiled=compiled)
    assert found[0] <= operations
    assert found[1] <= loops


def test_an_eager_call_compiles_one_program(compilations):
    mdp = gridworld(3, 5, slip=0.2)
    compilations.clear()
    assert jaxdp.solve(mdp, 0.99).converged
    assert len(compilations) == 1


@pytest.mark.exhaustive
def test_a_sweep_compiles_gamma_one_only_when_a_setting_needs_it(compilations):
    def start_value(gamma):
        return jaxdp.value_iteration(gridworld(4, 4, slip=0.1), gamma).value[0]

    compilations.clear()
    found = jaxdp.sweep(start_value, {"gamma": [0.9, 0.99]})
    assert len(compilations) == 1
    np.testing.assert_allclose(found, [-4.98877708, -6.42825187], atol=1e-6)
    found = jaxdp.sweep(start_value, {"gamma": [0.9, 1.0]})
    assert len(compilations) == 2
    np.testing.assert_allclose(found, [-4.98877708, -6.61699933], atol=1e-6)


def test_nested_lanes_in_several_tiles_come_back_in_order():
    gammas, slips = np.linspace(0.5, 0.9, 7), np.linspace(0, 0.4, 23)
    assert gammas.size * slips.size > tiles.MOST_CPU_LANES

    def values(gamma, slip):
        return jaxdp.solve(gridworld(3, 3, slip=slip), gamma, tol=1e-9).value

    found = jax.vmap(jax.vmap(values, (None, 0)), (0, None))(gammas, slips)
    for i, j in np.ndindex(found.shape[:2]):
        expected, _ = reference.policy_iteration(*reference.gridworld(3, 3, slips[j]), gammas[i])
        np.testing.assert_allclose(found[i, j], expected, atol=1e-9)


@pytest.mark.parametrize("shares_successors", [True, False])
def test_lanes_of_successor_lists_match_the_reference(shares_successors):
    rng, gammas = np.random.default_rng(0), np.array([0.5, 0.9, 0.99])
    successors = rng.integers(70, size=(3, 70, 2, 3))[[0, 0, 0] if shares_successors else ...]
    chances, rewards = rng.dirichlet(np.ones(3), (3, 70, 2)), rng.random((70, 2))

    def values(own, chances, gamma):
        mdp = jaxdp.sparse_mdp(successors[0] if shares_successors else own, chances, rewards)
        return jaxdp.solve(mdp, gamma).value

    for lane, found in enumerate(jax.vmap(values)(successors, chances, gammas)):
        dense = (chances[lane, ..., None] * np.eye(70)[successors[lane]]).sum(2)
        expected, _ = reference.policy_iteration(dense, rewards, gammas[lane])
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6)


def test_a_shared_model_does_not_shrink_a_chunk(monkeypatch):
    monkeypatch.setattr(device, "platform", lambda: "gpu")

    def lanes(function):
        jaxpr = trace(function, jnp.ones((300, 4, 300)) / 300, 0.9).program.jaxpr
        return chunk_size_for(jaxpr, 1)

    shared = lanes(lambda rows, gamma: jaxdp.solve(jaxdp.dense_mdp(rows, 1.0), gamma).value)
    own = lanes(lambda rows, power: jaxdp.solve(jaxdp.dense_mdp(rows**power, 1.0), 0.9).value)
    assert own * 300 * 4 * 300 * 8 <= tiles.ACCELERATOR_MODEL_BYTES
    assert shared >= 32 * own


@pytest.mark.usefixtures("on_cpu")
def test_a_value_that_is_read_alone_compiles_no_proof_at_gamma_one():
    def program(field):
        read = lambda gamma: getattr(jaxdp.value_iteration(gridworld(8, 8), gamma), field)  # noqa: E731
        return jax.jit(read).lower(0.9).as_text()

    assert "_enclose" in program("converged")
    assert "_enclose" not in program("value")


@pytest.mark.exhaustive
def test_a_value_that_is_read_alone_is_finite_beside_an_unbounded_one():
    """State 7 gains forever. The others take 10^8 steps to end, so their proof needs a solve."""
    rng, transitions, rewards = np.random.default_rng(0), np.zeros((8, 2, 8)), np.ones((8, 2))
    transitions[:6, :, :6] = rng.dirichlet([0.1] * 6, (6, 2)) * (1 - 1e-8)
    transitions[:6, :, 6], transitions[7, :, 7] = 1e-8, 1
    rewards[:6] = -rng.random((6, 2)) * 10.0 ** rng.integers(-3, 3, (6, 1))
    mdp = jaxdp.dense_mdp(transitions, rewards, terminal=np.arange(8) == 6)
    found = jax.jit(lambda mdp: jaxdp.solve(mdp, 1.0).value)(mdp)
    exact = reference.policy_iteration(transitions[:6, :, :6], rewards[:6], 1.0)[0]
    np.testing.assert_allclose(found, [*exact, 0, np.inf], rtol=1e-6)


@pytest.mark.exhaustive
def test_a_solver_works_with_jit_disabled():
    with jax.disable_jit():
        value = jaxdp.solve(gridworld(2, 2), 0.5).value
    np.testing.assert_allclose(value, [-1.5, -1, -1, 0])


@pytest.mark.usefixtures("on_cpu")
def test_a_policy_and_its_gradient_share_one_factoring():
    def mean_value(policy, *model):
        return jaxdp.evaluate_policy(jaxdp.dense_mdp(*model), policy, 0.9).value.mean()

    arrays = np.full((9, 2), 0.5), np.full((9, 2, 9), 1 / 9), np.ones((9, 2))
    text = jax.jit(jax.grad(mean_value)).lower(*arrays).compile().as_text()
    assert text.count("getrf") == 1
