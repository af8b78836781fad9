"""Calling NumPy code from a compiled program, where that is cheap and allowed.

That is on a CPU, in a program that is neither exported nor split over devices by XLA. Only the
lowering knows these things, so the choice is made there, and XLA drops the branch not taken.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir

from jaxdp.core.lanes import when
from jaxdp.unstable.internals import Primitive

T = TypeVar("T")


def either(on_host: Callable[[], T], on_device: Callable[[], T]) -> T:
    """`on_host()` where `call` works, and `on_device()` elsewhere."""
    return lax.cond(_is_near.bind(), on_host, on_device)


def lane_by_lane(flag: Array, compute: Callable[..., T], otherwise: T, *arguments: Any) -> T:
    """`compute(*arguments)` in the lanes where `flag` holds, one lane at a time."""

    @jax.custom_batching.sequential_vmap
    def one_lane(flag: Array, otherwise: T, arguments: Any) -> T:
        return lax.cond(flag, lambda: compute(*arguments), lambda: otherwise)

    return when(flag, lambda: one_lane(flag, otherwise, arguments), otherwise)


def call(function: Callable[..., T], like: T, *arguments: Any) -> T:
    """`function(*arguments)` on NumPy arrays, with results like these. It must be pure.

    It has no rule for `vmap`, and so belongs inside both `lane_by_lane` and `either`.
    """
    leaves, inputs = jax.tree.flatten(arguments)
    results, outputs = jax.tree.flatten(like)
    shapes = tuple(jax.core.ShapedArray(x.shape, x.dtype) for x in results)
    flat = _call.bind(*leaves, function=function, inputs=inputs, shapes=shapes)
    return jax.tree.unflatten(outputs, flat)


def _can_call(context: Any) -> bool:
    module = context.module_context
    axes = module.axis_context
    if hasattr(axes, "manual_axes"):  # Inside `shard_map` each device may have its own program.
        is_whole = set(axes.manual_axes) == set(axes.mesh.axis_names)
    else:
        is_whole = getattr(axes, "num_devices", 1) == 1
    is_exported = module.lowering_parameters.for_export
    return tuple(module.platforms) == ("cpu",) and is_whole and not is_exported


def _lower_call(context: Any, *operands: Any, function: Any, inputs: Any, shapes: Any) -> Any:
    if not _can_call(context):
        zeros = mlir.lower_fun(lambda *_: [jnp.zeros(x.shape, x.dtype) for x in shapes])
        return zeros(context, *operands)

    def flat(*leaves: np.ndarray) -> tuple[np.ndarray, ...]:
        with np.errstate(all="ignore"):
            results = jax.tree.leaves(function(*jax.tree.unflatten(inputs, leaves)))
            return tuple(np.asarray(x, like.dtype) for x, like in zip(results, shapes, strict=True))

    # `jax.pure_callback` would make JAX arrays of the arguments, which waits for a thread that may
    # itself be waiting for this program.
    avals = context.avals_in, context.avals_out
    options: Any = {"has_side_effect": False, "returns_token": False}
    return mlir.emit_python_callback(context, flat, None, list(operands), *avals, **options)[0]


_is_near = Primitive("jaxdp_has_host")
_is_near.def_abstract_eval(lambda: jax.core.ShapedArray((), bool))
_is_near.def_impl(jax.jit(_is_near.bind))
mlir.register_lowering(_is_near, lambda context: [mlir.ir_constant(np.bool_(_can_call(context)))])

_call = Primitive("jaxdp_on_host")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, shapes, **__: shapes)
_call.def_impl(lambda *leaves, **static: jax.jit(lambda *x: _call.bind(*x, **static))(*leaves))
mlir.register_lowering(_call, _lower_call)
