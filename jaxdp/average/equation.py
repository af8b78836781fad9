"""The optimality equations of the average reward (Howard, 1960; Puterman, 1994, chapter 9).

    g(s) = max_a E[g(s')]
    g(s) + h(s) = max_a r(s, a) + E[h(s')], over the actions that attain the first maximum.

The second is the Bellman equation at gamma 1 with the rewards `r - g`. The loop carries a
`Value` as one array.
"""

import jax.numpy as jnp
from jax import Array

from jaxdp.average.classes import Classes, closed_classes, faint_discount
from jaxdp.average.evaluation import Value, evaluate
from jaxdp.core.discount import Discount
from jaxdp.core.pytrees import model
from jaxdp.core.reductions import first, first_best, pick, roundoff, top
from jaxdp.fast.equation import FastBellman, solve_system
from jaxdp.models.rewarded import rewarded
from jaxdp.textbook.bellman import TIE_ROUNDINGS, Bellman, Improvement
from jaxdp.textbook.chain import Solved, System, follow
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import Maximum


def undiscounted(mdp: MDP, active: Array) -> Bellman:
    """The plain equation at gamma 1, whose advantages are `r + E[h(s')] - h(s)`."""
    return FastBellman(mdp, Discount.none(mdp.dtype), Maximum(), active)


def faintly_discounted(mdp: MDP, active: Array) -> Bellman:
    """The plain equation under `faint_discount`, in which every policy has a finite value."""
    return FastBellman(mdp, faint_discount(mdp.dtype), Maximum(), active)


def replace_rewards(mdp: MDP, rewards: Array) -> MDP:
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


def evaluate_chain(
    chain: MDP, classes: Classes, rewards: Array, active: Array, durations: Array | None = None
) -> tuple[Value, Array]:
    """A chain's value under these rewards, and the sweeps that it took."""

    def solve(system: System, steps: Array) -> Solved:
        return solve_system(system, steps=steps, active=active)

    value, sweeps = evaluate(chain, classes, rewards, solve, durations=durations)
    return Value(*(jnp.where(chain.terminal, 0, x) for x in value)), sweeps


@model
class AverageBellman(Bellman):
    """Policy iteration on this equation is Howard's, for any number of closed classes."""

    @classmethod
    def of(cls, mdp: MDP, active: Array) -> "AverageBellman":
        """The equation of a model."""
        return cls(mdp, Discount.none(mdp.dtype), Maximum(), active)

    def evaluate(self, policy: Array, guess: Array, enough: Array | float) -> tuple[Array, Array]:
        chain = follow(self.mdp, policy)
        classes = closed_classes(chain, self.active)
        value, sweeps = evaluate_chain(chain, classes, chain.rewards[0], self.active)
        return jnp.stack(value), sweeps

    def improve(self, policy: Array, value: Array, least_gain: Array | float) -> Improvement:
        """Move towards higher gains where that is possible, and elsewhere improve the bias."""
        gains, bias, _ = value
        rise, level = self._compare_gains(policy, gains)
        better, change = self._of_bias(level, gains).improve(policy, bias, least_gain)
        return Improvement(jnp.where(top(rise) > 0, first_best(rise), better), change)

    def level(self, policy: Array, gains: Array) -> Array:
        """`[A, S]`, the actions that lead to gains no lower than the policy's."""
        return self._compare_gains(policy, gains)[1]

    def first_tied(self, policy: Array, value: Value, most: Array) -> Array:
        """The first action that ties with the policy's in both equations.

        The rounding of a huge bias could pass a real loss off as a tie, so it counts up to `most`.
        """
        gains, bias, _ = value
        bellman = self._of_bias(self.level(policy, gains), gains)
        advantages = bellman.advantages(bias)
        margin = TIE_ROUNDINGS * roundoff(bias) * (abs(gains) + abs(bias))
        margin = jnp.minimum(margin, most) + pick(bellman.rounding(bias), policy)
        # A loss of gain that rounding hides in one step could add up over many.
        slope, _ = slopes(self.mdp, gains)
        tied = advantages >= (pick(advantages, policy) - margin)[None]
        tied &= slope >= jnp.minimum(pick(slope, policy), 0)[None]
        return jnp.where(top(tied), first(tied), policy)

    def _compare_gains(self, policy: Array, gains: Array) -> tuple[Array, Array]:
        """How much higher each action's next gain surely is than the policy's, and `level`."""
        slope, size = slopes(self.mdp, gains)
        kept = pick(slope, policy)  # It would be 0 if the gains were exact.
        noise = slope_noise(self.mdp, gains, size) + 2 * abs(kept)[None]
        return slope - noise, ~(slope + noise < 0)

    def _of_bias(self, level: Array, gains: Array) -> Bellman:
        rewards = jnp.where(level, self.mdp.rewards - gains[None], -jnp.inf)
        return undiscounted(replace_rewards(self.mdp, rewards), self.active)
