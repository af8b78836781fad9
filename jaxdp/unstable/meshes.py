"""Running a function where JAX's types say how arrays lie on a mesh of devices.

Under `jax.shard_map` each array is marked as varying between the devices or not. Under a `vmap`
over an explicitly sharded axis, each says whether it has that axis. Every loop must keep those
marks, which one that starts from constants does not. But jaxdp's functions never communicate
between devices, so their results simply lie as their arguments do. The primitive here says that,
and hides the function from the types. It hides the function's derivatives and batches in the same
way.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import config, core
from jax._src.sharding_impls import SPMDAxisContext
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jaxdp.unstable.internals import Primitive

T = TypeVar("T")
Flat = Callable[..., list[Any]]
Some = dict[int, Any]
"""Some inputs or outputs of a flat function, by their places."""


def unchecked() -> AbstractContextManager[Any]:
    """A context in which `shard_map` neither marks nor checks what varies."""
    return config._check_vma(False)


def call(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, for pytrees of arrays. The function must capture no tracers."""
    leaves, structure = jax.tree.flatten(arguments)
    types: list[Any] = [x.aval for x in leaves if isinstance(x, core.Tracer)]
    axes = frozenset().union(*(x.manual_axis_type.varying for x in types))
    is_split = core.get_axis_env().explicit_mesh_axis_names or any(
        any(x.sharding.spec) for x in types
    )
    if not types or not (axes or is_split):
        return function(*arguments)

    def run(*leaves: Any) -> T:
        return function(*jax.tree.unflatten(structure, leaves))

    with _plainly():
        results = jax.eval_shape(run, *(_plain(jax.typeof(x)) for x in leaves))
    shapes, outputs = jax.tree.flatten(results)
    # The transpose of this cast is what sums the gradient of a shared argument over the devices.
    leaves = [_vary(x, axes) for x in leaves]
    flat = {"function": lambda *x: jax.tree.leaves(run(*x)), "shapes": tuple(map(_plain, shapes))}
    return jax.tree.unflatten(outputs, _hidden.bind(*leaves, **flat, has_x64=jax.enable_x64.value))


def _vary(array: Any, axes: frozenset[Any]) -> Any:
    missing = axes - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(missing), to="varying") if missing else array


def _plain(like: Any) -> Any:
    """The type of an array, with no marks."""
    return core.ShapedArray(like.shape, like.dtype, like.weak_type)


@contextlib.contextmanager
def _plainly() -> Iterator[None]:
    split = core.get_axis_env().explicit_mesh_axis_names
    with unchecked(), core.remove_explicit_mesh_axis_names(split):
        yield


def is_partitioned(context: Any) -> bool:
    """Whether XLA will split the program that is being lowered over several devices."""
    axes = context.module_context.axis_context
    if isinstance(
        axes, SPMDAxisContext
    ):  # Inside `shard_map` each device may have its own program.
        return set(axes.manual_axes) != set(axes.mesh.axis_names)
    return axes.num_devices > 1


def lower_plainly(function: Flat, has_x64: bool, context: Any, *operands: Any) -> Any:
    """Trace and lower a function, on unmarked types and in the precision of its caller.

    That happens late, when the caller may have left its `jax.enable_x64`.
    """
    with _plainly(), jax.enable_x64(has_x64):
        plain = context.replace(avals_in=[_plain(x) for x in context.avals_in])
        return mlir.lower_fun(function)(plain, *operands)


_hidden = Primitive("jaxdp_on_mesh")
_hidden.multiple_results = True


@_hidden.def_impl
def _run_eagerly(*inputs: Any, function: Flat, **_: Any) -> list[Any]:
    return function(*inputs)


@_hidden.def_abstract_eval
def _shapes(*inputs: Any, shapes: Sequence[Any], **_: Any) -> list[Any]:
    like = max(inputs, key=lambda x: not x.sharding.mesh.empty)
    whole = like.sharding.update(spec=PartitionSpec())
    return [x.update(sharding=whole, manual_axis_type=like.manual_axis_type) for x in shapes]


def _lower(context: Any, *operands: Any, function: Flat, has_x64: bool, **_: Any) -> Any:
    return lower_plainly(function, has_x64, context, *operands)


def _batch(inputs: Sequence[Any], axes: Sequence[Any], *, function: Flat, **_: Any) -> Any:
    def run(*inputs: Any) -> list[Any]:
        placed = [(jax.typeof(x).sharding, axis) for x, axis in zip(inputs, axes, strict=True)]
        split = [x.update(spec=(x.spec[i],)) for x, i in placed if i is not None and x.spec[i]]
        outputs = call(jax.vmap(function, tuple(axes)), *inputs)
        return jax.reshard(outputs, split[0]) if split else outputs

    outputs = jax.jit(run)(*inputs)  # Even an eager batch needs types to be hidden from.
    return outputs, [0] * len(outputs)


def _real_outputs(function: Flat, fixed: Some, free: Some) -> Some:
    """Those that can have a derivative."""
    inputs = fixed | free
    outputs = function(*(inputs[i] for i in range(len(inputs))))
    return {i: x for i, x in enumerate(outputs) if jnp.issubdtype(x.dtype, jnp.inexact)}


def _differentiate(inputs: Sequence[Any], tangents: Sequence[Any], **static: Any) -> Any:
    def forward(point: Some, moved: Some) -> Some:
        compute = functools.partial(_real_outputs, static["function"], point)
        return jax.jvp(compute, ({i: point[i] for i in moved},), (moved,))[1]

    outputs = _hidden.bind(*inputs, **static)
    moved = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    slopes = call(forward, dict(enumerate(inputs)), moved)
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]
    return outputs, [slopes.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *inputs: Any, function: Flat, **_: Any) -> list[Any]:
    free = {i: x.aval for i, x in enumerate(inputs) if ad.is_undefined_primal(x)}

    def backward(fixed: Some, weights: Some) -> Some:
        def weighted(free: Some) -> Some:
            return {i: x for i, x in _real_outputs(function, fixed, free).items() if i in weights}

        origin = {i: jnp.zeros(x.shape, x.dtype) for i, x in free.items()}
        return jax.vjp(weighted, origin)[1](weights)[0]

    fixed = {i: x for i, x in enumerate(inputs) if i not in free}
    weights = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    found = call(backward, fixed, weights) if weights else {}
    for i in found:
        if any(free[i].sharding.spec):
            found[i] = jax.reshard(found[i], free[i].sharding)
    return [found.get(i) for i in range(len(inputs))]


mlir.register_lowering(_hidden, _lower)
batching.primitive_batchers[_hidden] = _batch
ad.primitive_jvps[_hidden] = _differentiate
ad.primitive_transposes[_hidden] = _transpose
