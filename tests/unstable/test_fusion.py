"""`once` keeps XLA from fusing an array into each of its readers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxdp.unstable.fusion import once


@pytest.mark.parametrize(("keep", "times"), [(once, 1), (jnp.asarray, 2)])
@pytest.mark.usefixtures("on_cpu")
def test_an_array_with_two_readers_is_computed_once(keep, times):
    def read_twice(x, places):
        y = keep(x - 3)
        return y[places], y.max()

    text = jax.jit(read_twice).lower(np.ones(20), np.arange(20)).compile().as_text()
    assert text.count(" add(") + text.count(" subtract(") - 1 == times  # One add wraps the index.


def test_it_changes_neither_values_nor_derivatives():
    slopes = jax.vmap(jax.grad(lambda x: once(x * x)))(np.arange(3.0))
    np.testing.assert_array_equal(slopes, [0, 2, 4])
