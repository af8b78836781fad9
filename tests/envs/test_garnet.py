"""A seed decides a random model."""

import chex
import jax
import numpy as np
import pytest

import jaxdp


def test_a_seed_gives_the_model_that_the_first_release_gave():
    transitions, rewards = jaxdp.to_dense(jaxdp.envs.garnet(3, 1, 2, seed=7))
    first_row = [0.5672390657234619, 0, 0.432760934276538]
    np.testing.assert_allclose(transitions[:, 0], [first_row, [1, 0, 0], [0, 1, 0]], rtol=1e-15)
    assert rewards[:, 0].tolist() == [0.08293764109978641, 0.6919046558787498, 0.32740337409895415]


@pytest.mark.one_in(2)
@pytest.mark.parametrize("x64", [True, False])
def test_a_traced_seed_gives_the_same_model(x64):
    def make(seed):
        return jaxdp.envs.garnet(37, 2, 3, seed=seed)

    with jax.enable_x64(x64):
        concrete, traced = make(2**32 - 1), jax.jit(make)(np.uint32(2**32 - 1))
        chex.assert_trees_all_equal_dtypes(concrete, traced)
        np.testing.assert_array_equal(concrete.successors, traced.successors)
        np.testing.assert_array_equal(concrete.rewards, traced.rewards)
        # XLA's logarithm is not NumPy's, and is good to some hundred roundings.
        tolerance = 1000 * np.finfo(concrete.dtype).eps
        np.testing.assert_allclose(concrete.probabilities, traced.probabilities, rtol=tolerance)
