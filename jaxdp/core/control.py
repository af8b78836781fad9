"""Loops and branches that stay cheap under `vmap`, where each member of the batch is a *lane*.

Under `vmap`, `lax.cond` runs both branches and `lax.while_loop` batches its counters. Deciding on
"any lane" instead keeps a branch a branch, and a counter a scalar.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.core.checks import is_traced
from jaxdp.core.pytrees import STATIC, model
from jaxdp.core.reductions import stacked

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def any_lane(flag: Array) -> Array:
    """Whether the scalar `flag` holds in any lane of the enclosing `vmap`s."""
    return flag


any_lane.def_vmap(lambda _size, _batched, flag: (any_lane(flag.any(axis=0)), False))


@jax.custom_batching.custom_vmap
def _true_unless_batched(flag: Array) -> Array:
    return jnp.bool_(True)


_true_unless_batched.def_vmap(lambda _size, _batched, flag: (flag, True))


def select(flag: Array, chosen: T, otherwise: T) -> T:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(flag, a, b), chosen, otherwise)


def select_active(active: Array, new: T, old: T) -> T:
    """`select`, inside a loop or a branch that is entered only if some lane is active.

    With no `vmap` there is one lane, which must then be active, so the compiler drops the choice.
    """
    return select(_true_unless_batched(active), new, old)


def batch_like(flag: Array, tree: T) -> T:
    """The same values, but batched wherever `flag` is, for the start of a loop.

    `vmap` traces a loop again each time it finds one more part of the carry to be batched.
    """
    return select(flag, tree, tree)


def when(flag: Array | bool, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` in the lanes where `flag` holds. Costs nothing if it holds in none.

    A Python `False` keeps `compute` out of the trace altogether.
    """
    if isinstance(flag, bool):
        return compute() if flag else otherwise
    return lax.cond(
        any_lane(flag), lambda: select_active(flag, compute(), otherwise), lambda: otherwise
    )


def while_any(unfinished: Callable[[T], Array], step: Callable[[T], T], start: T) -> T:
    """Loop while any lane is unfinished. `step` must leave the others as they are."""
    return lax.while_loop(lambda state: any_lane(unfinished(state)), step, start)


def repeat(unfinished: Callable[[Array, T], Array], step: Callable[[Array, T], T], start: T) -> T:
    """`state = step(n, state)` for n = 0, 1, ... while `unfinished(n, state)`."""
    zero = jnp.int32(0)
    return lax.while_loop(
        lambda carry: unfinished(*carry),
        lambda carry: (carry[0] + 1, step(*carry)),
        batch_like(unfinished(zero, start), (zero, start)),
    )[1]


@model
class Packed(Generic[T]):
    """A pytree of scalars, held as one vector.

    XLA compiles a kernel for each array that a loop carries or a program returns, and reading each
    from an accelerator is a wait of its own.
    """

    vector: Array
    structure: Any = dataclasses.field(metadata=STATIC)
    are_flags: tuple[bool, ...] = dataclasses.field(metadata=STATIC)

    def unpack(self) -> T:
        """The scalars. Those that were not flags share the widest of their types."""
        vector = self.vector if is_traced(self.vector) else np.asarray(self.vector)
        pairs = zip(vector, self.are_flags, strict=True)
        return self.structure.unflatten(x.astype(bool) if is_flag else x for x, is_flag in pairs)


def pack(scalars: T) -> Packed[T]:
    """The inverse of `Packed.unpack`."""
    leaves, structure = jax.tree.flatten(scalars)
    dtype, are_flags = jnp.result_type(*leaves), (jnp.result_type(x) == np.bool_ for x in leaves)
    return Packed(stacked(*(jnp.asarray(x, dtype) for x in leaves)), structure, tuple(are_flags))
