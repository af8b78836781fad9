"""What is read off the trace of a linear function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxdp.unstable import linear_maps
from jaxdp.unstable.tracing import trace


def program(function):
    return trace(function, np.ones((7, 7)), np.ones((7, 100))).program


@pytest.mark.parametrize(
    ("function", "terms"),
    [
        (lambda _, v: jnp.pad(v.T[::-1], 1).reshape(-1)[np.array([3, 1])], 1),
        (lambda p, v: jax.nn.softmax(p) @ v, 7),
        (lambda p, v: (p @ v).sum(1) + v[:, 0], 7 + 100 + 1),
        (lambda p, v: lax.fori_loop(0, 3, lambda _, v: p @ v, v), 3 * 7),
        (lambda _, v: jnp.convolve(v[0], np.ones(5)), 5),
        (lambda _, v: jnp.cumsum(v, 0), 7),
        (lambda _, v: jax.ops.segment_sum(v, np.zeros(7, int), 1), 700),
    ],
)
def test_roundings_are_counted_along_the_longest_way(function, terms):
    assert linear_maps.is_linear(program(function))
    assert terms <= linear_maps.measure(program(function)).terms <= terms + 3


@pytest.mark.parametrize(
    "function",
    [
        lambda _, v: v * v,
        lambda _, v: v.max(0),
        lambda p, v: jnp.where(v > 0, v, 0),
        lambda _, v: abs(v),
    ],
)
def test_a_function_that_reads_its_argument_is_not_linear(function):
    assert not linear_maps.is_linear(program(function))


def test_the_axes_of_a_last_broadcast_are_found():
    copied = program(lambda _, v: jnp.broadcast_to(v[:, :1], (3, 7, 5)))
    assert linear_maps.find_distinct(copied) == (slice(1), slice(None), slice(1))
    assert linear_maps.find_distinct(program(lambda _, v: v)) == (slice(None),) * 2
