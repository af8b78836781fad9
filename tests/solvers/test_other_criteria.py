"""The finite horizon."""

import jax
import numpy as np
import pytest

import jaxdp
from jaxdp import reference
from tests.examples import KINDS, Knobs, arrays, build


def test_putermans_inventory():
    plan = jaxdp.backward_induction(jaxdp.envs.inventory(), 3)
    np.testing.assert_allclose(plan.value[0], np.array([67, 129, 194, 227]) / 16, atol=1e-12)
    assert plan.policy[0].tolist() == [3, 0, 0, 0]
    assert (plan.value.shape, plan.policy.shape) == ((4, 4), (3, 4))


@pytest.mark.parametrize(
    ("kind", "temperature"), [*((kind, None) for kind in KINDS), ("sparse", 0.5)]
)
@pytest.mark.one_in(5)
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
