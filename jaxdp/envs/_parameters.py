"""The parameters of a problem. A bad traced one shows in the model's own checks."""

import jax
import numpy as np

from jaxdp.core.checks import Checks, Input, is_traced


def concrete(*parameters: Input) -> list[Input]:
    """The same, with concrete JAX arrays as NumPy's, whose arithmetic compiles nothing."""

    def on_host(x: Input) -> Input:
        if not isinstance(x, jax.Array) or is_traced(x):
            return x
        return x.item() if x.weak_type and x.ndim == 0 else np.asarray(x)

    return [on_host(x) for x in parameters]


def check_fractions(**parameters: Input) -> None:
    """Require each to be a number in [0, 1]."""
    for name, x in parameters.items():
        Checks().fraction(name, x, None)


def check_positive(**parameters: Input) -> None:
    """Require each to be a finite number above 0."""
    for name, x in parameters.items():
        Checks().positive(name, x, None)


def check_finite(**parameters: Input) -> None:
    """Require each to be a finite number."""
    for name, x in parameters.items():
        Checks().scalar(name, x, None, lambda y: abs(y) < np.inf, "finite")
