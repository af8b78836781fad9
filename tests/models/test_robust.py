"""Robust and interval models, against SciPy's linear programs for nature's choice."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import linprog

import jaxdp
from jaxdp import ConvergenceWarning, Status, reference
from tests.examples import KINDS, arrays, build

S, A, K, GAMMA = 6, 3, 4, 0.9


class Case(NamedTuple):
    successors: np.ndarray
    chances: np.ndarray
    rewards: np.ndarray
    done: np.ndarray
    terminal: np.ndarray
    mask: np.ndarray
    radius: np.ndarray
    """For intervals, twice how far each bound is from its chance."""


def draw(seed, kind, size=S, length=K, ends=True):
    rng, shape = np.random.default_rng(seed), (size, A, length)
    chances = rng.dirichlet(np.ones(length), shape[:2]) * (rng.random(shape) < 0.8)
    chances[..., 0] += 0.1
    rewards = rng.normal(size=shape[:2] if kind == "open" else shape).round(1)
    mask = (rng.random(shape[:2]) < 0.7) | (np.arange(A) == 1)
    return Case(
        rng.integers(size, size=shape),
        chances / chances.sum(-1, keepdims=True),
        rewards,
        ends & (rng.random(shape) < 0.1),
        ends & (np.arange(size) == size - 1),
        mask,
        rng.choice([0.0, 0.1, 0.3, 0.7, 2.5], shape[:2]),
    )


def bounds(case, xp=np):
    reach = case.radius[..., None] / 2
    return xp.maximum(case.chances - reach, 0), case.chances + reach


def make(case, kind, optimistic):
    options = {"done": case.done, "terminal": case.terminal, "action_mask": case.mask}
    if kind == "interval":
        tables = case.successors, *bounds(case, jnp), case.rewards
        return jaxdp.interval_mdp(*tables, optimistic=optimistic, **options)
    mdp = jaxdp.sparse_mdp(case.successors, case.chances, case.rewards, **options)
    return jaxdp.robust_mdp(mdp, case.radius, optimistic=optimistic, keep_support=kind == "ball")


def q_by_programs(case, kind, optimistic, value, gamma=GAMMA):
    """All rows' programs, side by side in one."""
    case = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, case)
    value, (size, _, _) = np.asarray(value, float), case.chances.shape
    chances = case.chances / case.chances.sum(-1, keepdims=True)
    paid = case.rewards.reshape(size, A, -1)
    worth, allowed = paid + gamma * value[case.successors] * ~case.done, chances > 0
    if kind == "open":
        worth = np.concatenate([worth, paid + gamma * value], -1)
        chances = np.pad(chances, ((0, 0), (0, 0), (0, size)))
        allowed = np.pad(allowed, ((0, 0), (0, 0), (0, size)), constant_values=True)
    sums = sparse.kron(sparse.eye(size * A), np.ones((1, worth.shape[-1])))
    cost, ones = (-1 if optimistic else 1) * worth.ravel(), np.ones(size * A)
    if kind == "interval":
        limits = np.stack(bounds(case), -1).reshape(-1, 2)
        chosen = linprog(cost, A_eq=sums, b_eq=ones, bounds=limits).x
    else:  # The unknowns are what is added to each chance, and what is taken from it.
        most = np.r_[allowed.ravel(), chances.ravel()]
        moves = linprog(
            np.r_[cost, -cost],
            A_ub=sparse.hstack([sums, sums]),
            b_ub=case.radius.ravel(),
            A_eq=sparse.hstack([sums, -sums]),
            b_eq=0 * ones,
            bounds=np.c_[0 * most, most],
        ).x.reshape(2, -1)
        chosen = chances.ravel() + moves[0] - moves[1]
    q = (chosen.reshape(worth.shape) * worth).sum(-1)
    return np.where(case.mask, np.where(case.terminal[:, None], 0, q), -np.inf)


@functools.cache
def solver(name, kind, optimistic):
    return jax.jit(lambda case: getattr(jaxdp, name)(make(case, kind, optimistic), GAMMA))


def assert_solved(case, kind, optimistic, solution, gamma=GAMMA):
    """The equation holds, and the residual is no more than the claimed error allows."""
    assert solution.converged
    q = q_by_programs(case, kind, optimistic, solution.value, gamma)
    assert abs(q.max(1) - solution.value).max() <= 2 * solution.error_bound + 1e-13
    chosen = np.take_along_axis(q, np.asarray(solution.policy)[:, None], 1)[:, 0]
    assert (q.max(1) - chosen).max() <= 4 * solution.error_bound + 1e-13


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("name", "kind", "optimistic"),
    [
        ("solve", "ball", False),
        ("value_iteration", "interval", False),
        slow("value_iteration", "open", True),
        slow("solve", "interval", True),
        slow("modified_policy_iteration", "ball", True),
        slow("policy_iteration", "open", False),
    ],
)
def test_the_solvers_agree_with_linear_programs(name, kind, optimistic):
    for seed in range(20):
        case = draw(seed, kind)
        assert_solved(case, kind, optimistic, solver(name, kind, optimistic)(case))


