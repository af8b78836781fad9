"""The loops that a user would write for the features of docs/rl.md.

Models are lists `next_states[S, A, K]` and `chances[S, A, K]`, with `rewards[S, A]`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse
from scipy.optimize import linprog


def search(step: Any, start: tuple[int, ...], actions: int, events: int) -> list[Any]:
    """Breadth first, with a dict of tuples and a step that is vectorised over blocks of states."""
    block = 256
    over_events = jax.vmap(partial(step, None), (None, None, 0))
    expand = jax.jit(jax.vmap(jax.vmap(over_events, (None, 0, None)), (0, None, None)))
    numbers, states, rows = {start: 0}, [start], []
    done_with = 0
    while frontier := states[done_with : done_with + block]:
        padded = np.array(frontier + frontier[:1] * (block - len(frontier)))
        results = expand(padded, np.arange(actions), np.arange(events))
        chances, after, rewards, done = (np.asarray(x)[: len(frontier)] for x in results)
        successors = []
        for state in map(tuple, after[~done].tolist()):
            if state not in numbers:
                numbers[state] = len(states)
                states.append(state)
            successors.append(numbers[state])
        rows.append((chances, np.array(successors), rewards, done))
        done_with += len(frontier)
    return states


@partial(jax.jit, static_argnames="horizon")
def plan(next_states: Array, chances: Array, rewards: Array, horizon: int) -> tuple[Array, Array]:
    """Every period's values and actions."""

    def period(v: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        q = rewards + (chances * v[next_states]).sum(-1)
        return q.max(1), (q.max(1), q.argmax(1))

    return lax.scan(period, jnp.zeros(len(rewards)), length=horizon, reverse=True)[1]


@jax.jit
def evaluate(next_states: Array, chances: Array, rewards: Array, policies: Array) -> Array:
    """Every period's values under a policy for each period."""

    def period(v: Array, policy: Array) -> tuple[Array, Array]:
        pair = jnp.arange(len(v)), policy
        v = rewards[pair] + (chances[pair] * v[next_states[pair]]).sum(-1)
        return v, v

    return lax.scan(period, jnp.zeros(len(rewards)), policies, reverse=True)[1]


@jax.jit
def occupancy(next_states: Array, chances: Array, policies: Array) -> Array:
    """Every period's chance of each state and action, from state 0."""

    def period(d: Array, policy: Array) -> tuple[Array, Array]:
        pair = jnp.arange(len(d)), policy
        onward = jnp.zeros_like(d).at[next_states[pair]].add(d[:, None] * chances[pair])
        return onward, d[:, None] * jax.nn.one_hot(policy, chances.shape[1])

    return lax.scan(period, jnp.zeros(len(chances)).at[0].set(1), policies)[1]


@jax.jit
def representation(transitions: Array, policy: Array, features: Array, gamma: float) -> Array:
    """One dense solve."""
    moves = transitions[jnp.arange(len(policy)), policy]
    return jnp.linalg.solve(jnp.eye(len(policy)) - gamma * moves, features)


def _iterate(mean: Any, rewards: Array, gamma: float, tol: float) -> Array:
    """Value iteration with MacQueen's stop."""

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        new = (rewards + gamma * mean(state[0])).max(1)
        low, high = (gamma / (1 - gamma) * f(new - state[0]) for f in (jnp.min, jnp.max))
        return new, new + (low + high) / 2, (high - low) / 2

    zero = jnp.zeros(len(rewards))
    return lax.while_loop(lambda state: state[2] > tol, sweep, (zero, zero, jnp.array(jnp.inf)))[1]


@jax.jit
def ball(
    next_states: Array, chances: Array, rewards: Array, radius: float, gamma: float, tol: float
) -> Array:
    """The worst case in an L1 ball, by sorting each row."""

    def mean(v: Array) -> Array:
        worth, p = lax.sort((v[next_states], chances), num_keys=1)
        kept = jnp.minimum(jnp.cumsum(p, -1) + radius / 2, 1)
        return (jnp.diff(kept, prepend=0) * worth).sum(-1)

    return _iterate(mean, rewards, gamma, tol)


@jax.jit
def intervals(
    next_states: Array, lower: Array, upper: Array, rewards: Array, gamma: float, tol: float
) -> Array:
    """The worst case between bounds, by sorting each row."""

    def mean(v: Array) -> Array:
        worth, least, room = lax.sort((v[next_states], lower, upper - lower), num_keys=1)
        given = jnp.minimum(jnp.cumsum(room, -1), 1 - least.sum(-1, keepdims=True))
        return ((least + jnp.diff(given, prepend=0)) * worth).sum(-1)

    return _iterate(mean, rewards, gamma, tol)


def constrained(lists: tuple[Any, Any, Any], costs: Any, budget: float, gamma: float) -> float:
    """The best value from state 0, by SciPy's linear program over occupancies."""
    next_states, chances, rewards = lists
    pairs, size = np.arange(rewards.size), len(rewards)
    places = next_states.ravel(), np.repeat(pairs, next_states.shape[2])
    arriving = sparse.coo_array((chances.ravel(), places), (size, len(pairs)))
    leaving = sparse.kron(sparse.eye(size), np.ones((1, rewards.shape[1])))
    flows, start = leaving - gamma * arriving, np.eye(1, size)[0]
    return -linprog(-rewards.ravel(), costs.reshape(1, -1), [budget], flows, start).fun
