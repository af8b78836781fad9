"""Planners in training loops, as a researcher writes them. Each is for one level or one model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

Level = dict[str, Array]
_HEADINGS = (0, 1), (1, 0), (0, -1), (-1, 0)


def draw_level(key: Array, side: int = 13, walls: int = 60) -> Level:
    """A random maze. Some of its cells cannot reach the goal."""
    cells = jax.random.permutation(key, side * side)
    blocked = jnp.zeros(side * side, bool).at[cells[1 : walls + 1]].set(True)
    return {"walls": blocked.reshape(side, side), "goal": cells[0]}


def maze_step(level: Level, state: Array, action: Array, event: Any = 0) -> tuple[Any, ...]:
    """A state is a heading, a row and a column. The actions turn left, turn right and go on."""
    side = len(level["walls"])
    ahead = jnp.clip(state[1:] + (action == 2) * jnp.array(_HEADINGS)[state[0]], 0, side - 1)
    done = ahead[0] * side + ahead[1] == level["goal"]
    place = jnp.where(level["walls"][ahead[0], ahead[1]], state[1:], ahead)
    heading = (state[0] + (action == 1) - (action == 0)) % 4
    return 1.0, jnp.array([heading, place[0], place[1]]), 1.0 * done, done


def _tables(level: Level) -> tuple[Array, Array, Array]:
    shape = 4, *level["walls"].shape
    states = jnp.stack(jnp.unravel_index(jnp.arange(4 * level["walls"].size), shape), 1)
    of_states = jax.vmap(maze_step, (None, 0, None))
    _, after, rewards, done = jax.vmap(of_states, (None, None, 0))(level, states, jnp.arange(3))
    return (after[..., 0] * shape[1] + after[..., 1]) * shape[2] + after[..., 2], rewards, done


def _until_still(backup: Callable[[Array], Array], first: Array) -> Array:
    return lax.while_loop(
        lambda pair: (pair[0] != pair[1]).any(),
        lambda pair: (pair[1], backup(pair[1])),
        (first, backup(first)),
    )[1]


def maze_values(level: Level, gamma: float) -> Array:
    """The optimal values when reaching the goal pays 1."""
    after, rewards, done = _tables(level)
    first = jnp.zeros(after.shape[1])
    return _until_still(lambda v: (rewards + gamma * jnp.where(done, 0, v[after])).max(0), first)


def maze_distances(level: Level) -> Array:
    """The values at gamma 1 when every step pays -1. They are -inf where there is no way."""
    after, _, done = _tables(level)
    first = jnp.full(after.shape[1], -jnp.inf)
    return _until_still(lambda v: (jnp.where(done, 0, v[after]) - 1).max(0), first)


def time_penalty(t: Array, horizon: int) -> Array:
    """What is left of the goal's reward in period t."""
    return 1 - 0.9 * (t + 1) / horizon


def maze_regret(level: Level, policy: Array, gamma: float, horizon: int) -> Array:
    """`[S]`, for a policy `[S, A]` and a reward that shrinks with time."""
    after, rewards, done = _tables(level)

    def period(later: tuple[Array, Array], t: Array) -> tuple[tuple[Array, Array], None]:
        paid = rewards * time_penalty(t, horizon)
        best, own = (paid + gamma * jnp.where(done, 0, v[after]) for v in later)
        return (best.max(0), (policy.T * own).sum(0)), None

    zero = jnp.zeros(len(policy))
    best, own = lax.scan(period, (zero, zero), jnp.arange(horizon), reverse=True)[0]
    return best - own


def policy_value(transitions: Array, rewards: Array, policy: Array, gamma: float) -> Array:
    """The gradient of its mean through a softmax is the exact policy gradient."""
    chain = jnp.einsum("sa,sat->st", policy, transitions)
    return jnp.linalg.solve(jnp.eye(len(chain)) - gamma * chain, (policy * rewards).sum(1))


def soft_policy(transitions: Array, rewards: Array, gamma: float, temperature: float) -> Array:
    """Six steps of Newton's method, and a seventh that carries the derivative."""

    def newton(v: Array, transitions: Array, rewards: Array) -> Array:
        q = rewards + gamma * transitions @ v
        policy = lax.stop_gradient(jax.nn.softmax(q / temperature))
        residual = temperature * jax.nn.logsumexp(q / temperature, 1) - v
        return v + policy_value(lax.stop_gradient(transitions), residual[:, None], policy, gamma)

    frozen = lax.stop_gradient((transitions, rewards))
    v = lax.fori_loop(0, 6, lambda _, v: newton(v, *frozen), jnp.zeros(len(rewards)))
    q = rewards + gamma * transitions @ newton(v, transitions, rewards)
    return jax.nn.softmax(q / temperature)


def _plan(transitions: Array, rewards: Array, horizon: int) -> tuple[Array, Array]:
    def period(v: Array, _: None) -> tuple[Array, Array]:
        q = rewards + transitions @ v
        return q.max(1), q.argmax(1)

    return lax.scan(period, jnp.zeros(len(rewards)), length=horizon, reverse=True)


def sampled_episode(
    transitions: Array, rewards: Array, drawn: Array, key: Array, horizon: int
) -> tuple[Array, Array]:
    """Posterior sampling: plan in the drawn model, act in the true one. The path and the regret."""
    plan, states = _plan(drawn, rewards, horizon)[1], jnp.arange(len(rewards))

    def follow(v: Array, actions: Array) -> tuple[Array, None]:
        return (rewards + transitions @ v)[states, actions], None

    def act(state: Any, period: tuple[Array, Array]) -> tuple[Array, Array]:
        after = (jnp.cumsum(transitions[state, period[0][state]])[:-1] < period[1]).sum()
        return after, after

    value = lax.scan(follow, jnp.zeros(len(rewards)), plan, reverse=True)[0]
    path = lax.scan(act, jnp.int32(0), (plan, jax.random.uniform(key, (horizon,))))[1]
    return path, (_plan(transitions, rewards, horizon)[0] - value)[0]


# Models as lists: `successors` and `chances` are `[S, A, K]`.


def soft_plan(successors: Array, chances: Array, rewards: Array, horizon: int) -> Array:
    """The policies `[H, S, A]` of maximum causal entropy, at temperature 1."""

    def period(v: Array, _: None) -> tuple[Array, Array]:
        q = rewards[:, None] + (chances * v[successors]).sum(-1)
        return jax.nn.logsumexp(q, 1), jax.nn.softmax(q)

    return lax.scan(period, jnp.zeros(len(rewards)), length=horizon, reverse=True)[1]


def policy_q(
    successors: Array, chances: Array, rewards: Array, policy: Array, gamma: float
) -> Array:
    """A policy's action values, by one dense solve."""
    states = jnp.arange(len(policy))
    moves = jnp.zeros((len(policy),) * 2).at[states[:, None, None], successors]
    chain = moves.add(policy[..., None] * chances)
    v = jnp.linalg.solve(jnp.eye(len(policy)) - gamma * chain, (policy * rewards).sum(1))
    return rewards + gamma * (chances * v[successors]).sum(-1)


def optimal_values(transitions: Array, rewards: Array, gamma: float) -> Array:
    """Value iteration, until the values are right to a ten-thousandth of the largest."""

    def moves(pair: tuple[Array, Array]) -> Array:
        return abs(pair[1] - pair[0]).max() > 1e-4 * (1 - gamma) * abs(pair[1]).max()

    def sweep(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        return pair[1], (rewards + gamma * transitions @ pair[1]).max(1)

    return lax.while_loop(moves, sweep, (jnp.zeros(len(rewards)), rewards.max(1)))[1]
