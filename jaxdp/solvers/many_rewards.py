"""Evaluating a policy under `vmap`, when the lanes differ only in their rewards.

They then share one linear system. It is factored once, and one backup checks each lane's answer.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.algorithms.base import Algorithm, Machine, Pace, Step
from jaxdp.algorithms.policy_iteration import PolicyIteration
from jaxdp.bellman.equation import Bellman, finite_guess
from jaxdp.certificate.stop import ACCURACY
from jaxdp.core.checks import is_traced
from jaxdp.linear import factored
from jaxdp.models.base import MDP, model
from jaxdp.models.chain import Chain
from jaxdp.models.rewarded import rewarded

_MOST_STATES = 2**12
"""The matrix and its factors take 400 MB at this size."""


@model
class Factored(Algorithm):
    """Checks a value, and hands over to the usual solve if it is not good enough."""

    value: Array
    """The factors' answer if it differs between the lanes. Otherwise there were no factors."""

    def suited(self, bellman: Bellman, machine: Machine) -> Algorithm:
        return self if machine.own_lanes else PolicyIteration()

    def guess(self, bellman: Bellman) -> Array:
        # A poor answer could pass for one that is at its rounding floor, and end the run.
        is_good = factored.error(bellman.horizon) <= ACCURACY[self.value.dtype.name]
        return finite_guess(jnp.where(is_good, self.value, 0), bellman.mdp)

    def step(self, bellman: Bellman, value: Array, memory: None, pace: Pace) -> Step:
        return Step(value, bellman.backup(value) - value, 1, is_last=True)

    def successor(self, goal: Array) -> Algorithm:
        return PolicyIteration()


def may_share(mdp: MDP) -> bool:
    """Whether a model could be one of many: its rewards are stored and traced, and stand alone."""
    is_plain = mdp.is_linear and is_traced(vars(mdp).get("rewards")) and mdp.row_errors is None
    return is_plain and mdp.num_states <= _MOST_STATES


def opened(mdp: MDP) -> MDP:
    """The model with every action available in its terminal states.

    A policy can then take action 0 there. The first available one would depend on the rewards.
    """
    rewards = jnp.where(mdp.terminal[None], 0, mdp.rewards)
    return rewarded(mdp, rewards, mdp.reward_error, mdp.valid)


@jax.jit
def algorithm(mdp: MDP, policy: Array, gamma: Array) -> Factored:
    """The algorithm for a policy's value. Outside `vmap` it is policy iteration."""
    mdp, policy, gamma = lax.stop_gradient((mdp, policy, gamma))
    chain = Chain(mdp, policy)
    return Factored(_if_shared(chain, gamma, chain.rewards[0], gamma * chain.expect(mdp.start)))


@jax.custom_batching.custom_vmap
def _if_shared(chain: Chain, gamma: Array, rewards: Array, probe: Array) -> Array:
    """`probe` is a product with the matrix, and so differs between lanes if the matrix does."""
    return jnp.zeros_like(rewards)


@_if_shared.def_vmap
def _in_lanes(size: int, varies: Any, chain: Chain, gamma: Array, rewards: Array, _: Array) -> Any:
    if varies[2] and not varies[3] and size:
        one = jax.tree.map(lambda x, has_lanes: x[0] if has_lanes else x, chain, varies[0])
        if factored.pays(one.mdp, one.policy, size):
            return factored.solve(one.mdp, one.policy, gamma, rewards.T).T, True
    return jnp.zeros(rewards.shape[-1], rewards.dtype), False
