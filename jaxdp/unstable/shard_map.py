"""Running a function under `jax.shard_map` without its checks.

By default `shard_map` marks each array as varying between the devices or not, and requires every
loop to keep those marks. jaxdp's functions never communicate between devices, so it is enough to
say that every result varies wherever an argument does. The primitive here says that, and hides the
function from the checks. It hides the function's derivatives and batches in the same way.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import config
from jax.interpreters import ad, batching, mlir

from jaxdp.unstable import jaxprs
from jaxdp.unstable.internals import Primitive

T = TypeVar("T")


def unchecked() -> AbstractContextManager[Any]:
    """A context in which `shard_map` neither marks nor checks what varies."""
    return config._check_vma(False)


def call(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, for pytrees of arrays. The function must capture no tracers."""
    if not config._check_vma.value:
        return function(*arguments)
    leaves, structure = jax.tree.flatten(arguments)
    if not (axes := frozenset().union(*map(_varying, leaves))):
        return function(*arguments)
    with unchecked():
        trace = jax.make_jaxpr(
            lambda *flat: function(*structure.unflatten(flat)), return_shape=True
        )
        jaxpr, results = trace(*(_marked(jax.typeof(x), frozenset()) for x in leaves))
    # The transpose of this cast is what sums the gradient of a shared argument over the devices.
    leaves = [lax.pcast(x, tuple(sorted(axes - _varying(x))), to="varying") for x in leaves]
    return jax.tree.structure(results).unflatten(_hidden.bind(*leaves, jaxpr=jaxpr))


def _varying(array: Any) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def _marked(aval: Any, axes: frozenset[Any]) -> Any:
    return aval.update(manual_axis_type=aval.manual_axis_type.update(varying=axes))


_hidden = Primitive("jaxdp_unchecked")
_hidden.multiple_results = True


@_hidden.def_abstract_eval
def _shapes(*inputs: Any, jaxpr: Any) -> list[Any]:
    return [_marked(x, inputs[0].manual_axis_type.varying) for x in jaxpr.out_avals]


def _lower(context: Any, *operands: Any, jaxpr: Any) -> Any:
    with unchecked():
        lower = mlir.lower_fun(lambda *inputs: jaxprs.evaluate(jaxpr, inputs))
        return lower(context.replace(avals_in=jaxpr.in_avals), *operands)


def _batch(inputs: Sequence[Any], axes: Sequence[Any], *, jaxpr: Any) -> tuple[Any, Any]:
    outputs = call(jax.vmap(lambda *x: jaxprs.evaluate(jaxpr, x), tuple(axes)), *inputs)
    return outputs, [0] * len(outputs)


def _real_outputs(jaxpr: Any, fixed: dict[int, Any]) -> Callable[[dict[int, Any]], dict[int, Any]]:
    """The outputs that can have a derivative, as a function of the inputs that are not fixed."""

    def compute(free: dict[int, Any]) -> dict[int, Any]:
        inputs = fixed | free
        outputs = jaxprs.evaluate(jaxpr, [inputs[i] for i in range(len(inputs))])
        return {i: x for i, x in enumerate(outputs) if jnp.issubdtype(x.dtype, jnp.inexact)}

    return compute


def _differentiate(inputs: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any) -> Any:
    def forward(point: dict[int, Any], moved: dict[int, Any]) -> dict[int, Any]:
        return jax.jvp(_real_outputs(jaxpr, point), ({i: point[i] for i in moved},), (moved,))[1]

    outputs = _hidden.bind(*inputs, jaxpr=jaxpr)
    moved = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    slopes = call(forward, dict(enumerate(inputs)), moved)
    zeros = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in outputs]
    return outputs, [slopes.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *inputs: Any, jaxpr: Any) -> list[Any]:
    free = {i: x.aval for i, x in enumerate(inputs) if ad.is_undefined_primal(x)}

    def backward(fixed: dict[int, Any], weights: dict[int, Any]) -> dict[int, Any]:
        def weighted(free: dict[int, Any]) -> dict[int, Any]:
            return {i: x for i, x in _real_outputs(jaxpr, fixed)(free).items() if i in weights}

        origin = {i: jnp.zeros(x.shape, x.dtype) for i, x in free.items()}
        return jax.vjp(weighted, origin)[1](weights)[0]

    fixed = {i: x for i, x in enumerate(inputs) if i not in free}
    weights = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    found = call(backward, fixed, weights) if weights else {}
    return [found.get(i) for i in range(len(inputs))]


mlir.register_lowering(_hidden, _lower)
batching.primitive_batchers[_hidden] = _batch
ad.primitive_jvps[_hidden] = _differentiate
ad.primitive_transposes[_hidden] = _transpose
