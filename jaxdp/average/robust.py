"""The average reward of a robust model, where all states have the same best gain.

The bounds of `relative` hold whatever nature does.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.average import bounds
from jaxdp.average.equation import AverageBellman, faintly_discounted, undiscounted
from jaxdp.average.evaluation import Value
from jaxdp.average.relative import take_greedy
from jaxdp.average.search import MOST_CORRECTIONS, Found, Task, bound_bias
from jaxdp.certificate.stall import NEGLIGIBLE
from jaxdp.certificate.statewise import gross_rewards
from jaxdp.core.control import repeat, select
from jaxdp.core.reductions import peaks, top
from jaxdp.fast.equation import finite_guess
from jaxdp.textbook.algorithms import Iterate, PolicyIteration
from jaxdp.textbook.loop import iterate
from jaxdp.unstable.compiling import compiled


class _Choices(NamedTuple):
    best: Found
    policy: Array
    bias: Array
    """What the two sides do next: nature's choices follow from the bias."""
    has_moved: Array


@compiled
def search(task: Task, init: Array | None) -> Found:
    """Solve under a faint discount, and then evaluate the choices of both sides without one."""
    mdp, zero = task.mdp, jnp.zeros_like(task.mdp.start)
    faint = faintly_discounted(mdp, task.active)
    guess = zero if init is None else finite_guess(init, mdp)
    run = iterate(PolicyIteration(), faint, Iterate(guess), limit=task.max_iterations)
    policy = run.policy

    def correct(n: Array, old: _Choices) -> _Choices:
        gamma, best = jnp.where(n == 0, faint.discount.gamma, 1), old.best
        fixed = AverageBellman.of(
            mdp.next_state_rule.linearise(mdp, old.bias, gamma), task.active & ~best.holds
        )
        value, sweeps = fixed.evaluate(old.policy, zero, 0.0)
        new = take_greedy(task, best, Value(*value))
        is_better = new.high[0] - new.low[0] < best.high[0] - best.low[0]
        best = select((n == 0) | is_better, new, best)._replace(sweeps=best.sweeps + sweeps)
        return _Choices(best, new.policy, new.value.bias, (new.value.bias != old.bias).any())

    def unfinished(n: Array, state: _Choices) -> Array:
        most = jnp.where(run.is_last, MOST_CORRECTIONS, 1)
        return ~state.best.holds & state.has_moved & (n < most)

    found = Found.unproven(policy, run.iterations, run.sweeps, zero)._replace(is_cut=~run.is_last)
    start = _Choices(found, policy, run.value, task.active)
    found = repeat(unfinished, correct, start).best
    # If every state has a tied action with rewards of some size, so has a policy that ties.
    rates = bounds.rates(mdp, found.value.bias)
    fixed = undiscounted(mdp, task.active).linearise(found.value.bias).mdp
    sizes = jnp.where(rates >= found.low[None], gross_rewards(fixed), 0)
    own = jnp.maximum(abs(found.gains), top(sizes).min())
    return bound_bias(task, found).judge(task, own)


def are_unequal(found: Found) -> Array:
    """Whether a finished search is unproven because the gains that it found differ by state."""
    fall, rise = peaks(-found.value.gains, found.value.gains)
    return ~found.is_cut & (rise + fall >= NEGLIGIBLE * (found.high[0] - found.low[0]))
