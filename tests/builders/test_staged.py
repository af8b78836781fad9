"""A staged model against the same model multiplied out by NumPy."""

import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import reference
from jaxdp.builders import function, staged
from jaxdp.models import capabilities
from jaxdp.models import staged as kernels

X, Z, A, E, Y = 4, 3, 3, 4, 7
S = X * Z
KINDS = ("decision", "matrix", "vector", "chance", "stops", "all")


def tables(kind, seed=0):
    """Random stages. Infeasible pairs, and the last afterstate of a chance, hold nonsense."""
    rng, has_chance = np.random.default_rng(seed), kind in ("chance", "all")
    allowed = (rng.random((S, A)) < 0.7) | (np.arange(A) == rng.integers(A, size=(S, 1)))
    t = {
        "allowed": allowed,
        "after": np.where(allowed, rng.integers(Y - 1 if has_chance else S, size=(S, A)), 99),
        "paid": np.where(allowed, rng.uniform(1, 9, (S, A)), -1.0),
        "terminal": (np.arange(S) == 5) & (kind == "all"),
    }
    if has_chance:
        t["chances"] = rng.dirichlet(np.ones(E), Y) * (np.arange(Y) < Y - 1)[:, None]
        t["next"], t["payoffs"] = rng.integers(S, size=(Y, E)), rng.normal(size=(Y, E)) - 2
        t["done"] = (rng.random((Y, E)) < 0.2) | (np.arange(E) == 0)[None]
        t["done"] &= kind == "all"
    if kind in ("stops", "all"):
        t["stops"] = rng.random((S, A)) < 0.2
        t["after"] = np.where(t["stops"], 99, t["after"])
    if kind in ("matrix", "vector", "all"):
        t["matrix"] = rng.dirichlet(np.ones(Z), () if kind == "vector" else Z)
    return t


def _number(state):
    return state[0] * Z + state[1]


def _decide(t, state, action):
    after = t["after"][_number(state), action]
    reward = jnp.sqrt(t["paid"][_number(state), action])  # NaN where infeasible.
    done = [t["stops"][_number(state), action]] if "stops" in t else []
    return after if "chances" in t else divmod(after, Z), reward, *done


def _chance(t, y, e):
    return t["chances"][y, e], divmod(t["next"][y, e], Z), t["payoffs"][y, e], t["done"][y, e]


def build(t):
    chance = {"chance": _chance, "num_events": E, "afterstates": Y} if "chances" in t else {}
    return jaxdp.staged_mdp(
        _decide,
        t,
        states=(X, Z),
        num_actions=A,
        exogenous=t.get("matrix"),
        feasible=lambda t, state, action: t["allowed"][_number(state), action],
        terminal=lambda t, state: t["terminal"][_number(state)],
        **chance,
    )


def outcomes(t, s, a):
    """(probability, next state or None, reward) for one pair."""
    y, paid = t["after"][s, a], np.sqrt(t["paid"][s, a])
    stops = "stops" in t and t["stops"][s, a]
    events = [(1.0, y, 0.0, stops)]
    if "chances" in t and not stops:
        events = zip(*(t[name][y] for name in ("chances", "next", "payoffs", "done")), strict=True)
    for p, state, payoff, done in events:
        if done or "matrix" not in t:
            yield p, None if done else state, paid + payoff
            continue
        for z, q in enumerate(np.broadcast_to(t["matrix"], (Z, Z))[state % Z]):
            yield p * q, state - state % Z + z, paid + payoff


def multiplied(t):
    transitions, rewards = np.zeros((S, A, S)), np.where(t["allowed"], 0, -np.inf)
    for s, a in zip(*np.nonzero(t["allowed"] & ~t["terminal"][:, None]), strict=True):
        for p, state, reward in outcomes(t, s, a):
            rewards[s, a] += p * reward
            if state is not None:
                transitions[s, a, state] += p
    return transitions, rewards