@pytest.mark.parametrize("kind", ["ball", "open", "interval"])
@pytest.mark.parametrize("length", [K, 20])
def test_one_backup_and_the_worst_case_agree_with_linear_programs(kind, length):
    for seed, optimistic in enumerate([False, True]):
        case = draw(seed, kind, length=length)
        mdp = make(case, kind, optimistic)
        value = np.where(case.terminal, 0, np.random.default_rng(seed).integers(-2, 2, S))
        expected = q_by_programs(case, kind, optimistic, value)
        np.testing.assert_allclose(jaxdp.q_values(mdp, value, GAMMA), expected, atol=1e-12)
        worst = jaxdp.to_dense(jaxdp.worst_case(mdp, value, GAMMA))
        np.testing.assert_allclose(reference.q_values(*worst, value, GAMMA), expected, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_is_itself_at_a_radius_of_zero(kind):
    value = np.where(build(kind).terminal, 0, np.arange(12.0))
    found = jaxdp.q_values(jaxdp.robust_mdp(build(kind), 0.0), value, GAMMA)
    np.testing.assert_allclose(found, reference.q_values(*arrays(kind), value, GAMMA), atol=1e-12)


@pytest.mark.parametrize("kind", ["ball", "open"])
def test_a_dense_model_ranks_its_states_once_for_all_rows(kind):
    case = draw(0, "open", size=20, length=20, ends=False)
    case = case._replace(successors=np.broadcast_to(np.arange(20), case.chances.shape))
    dense = jaxdp.dense_mdp(case.chances, case.rewards, action_mask=case.mask)
    mdp, value = (
        jaxdp.robust_mdp(dense, case.radius, keep_support=kind == "ball"),
        np.sin(range(20)),
    )
    expected = q_by_programs(case, kind, False, value)
    np.testing.assert_allclose(jaxdp.q_values(mdp, value, GAMMA), expected, atol=1e-12)


@pytest.mark.parametrize("kind", ["interval", "open"])
def test_a_backup_in_blocks_is_that_of_the_worst_case(kind):
    case = draw(0, kind, size=6001)
    mdp, value = make(case, kind, False), np.sin(range(6001)) * ~case.terminal
    expected = jaxdp.q_values(jaxdp.worst_case(mdp, value, GAMMA), value, GAMMA)
    np.testing.assert_allclose(jaxdp.q_values(mdp, value, GAMMA), expected, atol=1e-13)


@pytest.mark.exhaustive
def test_a_larger_model_is_swept_under_its_policies():
    case = draw(0, "ball", size=150)
    assert_solved(case, "ball", False, jaxdp.solve(make(case, "ball", False), 0.999), 0.999)


@pytest.mark.exhaustive
def test_a_random_policy_and_a_finite_horizon_meet_nature_too():
    case = draw(1, "ball")
    mdp, policy = make(case, "ball", False), case.mask / case.mask.sum(1, keepdims=True)
    own = jaxdp.evaluate_policy(mdp, policy, GAMMA)
    q = np.where(case.mask, q_by_programs(case, "ball", False, own.value), 0)
    np.testing.assert_allclose((policy * q).sum(1), own.value, atol=2 * own.error_bound + 1e-13)
    plan = jaxdp.backward_induction(mdp, 3)
    for now, later in zip(plan.value, plan.value[1:], strict=False):
        np.testing.assert_allclose(q_by_programs(case, "ball", False, later, 1).max(1), now)


@pytest.mark.parametrize(("kind", "gamma"), [slow("ball", 0.99), slow("open", 0.9995)])
def test_float32_bounds_hold_beside_a_huge_value(kind, gamma):
    def run(case):
        return jaxdp.solve(make(case, kind, kind == "open"), gamma)

    run = jax.jit(run)
    for seed in range(20):
        case = draw(seed, kind)
        case.rewards[0] -= 1e5
        single = jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == float else x, case)
        double = jax.tree.map(lambda x, like: x.astype(like.dtype), single, case)
        found, exact = run(single), run(double)
        assert abs(found.value - exact.value).max() <= found.error_bound + exact.error_bound
        if not found.converged:  # With every state open, the huge value's error may reach them all.
            assert kind == "open"
            continue
        worst = jaxdp.worst_case(make(double, kind, kind == "open"), exact.value, gamma)
        transitions, rewards = jaxdp.to_dense(worst)
        scale = reference.evaluate_policy(
            transitions, abs(rewards), np.asarray(exact.policy), gamma
        )
        assert (abs(found.value - exact.value) <= 1e-3 * np.maximum(scale, 1)).all()


