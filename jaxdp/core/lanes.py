"""Control flow that stays cheap under `vmap`, where each member of the batch is a *lane*.

Under `vmap`, `lax.cond` runs both branches and `lax.while_loop` batches its counters. Deciding on
"any lane" instead keeps a branch a branch, and a counter a scalar.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def any_lane(flag: Array) -> Array:
    """Whether the scalar `flag` holds in any lane of the enclosing `vmap`s."""
    return flag


@any_lane.def_vmap
def _any_lane_rule(_size: int, _batched: Any, flag: Array) -> tuple[Array, bool]:
    return any_lane(flag.any(axis=0)), False


def select(flag: Array, chosen: T, otherwise: T) -> T:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


@jax.custom_batching.custom_vmap
def if_live(live: Array, new: T, old: T) -> T:
    """`select`, inside a loop or a branch that is entered only if some lane is live.

    With no `vmap` there is one lane, and so nothing to compile.
    """
    return new


@if_live.def_vmap
def _if_live_rule(size: int, varies: Any, *arguments: Any) -> tuple[Any, Any]:
    axes = jax.tree.map(lambda has_lanes: 0 if has_lanes else None, tuple(varies))
    chosen = jax.vmap(select, axes, axis_size=size)(*arguments)
    return chosen, jax.tree.map(lambda _: True, chosen)


def per_lane(flag: Array, tree: T) -> T:
    """The same values, but batched wherever `flag` is.

    `vmap` traces a loop again each time it finds one more part of the carry to be batched.
    """
    return select(flag, tree, tree)


def when(flag: Array | bool, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` in the lanes where `flag` holds. Costs nothing if it holds in none.

    A Python `False` keeps `compute` out of the trace altogether.
    """
    if isinstance(flag, bool):
        return compute() if flag else otherwise
    return lax.cond(any_lane(flag), lambda: if_live(flag, compute(), otherwise), lambda: otherwise)


def repeat(unfinished: Callable[[Array, T], Array], step: Callable[[Array, T], T], start: T) -> T:
    """`state = step(n, state)` for n = 0, 1, ... while `unfinished(n, state)`."""
    zero = jnp.int32(0)
    return lax.while_loop(
        lambda carry: unfinished(*carry),
        lambda carry: (carry[0] + 1, step(*carry)),
        per_lane(unfinished(zero, start), (zero, start)),
    )[1]
