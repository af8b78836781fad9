"""One problem in every kind of model, with the dense arrays that the reference takes."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import jaxdp
from jaxdp import reference

KINDS = ("dense", "sparse", "ragged", "function", "grid")
S, A, K = 12, 4, 3
_RNG = np.random.default_rng(7)
NEXT = _RNG.integers(S, size=(S, A, K))
NEXT[:, :, 0] = np.minimum(np.arange(S) + 1, S - 1)[:, None]  # Every policy ends.
BASE, OTHER = _RNG.dirichlet(np.ones(K), (2, S, A))
REWARDS = _RNG.normal(size=(S, A))
MASK = _RNG.random((S, A)) > 0.2
MASK[:, 1] = True
TERMINAL = np.arange(S) == S - 1
WALLS = np.arange(S).reshape(3, 4) == 5
CELLS = -_RNG.random((3, 4)) - 0.1


class Knobs(NamedTuple):
    """`mix` moves the probabilities (the slip, on the grid), and `bonus` scales the rewards."""

    mix: float = 0.2
    bonus: float = 1.0


def _lists(knobs, dtype):
    base, other, rewards = (x.astype(dtype) for x in (BASE, OTHER, REWARDS))
    return base + knobs.mix * (other - base), knobs.bonus * rewards


def _step(params, state, action, event):
    chances, rewards = params
    return (
        chances[state, action, event],
        jnp.asarray(NEXT)[state, action, event],
        rewards[state, action],
    )


def _feasible(_, state, action):
    return jnp.asarray(MASK)[state, action]


def _is_terminal(_, state):
    return state == S - 1


def build(kind, knobs=Knobs(), dtype=np.float64):  # noqa: B008
    if kind == "grid":
        return jaxdp.envs.gridworld(
            3, 4, slip=knobs.mix, walls=WALLS, rewards=knobs.bonus * CELLS.astype(dtype)
        )
    chances, rewards = _lists(knobs, dtype)
    if kind == "dense":
        transitions = (chances[..., None] * np.eye(S, dtype=dtype)[NEXT]).sum(2)
        return jaxdp.dense_mdp(transitions, rewards, terminal=TERMINAL, action_mask=MASK)
    if kind == "sparse":
        return jaxdp.sparse_mdp(NEXT, chances, rewards, terminal=TERMINAL, action_mask=MASK)
    if kind == "function":
        sizes = {"states": S, "num_actions": A, "num_events": K}
        return jaxdp.function_mdp(
            _step,
            (chances, rewards),
            **sizes,
            feasible=_feasible,
            terminal=_is_terminal,
            tabulate=False,
        )
    # One transition is cut into 40 equal parts, which makes its row far longer than the others.
    s, a, k = np.nonzero(np.broadcast_to((MASK & ~TERMINAL[:, None])[..., None], NEXT.shape))
    parts = np.where(np.arange(len(s)) == 4, 40, 1)
    s, a, k, parts = (np.repeat(x, parts)[::-1] for x in (s, a, k, parts))
    return jaxdp.from_transitions(
        s, a, NEXT[s, a, k], chances[s, a, k] / parts.astype(dtype), rewards[s, a]
    )


@functools.cache
def arrays(kind, knobs=Knobs()):  # noqa: B008
    if kind == "grid":
        return reference.gridworld(3, 4, knobs.mix, WALLS, rewards=knobs.bonus * CELLS)
    chances, rewards = _lists(knobs, np.float64)
    transitions = (chances[..., None] * np.eye(S)[NEXT]).sum(2) * (MASK & ~TERMINAL[:, None])[
        ..., None
    ]
    return transitions, np.where(MASK, np.where(TERMINAL[:, None], 0, rewards), -np.inf)


def some_policy(kind):
    weights = np.arange(1.0, A + 1) * (np.ones_like(MASK) if kind == "grid" else MASK)
    return weights / weights.sum(1, keepdims=True)
