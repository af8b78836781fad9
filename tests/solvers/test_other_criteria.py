"""The finite horizon and the average reward."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import ConvergenceWarning, Status, reference
from tests.contracts import harness
from tests.contracts.harness import END, small
from tests.examples import KINDS, Knobs, arrays, build


def test_putermans_inventory():
    plan = jaxdp.backward_induction(jaxdp.envs.inventory(), 3)
    np.testing.assert_allclose(plan.value[0], np.array([67, 129, 194, 227]) / 16, atol=1e-12)
    assert plan.policy[0].tolist() == [3, 0, 0, 0]
    assert (plan.value.shape, plan.policy.shape) == ((4, 4), (3, 4))


@pytest.mark.parametrize(
    ("kind", "temperature"), [*((kind, None) for kind in KINDS), ("sparse", 0.5)]
)
def test_backward_induction_and_its_gradient_match_the_reference(kind, temperature):
    def planned(mix):
        plan = jaxdp.backward_induction(build(kind, Knobs(mix)), 5, temperature=temperature)
        return plan.value[0, 0], plan

    def expected(mix):
        return reference.backward_induction(*arrays(kind, Knobs(mix)), 5, temperature=temperature)

    gradient, plan = jax.jit(jax.grad(planned, has_aux=True))(0.2)
    assert plan.converged
    np.testing.assert_allclose(plan.value, expected(0.2), atol=1e-12)
    assert gradient == pytest.approx((expected(0.20001) - expected(0.19999))[0, 0] / 2e-5, rel=1e-5)


def test_final_values_are_discounted_and_float32_rounding_is_bounded():
    mdp = jaxdp.dense_mdp(np.ones((1, 1, 1), np.float32), np.float32([0.1]))
    plan = jaxdp.backward_induction(mdp, 2000, final_value=[5.0])
    assert plan.converged
    assert (
        0 < abs(float(plan.value[0, 0]) - (5 + 2000 * float(np.float32(0.1)))) <= plan.error_bound
    )
    assert jaxdp.backward_induction(mdp, 0, 0.5, final_value=[5.0]).value.tolist() == [[5.0]]


def test_published_gains():
    assert jaxdp.average_reward(jaxdp.envs.forest()).gain == pytest.approx(3.24, abs=1e-9)
    assert jaxdp.average_reward(jaxdp.envs.access_control()).gain == pytest.approx(
        2.747642, abs=5e-7
    )


def test_the_gain_has_a_gradient():
    # The oldest forest is there (1 - fire)^2 of the time, and pays 4.
    found = jax.jit(jax.grad(lambda fire: jaxdp.average_reward(jaxdp.envs.forest(fire=fire)).gain))(
        0.1
    )
    assert found == pytest.approx(-8 * 0.9)


def test_a_periodic_chain_has_its_gain_and_its_bias():
    solution = jaxdp.average_reward(
        harness.build(small([(3, {1: 1})], [(0, {2: 1})], [(0, {0: 1})]))
    )
    assert solution.converged
    assert abs(solution.gain - 1) <= solution.error_bound <= 1e-6
    np.testing.assert_allclose(solution.value, [1, -1, 0, 0], atol=1e-9)


@pytest.mark.parametrize(
    ("states", "gain"),
    [
        (([(1, {0: 1})], [(2, {2: 1})], [(0, {1: 1})]), 1),
        (([(-1, {0: 0.5, END: 0.5})], []), 0),
        (([(2, {0: 1}), (9, {END: 1})], [(0, {0: 1})]), 2),
    ],
)
def test_classes_with_equal_gains_converge(states, gain):
    assert jaxdp.average_reward(harness.build(small(*states))).gain == pytest.approx(gain, abs=1e-6)


@pytest.mark.parametrize(
    "states",
    [
        ([(1, {0: 1})], [(1.001, {1: 1})]),
        ([(1, {0: 1}), (0, {1: 1})], []),
        ([(-1, {0: 1})], [(-5, {END: 1})]),
    ],
)
def test_unequal_gains_are_never_reported_as_one(states):
    with pytest.warns(ConvergenceWarning, match="depends on the first state"):
        solution = jaxdp.average_reward(harness.build(small(*states)))
    assert solution.status == Status.UNEQUAL_GAINS
    assert np.isnan(solution.gain)


def test_a_huge_one_off_penalty_does_not_excuse_a_loose_gain():
    mdp = jaxdp.dense_mdp(np.float32(np.eye(3)[[0, 1, 0], None]), [1.0, 2.0, -1e6])
    with pytest.warns(ConvergenceWarning):
        assert not jaxdp.average_reward(mdp).converged
