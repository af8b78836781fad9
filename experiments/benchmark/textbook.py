"""What a JAX user writes in place of a library."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from experiments.benchmark.workloads import Lists


def _iterate(q: Callable[[Array], Array], value: Array, gamma: float, tol: float) -> Array:
    """Stops on the span of the change, and adds the rest of the common movement."""
    horizon = gamma / (1 - gamma)

    def sweep(state: tuple[Array, ...]) -> tuple[Array, ...]:
        new = q(state[0]).max(1)
        return new, (new - state[0]).min(), (new - state[0]).max()

    first = sweep((value,))
    value, low, high = lax.while_loop(lambda s: horizon * (s[2] - s[1]) > 2 * tol, sweep, first)
    return value + horizon * (low + high) / 2


def value_iteration(transitions: Array, rewards: Array, gamma: float, tol: float = 1e-6) -> Array:
    """For dense `[S, A, S]`."""
    zero = jnp.zeros_like(rewards[:, 0])
    return _iterate(lambda v: rewards + gamma * transitions @ v, zero, gamma, tol)


def on_lists(next_states: Array, chances: Array, rewards: Array, gamma: float, tol: float) -> Array:
    """For successor lists `[S, A, K]`."""
    zero = jnp.zeros_like(rewards[:, 0])
    return _iterate(
        lambda v: rewards + gamma * (chances * v[next_states]).sum(-1), zero, gamma, tol
    )


def for_problems(
    problems: list[tuple[Lists, float]], tol: float
) -> tuple[Callable[..., Array], list[Any]]:
    """The loop and its arguments for these models and gammas, under `vmap` if there are several."""
    models, gammas = zip(*problems, strict=True)
    plain: Any = value_iteration if models[0].next_states is None else on_lists
    columns = [column for column in zip(*models, strict=True) if column[0] is not None]
    if len(models) == 1:
        return partial(plain, tol=tol), [*(column[0] for column in columns), np.array(gammas[0])]
    # What all settings share is passed once.
    axes = [None if all(np.array_equal(x, column[0]) for x in column) else 0 for column in columns]
    arrays = [x[0] if axis is None else np.stack(x) for x, axis in zip(columns, axes, strict=True)]
    return jax.vmap(partial(plain, tol=tol), (*axes, 0)), [*arrays, np.array(gammas)]
