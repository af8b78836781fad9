"""States with no action, against backups in plain NumPy that carry `-inf` along."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse, special

import jaxdp

slow = functools.partial(pytest.param, marks=pytest.mark.exhaustive)
SIZE, ACTIONS = 9, 4
LAST = np.arange(SIZE) == SIZE - 1


def eat(price, wealth, eaten, luck):
    """Wealth 0 has no meal, and 1 and 2 may come to it. The richest state ends the episode."""
    income = jnp.where(wealth > 2, 3 * luck + 1, luck)
    utility = jnp.where(eaten > 0, jnp.log(jnp.maximum(eaten, 1)) - price, -jnp.inf)
    return 0.25 + 0.5 * luck, jnp.clip(wealth - eaten + income, 0, SIZE - 1), utility


def can_afford(_, wealth, eaten):
    return eaten <= wealth


def is_rich(_, wealth):
    return wealth == SIZE - 1


GRID = np.meshgrid(range(SIZE), range(ACTIONS), range(2), indexing="ij")
CHANCES, SUCCESSORS, PAID = (np.asarray(x) for x in eat(1.25, *GRID))
MASK, REWARDS = can_afford(None, *GRID[:2])[..., 0], PAID[..., 0]
DENSE = (CHANCES[..., None] * np.eye(SIZE)[SUCCESSORS]).sum(2)
TABLES = {"action_mask": MASK, "terminal": LAST, "dead_ends": True}
FUNCTIONS = {"num_actions": ACTIONS, "feasible": can_afford, "terminal": is_rich, "dead_ends": True}


def staged(price):
    def decide(price, wealth, eaten):
        return (wealth, eaten), eat(price, wealth, eaten, 0)[2]

    def chance(price, pair, luck):
        return *eat(price, *pair, luck)[:2], 0.0

    stages = {"chance": chance, "num_events": 2, "afterstates": (SIZE, ACTIONS)}
    return jaxdp.staged_mdp(decide, price, states=SIZE, **stages, **FUNCTIONS)


BUILD = {
    "sparse": lambda: jaxdp.sparse_mdp(SUCCESSORS, CHANCES, PAID, **TABLES),
    "dense": lambda: jaxdp.dense_mdp(DENSE, REWARDS, **TABLES),
    "scipy": lambda: jaxdp.from_scipy(
        [sparse.csr_array(x) for x in DENSE.swapaxes(0, 1)], REWARDS, **TABLES
    ),
    "operator": lambda: jaxdp.operator_mdp(jnp.matmul, DENSE, rewards=REWARDS, **TABLES),
    "function": lambda: jaxdp.function_mdp(eat, 1.25, states=SIZE, num_events=2, **FUNCTIONS),
    "staged": lambda: staged(1.25),
    "rewarded": lambda: jaxdp.with_rewards(staged(3.0), REWARDS),
    "discounted": lambda: jaxdp.with_discounts(staged(1.25), np.ones(SIZE)),
}


def by_hand(gamma, sweeps=600, best=lambda q: q.max(-1), rewards=REWARDS):
    """The values with 0, 1, 2, ... decisions left."""
    values = [np.zeros(SIZE)]
    for _ in range(sweeps):
        later = gamma * (CHANCES * values[-1][SUCCESSORS]).sum(-1) if gamma else 0
        values.append(np.where(LAST, 0, best(np.where(MASK, rewards + later, -np.inf))))
    return np.array(values)


def softly(q):
    return special.logsumexp(q, -1)


def assert_solves(solution, expected):
    assert np.all(solution.converged)
    assert np.isneginf(expected).any()
    np.testing.assert_allclose(solution.value, expected, atol=2e-6, rtol=0)
    assert not np.isnan(solution.policy).any()


@pytest.mark.parametrize("kind", BUILD)
def test_every_constructor_gives_the_same_model(kind):
    mdp = BUILD[kind]()
    transitions, rewards = jaxdp.to_dense(mdp)
    is_used = MASK & (-np.inf < REWARDS) & ~LAST[:, None]
    np.testing.assert_array_equal(mdp.terminal, LAST)
    np.testing.assert_allclose(rewards[:-1], np.where(is_used, REWARDS, -np.inf)[:-1])
    np.testing.assert_allclose(transitions, DENSE * is_used[..., None], atol=1e-15)


def test_a_search_finds_them_too():
    found = jaxdp.explore(eat, 1.25, start=3, num_events=2, **FUNCTIONS)
    for mdp in (found.mdp, found.rebuild(1.25)):
        np.testing.assert_array_equal(mdp.available.any(0), found.states != 0)
        np.testing.assert_array_equal(mdp.terminal, LAST[found.states])


@pytest.mark.parametrize("size", [4, slow(600)])
def test_the_refusal_names_the_state(size):
    def decide(_, state, action):
        return state, jnp.where((state[0] == 3) & (state[1] == 2), -jnp.inf, 0.0)

    shared = {"states": (size, size), "num_actions": 2}
    for build in (
        functools.partial(jaxdp.staged_mdp, decide),
        functools.partial(jaxdp.function_mdp, lambda *x: (1.0, *decide(*x[:3])), num_events=1),
    ):
        with pytest.raises(ValueError, match=r"\[3 2\] has no available action.*dead_ends=True"):
            build(**shared)
        assert np.flatnonzero(~build(**shared, dead_ends=True).available.any(0)) == 3 * size + 2


@pytest.mark.parametrize("kind", ["sparse", *map(slow, ["operator", "staged", "discounted"])])
def test_states_that_cannot_avoid_a_dead_end_are_lost(kind):
    mdp, expected = BUILD[kind](), by_hand(0.9)[-1]
    solution = jaxdp.solve(mdp, 0.9)
    assert np.isneginf(expected).tolist() == [True] * 3 + [False] * 6
    assert_solves(solution, expected)
    assert_solves(jaxdp.evaluate_policy(mdp, solution.policy, 0.9), expected)


GREEDY = np.minimum(np.arange(SIZE), 3)


@pytest.mark.parametrize(
    "solver",
    [
        functools.partial(jaxdp.policy_iteration, init_policy=GREEDY, history=2),
        functools.partial(jaxdp.value_iteration, update="gauss_seidel"),
        functools.partial(jaxdp.modified_policy_iteration, init=by_hand(0.9, 2)[-1]),
    ],
)
@pytest.mark.one_in(3)
def test_each_algorithm(solver):
    assert_solves(solver(BUILD["sparse"](), 0.9), by_hand(0.9)[-1])


@pytest.mark.exhaustive
def test_gammas_from_zero_to_one_in_lanes():
    mdp, gammas = BUILD["sparse"](), np.array([0, 0.5, 1])
    expected = np.array([by_hand(gamma)[-1] for gamma in gammas])
    assert_solves(jax.vmap(lambda gamma: jaxdp.solve(mdp, gamma))(gammas), expected)


@pytest.mark.parametrize(("temperature", "best"), [(None, lambda q: q.max(-1)), slow(1.0, softly)])
def test_a_plan_may_end_in_a_dead_end(temperature, best):
    plan = jaxdp.backward_induction(BUILD["sparse"](), 4, temperature=temperature)
    assert_solves(plan, by_hand(1, 4, best)[::-1])
    assert np.isneginf(plan.value).sum(1).tolist() == [3, 3, 2, 1, 0]


@pytest.mark.exhaustive
def test_a_random_policy_that_takes_risks():
    mdp, policy = BUILD["sparse"](), np.zeros((SIZE, ACTIONS))
    policy[:, 1], policy[3] = 1, [0, 0.5, 0.5, 0]

    def earned(q):
        return (policy * np.where(policy > 0, q, 0)).sum(-1)

    expected = by_hand(0.9, best=earned)
    assert_solves(jaxdp.evaluate_policy(mdp, policy, 0.9), expected[-1])
    assert_solves(jaxdp.evaluate_policy(mdp, policy, 0.9, horizon=5), expected[5::-1])
    assert jaxdp.regret(mdp, policy, 0.9)[:4].tolist() == [0, 0, 0, np.inf]
    np.testing.assert_allclose(jaxdp.occupancy(mdp, policy, 1.0, start=1).sum(1)[:3], [0, 4, 0])


@pytest.mark.exhaustive
def test_a_budget():
    mdp, costs = BUILD["sparse"](), np.ones(SIZE)
    assert_solves(jaxdp.solve_constrained(mdp, 0.9, costs, 99.0, start=3), by_hand(0.9)[-1])
    with pytest.raises(ValueError, match="start has state 2, which leads to a dead end"):
        jaxdp.solve_constrained(mdp, 0.9, costs, 99.0, start=2)


@pytest.mark.parametrize("horizon", [None, slow(5)])
def test_the_gradient_of_a_logit_likelihood(horizon):
    def log_chance(price):
        mdp = staged(price)
        if horizon is None:
            value = jaxdp.solve(mdp, 0.9, temperature=1.0).value
        else:
            value = jaxdp.backward_induction(mdp, horizon, 0.9, temperature=1.0).value[0]
        return jaxdp.log_policy(mdp, value, 0.9, 1.0)[5, 2]

    def expected(rise):
        value = by_hand(0.9, horizon or 600, softly, REWARDS - rise)[-1]
        q = REWARDS[5] + 0.9 * (CHANCES[5] * value[SUCCESSORS[5]]).sum(-1)
        return q[2] - softly(q)

    found = jax.jit(jax.value_and_grad(log_chance))(1.25)
    slope = (expected(1e-5) - expected(-1e-5)) / 2e-5
    np.testing.assert_allclose(found, [expected(0), slope], rtol=1e-6)


def test_what_cannot_be_done_is_refused(tmp_path):
    mdp = BUILD["sparse"]()
    for call in (
        jaxdp.average_reward,
        lambda mdp: jaxdp.robust_mdp(mdp, 0.1),
        lambda mdp: jaxdp.risk_sensitive_mdp(mdp, 0.1),
        lambda mdp: jaxdp.save(tmp_path / "model.npz", mdp),
        lambda mdp: jaxdp.solver_report(mdp, 0.9),
        lambda _: jaxdp.interval_mdp(SUCCESSORS, CHANCES, CHANCES, PAID, **TABLES),
    ):
        with pytest.raises(ValueError, match=r"does not take .*dead_ends=True"):
            call(mdp)
    with pytest.raises(ValueError, match=r"state 0 has no available action.*dead_ends=True"):
        jaxdp.dense_mdp(DENSE, REWARDS, action_mask=MASK)