@pytest.fixture(params=["stored", pytest.param("computed", marks=pytest.mark.exhaustive)])
def storage(request, monkeypatch):
    """With limits this low, a tiny model is treated as a huge one is."""
    if request.param == "computed":
        for module, name in itertools.product((staged, function), ("TABLE", "SMALL")):
            monkeypatch.setattr(module, f"{name}_ENTRIES", 0)
        for name in ("BLOCK_PAIRS", "ACCELERATOR_PAIRS"):
            monkeypatch.setattr(kernels, name, 16)
        jax.clear_caches()
    yield
    if request.param == "computed":
        jax.clear_caches()


@jax.jit
def _kernels(mdp, value, policy):
    chain = mdp.restrict(policy)
    return {
        "q": mdp.q(value, 0.9),
        "backup": capabilities.backups(mdp, value, 0.9, 1),
        "drift": mdp.drift(value),
        "size": mdp.drift(value, jnp.abs),
        "largest": mdp.largest(value),
        "ending": mdp.ending,
        "range": mdp.reward_range(),
        "entries": capabilities.entries(chain),
        "errors": (mdp.reward_errors.max(), mdp.reward_error),
    }


def check_kernels(t, mdp):
    transitions, rewards = multiplied(t)
    value, policy = np.random.default_rng(1).normal(size=S), rewards.argmax(1)
    found, steps = _kernels(mdp, value, policy), (value[None] - value[:, None])[:, None]
    close = functools.partial(np.testing.assert_allclose, atol=1e-13)
    close(found["q"].T, rewards + 0.9 * transitions @ value)
    close(found["backup"], (rewards + 0.9 * transitions @ value).max(1))
    close(found["drift"].T, (transitions * steps).sum(-1))
    assert ((transitions * abs(steps)).sum(-1) - 1e-13 <= found["size"].T).all()
    close(found["largest"].T, np.where(transitions > 0, value, -np.inf).max(-1))
    close(found["ending"].T[t["allowed"]], 1 - transitions.sum(-1)[t["allowed"]])
    close(found["range"], [np.where(t["allowed"], rewards, np.inf).min(1), rewards.max(1)])
    state, successor, chance = found["entries"]
    matrix = np.bincount(state * S + successor, chance, S * S).reshape(S, S)
    close(matrix, transitions[np.arange(S), policy])
    assert found["errors"][0] <= found["errors"][1] * (1 + 1e-9)


@pytest.mark.parametrize("kind", KINDS)
def test_what_solvers_read_is_that_of_the_product(kind):
    for seed in range(5):
        check_kernels(tables(kind, seed), build(tables(kind, seed)))


