"""Tiny chances, nearly fair gambles, answers of 0, and input at the edge of what is valid."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdp
from jaxdp import Status

both_precisions = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.mark.parametrize("name", ["policy", "most_steps", "init_policy", "checks", "options"])
@pytest.mark.parametrize("size", [2, 9])
def test_a_solvers_options_reach_no_private_argument(name, size):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'"):
        jaxdp.solve(jaxdp.envs.gridworld(size, size), 0.9, **{name: np.zeros(size**2, int)})


def nearly_fair(rewards):
    """One state, whose outcomes are equally likely."""
    shape = (1, 1, rewards.size)
    chances = np.full(shape, 1 / rewards.size, np.float32)
    return jaxdp.sparse_mdp(np.zeros(shape, int), chances, rewards.reshape(shape))


SWINGS = np.float32(100 * (-1) ** np.arange(128) + 2**-10)


@pytest.mark.parametrize("build", [nearly_fair, jax.jit(nearly_fair)], ids=["concrete", "traced"])
def test_many_outcomes_do_not_round_a_small_mean_away(build):
    assert build(SWINGS).rewards == 2**-10
    assert build(np.sort(SWINGS)).rewards == 2**-10


@pytest.mark.exhaustive
def test_a_small_mean_beside_large_swings_is_earned():
    solution = jaxdp.solve(nearly_fair(SWINGS), 0.9995)
    assert abs(solution.value[0] - 2**-10 / 0.0005) <= min(solution.error_bound, 2e-3)
    ending = jaxdp.with_discounts(nearly_fair(SWINGS), [0.5])
    np.testing.assert_allclose(jaxdp.solve(ending, 1.0).value, [2**-9], rtol=1e-3)


@pytest.mark.exhaustive
def test_below_gamma_one_the_bound_covers_a_mean_that_was_taken_for_zero():
    above = np.nextafter(np.float32(100), np.float32(101))
    solution = jaxdp.solve(nearly_fair(np.float32([above, -100])), 0.9995)
    assert abs(solution.value[0] - (float(above) - 100) / 2 / 0.0005) <= solution.error_bound


def trap(chance):
    """State 0 pays 1 and ends, unless it falls into state 1, which costs forever."""
    rows = jnp.zeros((3, 1, 3), chance.dtype).at[:, 0].set(np.eye(3, dtype=chance.dtype)[[2, 1, 2]])
    rows = rows.at[0, 0, 1].set(chance)
    return jaxdp.dense_mdp(rows, [1, -1, 0], terminal=[False, False, True])


@both_precisions
@pytest.mark.parametrize("build", [trap, jax.jit(trap)], ids=["concrete", "traced"])
@pytest.mark.one_in(4)
def test_a_subnormal_chance_of_a_trap_counts_at_gamma_one(build, dtype):
    subnormal = np.finfo(dtype).smallest_subnormal
    assert jaxdp.value_iteration(build(subnormal), 1.0).value[0] == -np.inf
    assert jaxdp.value_iteration(build(dtype(0)), 1.0).value[0] == 1


@pytest.mark.exhaustive
def test_an_unlikely_action_with_an_unlikely_trap_counts_too():
    rows = np.float32([[[0, 0, 1], [0, 1e-30, 1]], [[0, 1, 0]] * 2, [[0, 0, 1]] * 2])
    mdp = jaxdp.dense_mdp(rows, [1, -1, 0], terminal=[False, False, True])
    policy = np.float32([[1, 1e-42], [1, 0], [1, 0]])
    assert jaxdp.evaluate_policy(mdp, policy, 1.0).value[0] == -np.inf


CRITERIA = {
    "discounted": lambda mdp: jaxdp.solve(mdp, 0.9),
    "swept": lambda mdp: jaxdp.value_iteration(mdp, 0.999),
    "episodic": lambda mdp: jaxdp.solve(mdp, 1.0),
    "finite": lambda mdp: jaxdp.backward_induction(mdp, 5),
    "average": jaxdp.average_reward,
}


@pytest.mark.parametrize("criterion", CRITERIA)
@both_precisions
@pytest.mark.one_in(10)
def test_an_answer_of_zero_beside_a_fair_bet_converges(criterion, dtype):
    chances, rewards = dtype([[[1, 0], [0.5, 0.5]]]), dtype([[[0, 0], [1, -1]]])
    mdp = jaxdp.sparse_mdp(np.zeros((1, 2, 2), int), chances, rewards)
    solution = CRITERIA[criterion](mdp)
    assert solution.status == Status.CONVERGED
    assert not solution.value.any()
    if criterion == "discounted":
        assert jaxdp.regret(mdp, [1], 0.9).tolist() == [0]


def test_a_plan_does_not_share_the_callers_policy():
    room = np.zeros(64, np.int32)
    policy = room[-room.ctypes.data % 64 // 4 :][:8].reshape(2, 4)
    assert policy.ctypes.data % 64 == 0
    solution = jaxdp.evaluate_policy(jaxdp.envs.gridworld(2, 2), policy, 1.0, horizon=2)
    policy += 1
    assert not solution.policy.any()


def test_an_invalid_lane_has_no_arrays():
    def arrays(chance):
        mdp = jaxdp.dense_mdp(jnp.full((2, 1, 2), chance), [1.0, 2.0])
        return *jaxdp.to_dense(mdp), *jaxdp.to_sparse(mdp)[1:3]

    for table in jax.vmap(arrays)(np.array([0.5, 0.7])):
        assert np.isfinite(table[0]).all()
        assert np.isnan(table[1]).all()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_softmax_in_sixteen_bits_is_a_policy(dtype):
    logits = np.random.default_rng(0).normal(size=(16, 4))
    policy, grid = jax.nn.softmax(jnp.asarray(logits, dtype)), jaxdp.envs.gridworld(4, 4)
    exact = np.asarray(policy, float) / np.asarray(policy, float).sum(1, keepdims=True)
    assert abs(np.asarray(policy, float).sum(1) - 1).max() > 1e-4
    transitions, rewards = jaxdp.reference.gridworld(4, 4)
    chain, paid = np.einsum("sa,sat->st", exact, transitions), (exact * rewards).sum(1)
    expected = np.linalg.solve(np.eye(16) - 0.9 * chain, paid)
    np.testing.assert_allclose(jaxdp.evaluate_policy(grid, policy, 0.9).value, expected, atol=1e-6)
    with pytest.raises(ValueError, match="sums to"):
        jaxdp.evaluate_policy(grid, policy * dtype(1.1), 0.9)


@pytest.mark.parametrize(
    ("build", "cause", "wrong_advice"),
    [
        (lambda: jaxdp.dense_mdp(np.full((3, 1, 3), 0.333), 0.0), "rounding", "may_end"),
        (lambda: jaxdp.dense_mdp(np.eye(3), 0.0), "no axis of actions", "transpose"),
        (lambda: jaxdp.sparse_mdp([[0.5], [1]], 1.0, 0.0), "whole numbers.*0.5", "may_end"),
        (lambda: jaxdp.dense_mdp([[[1.0]]], [[-np.inf]]), "no available action", "terminal"),
    ],
)
def test_a_refusal_names_the_real_cause(build, cause, wrong_advice):
    with pytest.raises(ValueError, match=cause) as caught:
        build()
    assert wrong_advice not in str(caught.value)


def test_a_plan_beyond_float32s_reach_keeps_its_own_derivative():
    def start_value(reward):
        mdp = jaxdp.dense_mdp(np.float32([[[0, 1]], [[1, 0]]]), jnp.stack([reward, -reward / 3]))
        plan = jaxdp.backward_induction(mdp, 10**6, all_periods=False)
        return plan.value[0], plan.status

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxdp.ConvergenceWarning)
        slope, status = jax.grad(start_value, has_aux=True)(np.float32(0.1))
    assert status == Status.PRECISION_LIMIT
    assert slope == pytest.approx(10**6 / 3, rel=1e-2)


def test_a_small_value_that_rounds_to_zero_is_not_converged():
    """In both, one float32 backup of 0 gives exactly 0."""
    rare = jaxdp.sparse_mdp([[[0, 0]]], np.float32([[[1, 1e-8]]]), np.float32([[[0, -1e6]]]))
    choice = jaxdp.dense_mdp(np.ones((1, 2, 1), np.float32), np.float32([[0, -18]]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxdp.ConvergenceWarning)
        risky = jaxdp.solve(jaxdp.risk_sensitive_mdp(rare, 1e-7), 0.9)
        soft = jaxdp.solve(choice, 0.9, temperature=1.0)
    for found, truth in ((risky, -np.expm1(0.1)), (soft, 10 * np.exp(-18))):
        assert not found.converged or found.value[0] == pytest.approx(truth, rel=1e-2)


@pytest.mark.exhaustive
def test_a_barred_action_is_no_way_out_of_a_cancelling_cycle():
    transitions = np.eye(4)[[[1, 2], [0, 2], [2, 3], [3, 3]]]
    mdp = jaxdp.dense_mdp(transitions, 0.0, terminal=np.arange(4) == 3)
    mdp = jaxdp.with_rewards(mdp, [[1, -np.inf], [-1, -np.inf], [1, 0], [0, 0]])
    with pytest.warns(jaxdp.ConvergenceWarning, match="UNBOUNDED"):
        value = jaxdp.solve(mdp, 1.0).value
    assert np.isnan(value[:2]).all()
    assert value[2] == np.inf
