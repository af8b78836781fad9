"""Finite horizons: models and policies that change with the period, and forbidden ends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import entr

import jaxdp
from jaxdp import Status, reference
from tests.examples import MASK, TERMINAL, A, Knobs, S, arrays, build, some_policy

H, GAMMA = 5, 0.9
MIXES = np.linspace(0.1, 0.9, H)
FINAL = np.where(TERMINAL, 0, np.linspace(-2, 2, S))


def varying(kind, bonus=1.0, dtype=np.float64):
    return lambda t: build(kind, Knobs(jnp.asarray(MIXES, dtype)[t], bonus), dtype)


def by_numpy(kind, final, policies=None, temperature=0.0):
    """The values of the best policy or of the given one, with `-inf` handled entry by entry."""
    values = [final]
    for t in reversed(range(H)):
        transitions, rewards = arrays(kind, Knobs(MIXES[t]))
        ahead = (transitions * np.where(transitions > 0, values[0], 0)).sum(-1)
        q = rewards + GAMMA * ahead
        if policies is None:
            values.insert(0, q.max(1))
        else:
            earned = (policies[t] * np.where(policies[t] > 0, q, 0)).sum(1)
            values.insert(0, earned + temperature * entr(policies[t]).sum(1) * ~TERMINAL)
    return np.array(values)


@pytest.mark.parametrize("kind", ["sparse", "function", "grid"])
def test_each_period_has_its_own_model(kind):
    final = np.where(build(kind).terminal, 0, FINAL)
    plan = jaxdp.backward_induction(varying(kind), H, GAMMA, final_value=FINAL)
    assert plan.converged
    assert abs(plan.value - by_numpy(kind, final)).max() <= plan.error_bound < 1e-12
    own = by_numpy(kind, final, np.eye(A)[plan.policy])
    np.testing.assert_allclose(own, plan.value, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_forbidden_end_is_avoided_wherever_it_can_be(dtype):
    final = np.where(np.arange(S) == 3, -np.inf, FINAL)
    expected = by_numpy("sparse", final)
    assert 0 < np.isinf(expected[:-1]).sum() < expected[:-1].size / 2
    models = varying("sparse", dtype=dtype)
    plan = jax.jit(lambda v: jaxdp.backward_induction(models, H, GAMMA, final_value=v))(final)
    assert plan.converged
    np.testing.assert_allclose(plan.value, expected, rtol=0, atol=plan.error_bound)
    assert MASK[np.arange(S), plan.policy].all()
    own = by_numpy("sparse", final, np.eye(A)[plan.policy])
    np.testing.assert_allclose(own, expected, atol=1e-12)


def test_a_soft_plan_avoids_a_forbidden_end_and_has_a_gradient():
    # Action 0 stays and pays, and action 1 leaves for good. The last decision must leave.
    def value(pay):
        rewards = jnp.array([[pay, 0.0], [0.0, -jnp.inf]])
        mdp = jaxdp.sparse_mdp([[[0], [1]], [[1], [1]]], np.ones((2, 2, 1)), rewards)
        plan = jaxdp.backward_induction(mdp, 2, final_value=[-np.inf, 0], temperature=1.0)
        return plan.value[0, 0]

    assert jax.value_and_grad(value)(1.0) == pytest.approx((np.log(1 + np.e), np.e / (1 + np.e)))


def test_policies_for_each_period_are_evaluated_with_or_without_their_entropy():
    models, options = varying("sparse"), {"horizon": H, "final_value": FINAL}
    soft = jaxdp.backward_induction(models, H, GAMMA, final_value=FINAL, temperature=0.5)
    policies = np.asarray(soft.policy)
    plain = jaxdp.evaluate_policy(models, policies, GAMMA, **options)
    np.testing.assert_allclose(plain.value, by_numpy("sparse", FINAL, policies), atol=1e-12)
    paid = jaxdp.evaluate_policy(models, policies, GAMMA, **options, temperature=0.5)
    np.testing.assert_allclose(paid.value, by_numpy("sparse", FINAL, policies, 0.5), atol=1e-12)
    np.testing.assert_allclose(paid.value, soft.value, atol=1e-12)
    lost = jaxdp.regret(models, policies, GAMMA, **options)
    np.testing.assert_allclose(lost, by_numpy("sparse", FINAL)[0] - plain.value[0], atol=1e-12)


def test_one_model_takes_a_plan_or_one_policy_for_all_periods():
    mdp, (transitions, rewards) = build("dense"), arrays("dense")
    plan = jaxdp.backward_induction(mdp, H, GAMMA)
    own = jaxdp.evaluate_policy(mdp, plan.policy, GAMMA, horizon=H)
    np.testing.assert_allclose(own.value, plan.value, atol=1e-12)
    policy = some_policy("dense")
    long = jaxdp.evaluate_policy(mdp, policy, 0.5, horizon=60).value[0]
    expected = reference.evaluate_policy(transitions, rewards, policy, 0.5)
    np.testing.assert_allclose(long, expected, atol=1e-12)
    assert jaxdp.evaluate_policy(mdp, plan.policy[:0], GAMMA, horizon=0).value.shape == (1, S)


def test_occupancies_and_samples_follow_the_periods():
    models = varying("sparse")
    plan = jaxdp.backward_induction(models, H, GAMMA)
    counts = np.asarray(jaxdp.occupancy(models, plan.policy, GAMMA, horizon=H))
    chances = np.eye(S)[0]
    for t in range(H):
        pairs = (chances * ~TERMINAL)[:, None] * np.eye(A)[plan.policy[t]]
        np.testing.assert_allclose(counts[t], GAMMA**t * pairs, atol=1e-12)
        chances = np.einsum("sa,sat->t", pairs, arrays("sparse", Knobs(MIXES[t]))[0])

    keys = jax.random.split(jax.random.key(0), 20_000)
    paths = jax.vmap(lambda key: jaxdp.sample_trajectory(models, plan.policy, key, H))(keys)
    returns = np.asarray(paths.reward) @ GAMMA ** np.arange(H)
    assert abs(returns.mean() - plan.value[0, 0]) < 4 * returns.std() / np.sqrt(len(keys))


def test_a_sampled_episode_ends_by_the_model_of_the_period_that_it_reaches():
    def model_at(t):
        terminal = jnp.array([t == 2])
        return jaxdp.sparse_mdp([[[0]]], [[[1.0]]], [[1.0]], terminal=terminal)

    path = jaxdp.sample_trajectory(model_at, [0], jax.random.key(0), 4)
    assert path.done.tolist() == [False, True, True, True]
    assert path.reward.sum() == jaxdp.backward_induction(model_at, 4).value[0, 0] == 2


def test_the_gradient_reaches_what_the_function_captures():
    def value(bonus):
        return jaxdp.backward_induction(varying("sparse", bonus), H, GAMMA).value[0, 0]

    assert jax.grad(value)(2.0) == pytest.approx(by_numpy("sparse", np.zeros(S))[0, 0])


def test_faults_name_their_period():
    def model_at(t, slip=0.4):
        return jaxdp.envs.gridworld(2, 2, slip=slip * t)

    with pytest.raises(ValueError, match=r"in period 3, slip must be in \[0, 1\]"):
        jaxdp.backward_induction(model_at, H)
    lanes = jax.vmap(lambda slip: jaxdp.backward_induction(lambda t: model_at(t, slip), H).status)
    assert lanes(jnp.array([0.1, 0.4])).tolist() == [Status.CONVERGED, Status.INVALID_INPUT]

    policy = np.ones((H, S), int)
    state, action = np.argwhere(~MASK)[0]
    policy[2, state] = action
    with pytest.raises(ValueError, match=f"at state {state} in period 2, where it is unavailable"):
        jaxdp.evaluate_policy(build("sparse"), policy, GAMMA, horizon=H)
    with pytest.raises(ValueError, match=f"in period 2, policy takes action {action}"):
        jaxdp.occupancy(varying("sparse"), policy, GAMMA, horizon=H)
    with pytest.raises(ValueError, match=r"\[H, S\] = \(6, 12\)"):
        jaxdp.sample_trajectory(build("sparse"), policy, jax.random.key(0), H + 1)
    with pytest.raises(ValueError, match="takes no tol"):
        jaxdp.evaluate_policy(build("sparse"), policy, GAMMA, horizon=H, tol=1e-3)
    with pytest.raises(ValueError, match="needs a horizon"):
        jaxdp.solve(model_at, GAMMA)
    with pytest.raises(ValueError, match="mdp is a list; for a model that changes with time"):
        jaxdp.backward_induction([build("sparse")] * H, H)
    with pytest.raises(jax.errors.TracerArrayConversionError, match=r"jnp.asarray\(table\)"):
        jaxdp.backward_induction(lambda t: model_at(np.arange(H)[t]), H)


def test_a_policy_of_actions_has_no_entropy():
    mdp, always = build("sparse"), np.ones(S, int)
    paid = jaxdp.evaluate_policy(mdp, always, 0.5, horizon=60, temperature=1.0).value[0]
    np.testing.assert_allclose(paid, reference.evaluate_policy(*arrays("sparse"), always, 0.5))
