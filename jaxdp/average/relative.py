"""Relative value iteration (White, 1963), which soon finds the answer if the model mixes well.

No gain is above the highest entry of `T h - h`, and the greedy policy earns at least the lowest
(Odoni, 1969). That needs only a monotone T that carries a constant through.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.average.bias import scramble
from jaxdp.average.equation import replace_rewards, undiscounted
from jaxdp.average.evaluation import Value
from jaxdp.average.search import Found, Task
from jaxdp.certificate import ties
from jaxdp.certificate.stall import JITTER, NEGLIGIBLE
from jaxdp.core.control import select_active
from jaxdp.core.pytrees import model
from jaxdp.core.reductions import anywhere, first, is_single, norm, peaks, pick, roundoff, top
from jaxdp.fast.equation import finite_guess
from jaxdp.textbook.algorithms import MOST_ITERATIONS, Algorithm, Iterate, Pace, Step
from jaxdp.textbook.bellman import TIE_ROUNDINGS, Bellman
from jaxdp.textbook.chain import follow
from jaxdp.textbook.loop import Run, iterate
from jaxdp.unstable.compiling import compiled

_TURN, _SHRINK = 8, 3 / 4
"""Sweeps between two tests, and what they must leave of the span. At this pace a thousand sweeps
reach rounding, which is about what policy iteration costs."""
_DISTURBANCE = 2**12
"""The roundings by which the start is disturbed. A few hundred would be lost among the others."""


class _Spread(NamedTuple):
    """What the last turn measured."""

    gain: Array
    span: Array
    """The middle of the entries of `T h - h`, and the distance from the lowest to the highest."""
    size: Array
    """The largest |value| within the turn. The span cannot get below its rounding."""


@model
class _RelativeValueIteration(Algorithm):
    """Sweeps for as long as the span falls quickly, and keeps the values near 0."""

    enough: Array | float
    """A span that ends the run before it has fallen to rounding."""

    def start(self, bellman: Bellman, given: Iterate) -> Iterate:
        zero = jnp.zeros_like(given.value[0])
        return Iterate(given.value, memory=_Spread(zero, zero + jnp.inf, zero))

    def step(self, bellman: Bellman, old: Iterate, pace: Pace) -> Step:
        # Each sweep adds the gain, so this start keeps the values and their rounding smallest.
        value = bellman.backup(old.value - _TURN / 2 * old.memory.gain, jnp.int32(_TURN - 1))
        change = bellman.backup(value) - value
        fall, rise, depth, height = peaks(-change, change, -value, value)
        new = _Spread((rise - fall) / 2, rise + fall, jnp.maximum(depth, height))
        is_quick = new.span < _SHRINK * old.memory.span
        floor = jnp.maximum(JITTER * roundoff(value) * new.size, self.enough)
        is_last = ~is_quick | (new.span <= floor)
        # Half a step keeps a periodic chain from swinging.
        bias = value + change / 2 - (height - depth) / 2
        memory = select_active(bellman.active, new, old.memory)
        return Step(Iterate(bias, memory=memory), change, _TURN, is_last=is_last)


def _flatten(bellman: Bellman, bias: Array, enough: Array | float) -> tuple[Run, Array]:
    """Run relative value iteration, and say whether the span fell to rounding or to `enough`."""
    run = iterate(_RelativeValueIteration(enough), bellman, Iterate(bias), limit=MOST_ITERATIONS)
    # The worst case of the rounding in long float32 rows would pass a slow part off as noise.
    most = TIE_ROUNDINGS * roundoff(np.zeros((), np.float32))
    noise = jnp.minimum(JITTER * bellman.mdp.relative_error, most)
    return run, run.memory.span <= jnp.maximum(noise * run.memory.size, enough)


def take_greedy(task: Task, found: Found, value: Value, blur: Array | float = 0.0) -> Found:
    """The greedy policy of a value, with Odoni's bounds. The bias may be off by `blur`."""
    plain, zero = undiscounted(task.mdp, task.active), jnp.zeros_like(task.mdp.start)
    advantages, rounding = plain.advantages(value.bias), plain.rounding(value.bias)
    most = NEGLIGIBLE * task.allowed(abs(value.gains) if is_single(zero) else zero, value.gains)
    policy = first(ties.tied(advantages, rounding, ties.own_margin(value.bias) + blur, most))
    # The end of an episode is one more state, with a gain of 0.
    sides = -pick(advantages - rounding, policy), top(advantages + rounding)
    fall, rise = (jnp.where(task.mdp.has_end, jnp.maximum(x, 0), x) for x in peaks(*sides))
    return found._replace(policy=policy, value=value, low=zero - fall, high=zero + rise).judge(task)


@compiled
def search(task: Task, init: Array | None, *, needs_bias: bool) -> Found:
    """The answer, if it `holds`. Otherwise the sweeps were slow, and it is of no use."""
    mdp, zero = task.mdp, jnp.zeros_like(task.mdp.start)
    bellman = undiscounted(mdp, task.active & ~anywhere(mdp.ending > 0))
    # If a chain has parts that are almost never left, sweeps cannot tell how their biases differ.
    # A disturbed start leaves those parts at different levels, which the second run then notices.
    share = min(_DISTURBANCE * roundoff(zero) * len(zero) ** 0.5, 1)
    guess = zero if init is None else finite_guess(init, mdp)
    guess += share * norm(top(mdp.rewards)) * scramble(zero)
    # Going on from a `tol` to rounding tells ties from near ties, if the model is small enough.
    enough = 0.0 if task.tol is None or ties.can_settle(bellman) else task.tol
    run, is_flat = _flatten(bellman, guess, enough)
    found = Found.unproven(zero.astype(jnp.int32), run.iterations, run.sweeps, zero)
    value = Value(zero + run.memory.gain, run.value, zero)
    found = take_greedy(task, found, value, ties.own_margin(run.memory.size))
    if not needs_bias:
        return found

    # The bias has a long-run mean of 0. That mean is the gain of a chain that pays the bias.
    chain = replace_rewards(follow(bellman.linearise(run.value).mdp, found.policy), run.value[None])
    mean, is_level = _flatten(undiscounted(chain, is_flat & found.holds), zero, enough)
    value = value._replace(bias=run.value - mean.memory.gain)
    return found._replace(value=value, sweeps=run.sweeps + mean.sweeps, holds=is_level)
