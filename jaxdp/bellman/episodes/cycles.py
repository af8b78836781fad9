"""Whether any cycle gains reward, or breaks even on rewards that are not all 0."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp import linear
from jaxdp.bellman.episodes import graph
from jaxdp.bellman.episodes.operator import EpisodicBellman, Rules
from jaxdp.core.checks import is_traced
from jaxdp.core.lanes import repeat, when
from jaxdp.core.reductions import first, norm, roundoff
from jaxdp.models.base import MDP


class Cycles(NamedTuple):
    """What can be kept up forever."""

    gaining: Array
    cancelling: Array


@jax.jit
def _suspects(mdp: MDP, active: Array) -> tuple[Array, Array]:
    """The actions that can be taken forever, and whether one of them gains."""
    forever = graph.closed(mdp, graph.endless(mdp), active)
    return forever, active & (forever & (mdp.rewards > 0)).any()


def may_gain_forever(mdp: MDP) -> bool:
    """False only if it is known, while tracing, that `find_cycles` would find nothing."""
    if not mdp.may_gain() or is_traced(mdp):
        return mdp.may_gain()
    suspect = _suspects(mdp, np.True_)[1]
    return is_traced(suspect) or bool(suspect)


def find_cycles(mdp: MDP, active: Array) -> Cycles:
    """Classify the cycles of a model. Quick unless an action that gains can be taken forever."""
    forever, suspect = _suspects(mdp, active)
    no = jnp.bool_(False)
    return when(suspect, lambda: _probe(mdp, forever, suspect), Cycles(no, no))


class _Probe(NamedTuple):
    policy: Array
    value: Array
    noise: Array
    gaining: Array
    live: Array


def _probe(mdp: MDP, forever: Array, active: Array) -> Cycles:
    """Policy iteration with "stop" allowed everywhere, starting from stopping at once.

    A real improvement that never ends must gain on average. If none comes, the final value makes
    every action's advantage at most 0, and a cycle can break even only on advantages of exactly 0.
    """
    everywhere = jnp.ones(mdp.num_states, bool)
    stop = jnp.full(mdp.num_states, mdp.num_actions, jnp.int32)
    rules = Rules(forever, everywhere, first(mdp.available), ~everywhere, stop, active, mixed=True)
    bellman = EpisodicBellman(mdp, jnp.ones((), mdp.dtype), active, rules)
    unit = roundoff(mdp.start)
    caution = unit**-0.2  # A false alarm would be a wrong answer, so improvements must be clear.

    def step(_: Array, old: _Probe) -> _Probe:
        system = bellman.system(old.policy)
        value = linear.solve(system, old.value, active=old.live).x
        better = bellman.improve(system, old.policy, value, caution)
        gaining = bellman.never_ends(better.policy).any()
        noise = norm(system.residual(value)) + unit * norm(value)
        return _Probe(better.policy, value, noise, gaining, ~(gaining | better.stable))

    zero = jnp.zeros_like(mdp.start)
    end = repeat(
        lambda n, state: state.live & (n < 1000 + mdp.num_states),
        step,
        _Probe(stop, zero, zero[0], jnp.bool_(False), active),
    )

    def keeps_gaining(actions: Array) -> Array:
        gains = (mdp.rewards > 0).astype(mdp.dtype)
        _, reach = graph.almost_surely(mdp, actions, gains, ~everywhere, active & ~end.gaining)
        return reach.states.any()

    # A cycle with gains and no losses needs no arithmetic, however small the gains are.
    lossless = forever & (mdp.rewards >= 0)
    advantages = bellman.advantages(end.value) + bellman.rounding(end.value)
    tight = advantages[:-1] >= -16 * caution * end.noise
    gaining, cancelling = jax.vmap(keeps_gaining)(jnp.stack([lossless, tight]))
    gaining |= end.gaining
    return Cycles(gaining, ~gaining & (cancelling | end.live))
