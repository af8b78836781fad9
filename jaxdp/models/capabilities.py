"""What a model may offer beyond being a model: faster kernels, samples, files and shards.

Each function here has a plain default. A kind of model does better by having a method or a property
of the same name, as a class offers `len` by having `__len__`.
"""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.checks import is_traced
from jaxdp.core.reductions import top, total
from jaxdp.core.sweeping import sweeps
from jaxdp.models.transitions import (
    Entries,
    Outcomes,
    Transitions,
    check_listing,
    joined,
    knows_rows,
    outcomes,
    state_by_state,
)
from jaxdp.textbook.chain import Chain
from jaxdp.textbook.model import MDP, View
from jaxdp.unstable.compiling import compiled

P = ParamSpec("P")
T = TypeVar("T")

_BLOCK_ENTRIES = 2**22
"""Transitions listed at a time."""


def _capability(default: Callable[Concatenate[MDP, P], T]) -> Callable[Concatenate[MDP, P], T]:
    @functools.wraps(default)
    def ask(mdp: MDP, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        if not hasattr(type(mdp), default.__name__):
            return default(mdp, *arguments, **keywords)
        own = getattr(mdp, default.__name__)
        return own(*arguments, **keywords) if callable(own) else own

    return ask


# What is known of a model without computing anything.


@_capability
def work(mdp: MDP) -> int:
    """About how many multiply-adds one backup takes."""
    if isinstance(mdp, View):
        return work(mdp.mdp)
    return mdp.num_states * mdp.num_actions * mdp.row_length


@_capability
def may_gain(mdp: MDP) -> bool:
    """False only if it is known, while tracing, that no reward is positive."""
    return is_traced(mdp.rewards) or bool((np.asarray(mdp.rewards) > 0).any())


@_capability
def has_dead_ends(mdp: MDP) -> bool:
    """Whether a state may have no available action."""
    return isinstance(mdp, View) and has_dead_ends(mdp.mdp)


def refuse_dead_ends(mdp: MDP, what: str) -> None:
    """Say that something needs an action in every state, unless the model is sure to have one."""
    if has_dead_ends(mdp):
        raise ValueError(f"{what} does not take a model that was built with dead_ends=True")


@_capability
def stores_policies(mdp: MDP) -> bool:
    """Whether `restrict` keeps one policy's rows, so that a sweep under it skips the others."""
    return isinstance(mdp, View) and stores_policies(mdp.mdp)


@_capability
def is_listed(mdp: MDP) -> bool:
    """Whether listing the `entries` costs no more than a sweep, as when they are stored."""
    return isinstance(mdp, View) and is_listed(mdp.mdp)


@_capability
def relaxes_in_place(mdp: MDP) -> bool:
    """Whether a pass of `relax` reads values that it has itself just written."""
    return False


@_capability
def backs_up_in_lanes(mdp: MDP, varies: Any) -> bool:
    """Whether under `vmap` a backup of all lanes at once beats sweeps under their own policies.

    `varies` is this model with True in place of each array that the lanes do not share.
    """
    return False


# Kernels.


@_capability
def read_q(mdp: MDP, read: Callable[..., Any], value: Array | None, gamma: Array, *own: Any) -> Any:
    """`read(q, *own)`, for which a large model need never hold all of `q`. None is a value of 0.

    `read` treats each state by itself. Its arguments and results have states on the last axis.
    """
    return read(mdp.rewards if value is None else mdp.q(value, gamma), *own)


@_capability
def backups(mdp: MDP, value: Array, gamma: Any, count: Array | int) -> Array:
    """`count` backups in a row, with the maximum over actions."""
    return plain_backups(mdp, value, gamma, count)


def plain_backups(mdp: MDP, value: Array, gamma: Array, count: Array | int) -> Array:
    """The default of `backups`."""
    return sweeps(lambda _, v: read_q(mdp, top, v, gamma), None, value, count)


@_capability
def relax(mdp: MDP, value: Array, gamma: Array, count: Array | int) -> Array:
    """`count >= 1` passes of backups, in whichever order gets nearest to V*."""
    return backups(mdp, value, gamma, count)


@_capability
def drift_at(mdp: MDP, state: Array, value: Array) -> Array:
    """`drift(value)[:, state]`, at the cost of one state."""
    if isinstance(mdp, Chain):
        drifts, choice = drift_at(mdp.mdp, state, value), mdp.policy[..., state]
        return (total(choice * drifts) if choice.ndim else drifts[choice])[None]
    if not knows_rows(mdp):
        return mdp.drift(value)[:, state]
    successors, probabilities = mdp.successors_of(state)
    return total((probabilities * (value[successors] - value[state])).T)


@_capability
def entries(chain: MDP) -> Entries | None:
    """The matrix of a one-action model, for sparse elimination. None if it is too large."""
    return state_by_state(chain)


@_capability
def moves(chain: MDP) -> Array:
    """The whole matrix of a small one-action model, `[S, S]`. Its diagonal may be anything."""
    return jax.vmap(chain.expect)(jnp.eye(chain.num_states, dtype=chain.dtype))[:, 0].T


def has_entries(chain: MDP) -> bool:
    """Whether a chain can list its entries, which is known without computing them."""
    return jax.eval_shape(entries, chain) is not None


# Sampling, saving and sharding.


@_capability
def outcomes_of(mdp: MDP, state: Array) -> Outcomes:
    """Each action's transitions from one state. By default all pay the expected reward."""
    return outcomes(mdp, state, *mdp.successors_of(state))


@_capability
def for_solvers(mdp: MDP) -> Any:
    """Without what only `outcomes_of` reads, so that models of one shape share a program."""
    return mdp


@_capability
def listed(mdp: MDP) -> Transitions:
    """Every outcome of a concrete model that can happen, as NumPy arrays."""
    width = jax.eval_shape(lambda mdp: outcomes_of(mdp, jnp.int32(0)), mdp).reward.size
    size = min(mdp.num_states, max(1, _BLOCK_ENTRIES // width))
    parts, count = [], 0
    for begin in range(0, mdp.num_states, size):
        states = np.arange(begin, begin + size, dtype=np.int32)
        block = jax.device_get(outcomes_of_states(mdp, np.minimum(states, mdp.num_states - 1)))
        is_real = (block.probability > 0) & (block.reward > -np.inf)
        s, a, k = np.nonzero(is_real[: mdp.num_states - begin])
        parts.append((states[s], a.astype(np.int32), *(x[s, a, k] for x in block)))
        # Judged by the states so far, so that the refusal comes with the first block.
        count += len(s)
        check_listing(count * mdp.num_states // min(begin + size, mdp.num_states), mdp.dtype)
    return joined(*parts)


@compiled
def outcomes_of_states(mdp: MDP, states: Any) -> Outcomes:
    """The outcomes of several states, `[n, A, K]`."""
    return jax.vmap(functools.partial(outcomes_of, mdp))(states)


@_capability
def stored(mdp: MDP) -> MDP:
    """The model to save in place of this one: the same, but made of arrays alone."""
    refuse_dead_ends(mdp, "A file or a list of transitions")
    return mdp


@_capability
def split(mdp: MDP, mesh: Any) -> MDP | None:
    """The same model with its states split over devices, if this kind can be."""
    return None
