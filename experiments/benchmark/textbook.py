"""What a JAX user writes in place of a library."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax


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
