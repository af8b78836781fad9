"""The average reward of a robust model, where all states have the same best gain.

The bounds of `relative` hold whatever nature does.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.algorithms.base import Start
from jaxdp.algorithms.loop import Run, iterate
from jaxdp.algorithms.policy_iteration import PolicyIteration
from jaxdp.average.equation import AverageBellman, faintly_discounted, undiscounted
from jaxdp.average.relative import greedy_for
from jaxdp.average.search import Found, Task
from jaxdp.bellman.equation import finite_guess
from jaxdp.certificate.stop import NEGLIGIBLE, Never
from jaxdp.core.lanes import repeat, select
from jaxdp.core.reductions import peaks

_MOST_CORRECTIONS = 32
"""These mend only the choices that a faint discount tipped, and the bound holds anyway."""


@jax.jit
def search(task: Task, init: Array | None) -> Found:
    """Solve under a faint discount, and then evaluate the choices of both sides without one."""
    mdp, stop = task.mdp, Never()
    faint = faintly_discounted(mdp, task.active)
    plain, zero = undiscounted(mdp, task.active), jnp.zeros_like(mdp.start)
    guess = zero if init is None else finite_guess(init, mdp)
    begin = Run.first(faint, guess, stop)
    run, policy = iterate(
        PolicyIteration(), faint, stop, Start(guess, None), begin, task.max_iterations
    )

    def correct(
        n: Array, state: tuple[Found, Array, Array, Array]
    ) -> tuple[Found, Array, Array, Array]:
        best, policy, bias, _ = state
        gamma = jnp.where(n == 0, faint.discount.gamma, plain.discount.gamma)
        fixed = AverageBellman.of(mdp.at(bias, gamma), task.active & ~best.holds)
        value, sweeps = fixed.evaluate(policy, zero, 0.0)
        new = greedy_for(task, best, value)
        is_better = new.high[0] - new.low[0] < best.high[0] - best.low[0]
        best = select((n == 0) | is_better, new, best)
        return (
            best._replace(sweeps=best.sweeps + sweeps),
            new.policy,
            value[1],
            (value[1] != bias).any(),
        )

    def unfinished(n: Array, state: tuple[Found, Array, Array, Array]) -> Array:
        return ~state[0].holds & state[3] & (n < jnp.where(run.is_last, _MOST_CORRECTIONS, 1))

    counts = run.iterations, run.sweeps, ~run.is_last, jnp.bool_(False)
    unknown = Found(policy, jnp.stack([zero, zero]), zero - jnp.inf, zero + jnp.inf, *counts)
    return repeat(unfinished, correct, (unknown, policy, run.value, task.active))[0]


def are_unequal(found: Found) -> Array:
    """Whether a finished search is unproven because the gains that it found differ by state."""
    fall, rise = peaks(-found.value[0], found.value[0])
    return ~found.is_cut & (rise + fall >= NEGLIGIBLE * (found.high[0] - found.low[0]))
