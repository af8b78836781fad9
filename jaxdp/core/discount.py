"""The discount factor."""

from typing import Any, NamedTuple

import numpy as np

from jaxdp.core.checks import Checks, Input, is_traced


def widened(given: Input, dtype: Any) -> Input:
    """Discounts in float64 wherever that is possible, so that `1 - given` keeps its digits."""
    is_wide = not is_traced(given) or given.dtype == np.float64
    return given.astype(np.float64 if is_wide else dtype)


class Discount(NamedTuple):
    """Gamma, and `1 - gamma` taken before gamma was rounded to the model's precision.

    Values grow as `1 / (1 - gamma)`, and float32 keeps only four digits of `1 - 0.999`.
    """

    gamma: Input
    complement: Input

    @classmethod
    def of(cls, checks: Checks, gamma: Input, dtype: Any) -> "Discount":
        """Check a caller's gamma."""
        given = widened(checks.fraction("gamma", gamma, None), dtype)
        return cls(given.astype(dtype), (1 - given).astype(dtype))

    @classmethod
    def none(cls, dtype: Any) -> "Discount":
        """Gamma 1."""
        return cls(np.ones((), dtype), np.zeros((), dtype))

    @property
    def is_near_one(self) -> Input:
        """Whether `1 / (1 - gamma)` backups could round away all the accuracy that is promised."""
        return self.complement < (9e-4 if self.gamma.dtype == np.float32 else 5e-8)

    def leak(self, ending: Input) -> Input:
        """The share of a value that one step loses, to discounting or to this chance of ending."""
        return self.complement + self.gamma * ending
