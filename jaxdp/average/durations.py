"""Actions that take time, of which some may take none.

The gain is then a ratio: the mean reward of a step over its mean duration. For any vector u, adding
`E[u(s')] - u(s)` to each duration changes no such mean, since those terms cancel along a path. So a
step that takes no time can borrow some from the steps before it, which leaves a model in which
every step takes time.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.average.classes import closed_classes
from jaxdp.average.equation import evaluate_chain, slopes, undiscounted
from jaxdp.core.control import when
from jaxdp.core.pytrees import model
from jaxdp.core.reductions import norm, peak, pick, roundoff, top, total
from jaxdp.episodes import graph
from jaxdp.models.scaled import Paced, Scaled
from jaxdp.textbook.algorithms import Iterate, PolicyIteration
from jaxdp.textbook.chain import follow
from jaxdp.textbook.loop import iterate
from jaxdp.textbook.model import MDP


class Timed(NamedTuple):
    """A model with the mean time that each action takes."""

    mdp: MDP
    durations: Array
    """`[A, S]`."""

    def follow(self, policy: Array) -> "Timed":
        """The chain of a policy, given as actions `[S]` or probabilities `[A, S]`."""
        is_pure = policy.ndim == 1
        durations = pick(self.durations, policy) if is_pure else total(policy * self.durations)
        return Timed(follow(self.mdp, policy), durations[None])


class Clock(NamedTuple):
    """Positive durations `[A, S]` that give the same gains as those of a `Timed` model."""

    durations: Array
    error: Array
    """The largest share by which they may be off."""

    def pace(self, mdp: MDP) -> Paced:
        """The model in which every step takes the same time."""
        return Paced(mdp, self.durations, self.durations.min(), self.error)


def lend_time(timed: Timed, active: Array) -> tuple[Clock, Array]:
    """A clock, and `[S]`, the states from which a policy can go on forever in no time.

    If there are any such states, the gain is not defined and the clock means nothing.
    """
    mdp, durations = timed
    is_instant = mdp.available & (durations == 0)

    def lend() -> tuple[Clock, Array]:
        is_timeless = top(graph.closed(mdp, is_instant & (mdp.ending == 0), active))
        counts = _count_instants(mdp, is_instant, active & ~is_timeless.any())
        # The count falls by at least 1 in each step that takes no time, so u is `-loan * counts`.
        # The loan is the largest that leaves every step at least as much as that.
        rise, size = (jnp.where(mdp.available, x, 0) for x in slopes(mdp, counts))
        loan = jnp.where(is_instant, jnp.inf, durations / (1 + jnp.maximum(rise, 0))).min()
        loan = jnp.where(loan < jnp.inf, loan, 1)
        shifted = durations - loan * rise
        lent = jnp.maximum(shifted, loan / 2)
        rounding = mdp.relative_error * (durations + loan * size) + 2 * roundoff(lent) * lent
        error = peak((lent - shifted + rounding) / lent)
        return Clock(lent, error / jnp.maximum(1 - error, 0)), is_timeless

    unchanged = Clock(durations, jnp.zeros((), mdp.dtype)), jnp.zeros(mdp.num_states, bool)
    return when(active & is_instant.any(), lend, unchanged)


@model
class _WhileInstant(Scaled):
    """Pays 1 for each step that takes no time, and ends with the first step that takes some."""

    rewards: Array

    @property
    def chances(self) -> tuple[Array, Array]:
        moving = (self.rewards > 0).astype(self.dtype)
        return moving, 1 - moving


def _count_instants(mdp: MDP, is_instant: Array, active: Array) -> Array:
    """`[S]`, the most steps that any policy can expect to take before time passes."""
    rewards = jnp.where(mdp.available, is_instant.astype(mdp.dtype), -jnp.inf)
    bellman = undiscounted(_WhileInstant(mdp, rewards), active)
    return iterate(PolicyIteration(), bellman, Iterate(None)).value


def find_bias(timed: Timed, policy: Array, gains: Array, active: Array) -> Array:
    """A policy's bias under the true durations, which lending changes. NaN if a solve fails."""
    chain, (durations,) = timed.follow(policy)
    surplus = chain.rewards[0] - gains * durations
    value, _ = evaluate_chain(chain, closed_classes(chain, active), surplus, active, durations)
    return jnp.where(norm(value.steps) < jnp.inf, value.bias, jnp.nan)
