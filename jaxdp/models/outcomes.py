"""A model's transitions one by one, each with its own reward, for sampling and saving."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.checks import Input, check_memory
from jaxdp.unstable.compiling import compiled

_BLOCK_ENTRIES = 2**22
"""Transitions listed at a time."""


class Outcomes(NamedTuple):
    """What each action can lead to in one state, `[A, K]`. Available rows sum to 1."""

    next_state: Array
    """The state itself where `done`."""
    probability: Array
    reward: Array
    done: Array


class Transitions(NamedTuple):
    """One entry for each transition, `[N]`."""

    state: Input
    action: Input
    next_state: Input
    probability: Input
    reward: Input
    done: Input = None


def outcomes(
    mdp: Any,
    state: Array,
    successors: Array,
    probabilities: Array,
    payoffs: Array | None = None,
    done_probabilities: Array | None = None,
) -> Outcomes:
    """A state's ways to continue, `[A, K]`, joined by a last column for its chance of ending.

    Without `payoffs`, every outcome pays the expected reward. With them, ending pays nothing,
    unless `done_probabilities` tell which of the K transitions it consists of.
    """
    expected, ending = (jnp.asarray(x)[:, state, None] for x in (mdp.rewards, mdp.ending))
    done = jnp.zeros(probabilities.shape, bool)
    if done_probabilities is not None:
        done = done_probabilities > 0
        probabilities = probabilities + done_probabilities
        ending = jnp.where(mdp.terminal[state], ending, 0)
    done = jnp.hstack([done, jnp.ones(ending.shape, bool)])
    reward = jnp.broadcast_to(expected, done.shape)
    if payoffs is not None:
        reward = jnp.where(reward > -jnp.inf, jnp.pad(payoffs, ((0, 0), (0, 1))), reward)
    next_state = jnp.where(done, state, jnp.pad(successors, ((0, 0), (0, 1))))
    return Outcomes(next_state.astype(jnp.int32), jnp.hstack([probabilities, ending]), reward, done)


def check_listing(count: int, dtype: np.dtype) -> None:
    """Refuse to list transitions that would not fit in memory, in blocks and then joined."""
    entry = 3 * np.dtype(np.int32).itemsize + 2 * dtype.itemsize
    check_memory(f"a list of {count:,} transitions", 2 * count * entry)


def list_outcomes(mdp: Any) -> Transitions:
    """Every outcome of a concrete model that can happen, as NumPy arrays."""
    width = jax.eval_shape(lambda mdp: mdp.outcomes_of(jnp.int32(0)), mdp).reward.size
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
def outcomes_of_states(mdp: Any, states: Array) -> Outcomes:
    """The outcomes of several states, `[n, A, K]`."""
    return jax.vmap(mdp.outcomes_of)(states)


def joined(*parts: tuple[Any, ...]) -> Transitions:
    """Several lists as one."""
    return Transitions(*map(np.concatenate, zip(*parts, strict=True)))
