"""An iterate has its own derivative or NaN, and a run that could not be stored is refused."""

import jax
import numpy as np
import pytest

import jaxdp

GAMMA = 0.99


def paying(reward):
    """One state pays `reward` forever. The other is terminal, so extrapolation is not exact."""
    transitions = np.eye(2)[:, None]
    return jaxdp.dense_mdp(transitions, reward * np.eye(2, 1), terminal=np.array([False, True]))


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize(
    "iterate",
    [
        lambda mdp: jaxdp.value_iteration(mdp, GAMMA, max_iterations=5).value[0],
        lambda mdp: jaxdp.value_iteration(mdp, GAMMA, history=5).history.value[4, 0],
        lambda mdp: jaxdp.value_iteration(mdp, GAMMA, history=5).history.residual[4],
        lambda mdp: jaxdp.modified_policy_iteration(mdp, GAMMA, max_iterations=1).value[0],
        lambda mdp: jaxdp.evaluate_policy(mdp, [0, 0], GAMMA, max_iterations=5).value[0],
    ],
    ids=["cut short", "history", "residual", "modified", "evaluation"],
)
def test_an_iterate_has_its_own_slope_or_nan(iterate, differentiate):
    # An iterate is proportional to the reward, so at reward 1 it equals its own slope.
    own = iterate(paying(1.0))
    slope = differentiate(lambda reward: iterate(paying(reward)))(1.0)
    assert 0 < own < 50
    assert np.isnan(slope) or slope == pytest.approx(own)


@pytest.mark.parametrize("transform", [jax.grad, lambda f: jax.jit(jax.grad(f)), jax.jacfwd])
def test_an_unused_history_spoils_no_gradient(transform):
    def value(reward):
        return jaxdp.value_iteration(paying(reward), GAMMA, history=5).value[0]

    assert transform(value)(1.0) == pytest.approx(100)


def test_a_lane_that_is_cut_short_spoils_no_other_lanes_gradient():
    def value(reward, limit):
        return jaxdp.value_iteration(paying(reward), GAMMA, max_iterations=limit).value[0]

    short, full = jax.vmap(jax.grad(value))(np.ones(2), np.array([5, 10**4]))
    assert np.isnan(short) or short == pytest.approx(4.90099501)
    assert full == pytest.approx(100)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda mdp: jaxdp.solve(mdp, GAMMA, history=10**9), "history"),
        (lambda mdp: jaxdp.value_iteration(mdp, GAMMA, history=10**9), "history"),
        (lambda mdp: jaxdp.evaluate_policy(mdp, [0] * 16, GAMMA, history=10**9), "history"),
        (lambda mdp: jaxdp.backward_induction(mdp, 10**9), "horizon"),
    ],
)
def test_a_billion_rows_are_refused_before_anything_is_compiled(call, cause, compilations):
    mdp = jaxdp.envs.gridworld(4, 4)
    compilations.clear()
    with pytest.raises(ValueError, match=f"{cause} of 1,000,000,000"):
        call(mdp)
    assert not compilations
