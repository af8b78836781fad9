"""Value iteration that jumps to where its changes are heading."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.control import select
from jaxdp.core.pytrees import model
from jaxdp.core.reductions import peaks
from jaxdp.fast.adaptive import Sweeper, measure_spread
from jaxdp.textbook.algorithms import Iterate, Pace, Step
from jaxdp.textbook.bellman import Bellman


@model
class Extrapolation(Sweeper):
    """Turns of backups, each followed by a jump that is kept only if it helps (Aitken, 1926).

    After a few backups, each change is often the one before it times some rate, such as gamma times
    the persistence of the slowest shock. All later changes then add up to `rate / (1 - rate)` times
    the last. Adding that at once leaves only the parts of the error that fade faster.
    """

    def step(self, bellman: Bellman, old: Iterate, pace: Pace) -> Step:
        def back_up(_: Array, recent: tuple[Array, ...]) -> tuple[Array, ...]:
            return *recent[1:], bellman.backup(recent[-1])

        def uneven(change: Array) -> Array:
            """With no end, the bound extrapolates what all states share."""
            return change - jnp.where(bellman.mdp.has_end, 0, change.mean())

        before, previous, value = lax.fori_loop(0, pace.sweeps, back_up, (old.value,) * 3)
        moved, gamma = value - previous, bellman.discount.gamma
        # The change has shrunk by `1 - rate` of the one before. This fits that by least squares.
        shrunk = uneven(previous - before - moved)
        jump = value + uneven(moved) * ((moved * shrunk).sum() / (shrunk * shrunk).sum())
        landed = bellman.backup(jump)
        sizes = peaks(-moved, moved, jump - landed, landed - jump)
        helps = measure_spread(bellman, *sizes[2:]) < gamma * measure_spread(bellman, *sizes[:2])
        # Near gamma 1, a value that has jumped too high may never come down.
        helps &= ~bellman.discount.is_near_one
        value, moved = select(helps, (landed, landed - jump), (value, moved))
        return self.end_turn(bellman, pace, value, moved)
