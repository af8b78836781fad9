"""How far a computed bias may be off.

Its error is itself a bias: that of a chain whose rewards are the residuals of the bias's equation.
So between two parts of a chain that are left once in n steps, rounding is magnified n times.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.average.classes import closed_classes
from jaxdp.average.equation import evaluate_chain, slopes
from jaxdp.average.evaluation import Value
from jaxdp.certificate.statewise import gross_rewards
from jaxdp.core.reductions import norm, roundoff
from jaxdp.textbook.model import MDP

_GOLDEN = 2654435769
"""The golden ratio's fractional part, in 32 bits."""


def scramble(like: Array) -> Array:
    """Fixed numbers from -1 to 1, which follow no pattern that a model's states could share."""
    place = jnp.arange(1, len(like) + 1, dtype=jnp.uint32)
    hashed = lax.optimization_barrier(place) * place * jnp.uint32(_GOLDEN)  # Not a huge constant.
    return hashed.astype(like.dtype) / 2.0**31 - 1


def _residual(chain: MDP, value: Value) -> tuple[Array, Array]:
    """`r - g + E[h(s')] - h(s)`, and about how much of it rounding may hide, both `[S]`."""
    surplus, (slope, size) = chain.rewards[0] - value.gains, slopes(chain, value.bias)
    terms = abs(surplus) + size[0] + jnp.where(surplus == 0, 0, abs(chain.rewards[0]))
    # A gain that is the same all around has the same rounding too, which adds nothing to a bias.
    terms += jnp.where(slopes(chain, value.gains)[1][0] > 0, abs(value.gains), 0)
    terms += gross_rewards(chain)[0] - abs(chain.rewards[0])
    return surplus + slope[0], 2 * roundoff(terms) * terms


def bound_error(chain: MDP, value: Value) -> Array:
    """The error if every residual added up, all the way to a head. This takes no solve."""
    residual, rounding = _residual(chain, value)
    # What a head's equation lacks is the error of the gain, summed over a round trip.
    residual /= jnp.where(value.steps == 0, 1 + chain.expect(value.steps)[0], 1)
    return 2 * norm(value.steps) * norm(abs(residual) + rounding)


def refine(chain: MDP, value: Value, active: Array) -> tuple[Value, Array, Array]:
    """The value with a corrected bias, an estimate of the error that is left, and the sweeps.

    The first pass corrects. The second tries roundings of arbitrary signs, which shows where the
    chain magnifies them. The third gives them the signs that add up there (Hager, 1984).
    """
    classes = closed_classes(chain, active)

    def one_pass(n: Array, state: tuple[Value, Value, Array]) -> tuple[Value, Value, Array]:
        value, error, sweeps = state
        residual, rounding = _residual(chain, value)
        signs = jnp.select([n == 1, n == 2], [scramble(residual), jnp.sign(error.bias)])
        error, more = evaluate_chain(chain, classes, residual + signs * rounding, active)
        bias = jnp.where((n == 0) & (norm(error.bias) < jnp.inf), error.bias, 0) + value.bias
        return value._replace(bias=bias), error, sweeps + more

    value, error, sweeps = lax.fori_loop(0, 3, one_pass, (value, value, jnp.int32(0)))
    return value, jnp.where(norm(error.steps) < jnp.inf, norm(error.bias), jnp.inf), sweeps
