"""Calling NumPy code from a compiled program, where that is allowed.

That is on a CPU or a GPU, in a program that is neither exported nor split over devices by XLA. Only
the lowering knows these things, so the choice is made there, and XLA drops the branch not taken.
A GPU copies the arguments to the host and back, but only when it reaches the call.
"""

import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir

from jaxdp.core.control import when
from jaxdp.unstable.internals import Primitive
from jaxdp.unstable.meshes import is_partitioned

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


def call(function: str, like: T, *arguments: Any) -> T:
    """`function(*arguments)` on NumPy arrays, with results like these. It must be pure.

    The function is named as "module:function", and is imported when it is first needed. SciPy takes
    as long to import as a small solve takes to compile, and few calls need it.

    It has no rule for `vmap`, and so belongs inside both `lane_by_lane` and `either`.
    """
    leaves, inputs = jax.tree.flatten(arguments)
    results, outputs = jax.tree.flatten(like)
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results)
    flat = _call.bind(*leaves, function=function, inputs=inputs, shapes=shapes)
    whole = (
        lax.bitcast_convert_type(x, like.dtype) if like.dtype.itemsize == 8 else x
        for x, like in zip(flat, shapes, strict=True)
    )
    return jax.tree.unflatten(outputs, whole)


def _as_sent(like: Any) -> Any:
    """How a result comes back: a 64-bit number as two 32-bit words.

    The function runs in a thread of XLA's, which does not see a caller's local `jax.enable_x64`.
    JAX would round its results to 32 bits there.
    """
    if like.dtype.itemsize == 8:
        return jax.core.ShapedArray((*like.shape, 2), np.uint32)
    return jax.core.ShapedArray(like.shape, like.dtype)


def _can_call(context: Any) -> bool:
    module = context.module_context
    if is_partitioned(context) or module.lowering_parameters.for_export:
        return False
    try:
        has_backend = module.get_backend(optional=True) is not None
    except RuntimeError:  # The program is for a kind of device that this machine does not have.
        has_backend = False
    return has_backend and module.platforms[0] in ("cpu", "cuda", "rocm")


def _lower_call(context: Any, *operands: Any, function: Any, inputs: Any, shapes: Any) -> Any:
    sent = context.avals_out
    if not _can_call(context):
        zeros = mlir.lower_fun(lambda: [jnp.zeros(x.shape, x.dtype) for x in sent])
        return zeros(context.replace(avals_in=()))

    def flat(*leaves: np.ndarray) -> tuple[np.ndarray, ...]:
        with np.errstate(all="ignore"):
            results = jax.tree.leaves(
                pkgutil.resolve_name(function)(*jax.tree.unflatten(inputs, leaves))
            )
            return tuple(
                np.ascontiguousarray(x, like.dtype).view(aval.dtype).reshape(aval.shape)
                for x, like, aval in zip(results, shapes, sent, strict=True)
            )

    # `jax.pure_callback` would make JAX arrays of the arguments, which waits for a thread that may
    # itself be waiting for this program.
    options: Any = {"has_side_effect": False, "returns_token": False}
    avals = context.avals_in, sent
    return mlir.emit_python_callback(context, flat, None, list(operands), *avals, **options)[0]


_is_near = Primitive("jaxdp_has_host")
_is_near.def_abstract_eval(lambda: jax.core.ShapedArray((), bool))
_is_near.def_impl(jax.jit(_is_near.bind))
mlir.register_lowering(_is_near, lambda context: [mlir.ir_constant(np.bool_(_can_call(context)))])

_call = Primitive("jaxdp_on_host")
_call.multiple_results = True
_call.def_abstract_eval(lambda *_, shapes, **__: [_as_sent(x) for x in shapes])
_call.def_impl(lambda *leaves, **static: jax.jit(lambda *x: _call.bind(*x, **static))(*leaves))
mlir.register_lowering(_call, _lower_call)
