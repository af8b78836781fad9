"""Programs with rare stages, which are compiled only when the data asks for them.

A program is a Python function that calls jitted stages, and asks `Stages.when` about the rare ones.
`call` binds it as one JAX primitive, which leaves the choice to whoever runs it:

- An eager call looks at each flag, and so never compiles a stage that it does not enter.
- `jit` cannot look. It compiles every stage, each behind a branch.
- A sweep compiles none at first, learns which were missed, and compiles again. See `sweeps.demand`.

The primitive also gives `vmap` one rule for all solvers and models, which is in `tiles`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.interpreters import batching, mlir, partial_eval

from jaxdp.core import lanes, tiles
from jaxdp.unstable.internals import Primitive

T = TypeVar("T")

NONE, ALL = 0, -1
"""Sets of rare stages are bit masks. A program gives each of its stages a bit."""


@dataclasses.dataclass
class Stages:
    """Decides which rare stages of one run are entered."""

    platform: str
    wanted: Any
    """The program's result, with True in place of each array that the caller reads."""
    varies: Any
    """Under `vmap`, its arguments with True for each array that the lanes do not share."""
    compiled: int | None
    """The rare stages to compile, or None if the flags are concrete."""
    missed: Any = NONE
    """The stages that were needed and not compiled. If there are any, the result is void."""

    def include(self, stage: int, flag: Array | bool) -> bool:
        """Whether the code of this stage is to be run or traced."""
        if self.compiled is None or flag is False:
            return bool(flag)
        if flag is True or self.compiled & stage == stage:
            return True
        self.missed |= jnp.where(flag, np.int32(stage), np.int32(NONE))
        return False

    def when(self, stage: int, flag: Array | bool, compute: Callable[[], T], otherwise: T) -> T:
        """`compute()` where `flag` holds."""
        if not self.include(stage, flag):
            return otherwise
        return compute() if self.compiled is None else lanes.when(flag, compute, otherwise)


def widened(compiled: int, missed: int) -> int:
    """The stages to compile next. After a second miss it is all, to bound the compiling."""
    return missed if compiled == NONE else ALL


def union(masks: Array) -> Array:
    """The stages that are in any of these sets, by a reduction that works across devices."""
    masks = jnp.ravel(masks)
    if len(masks) == 1:
        return masks[0]
    bits = jnp.left_shift(1, jnp.arange(32, dtype=jnp.int32))
    return (masks[:, None] & bits[None] != 0).any(0) @ bits


class Call(NamedTuple):
    """The static parameter of the primitive."""

    program: Callable[..., Any]
    arguments: Any
    results: Any
    """The tree structures."""
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    wanted: tuple[bool, ...]
    batch: tiles.Batch
    compiled: int = ALL

    def run(self, platform: str, compiled: int | None, *leaves: Any) -> list[Any]:
        """One lane's flat results, and last the stages that it missed."""
        varies = self.arguments.unflatten(map(any, self.batch.varies)) if self.batch.sizes else None
        stages = Stages(platform, self.results.unflatten(self.wanted), varies, compiled)
        results = self.program(stages, *jax.tree.unflatten(self.arguments, leaves))
        kept = zip(jax.tree.leaves(results), self.wanted, self.shapes, strict=True)
        flat = [x if is_read else jnp.zeros_like(shape) for x, is_read, shape in kept]
        return [*flat, stages.missed if isinstance(stages.missed, Array) else np.int32(NONE)]


def call(program: Callable[..., T], arguments: tuple[Any, ...], like: T, lane_bytes: int) -> T:
    """`program(stages, *arguments)`. It has no derivative of its own.

    Args:
        program: hashable, and equal to another only if it runs the same code.
        arguments: pytrees of arrays.
        like: the shapes of the result.
        lane_bytes: the size of the vector that the program's inner loop works on.
    """
    leaves, inputs = jax.tree.flatten(arguments)
    shapes, outputs = jax.tree.flatten(like)
    batch = tiles.Batch((), ((),) * len(leaves), lane_bytes)
    static = Call(program, inputs, outputs, tuple(shapes), (True,) * len(shapes), batch)
    return jax.tree.unflatten(outputs, primitive.bind(*leaves, call=static)[:-1])


primitive = Primitive("jaxdp_solve")
primitive.multiple_results = True


def _traced(*leaves: Any, call: Call, platform: str) -> list[Any]:
    one_lane = functools.partial(call.run, platform, call.compiled)
    *results, missed = tiles.over_lanes(one_lane, leaves, call.batch, platform)
    return [*results, union(missed)]


_compiled = jax.jit(_traced, static_argnames=("call", "platform"))


@primitive.def_impl
def _eagerly(*leaves: Any, call: Call) -> list[Any]:
    placed = next((x for x in leaves if isinstance(x, Array)), None)
    platform = jax.default_backend() if placed is None else next(iter(placed.devices())).platform
    if not call.batch.sizes:
        return call.run(platform, None, *leaves)
    call = call._replace(compiled=NONE)
    while missed := int((results := _compiled(*leaves, call=call, platform=platform))[-1]):
        call = call._replace(compiled=widened(call.compiled, missed))
    return results


@primitive.def_abstract_eval
def _shapes(*_: Any, call: Call) -> list[Any]:
    results = [jax.core.ShapedArray(call.batch.sizes + x.shape, x.dtype) for x in call.shapes]
    return [*results, jax.core.ShapedArray((), np.int32)]


def _batched(leaves: list[Any], axes: list[int | None], *, call: Call) -> tuple[Any, Any]:
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    leaves = [jnp.moveaxis(x, axis, 0) if axis else x for x, axis in zip(leaves, axes, strict=True)]
    batch = call.batch.inside(size, [axis is not None for axis in axes])
    return primitive.bind(*leaves, call=call._replace(batch=batch)), [0] * len(call.shapes) + [None]


def _pruned(is_read: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """JAX's removal of dead code tells the program which of its results are read."""
    equation = rest[-1]  # Newer versions of JAX pass more before it.
    if not any(is_read):
        return [False] * len(equation.invars), None
    call = equation.params["call"]._replace(wanted=tuple(is_read[:-1]))
    return [True] * len(equation.invars), equation.replace(params={"call": call})


batching.primitive_batchers[primitive] = _batched
partial_eval.dce_rules[primitive] = _pruned
mlir.register_lowering(primitive, mlir.lower_fun(functools.partial(_traced, platform="gpu")))
mlir.register_lowering(primitive, mlir.lower_fun(functools.partial(_traced, platform="cpu")), "cpu")
