"""The optimality equations of the average reward (Howard, 1960; Puterman, 1994, chapter 9).

    g(s) = max_a E[g(s')]
    g(s) + h(s) = max_a r(s, a) + E[h(s')], over the actions that attain the first maximum.

The second is the Bellman equation at gamma 1 with the rewards `r - g`. A value is `[g, h]`.
"""

import jax.numpy as jnp
from jax import Array

from jaxdp import linear
from jaxdp.average.classes import closed_classes, faint_discount
from jaxdp.average.evaluation import long_run
from jaxdp.bellman.equation import TIE_ROUNDINGS, Bellman, Improvement
from jaxdp.bellman.rules import Maximum
from jaxdp.core.discount import Discount
from jaxdp.core.reductions import first, first_best, pick, roundoff, top
from jaxdp.models.base import MDP, model
from jaxdp.models.chain import follow
from jaxdp.models.rewarded import rewarded


def undiscounted(mdp: MDP, active: Array) -> Bellman:
    """The plain equation at gamma 1, whose advantages are `r + E[h(s')] - h(s)`."""
    return Bellman(mdp, Discount.none(mdp.dtype), Maximum(), active)


def faintly_discounted(mdp: MDP, active: Array) -> Bellman:
    """The plain equation under `faint_discount`, in which every policy has a finite value."""
    return Bellman(mdp, faint_discount(mdp.dtype), Maximum(), active)


def paying(mdp: MDP, rewards: Array) -> MDP:
    """The same transitions with other rewards, which count as exact."""
    return rewarded(mdp, rewards, jnp.zeros((), mdp.dtype), jnp.bool_(True))


def slopes(mdp: MDP, gains: Array) -> tuple[Array, Array]:
    """`E[g(s')] - g(s)`, and the mean size of that step, both `[A, S]`. An end has a gain of 0."""
    lost = mdp.ending * gains[None]
    slope = jnp.where(mdp.available, mdp.drift(gains) - lost, -jnp.inf)
    return slope, mdp.drift(gains, jnp.abs) + abs(lost)


def slope_noise(mdp: MDP, gains: Array, size: Array) -> Array:
    """`[A, S]`, how far the rounding of the gains themselves can move their `slopes`."""
    moving = mdp.drift(gains, lambda step: (step != 0).astype(step.dtype)) + mdp.ending
    own = TIE_ROUNDINGS * roundoff(gains) * (moving * abs(gains)[None] + size)
    return own + mdp.relative_error * size


@model
class AverageBellman(Bellman):
    """Policy iteration on this equation is Howard's, for any number of closed classes."""

    @classmethod
    def of(cls, mdp: MDP, active: Array) -> "AverageBellman":
        """The equation of a model."""
        return cls(mdp, Discount.none(mdp.dtype), Maximum(), active)

    def evaluate(self, policy: Array, guess: Array, enough: Array | float) -> tuple[Array, Array]:
        def solve(system: linear.System) -> tuple[Array, Array]:
            solved = linear.solve(system, active=self.active)
            return solved.x, solved.sweeps

        chain = follow(self.mdp, policy)
        run = long_run(chain, closed_classes(chain, self.active), chain.rewards[0], solve)
        return jnp.where(self.mdp.terminal[None], 0, jnp.stack([run.gains, run.bias])), run.sweeps

    def improve(self, policy: Array, value: Array, least_gain: Array | float) -> Improvement:
        """Move towards higher gains where that is possible, and elsewhere improve the bias."""
        rise, level = self._against(policy, value[0])
        better, change = self._of_bias(level, value[0]).improve(policy, value[1], least_gain)
        return Improvement(jnp.where(top(rise) > 0, first_best(rise), better), change)

    def level(self, policy: Array, gains: Array) -> Array:
        """`[A, S]`, the actions that lead to gains no lower than the policy's."""
        return self._against(policy, gains)[1]

    def first_tied(self, policy: Array, value: Array, most: Array) -> Array:
        """The first action that ties with the policy's in both equations, within `most`."""
        bellman = self._of_bias(self.level(policy, value[0]), value[0])
        advantages = bellman.advantages(value[1])
        margin = TIE_ROUNDINGS * roundoff(value) * abs(value).sum(0)
        margin = jnp.minimum(margin + pick(bellman.rounding(value[1]), policy), most)
        # A loss of gain that rounding hides in one step could add up over many.
        slope, _ = slopes(self.mdp, value[0])
        tied = advantages >= (pick(advantages, policy) - margin)[None]
        tied &= slope >= jnp.minimum(pick(slope, policy), 0)[None]
        return jnp.where(top(tied), first(tied), policy)

    def _against(self, policy: Array, gains: Array) -> tuple[Array, Array]:
        """How much higher each action's next gain surely is than the policy's, and `level`."""
        slope, size = slopes(self.mdp, gains)
        kept = pick(slope, policy)  # It would be 0 if the gains were exact.
        noise = slope_noise(self.mdp, gains, size) + 2 * abs(kept)[None]
        return slope - noise, ~(slope + noise < 0)

    def _of_bias(self, level: Array, gains: Array) -> Bellman:
        rewards = jnp.where(level, self.mdp.rewards - gains[None], -jnp.inf)
        return undiscounted(paying(self.mdp, rewards), self.active)
