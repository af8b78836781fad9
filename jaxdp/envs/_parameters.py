"""Naming the parameter at fault. A bad traced one shows in the model's own checks."""

import numpy as np

from jaxdp.core.checks import Checks, Input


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
