"""The expected reward of a gamble whose gains and losses nearly cancel.

A fair gamble must come out as exactly 0, and an unfair one must not: at gamma 1 the sign decides
between `-inf` and `UNBOUNDED`. So the sum of the outcomes may add no rounding of its own.
"""

from collections.abc import Callable

from jax import lax

from jaxdp.core.checks import Input, is_traced, namespace
from jaxdp.core.reductions import roundoff

FAIR_ROUNDINGS = 4
"""An outcome is rounded in its probability and its reward as they were given, when its row is
scaled, and when the two are multiplied. A mean that is no larger than that can explain is 0."""
CANCELLING_ROUNDINGS = 16
"""The error of a mean, in roundings of the part that cancels. It covers the two roundings above
that are ours and the four that may be taken for 0, twice over, as that part may be half the sum."""
_FEW_TERMS = 4
"""A plain sum of so few terms that cancel adds one rounding, for which that leaves room."""


def mean_reward(mean: Input, mean_size: Input) -> tuple[Input, Input]:
    """Tidy an `E[r]` that was summed accurately, given `E[|r|]`, and bound its error."""
    xp, unit = namespace(mean, mean_size), roundoff(mean)
    frozen = lax.stop_gradient(mean) if is_traced(mean) else mean
    mean = xp.where(abs(mean) <= FAIR_ROUNDINGS * unit * mean_size, mean - frozen, mean)
    error = CANCELLING_ROUNDINGS * unit * xp.maximum(mean_size - abs(mean), 0)
    return mean, error.astype(mean.dtype)


def sum_rewards(
    terms: Input, total: Callable[[Input], Input], spread: Callable[[Input], Input], count: Input
) -> tuple[Input, Input]:
    """`mean_reward` from the terms `p r` of many outcomes, at most `count` in a row.

    `total` adds up each row, and `spread` gives each term its row's entry. Each term is split into
    a multiple of a small power of two and a remainder (Rump, Ogita and Oishi, 2008). The multiples
    add up exactly, and the remainders are too small for their rounding to matter.
    """
    xp, unit = namespace(terms), roundoff(terms)
    frozen = lax.stop_gradient(terms) if is_traced(terms) else terms
    size = total(abs(frozen))
    if isinstance(count, int) and count <= _FEW_TERMS:
        return mean_reward(total(terms), size)
    # Two last places of the size. Halving it first keeps the next float finite.
    limits = xp.finfo(terms.dtype)
    grain = spread(xp.maximum(4 * xp.spacing(xp.minimum(size, limits.max) / 2), limits.tiny))
    coarse = xp.round(frozen / grain) * grain
    mean, error = mean_reward(total(coarse) + total(terms - coarse), size)
    error = xp.where(abs(total(frozen)) == size, 0, error)  # The terms have one sign.
    # Each of n remainders is up to two roundings of the size, and their sum rounds n times.
    return mean, error * xp.asarray(1 + unit * count * count / 2, error.dtype)
