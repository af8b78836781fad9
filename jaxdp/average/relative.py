"""Relative value iteration (White, 1963), which soon finds the answer if the model mixes well.

No gain is above the highest entry of `T h - h`, and the greedy policy earns at least the lowest
(Odoni, 1969). That needs only a monotone T that carries a constant through.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.average.equation import paying, undiscounted
from jaxdp.average.search import Found, Task
from jaxdp.bellman.equation import TIE_ROUNDINGS, Bellman, finite_guess
from jaxdp.certificate import ties
from jaxdp.certificate.stop import JITTER, NEGLIGIBLE
from jaxdp.core.lanes import repeat
from jaxdp.core.reductions import anywhere, first, is_single, peaks, pick, roundoff, top
from jaxdp.models.chain import follow

_TURN, _SHRINK = 8, 3 / 4
"""Sweeps between two tests, and what they must leave of the span. At this pace a thousand sweeps
reach rounding, which is about what policy iteration costs."""
_MOST_NOISE = TIE_ROUNDINGS * roundoff(np.zeros((), np.float32))
"""A tie in float32. Its worst case on long rows would pass a slow part off as noise."""


class _Iterate(NamedTuple):
    bias: Array
    gain: Array
    span: Array
    """Of `T h - h`."""
    size: Array
    """Of the values within a turn, whose rounding the span cannot get below."""
    turns: Array
    goes_on: Array


def _flattened(bellman: Bellman, bias: Array) -> tuple[_Iterate, Array]:
    """Sweep for as long as the span falls quickly. Says whether it fell to rounding."""

    def turn(_: Array, old: _Iterate) -> _Iterate:
        # Each sweep adds the gain, so this start keeps the values and their rounding smallest.
        value = bellman.backup(old.bias - _TURN / 2 * old.gain, jnp.int32(_TURN - 1))
        change = bellman.backup(value) - value
        fall, rise, depth, height = peaks(-change, change, -value, value)
        span, size = rise + fall, jnp.maximum(depth, height)
        goes_on = (span < _SHRINK * old.span) & (span > JITTER * roundoff(value) * size)
        # Half a step keeps a periodic chain from swinging.
        bias = value + change / 2 - (height - depth) / 2
        return _Iterate(bias, (rise - fall) / 2, span, size, old.turns + 1, goes_on)

    zero = jnp.zeros_like(bias[0])
    start = _Iterate(bias, zero, zero + jnp.inf, zero, jnp.int32(0), bellman.active)
    end = repeat(lambda _, state: state.goes_on, turn, start)
    noise = jnp.minimum(JITTER * bellman.mdp.relative_error, _MOST_NOISE)
    return end, end.span <= noise * end.size


def greedy_for(task: Task, found: Found, value: Array, blur: Array | float = 0.0) -> Found:
    """The greedy policy of `value`, `[g, h]`, with Odoni's bounds. h may be off by `blur`."""
    plain, zero = undiscounted(task.mdp, task.active), jnp.zeros_like(task.mdp.start)
    advantages, rounding = plain.advantages(value[1]), plain.rounding(value[1])
    own = abs(value[0]) * is_single(zero)  # Float64 aims at the same error, however large the gain.
    most = NEGLIGIBLE * task.allowed(own, value[0])
    policy = first(ties.tied(advantages, rounding, ties.own_margin(value[1]) + blur, most))
    # The end of an episode is one more state, with a gain of 0.
    sides = -pick(advantages - rounding, policy), top(advantages + rounding)
    fall, rise = (jnp.where(task.mdp.has_end, jnp.maximum(x, 0), x) for x in peaks(*sides))
    found = found._replace(policy=policy, value=value, low=zero - fall, high=zero + rise)
    return found.judged(task, abs(found.gains) * is_single(zero))


@jax.jit
def search(task: Task, init: Array | None) -> Found:
    """The answer, if it `holds`. Otherwise the sweeps were slow, and it is of no use."""
    mdp, zero, no = task.mdp, jnp.zeros_like(task.mdp.start), jnp.bool_(False)
    bellman = undiscounted(mdp, task.active & ~anywhere(mdp.ending > 0))
    run, is_flat = _flattened(bellman, zero if init is None else finite_guess(init, mdp))
    value = jnp.stack([zero + run.gain, run.bias])
    found = Found(zero.astype(jnp.int32), value, zero, zero, run.turns, run.turns, no, no)
    found = greedy_for(task, found, value, ties.own_margin(run.size))

    # The bias has a long-run mean of 0. That mean is the gain of a chain that pays the bias.
    chain = paying(follow(bellman.at(run.bias).mdp, found.policy), run.bias[None])
    mean, is_level = _flattened(undiscounted(chain, is_flat & found.holds), zero)
    return found._replace(
        value=jnp.stack([value[0], run.bias - mean.gain]),
        sweeps=_TURN * (run.turns + mean.turns),
        holds=is_level,
    )