def test_values_policies_and_gradients(storage):
    t = tables("all")
    check_kernels(t, build(t))
    moving = {name: t[name] for name in ("paid", "payoffs", "chances", "matrix")}

    def total(moving):
        solution = jaxdp.value_iteration(build(t | moving), 0.9, tol=1e-11)
        return solution.value.sum(), solution

    slopes, solution = jax.jit(jax.grad(total, has_aux=True))(moving)
    value, policy = reference.policy_iteration(*multiplied(t), 0.9)
    np.testing.assert_allclose(solution.value, value, atol=1e-10)
    np.testing.assert_array_equal(solution.policy, policy)
    for name, x in moving.items():
        step = np.random.default_rng(2).normal(size=x.shape)
        if name in ("chances", "matrix"):
            step = x * (step - (x * step).sum(1, keepdims=True))
        above, below = (
            reference.policy_iteration(*multiplied(t | {name: x + h * step}), 0.9)[0].sum()
            for h in (1e-6, -1e-6)
        )
        assert (slopes[name] * step).sum() == pytest.approx((above - below) / 2e-6, rel=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("gamma", [0.9, 1.0])
@pytest.mark.parametrize(
    "solver",
    [
        jaxdp.solve,
        jaxdp.modified_policy_iteration,
        functools.partial(jaxdp.value_iteration, update="gauss_seidel"),
    ],
)
def test_the_other_solvers(solver, gamma):
    for seed in range(3):
        t = tables("all", seed)
        value, policy = reference.value_iteration(*multiplied(t), gamma)
        solution = solver(build(t), gamma)
        np.testing.assert_allclose(solution.value, value, atol=1e-6)
        np.testing.assert_array_equal(solution.policy, policy)


@pytest.mark.exhaustive
def test_the_long_run_and_the_robust_model():
    t = tables("matrix")
    mdp, dense = build(t), jaxdp.dense_mdp(*multiplied(t), may_end=True)
    found = jaxdp.average_reward(mdp)
    np.testing.assert_allclose(found.gains, jaxdp.average_reward(dense).gains, atol=1e-6)
    chain = multiplied(t)[0][np.arange(S), found.policy]
    limit = np.linalg.matrix_power((np.eye(S) + chain) / 2, 2**14)[0]
    np.testing.assert_allclose(jaxdp.stationary_distribution(mdp, found.policy), limit, atol=1e-10)
    worst = (jaxdp.value_iteration(jaxdp.robust_mdp(m, 0.2), 0.8).value for m in (mdp, dense))
    np.testing.assert_allclose(*worst, atol=2e-6)


def test_samples_pay_what_was_drawn():
    t = tables("all")
    action = int((t["allowed"] & ~t["stops"])[0].argmax())
    keys = jax.random.split(jax.random.key(0), 20_000)
    steps = jax.vmap(functools.partial(jaxdp.sample_step, build(t), 0, action))(keys)
    seen = 0
    for p, state, reward in outcomes(t, 0, action):
        is_it = np.isclose(steps.reward, reward) & (steps.next_state == (state or 0))
        assert is_it.mean() == pytest.approx(p, abs=5 * np.sqrt(p / len(keys)))
        assert (steps.done[is_it] == (state in (None, 5))).all()
        seen += is_it.sum()
    assert seen == len(keys)


@pytest.mark.parametrize("suffix", ["npz", "csv"])
def test_a_saved_model_is_the_same(storage, suffix, tmp_path):
    t = tables("all")
    jaxdp.save(tmp_path / f"m.{suffix}", build(t))
    loaded = jaxdp.load(tmp_path / f"m.{suffix}").mdp
    assert isinstance(loaded, kernels.StagedMDP) == (suffix == "npz")
    live = ~t["terminal"]
    for found, expected in zip(jaxdp.to_dense(loaded), multiplied(t), strict=True):
        np.testing.assert_allclose(found[live], expected[live], atol=1e-13)


def test_a_staged_file_of_format_1_still_opens():
    """A unit costs 2, and sells with chance 3/4 for 3 plus an exogenous 0 or 1."""
    mdp = jaxdp.load(Path(__file__).parents[1] / "files" / "format_1" / "staged.npz").mdp
    transitions, rewards = jaxdp.to_dense(mdp)
    assert rewards.tolist() == [[0, 0.25], [0, 1], [2.25, -np.inf], [3, -np.inf]]
    np.testing.assert_allclose(
        transitions[:2, 1], np.kron([0.75, 0.25], [[0.5, 0.5], [0.25, 0.75]])
    )


def _changed(name, index, number):
    t = tables("all")
    t["allowed"][0], t["paid"][0], t["after"][0] = True, 1.0, 2
    t["done"][2] = t["stops"][0] = False
    t[name][index] = number
    return t


FAULTS = [
    ("after", (0, 1), Y, r"decide returns afterstate 7 at state 0 = \[0 0\], action 1"),
    (
        "paid",
        (0, 1),
        -1,
        r"decide is invalid: rewards must be finite.* nan at state 0",
    ),
    ("allowed", 0, False, r"state 0 = \[0 0\] has no available action"),
    ("chances", 2, 0.2, r"chance is invalid: probabilities at afterstate 2 sum to 0.8"),
    ("next", (2, 1), S, r"chance returns next_state \[4 0\] at afterstate 2, event 1"),
    ("payoffs", (2, 1), np.nan, r"chance is invalid: rewards must be finite.*afterstate 2"),
    ("payoffs", (2, 1), -np.inf, r"chance is invalid: afterstate 2.*-inf"),
    ("matrix", 1, 0.5, r"exogenous probabilities at row 1 sum to 1.5"),
]


def test_a_fault_is_named_by_its_stage_or_marks_its_lane(storage):
    is_valid = jax.jit(lambda t: build(t).valid)
    assert is_valid(_changed("paid", 0, 1.0))
    for *change, message in FAULTS:
        with pytest.raises(ValueError, match=message):
            build(_changed(*change))
        assert not is_valid(_changed(*change))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_events": 2}, "chance and num_events"),
        ({"afterstates": 3}, "afterstates must be 2"),
        ({"exogenous": np.eye(3)}, r"exogenous must have shape"),
        ({"decide": lambda _, s, a: a}, r"decide must return \(afterstate, reward\)"),
        ({"states": (2, 2)}, r"of shapes \(\(2,\), \(\)\)"),
        ({"chance": lambda _, y, e: (1.0, y), "num_events": 1}, "chance must return"),
        ({"states": 10**7, "num_actions": 10**7}, "JAXDP_MAX_BYTES"),
    ],
)
def test_bad_arguments(arguments, message):
    given = {"decide": lambda _, s, a: (a, 0.0), "states": 2, "num_actions": 2} | arguments
    with pytest.raises(ValueError, match=message):
        jaxdp.staged_mdp(**given)


