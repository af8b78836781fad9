"""What building a model compiles, and what it refuses for lack of memory."""

import jax
import numpy as np
import pytest
from scipy import sparse

import jaxdp
from jaxdp import envs

FUNCTIONS = {
    "access_control", "cliff_walking", "forest", "gambler", "inventory", "perishable_inventory",
    "river_swim", "savings",
}  # fmt: skip
P, R = np.full((40, 2, 40), 1 / 40), np.ones((40, 2))
S, A, NEXT = np.indices(P.shape)
CONSTRUCTORS = {
    "dense": lambda p, r: jaxdp.dense_mdp(p, r, may_end=True),
    "sparse": lambda p, r: jaxdp.sparse_mdp(NEXT, p, p),
    "flat": lambda p, r: jaxdp.from_transitions(
        *(np.ravel(x) for x in (S, A, NEXT, *[np.asarray(p)] * 2))
    ),
    "pairs": lambda p, r: jaxdp.from_pairs(
        S[..., 0].ravel(), A[..., 0].ravel(), P.reshape(80, 40), R.ravel()
    ),
    "scipy": lambda p, r: jaxdp.from_scipy([sparse.csr_array(P[:, 0])] * 2, r),
    "gymnasium": lambda p, r: jaxdp.from_gymnasium([[[(1 / 400, 0, 1, False)] * 400]]),
}


@pytest.mark.parametrize("name", envs.__all__)
def test_an_environment_compiles_at_most_its_function_and_only_once(name, compilations):
    for _ in range(2):
        getattr(envs, name)()
    assert len(compilations) <= (name in FUNCTIONS | {"garnet"})


def test_concrete_jax_arrays_compile_nothing_either(compilations):
    arrays, number = jax.device_put((P, R)), jax.device_put(0.25)
    for make in CONSTRUCTORS.values():
        make(*arrays)
    envs.car_rental(3, 1, requests_1=number, price=number)
    envs.slippery_walk(stay=number)
    envs.text_map(slip=number, step_reward=number)
    assert not compilations


def test_a_traced_dense_model_is_read_twice():
    """Once to check and add up its rows, and once to scale them."""
    batch = np.stack([P] * 8), np.stack([R] * 8)
    program = jax.jit(jax.vmap(jaxdp.dense_mdp)).lower(*batch).as_text()
    reductions = [line for line in program.splitlines() if "stablehlo.reduce" in line]
    assert sum("8x40x2x40x" in line for line in reductions) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: envs.garnet(branching=10**9),
        lambda: envs.garnet(num_actions=10**12),
        lambda: envs.gambler(10**6),
        lambda: envs.inventory(10**7 - 1),
        lambda: envs.inventory(demand=np.broadcast_to(0.0, 10**12)),
        lambda: envs.car_rental(max_move=10**9),
        lambda: envs.perishable_inventory(max_demand=10**12),
        lambda: jax.eval_shape(
            lambda x: envs.perishable_inventory(6, waste_cost=x, tabulate=True), 1.0
        ),
        lambda: envs.gridworld(10**4, 10**5, max_states=10**9),
        lambda: jaxdp.dense_mdp(np.broadcast_to(0.0, (10**7, 1, 10**7)), 0),
        lambda: jaxdp.sparse_mdp(*[np.broadcast_to(0, (10, 10, 10**12))] * 3),
        lambda: jaxdp.from_transitions(*[np.broadcast_to(0, 10**13)] * 5),
        lambda: jaxdp.from_pairs([0], [0], np.broadcast_to(0.0, (10**7, 10**7)), [0]),
        lambda: jaxdp.to_dense(envs.gridworld(1000, 1000)),
        lambda: jaxdp.sample_trajectory(envs.gridworld(), np.zeros(16, int), None, 10**13),
    ],
)
def test_what_cannot_fit_is_refused_at_once(call, monkeypatch, compilations):
    monkeypatch.setenv("JAXDP_MAX_BYTES", "1e10")
    with pytest.raises(ValueError, match=r"would need .* JAXDP_MAX_BYTES"):
        call()
    assert not compilations


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_every_constructor_heeds_the_limit(name, monkeypatch):
    monkeypatch.setenv("JAXDP_MAX_BYTES", "1e4")
    with pytest.raises(ValueError, match="JAXDP_MAX_BYTES"):
        CONSTRUCTORS[name](P, R)


def test_saving_and_loading_heed_the_limit(tmp_path, monkeypatch):
    grid, function = envs.gridworld(30, 30), envs.perishable_inventory(tabulate=False)
    jaxdp.save(tmp_path / "grid.npz", grid)
    monkeypatch.setenv("JAXDP_MAX_BYTES", "1e4")
    for name, mdp in (("a.npz", function), ("b.csv", function), ("c.parquet", grid)):
        with pytest.raises(ValueError, match="JAXDP_MAX_BYTES"):
            jaxdp.save(tmp_path / name, mdp)
    with pytest.raises(ValueError, match="JAXDP_MAX_BYTES"):
        jaxdp.load(tmp_path / "grid.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["grid.npz"]


def test_a_table_that_cannot_fit_is_refused_without_a_pass_over_it(monkeypatch):
    def step(_, state, action, event):
        return 1e-5, event, 0.0

    monkeypatch.setenv("JAXDP_MAX_BYTES", "1e10")
    with pytest.raises(ValueError, match=r"100,000 successors would need"):
        jaxdp.function_mdp(step, states=10**7, num_actions=4, num_events=10**5, tabulate=True)
