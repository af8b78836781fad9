"""The expected reward of a row of transitions."""

from jax import lax

from jaxdp.core.checks import Input, is_traced, namespace
from jaxdp.core.reductions import roundoff


def mean_reward(mean: Input, mean_size: Input, length: Input) -> tuple[Input, Input]:
    """Tidy `E[r]`, given `E[|r|]`, and bound the rounding that cancellation leaves in each.

    A fair gamble must come out as exactly 0: at gamma 1 the sign of a rounding error would decide
    between `-inf` and `UNBOUNDED`.
    """
    xp = namespace(mean, mean_size)
    noise = (2 * length + 2) * roundoff(mean)
    is_fair = abs(mean) <= noise * mean_size
    frozen = lax.stop_gradient(mean) if is_traced(mean) else mean
    mean = xp.where(is_fair, mean - frozen, mean)
    error = 2 * noise * xp.maximum(mean_size - abs(mean), 0)
    return mean, error.astype(mean.dtype)
