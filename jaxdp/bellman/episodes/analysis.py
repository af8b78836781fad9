"""What must be known about a model before it can be solved at gamma 1."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.bellman.episodes import graph
from jaxdp.bellman.episodes.cycles import Cycles, find_cycles
from jaxdp.bellman.episodes.operator import Rules
from jaxdp.core.reductions import first, top
from jaxdp.models.base import MDP


def is_near_one(gamma: Array) -> Array:
    """Whether `1 / (1 - gamma)` roundings are too many for the contraction bound to be of use."""
    return gamma > 1 - (9e-4 if gamma.dtype == jnp.float32 else 5e-8)


def free_actions(mdp: MDP, active: Array) -> Array:
    """The actions by which reward 0 can be kept forever. Their states count as an end."""
    return graph.closed(mdp, graph.endless(mdp) & (mdp.rewards == 0), active)


class Analysis(NamedTuple):
    """The outcome of `analyse`."""

    rules: Rules
    cycles: Cycles
    has_end: Array


def analyse(mdp: MDP, gamma: Array, active: Array, *, may_gain: bool, may_cycle: bool) -> Analysis:
    """Find where episodes can end, and what can go on forever. Just below gamma 1, all do end.

    `may_gain` and `may_cycle` are false where it is known, while tracing, that no reward is
    positive, or none can be repeated forever. The code for those cases is then not compiled.
    """
    undiscounted = gamma == 1
    free = free_actions(mdp, active)
    may_rest = top(free)
    available = jnp.asarray(mdp.available)
    kept, reach = graph.almost_surely(mdp, available, mdp.ending, may_rest, active)
    doomed = undiscounted & ~reach.states
    rest = first(jnp.where(may_rest[None], free, available))
    onward = jnp.where(reach.states, reach.action, rest)
    safe = jnp.where(may_rest | doomed, mdp.num_actions, onward)

    cycles = Cycles(jnp.bool_(False), jnp.bool_(False))
    mixed: Array | bool = False
    if may_cycle:
        cycles = find_cycles(mdp, active & undiscounted)
    if may_gain:
        mixed = (mdp.rewards > 0).any() & (available & (mdp.rewards < 0)).any()
    rules = Rules(
        allowed=jnp.where(undiscounted, kept, available),
        may_stop=may_rest | doomed,
        rest=rest,
        doomed=doomed,
        safe=safe,
        sticky=may_rest.any() | cycles.cancelling,
        mixed=mixed,
    )
    return Analysis(rules, cycles, mdp.has_end | may_rest.any())
