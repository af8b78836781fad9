"""The Bellman equation of a model that may be stopped."""

import jax.numpy as jnp
from jax import Array

from jaxdp.certificate.enclosure import raise_bound
from jaxdp.core.discount import Discount
from jaxdp.core.pytrees import model
from jaxdp.core.reductions import one_hot, top
from jaxdp.episodes import graph
from jaxdp.fast.equation import FastBellman
from jaxdp.models.stopping import Stoppable
from jaxdp.textbook.bellman import Improvement
from jaxdp.textbook.chain import follow
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import Maximum


@model
class EpisodicBellman(FastBellman):
    """Tables have A + 1 rows here, of which the last is the action "stop".

    With no discount, a policy that never ends has no finite value to solve for. So an improvement
    is kept only where the new policy still ends.
    """

    mdp: Stoppable

    @classmethod
    def paying(
        cls, mdp: MDP, rewards: Array, discount: Discount, active: Array
    ) -> "EpisodicBellman":
        """The equation of a model's transitions with other rewards, `[A + 1, S]`."""
        return cls(Stoppable(mdp, rewards, mdp.terminal), discount, Maximum(), active)

    def never_ends(self, policy: Array) -> Array:
        """`[S]`, the states from which the policy has no way to an end."""
        chain, undiscounted = (
            follow(self.mdp, policy),
            self.active & (self.discount.complement == 0),
        )
        return undiscounted & ~graph.may_reach(chain, chain.ending[0] > 0, undiscounted)

    def repair(self, policy: Array, fallback: Array) -> Array:
        """Follow `fallback`, which ends, wherever the policy would not."""
        return replace_where(self.never_ends(policy), fallback, policy)

    def improve(self, policy: Array, value: Array, least_gain: Array | float) -> Improvement:
        """Rounding, or a cycle that gains, can make it look better never to end."""
        better, change = super().improve(policy, value, least_gain)
        previous = policy if policy.ndim == 1 else self.likeliest_way_out(policy > 0)
        return Improvement(self.repair(better, previous), change)

    def likeliest_way_out(self, weights: Array) -> Array:
        """A policy that ends, if these actions `[A + 1, S]` can. It prefers the heavier ones."""
        return graph.attract(self.mdp, weights, self.mdp.ending, False, self.active).action


@raise_bound.register
def _raise_capped(
    bellman: EpisodicBellman, bound: Array, excess: Array, slack: Array, width: Array
) -> Array:
    """Raise an upper bound, but for an action that pays 0, no higher than its best successor's.

    Such an action cannot be worth more than that, however the mean rounds. Without this cap, the
    allowance for rounding would be added again on each lap of a cycle that costs nothing.
    """
    mdp = bellman.mdp
    wanted = jnp.where(excess > 0, bound[None] + excess + slack[None], -jnp.inf)
    cap = mdp.largest(bound)
    cap = jnp.where(bellman.leak > 0, jnp.maximum(cap, 0), cap)
    is_near = (cap - bound[None] <= width[None]) & (excess > 0)
    capped = jnp.where(is_near, cap, jnp.minimum(wanted, cap))
    # At gamma 1 alone, a fair gamble that can be repeated forever counts as paying exactly nothing.
    is_exact = (mdp.reward_errors == 0) | (mdp.available[-1:] & (bellman.discount.complement == 0))
    return jnp.maximum(bound, top(jnp.where((mdp.rewards == 0) & is_exact, capped, wanted)))


def replace_where(states: Array, actions: Array, policy: Array) -> Array:
    """Take `actions` in these states, and follow `policy`, of either kind, in the others."""
    if policy.ndim == 1:
        return jnp.where(states, actions, policy)
    return jnp.where(states[None], one_hot(actions, len(policy)), policy)
