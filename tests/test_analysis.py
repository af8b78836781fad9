"""Occupancies, regret, ties, samples and comparisons with a learner."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import reference
from tests.contracts import harness
from tests.contracts.harness import small
from tests.examples import KINDS, MASK, TERMINAL, arrays, build, some_policy


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.one_in(5)
def test_occupancy_sums_to_the_start_value_and_samples_agree_with_it(kind):
    mdp, policy = build(kind), some_policy(kind)
    counts = np.asarray(jaxdp.occupancy(mdp, policy, 0.8))
    rewards = np.nan_to_num(arrays(kind)[1], neginf=0)
    assert (counts * rewards).sum() == pytest.approx(
        reference.evaluate_policy(*arrays(kind), policy, 0.8)[0]
    )
    assert (counts[TERMINAL] == 0).all()

    episodes = 20_000
    keys = jax.random.split(jax.random.key(0), episodes)
    paths = jax.device_get(
        jax.vmap(lambda key: jaxdp.sample_trajectory(mdp, policy, key, 40))(keys)
    )
    sampled = np.zeros_like(counts)
    np.add.at(sampled, (paths.state, paths.action), paths.live * 0.8 ** np.arange(40) / episodes)
    np.testing.assert_allclose(sampled, counts, atol=0.025)
    assert (paths.reward[~paths.live] == 0).all()


def test_occupancy_is_infinite_where_a_policy_pays_forever():
    mdp = harness.build(small([(0, {1: 1})], [(-1, {1: 1})], [(-1, {2: 1})], []))
    assert jaxdp.occupancy(mdp, [0, 0, 0, 0], 1.0)[:, 0].tolist() == [1, np.inf, 0, 0]


def test_regret_is_the_optimal_value_less_the_policys():
    problem, policy = arrays("sparse"), some_policy("sparse")
    expected = reference.policy_iteration(*problem, 0.9)[0] - reference.evaluate_policy(
        *problem, policy, 0.9
    )
    np.testing.assert_allclose(jaxdp.regret(build("sparse"), policy, 0.9), expected, atol=1e-9)


def test_q_values_are_minus_infinity_only_where_a_doomed_state_is_possible():
    mdp = harness.build(small([(-1, {1: 1, 2: 0}), (0, {1: 0.5, 2: 0.5})], [], [(-1, {2: 1})]))
    assert jaxdp.q_values(mdp, [-1, 0, -np.inf, -np.inf], 1.0)[0].tolist() == [-1, -np.inf, -np.inf]


def test_a_learner_is_judged_on_available_actions_only():
    mdp = build("sparse")
    solution, problem = jaxdp.solve(mdp, 0.9), arrays("sparse")
    value, best = reference.policy_iteration(*problem, 0.9)
    q = np.where(MASK, reference.q_values(*problem, value, 0.9), 99)
    worse = next(a for a in np.flatnonzero(MASK[3]) if a != best[3])
    q[3, worse] += 50
    found = jaxdp.compare(mdp, solution, 0.9, q=q)
    best[3] = worse
    assert found.q_error == pytest.approx(50)
    assert np.flatnonzero(found.mistakes).tolist() == [3]
    np.testing.assert_allclose(
        found.regret, value - reference.evaluate_policy(*problem, best, 0.9), atol=1e-9
    )
