"""What can be read off a plan, plans of the first decision alone, and soft evaluation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import reference
from tests.examples import arrays, build

RNG = np.random.default_rng(0)
H, S, A, GAMMA = 4, 5, 3, 0.9
ROWS, REWARDS = RNG.dirichlet(np.ones(S), (S, A)), RNG.normal(size=(H, S, A))
POLICY = RNG.dirichlet(np.ones(A), S)


def period(t):
    return jaxdp.dense_mdp(ROWS, jnp.asarray(REWARDS)[t])


def by_numpy(best):
    """Values `[H + 1, S]` and action values `[H, S, A]`, under a rule over actions."""
    values, tables = [np.zeros(S)], []
    for rewards in REWARDS[::-1]:
        tables.insert(0, rewards + GAMMA * ROWS @ values[0])
        values.insert(0, best(tables[0]))
    return np.array(values), np.array(tables)


VALUES, Q = by_numpy(lambda q: q.max(1))
OWN = by_numpy(lambda q: (POLICY * q).sum(1))[0]


def test_action_values_and_optimal_actions_of_each_period():
    plan = jaxdp.backward_induction(period, H, GAMMA)
    np.testing.assert_allclose(jaxdp.q_values(period, plan.value, GAMMA), Q, atol=1e-12)
    np.testing.assert_array_equal(
        jaxdp.optimal_actions(period, plan, GAMMA), Q.max(2, keepdims=True) == Q
    )


def test_the_log_policy_of_a_soft_plan():
    values, q = by_numpy(lambda q: 0.5 * np.log(np.exp(q / 0.5).sum(1)))
    found = jaxdp.log_policy(period, values, GAMMA, 0.5)
    np.testing.assert_allclose(found, (q - values[:-1, :, None]) / 0.5, atol=1e-12)


def test_a_learner_is_compared_with_a_plan():
    plan, learned = jaxdp.backward_induction(period, H, GAMMA), Q.copy()
    learned[0, 2, Q[0, 2].argmin()] += 9
    found = jaxdp.compare(period, plan, GAMMA, q=learned)
    assert found.q_error == pytest.approx(9)
    assert np.argwhere(found.mistakes).tolist() == [[0, 2]]
    np.testing.assert_allclose(found.regret, np.ptp(Q[0, 2]) * (np.arange(S) == 2), atol=1e-12)
    random = jaxdp.compare(period, plan, GAMMA, value=VALUES + 0.5, policy=POLICY)
    assert random.value_error == pytest.approx(0.5)
    np.testing.assert_allclose(random.regret, VALUES[0] - OWN[0], atol=1e-12)


def test_a_plan_has_a_report():
    inventory = jaxdp.envs.inventory()
    plan = jaxdp.backward_induction(inventory, 3)
    text = " ".join(str(jaxdp.solver_report(inventory, 1.0, plan, policy=np.zeros(4, int))).split())
    assert f"that plan is worth {67 / 16} at the start" in text
    assert "as the bounds allow" in text
    assert f"regret of its policy is {67 / 16} at the start" in text


def test_the_first_decision_alone():
    plan = jaxdp.backward_induction(period, H, GAMMA, all_periods=False)
    np.testing.assert_allclose(plan.value, VALUES[0], atol=1e-12)
    np.testing.assert_array_equal(plan.policy, Q[0].argmax(1))
    own = jaxdp.evaluate_policy(period, POLICY, GAMMA, horizon=H, all_periods=False)
    np.testing.assert_allclose(own.value, OWN[0], atol=1e-12)
    with pytest.raises(ValueError, match="all_periods needs a horizon"):
        jaxdp.evaluate_policy(period(0), POLICY, GAMMA, all_periods=False)


def test_regret_holds_no_period_but_the_current_one(monkeypatch):
    monkeypatch.setenv("JAXDP_MAX_BYTES", "1e7")
    grid, policy = jaxdp.envs.gridworld(30, 30), np.zeros(900, np.int32)
    with pytest.raises(ValueError, match="all_periods=False"):
        jaxdp.backward_induction(grid, 10**3)
    program = (
        jax.jit(lambda mdp: jaxdp.regret(mdp, policy, 1.0, horizon=10**3)).lower(grid).compile()
    )
    assert program.memory_analysis().temp_size_in_bytes < 10**6
    assert program(grid)[0] == 10**3 - 58


@pytest.mark.exhaustive
def test_the_gradient_of_regret_over_a_horizon():
    def by_hand(policy):
        value = jnp.zeros(S)
        for rewards in REWARDS[::-1]:
            value = (policy * (rewards + GAMMA * ROWS @ value)).sum(1)
        return VALUES[0, 0] - value[0]

    def ours(policy):
        return jaxdp.regret(period, policy, GAMMA, horizon=H)[0]

    found, expected = (
        jax.grad(lambda x, f=f: f(jax.nn.softmax(x)))(np.log(POLICY)) for f in (ours, by_hand)
    )
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_temperature_pays_a_policy_its_entropy():
    chain, entropy = np.einsum("sa,sat->st", POLICY, ROWS), -(POLICY * np.log(POLICY)).sum(1)
    own = np.linalg.solve(np.eye(S) - GAMMA * chain, (POLICY * REWARDS[0]).sum(1) + 0.5 * entropy)
    best, _ = reference.soft_policy_iteration(ROWS, REWARDS[0], GAMMA, 0.5)
    found = jaxdp.evaluate_policy(period(0), POLICY, GAMMA, temperature=0.5)
    np.testing.assert_allclose(found.value, own, atol=1e-9)
    np.testing.assert_allclose(
        jaxdp.regret(period(0), POLICY, GAMMA, temperature=0.5), best - own, atol=1e-6
    )


@pytest.mark.parametrize("kind", ["grid", "dense", "sparse", "ragged", "function"])
@pytest.mark.parametrize(
    "to_sparse", [jaxdp.to_sparse, jax.jit(jaxdp.to_sparse)], ids=["eager", "jit"]
)
@pytest.mark.one_in(3)
def test_sparse_mdp_takes_back_what_to_sparse_gives(kind, to_sparse):
    *lists, done = to_sparse(build(kind))
    transitions, rewards = jaxdp.to_dense(jaxdp.sparse_mdp(*lists, done=done))
    np.testing.assert_allclose(transitions, arrays(kind)[0], atol=1e-12)
    np.testing.assert_allclose(rewards, arrays(kind)[1], atol=1e-12)


def test_a_deterministic_table_needs_no_axis_of_successors():
    mdp = jaxdp.sparse_mdp([[0, 1], [0, 1]], 1, [[0, -1], [0, 5]], done=[[0, 0], [0, 1]])
    np.testing.assert_allclose(jaxdp.solve(mdp, 0.5).value, [1.5, 5])