def test_a_decision_that_is_done_is_a_way_to_end_at_gamma_1():
    def wait_or_sell(_, age, sells):
        return jnp.minimum(age + 1, 3), jnp.where(sells, 2.0 * age, -1.0), sells

    mdp = jaxdp.staged_mdp(wait_or_sell, states=4, num_actions=2)
    np.testing.assert_allclose(jaxdp.solve(mdp, 1.0).value, [3, 4, 5, 6], atol=1e-6)
    step = jaxdp.sample_step(mdp, 2, 1, jax.random.key(0))
    assert (step.reward, step.done) == (4, True)


def test_the_stages_get_the_default_integers():
    def decide(_, state, action):
        return state, -0.001 * state**2

    def chance(_, after, event):
        return 1.0, after, after * (event + 2**16) / 3

    mdp = jaxdp.staged_mdp(decide, states=50_000, num_actions=1, chance=chance, num_events=1)
    states = np.arange(50_000)
    np.testing.assert_allclose(mdp.rewards[0], states * 2**16 / 3 - 0.001 * states**2, rtol=1e-14)
    assert mdp.decision.after.dtype == np.int32


def test_an_afterstate_between_two_is_named():
    with pytest.raises(ValueError, match=r"afterstate 0\.5 at state 1, action 0, .* not a whole"):
        jaxdp.staged_mdp(lambda _, s, a: (s / 2, 0.0), states=3, num_actions=1)


def test_a_model_for_each_period_compiles_once(compilations):
    matrices = jnp.asarray(np.random.default_rng(0).dirichlet(np.ones(Z), (4, Z)))
    t = tables("matrix")

    def plan():
        return jaxdp.backward_induction(lambda n: build(t | {"matrix": matrices[n]}), 4)

    value = np.zeros(S)
    for matrix in np.asarray(matrices)[::-1]:
        transitions, rewards = multiplied(t | {"matrix": matrix})
        value = (rewards + transitions @ value).max(1)
    np.testing.assert_allclose(plan().value[0], value, atol=1e-12)
    compilations.clear()
    plan()
    assert not compilations
