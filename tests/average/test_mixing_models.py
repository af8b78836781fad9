"""Models that are large enough to be swept before any policy is evaluated."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import reference
from jaxdp.average import search

S, A, HALF = 80, 3, 40
_RNG = np.random.default_rng(0)
MIXING, REWARDS = _RNG.dirichlet(np.full(S, 0.1), (S, A)), _RNG.normal(size=(S, A))
SAME_HALF = ((np.arange(S) < HALF)[:, None] == (np.arange(S) < HALF))[:, None]


def within(allowed):
    return MIXING * allowed / (MIXING * allowed).sum(-1, keepdims=True)


def assert_matches(solution, transitions, rewards):
    gains, bias, policy = reference.average_reward(transitions, rewards)
    assert solution.converged
    assert abs(solution.gains - gains).max() <= solution.error_bound + 1e-13
    np.testing.assert_allclose(solution.value, bias, atol=1e-9)
    np.testing.assert_array_equal(solution.policy, policy)


@pytest.mark.parametrize("transitions", [MIXING, within(~SAME_HALF)], ids=["mixing", "periodic"])
def test_sweeps_alone_find_the_gains_the_bias_and_the_first_tie(transitions, monkeypatch):
    transitions, rewards = transitions[:, [0, 1, 2, 1]], REWARDS[:, [0, 1, 2, 1]]
    mdp = jaxdp.dense_mdp(transitions, rewards)
    monkeypatch.delattr(search, "first_policy")
    assert_matches(jaxdp.average_reward(mdp), transitions, rewards)


@pytest.mark.exhaustive
def test_each_closed_class_has_a_bias_of_mean_zero_whatever_the_start():
    transitions = within(SAME_HALF)[:, :1]
    rewards = 1 + REWARDS[:, :1] - transitions @ REWARDS[:, 0]  # Both halves gain 1.
    solution = jaxdp.average_reward(jaxdp.dense_mdp(transitions, rewards), init=np.arange(S))
    assert_matches(solution, transitions, rewards)


@pytest.mark.exhaustive
def test_sweeps_do_not_guess_the_bias_between_halves_that_are_almost_never_left():
    half = within(SAME_HALF)[:HALF, 0, :HALF]
    transitions = np.kron(np.eye(2), half).astype(np.float32)
    transitions[0, HALF] = transitions[HALF + 1, 0] = 1e-8
    mdp = jaxdp.dense_mdp(transitions[:, None], np.tile(REWARDS[:HALF, 0], 2).astype(np.float32))
    with pytest.warns(jaxdp.ConvergenceWarning, match="PRECISION_LIMIT"):
        jaxdp.average_reward(mdp)


@pytest.mark.exhaustive
def test_lanes_that_mix_run_beside_lanes_that_do_not():
    lanes = np.stack([MIXING, within(SAME_HALF)])
    found = jax.vmap(lambda x: jaxdp.average_reward(jaxdp.dense_mdp(x, REWARDS)))(lanes)
    for lane, transitions in enumerate(lanes):
        assert_matches(jax.tree.map(lambda x, i=lane: x[i], found), transitions, REWARDS)


@pytest.mark.exhaustive
def test_the_slope_of_a_swept_gain_is_the_stationary_distribution():
    slope = jax.grad(lambda r: jaxdp.average_reward(jaxdp.dense_mdp(MIXING, r)).gain)(REWARDS)
    policy = reference.average_reward(MIXING, REWARDS)[2]
    shares = np.linalg.matrix_power(MIXING[np.arange(S), policy], 512)[0]
    np.testing.assert_allclose(slope, shares[:, None] * np.eye(A)[policy], atol=1e-12)


@pytest.mark.exhaustive
def test_a_large_model_is_swept_only_as_far_as_its_tol_asks():
    rng = np.random.default_rng(0)
    transitions = 0.7 * np.eye(400)[:, None] + 0.3 * rng.dirichlet(np.ones(400), (400, 8))
    rewards = rng.random((400, 8))
    mdp, gains = (
        jaxdp.dense_mdp(transitions, rewards),
        reference.average_reward(transitions, rewards)[0],
    )
    rough, fine = (jaxdp.average_reward(mdp, tol=tol) for tol in (1e-3, None))
    assert rough.converged
    assert abs(rough.gains - gains).max() <= rough.error_bound <= 1e-3
    assert 2 * rough.sweeps < fine.sweeps
