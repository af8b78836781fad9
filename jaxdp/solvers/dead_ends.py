"""Solving around dead ends, with no horizon.

Any chance of a state worth `-inf` makes an action worth `-inf`, whatever the discount above 0. So a
search of the graph finds the doomed states, and an ordinary model is left for the others.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.reductions import first, one_hot, pick, top
from jaxdp.episodes import graph
from jaxdp.models import capabilities
from jaxdp.models.barred import Barred, find_dead_ends
from jaxdp.textbook.chain import follow
from jaxdp.textbook.model import MDP
from jaxdp.unstable.compiling import compiled


def avoid(mdp: MDP, gamma: Array, policy: Array | None = None) -> tuple[Barred, Array]:
    """The model without the actions that risk `-inf`, and the doomed states, which end it.

    Given a policy, the doomed states are that policy's, and the others keep all their actions.
    """
    mdp = capabilities.for_solvers(mdp)
    is_barred, terminal, is_doomed = _search(*lax.stop_gradient((mdp, gamma, policy)))
    return Barred(mdp, is_barred, terminal), is_doomed


@compiled
def _search(mdp: MDP, gamma: Array, policy: Array | None) -> tuple[Array, Array, Array]:
    is_dead, looks_ahead = find_dead_ends(mdp), mdp.valid & (gamma > 0)
    kept = mdp.available
    if policy is None:
        kept = jnp.where(looks_ahead, graph.closed(mdp, kept, looks_ahead), kept)
        is_doomed = ~top(kept)
    else:
        is_doomed = graph.may_reach(follow(mdp, policy), is_dead, looks_ahead)
    kept = jnp.where(is_doomed[None], mdp.available | is_dead[None], kept)
    return ~kept, mdp.terminal | is_doomed, is_doomed


@compiled
def make_safe(mdp: Barred, policy: Array) -> Array:
    """A first policy, which takes the first safe action wherever it took a risk."""
    spare = first(~mdp.is_barred)
    if policy.ndim == 1:
        return jnp.where(pick(mdp.is_barred, policy), spare, policy)
    is_risky = top(mdp.is_barred & (policy > 0))
    return jnp.where(is_risky[None], one_hot(spare, len(policy)), policy)


@compiled
def restore(result: Any, is_doomed: Array) -> Any:
    """A result, or its history, with `-inf` in the doomed states. NaN stays."""
    is_lost = jnp.broadcast_to(is_doomed, result.value.shape) & ~jnp.isnan(result.value)
    result = dataclasses.replace(result, value=jnp.where(is_lost, -jnp.inf, result.value))
    if getattr(result, "history", None) is None:
        return result
    return dataclasses.replace(result, history=restore(result.history, is_doomed))
