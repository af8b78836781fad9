"""The inner loop of every sweeping algorithm."""

from collections.abc import Callable
from typing import Any

from jax import Array, lax


def sweeps(
    step: Callable[[Any, Array, Any], Array], mdp: Any, value: Array, gamma: Any, count: Array | int
) -> Array:
    """`value = step(mdp, value, gamma)`, `count` times."""
    if isinstance(count, int) and count == 1:
        return step(mdp, value, gamma)
    return lax.fori_loop(0, count, lambda _, v: step(mdp, v, gamma), value)
