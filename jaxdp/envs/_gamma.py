"""The tail of the Gamma distribution, by NumPy for concrete input, which has nothing to compile."""

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.core.checks import Input, is_traced

_EPSILON = np.finfo(np.float64).eps


def gamma_tail(shape: Input, x: Input) -> Input:
    """The chance that a Gamma(shape, 1) draw exceeds each positive `x`."""
    if is_traced(shape, x):
        return lax.igammac(jnp.full_like(x, shape), x)
    a, points = float(shape), x.astype(np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):  # `x` may have reached 0 or infinity.
        scale = np.exp(a * np.log(points) - points - math.lgamma(a))
    # Each expansion converges quickly on its own side of the mean.
    is_left = points < a + 1
    left, right = is_left & (scale > 0), ~is_left & (scale > 0)
    tail = is_left.astype(np.float64)
    tail[left] -= scale[left] * _series(a, points[left])
    tail[right] = scale[right] / _continued_fraction(a, points[right])
    return tail.astype(x.dtype)


def _series(a: float, x: np.ndarray) -> np.ndarray:
    """The sum over n of `x^n / (a (a + 1) ... (a + n))`."""
    total = term = np.full_like(x, 1 / a)
    while (term > _EPSILON * total).any():
        a += 1
        term = term * x / a
        total = total + term
    return total


def _continued_fraction(a: float, x: np.ndarray) -> np.ndarray:
    """`b0 + a1 / (b1 + a2 / ...)`, with `an = n (a - n)` and `bn = x + 2n + 1 - a`, by Lentz."""
    value = upper = x + 1 - a
    lower, is_open = np.zeros_like(x), np.ones(x.shape, bool)
    for n in itertools.count(1):
        if not is_open.any():
            break
        numerator, denominator = n * (a - n), x + 2 * n + 1 - a
        upper, lower = denominator + numerator / upper, 1 / (denominator + numerator * lower)
        value = np.where(is_open, value * upper * lower, value)
        is_open &= abs(upper * lower - 1) > _EPSILON
    return value