@pytest.mark.parametrize(
    ("kind", "criterion"),
    [("ball", "discounted"), slow("interval", "discounted"), slow("open", "average")],
)
def test_gradients_match_finite_differences(kind, criterion):
    case = draw(2, kind, ends=criterion == "discounted")

    def value(x):
        moved = {"radius": x * (case.radius + 0.01), "rewards": case.rewards + x * case.rewards**2}
        mdp = make(case._replace(**moved, chances=case.chances), kind, False)
        if criterion == "average":
            return jaxdp.average_reward(mdp).gain
        return jaxdp.solve(mdp, GAMMA, tol=1e-11).value.sum()

    both = jax.jit(jax.value_and_grad(value))
    difference = (both(0.30001)[0] - both(0.29999)[0]) / 2e-5
    np.testing.assert_allclose(both(0.3)[1], difference, rtol=1e-5)


def test_the_radius_can_be_swept_and_differentiated_from_zero():
    # The good state is worth one more, and is reached with a chance of (1 - radius) / 2.
    coin = jaxdp.dense_mdp(np.full((2, 1, 2), 0.5), [0.0, 1.0])

    def value(radius):
        return jaxdp.value_iteration(jaxdp.robust_mdp(coin, radius), 0.5, tol=1e-9).value[0]

    values, slopes = jax.vmap(jax.value_and_grad(value))(jnp.array([0, 0.4, 1.5, -1]))
    np.testing.assert_allclose(values, [0.5, 0.3, 0, np.nan], atol=1e-9)
    np.testing.assert_allclose(slopes[:3], [-0.5, -0.5, 0], atol=1e-9)


@pytest.mark.parametrize(("kind", "optimistic"), [("open", True), ("interval", False)])
@pytest.mark.exhaustive
def test_the_average_reward_satisfies_its_equation(kind, optimistic):
    run = jax.jit(lambda case: jaxdp.average_reward(make(case, kind, optimistic)))
    for seed in range(20):
        case = draw(seed, kind, ends=False)
        case.successors[..., 0], case.radius[:] = 0, case.radius.clip(0.02, 0.05 + optimistic)
        solution = run(case)
        assert solution.converged
        q = q_by_programs(case, kind, optimistic, solution.value, 1)
        np.testing.assert_allclose(q.max(1) - solution.value, solution.gains, atol=1e-9)


@pytest.mark.exhaustive
def test_unequal_robust_gains_have_their_status():
    apart = jaxdp.robust_mdp(jaxdp.dense_mdp(np.eye(2)[:, None], [1.0, 2.0]), 0.1)
    with pytest.warns(ConvergenceWarning, match="only a single gain"):
        assert jaxdp.average_reward(apart).status == Status.UNEQUAL_GAINS


def test_what_is_not_supported_is_refused_by_name(tmp_path):
    case, always, key = draw(0, "ball"), np.ones(S, int), jax.random.key(0)
    mdp = make(case, "ball", False)
    refused = {
        "need gamma below 1": lambda: jaxdp.solve(mdp, 1.0),
        "Gauss-Seidel does not": lambda: jaxdp.evaluate_policy(
            mdp, always, 0.5, method="gauss_seidel"
        ),
        "occupancy does not": lambda: jaxdp.occupancy(mdp, always, 0.5),
        "Sampling does not": lambda: jaxdp.sample_step(mdp, 0, 1, key),
        "Saving does not": lambda: jaxdp.save(tmp_path / "model.npz", mdp),
        "jaxdp.worst_case": lambda: jaxdp.to_dense(mdp),
        "robust_mdp does not": lambda: jaxdp.robust_mdp(mdp, 0.1),
        "with_rewards does not": lambda: jaxdp.with_rewards(mdp, np.zeros(S)),
        "with durations": lambda: jaxdp.average_reward(mdp, durations=np.ones(S)),
        "take no -inf": lambda: jaxdp.backward_induction(mdp, 2, final_value=np.full(S, -np.inf)),
        "differ by outcome": lambda: make(case, "open", False),
        "radius must be at least 0": lambda: make(case._replace(radius=-1), "ball", False),
        "0 <= lower <= upper": lambda: jaxdp.interval_mdp([[[0]]], [[[1.0]]], [[[0.5]]], [0.0]),
        "no probabilities fit": lambda: jaxdp.interval_mdp([[[0]]], [[[0.1]]], [[[0.5]]], [0.0]),
    }
    for message, call in refused.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_an_interval_model_pays_its_terminal_states_on_request():
    limits = np.full((2, 1, 2), 0.25), np.full((2, 1, 2), 0.75)
    options = {"terminal": [False, True], "pay_terminal": True}
    mdp = jaxdp.interval_mdp([[[0, 1]]] * 2, *limits, [0.0, 8.0], **options)
    assert jaxdp.backward_induction(mdp, 2).value[0].tolist() == [2, 8]


@pytest.mark.parametrize("kind", ["ball", "interval"])
def test_outcomes_that_tie_up_to_rounding_are_ranked_in_one_way(kind):
    case, value = draw(0, kind, size=2000, ends=False), np.sin(range(2000))
    mdp = make(case._replace(rewards=1 - GAMMA * value[case.successors]), kind, False)
    for model in (mdp, jaxdp.worst_case(mdp, value, GAMMA)):
        np.testing.assert_allclose(jaxdp.q_values(model, value, GAMMA)[case.mask], 1, atol=1e-13)
