"""What can be kept up forever: reward 0, a gain, or rewards that cancel."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.core.discount import Discount
from jaxdp.core.reductions import anywhere, first_best, roundoff, stacked, top
from jaxdp.episodes import graph
from jaxdp.episodes.equation import EpisodicBellman
from jaxdp.textbook.algorithms import Iterate, PolicyIteration
from jaxdp.textbook.loop import iterate
from jaxdp.textbook.model import MDP

_CAUTION = -0.2
"""A gain must exceed the noise by the roundoff to this power: 1,500 times, or 28 in float32."""


class Cycles(NamedTuple):
    """The cycles of a model."""

    free: Array
    """`[A, S]`, the actions by which reward 0 can be kept forever."""
    forever: Array
    """`[A, S]`, the actions that can be taken forever."""
    gaining: Array
    """`[S]`, states from which `action` gains without limit."""
    action: Array
    cancelling: Array
    """Whether a cycle breaks even on rewards that are not all 0."""


def endless_actions(mdp: MDP, active: Array) -> tuple[Cycles, Array]:
    """The cycles if none gains or cancels, and whether one might."""
    endless = mdp.available & (mdp.ending == 0)
    both = stacked(endless & (mdp.rewards == 0), endless)
    free, forever = jax.vmap(lambda actions: graph.closed(mdp, actions, active))(both) & active
    nowhere = jnp.zeros(mdp.num_states, bool)
    cycles = Cycles(free, forever, nowhere, nowhere.astype(jnp.int32), jnp.bool_(False))
    return cycles, anywhere(forever & (mdp.rewards > 0))


def classify(mdp: MDP, cycles: Cycles, active: Array) -> Cycles:
    """Tell which cycles gain without limit, and whether one breaks even.

    Allow "stop" everywhere, and find the best policy that ends. If a policy that never ends would
    improve on it, that policy gains on average. Elsewhere every advantage is at most 0, so a cycle
    can break even only if all its advantages are exactly 0.
    """
    zero, stop = jnp.zeros_like(mdp.start), jnp.full(mdp.num_states, mdp.num_actions, jnp.int32)
    rewards = jnp.concatenate([jnp.where(cycles.forever, mdp.rewards, -jnp.inf), zero[None]])
    bellman = EpisodicBellman.paying(mdp, rewards, Discount.none(mdp.dtype), active)
    run = iterate(PolicyIteration(), bellman, Iterate(zero, stop))
    policy = run.policy

    advantages, rounding = bellman.advantages(run.value), bellman.rounding(run.value)
    kept = bellman.rule.earned(advantages, policy, mdp.terminal)
    noise = bellman.uncertainty(policy, run.value, kept) * roundoff(zero) ** _CAUTION
    better = jnp.where(
        top(advantages - rounding) > noise, first_best(advantages - rounding), policy
    )
    trapped = bellman.never_ends(better)

    def keeps_gaining(actions: Array) -> graph.Reach:
        gains = (mdp.rewards > 0).astype(mdp.dtype)
        return graph.almost_surely(mdp, actions, gains, zero > 0, active)[1]

    # A cycle with gains and no losses needs no arithmetic, however small the gains are.
    lossless = cycles.forever & (mdp.rewards >= 0)
    tight = (advantages + rounding)[:-1] >= -noise[None]
    (sure, even), (action, _) = jax.vmap(keeps_gaining)(jnp.stack([lossless, tight]))
    gaining = trapped | sure
    cancelling = anywhere(even & ~graph.may_reach(mdp, gaining, active)) | (active & ~run.is_last)
    action = jnp.where(sure, action, better)
    return cycles._replace(gaining=gaining, action=action, cancelling=cancelling)
