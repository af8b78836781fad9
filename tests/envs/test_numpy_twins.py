"""What NumPy computes for concrete parameters is what JAX computes for traced ones."""

import chex
import jax
import numpy as np
import pytest
from scipy import special

import jaxdp
from jaxdp.envs._gamma import gamma_tail


@pytest.mark.parametrize(("x64", "num_states"), [(True, 70_001), (False, 37)])
def test_a_seed_gives_one_garnet_model(x64, num_states):
    def make(seed):
        return jaxdp.envs.garnet(num_states, 2, 3, seed=seed)

    with jax.enable_x64(x64):
        concrete, traced = make(2**32 - 1), jax.jit(make)(np.uint32(2**32 - 1))
        chex.assert_trees_all_equal_dtypes(concrete, traced)
        np.testing.assert_array_equal(concrete.successors, traced.successors)
        np.testing.assert_array_equal(concrete.rewards, traced.rewards)
        # XLA's logarithm is not NumPy's, and is good to some hundred roundings.
        tolerance = 1000 * np.finfo(concrete.dtype).eps
        np.testing.assert_allclose(concrete.probabilities, traced.probabilities, rtol=tolerance)


@pytest.mark.parametrize("shape", [0.01, 0.5, 1, 4.0, 37.3, 1000])
def test_the_gamma_tail(shape):
    x = np.r_[0, np.geomspace(1e-6, 1e4, 400), shape, shape + 1, np.inf]
    np.testing.assert_allclose(
        gamma_tail(shape, x), special.gammaincc(shape, x), rtol=1e-10, atol=1e-300
    )
