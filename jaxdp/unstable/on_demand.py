"""Programs with rare branches, which are compiled only when the data asks for them.

A program is a Python function that calls compiled functions, and asks `Branches.when` about the
rare ones. `call` binds it as one JAX primitive, which leaves the choice to whoever runs it:

- An eager call looks at each flag, and so never compiles a branch that it does not enter.
- `jit` cannot look. It compiles every branch.
- A sweep compiles none at first, learns which were missed, and compiles again. See `run_jaxpr`.

The primitive also gives `vmap` one rule for all solvers and models: it runs the lanes in tiles.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import batching, mlir, partial_eval

from jaxdp.core import control as lanes
from jaxdp.core import tiles
from jaxdp.unstable import jaxprs, meshes
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.internals import Primitive

T = TypeVar("T")


class Rarity(enum.IntEnum):
    """How seldom a branch is needed. A program that holds one also holds all that are less rare."""

    COMMON = 0
    OCCASIONAL = 1
    UNUSUAL = 2
    RARE = 3
    RAREST = 4

    def after_missing(self, missed: int) -> "Rarity":
        """What to compile next. After a second miss it is everything, to bound the compiling."""
        return Rarity(missed) if self is Rarity.COMMON else Rarity.RAREST


@dataclasses.dataclass
class Branches:
    """Decides which rare branches of one run are entered."""

    wanted: Any
    """The program's result, with True in place of each array that the caller reads."""
    varies: Any
    """Under `vmap`, its arguments with True for each array that the lanes do not share."""
    held: Rarity | None
    """The rarest branches to compile, or None if the flags are concrete."""
    missed: Any = Rarity.COMMON
    """The rarest branch that was needed and not compiled. If there is one, the result is void."""

    def includes(self, rarity: Rarity, flag: Array | bool) -> bool:
        """Whether the code of a branch is to be run or traced."""
        if self.held is None or flag is False:
            return bool(flag)
        if flag is True or rarity <= self.held:
            return True
        self.missed = jnp.maximum(jnp.int32(self.missed), flag * np.int32(rarity))
        return False

    def when(self, rarity: Rarity, flag: Array | bool, compute: Callable[[], T], otherwise: T) -> T:
        """`compute()` where `flag` holds."""
        if not self.includes(rarity, flag):
            return otherwise
        return compute() if self.held is None else lanes.when(flag, compute, otherwise)


class Call(NamedTuple):
    """The static parameter of the primitive."""

    program: Callable[..., Any]
    arguments: Any
    results: Any
    """The tree structures."""
    shapes: tuple[jax.ShapeDtypeStruct, ...]
    wanted: tuple[bool, ...]
    batch: tiles.Batch
    lane_bytes: int
    has_x64: bool
    held: Rarity = Rarity.RAREST

    def run_lane(self, held: Rarity | None, *leaves: Any) -> list[Any]:
        """One lane's flat results, and last the rarest branch that it missed."""
        varies = self.arguments.unflatten(map(any, self.batch.varies)) if self.batch.sizes else None
        branches = Branches(self.results.unflatten(self.wanted), varies, held)
        with jax.numpy_dtype_promotion("standard"):
            results = self.program(branches, *self.arguments.unflatten(leaves))
        kept = zip(jax.tree.leaves(results), self.wanted, self.shapes, strict=True)
        flat = [x if is_read else jnp.zeros_like(shape) for x, is_read, shape in kept]
        return [*flat, branches.missed if isinstance(branches.missed, Array) else np.int32(0)]


def call(program: Callable[..., T], arguments: tuple[Any, ...], like: T, lane_bytes: int) -> T:
    """`program(branches, *arguments)`. It has no derivative of its own.

    Args:
        program: hashable, and equal to another only if it runs the same code.
        arguments: pytrees of arrays.
        like: the shapes of the result.
        lane_bytes: the size of the vector that the program's inner loop works on.
    """
    leaves, inputs = jax.tree.flatten(arguments)
    shapes, outputs = jax.tree.flatten(like)
    layout = tuple(shapes), (True,) * len(shapes), tiles.Batch((), ((),) * len(leaves))
    static = Call(program, inputs, outputs, *layout, lane_bytes, jax.enable_x64.value)
    return jax.tree.unflatten(
        outputs, meshes.call(lambda *x: primitive.bind(*x, call=static)[:-1], *leaves)
    )


primitive = Primitive("jaxdp_solve")
primitive.multiple_results = True


def _run_lanes(*leaves: Any, call: Call, in_tiles: bool = True) -> list[Any]:
    one_lane = functools.partial(call.run_lane, call.held)
    most = call.batch.tile_size(leaves, call.lane_bytes)
    *results, missed = tiles.map_lanes(one_lane, leaves, call.batch, most if in_tiles else None)
    return [*results, jnp.max(missed, initial=0)]


_compiled_lanes = compiled(_run_lanes)


@primitive.def_impl
def _run_eagerly(*leaves: Any, call: Call) -> list[Any]:
    if not call.batch.sizes:
        return call.run_lane(None, *leaves)
    call = call._replace(held=Rarity.COMMON)
    while missed := int((results := _compiled_lanes(*leaves, call=call))[-1]):
        call = call._replace(held=call.held.after_missing(missed))
    return results


@primitive.def_abstract_eval
def _shapes(*_: Any, call: Call) -> list[Any]:
    results = [jax.core.ShapedArray(call.batch.sizes + x.shape, x.dtype) for x in call.shapes]
    return [*results, jax.core.ShapedArray((), np.int32)]


def _batch(leaves: list[Any], axes: list[int | None], *, call: Call) -> tuple[Any, Any]:
    leaves = [jnp.moveaxis(x, axis, 0) if axis else x for x, axis in zip(leaves, axes, strict=True)]
    varies = [axis is not None for axis in axes]
    batch = call.batch.inside(leaves[varies.index(True)].shape[0], varies)
    return primitive.bind(*leaves, call=call._replace(batch=batch)), [0] * len(call.shapes) + [None]


def _lower(context: Any, *operands: Any, call: Call) -> Any:
    # XLA can share out one batch among devices, but not a loop over its tiles.
    run = functools.partial(_run_lanes, call=call, in_tiles=not meshes.is_partitioned(context))
    if not all(call.wanted):
        run = functools.partial(jaxprs.run_pruned, run)
    return meshes.lower_plainly(run, call.has_x64, context, *operands)


def _prune(is_read: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """JAX's removal of dead code tells the program which of its results are read."""
    equation = rest[-1]  # Newer versions of JAX pass more before it.
    if not any(is_read):
        return [False] * len(equation.invars), None
    call = equation.params["call"]._replace(wanted=tuple(is_read[:-1]))
    return [True] * len(equation.invars), equation.replace(params={"call": call})


batching.primitive_batchers[primitive] = _batch
partial_eval.dce_rules[primitive] = _prune
mlir.register_lowering(primitive, _lower)


def run_jaxpr(held: Rarity, jaxpr: Any, arguments: Sequence[Any]) -> tuple[list[Any], Any]:
    """Run a traced function whose programs hold only some branches. Gives the rarest missed too.

    A program inside a loop or a `cond` has no way to report what it missed, so it holds them all.
    """
    missed: Any = np.int32(0)

    def apply(equation: Any, inputs: list[Any]) -> list[Any]:
        nonlocal missed
        if equation.primitive is primitive:
            outputs = primitive.bind(*inputs, call=equation.params["call"]._replace(held=held))
            missed = jnp.maximum(missed, outputs[-1])
            return outputs
        inside, body = list(jaxprs.within(equation)), jaxprs.called(equation)
        if body is not None and any(each.primitive is primitive for each in inside):
            return jaxprs.evaluate(body, inputs, apply)
        if held < Rarity.RAREST and isinstance(missed, Array) and any(map(_needs_real, inside)):
            zeros = [jnp.zeros(x.aval.shape, x.aval.dtype) for x in equation.outvars]
            return lax.cond(missed == 0, lambda: jaxprs.bind(equation, inputs), lambda: zeros)
        return jaxprs.bind(equation, inputs)

    return jaxprs.evaluate(jaxprs.prune(jaxpr), arguments, apply), missed


def _needs_real(equation: Any) -> bool:
    """Whether a void result could do harm: a loop may never end, and a callback would see it."""
    return bool(equation.effects) or equation.primitive.name in ("while", "pure_callback")


def lane_sizes(jaxpr: Any, num_axes: int) -> tuple[int, int, int]:
    """What one setting of a traced function holds, in bytes. The setting is its last inputs.

    These are the vector that its loops work on, the other arrays that its programs do not share
    with other settings, and its largest array.
    """

    def size(variable: Any) -> int:
        return variable.aval.size * variable.aval.dtype.itemsize

    vector = own = largest = 1
    varies = [i >= len(jaxpr.invars) - num_axes for i in range(len(jaxpr.invars))]
    for equation, inputs in jaxprs.dependent_equations(jaxpr, varies):
        made = max(map(size, equation.outvars), default=1)
        largest = max(largest, made)
        if equation.primitive is primitive:
            call = equation.params["call"]
            vector = max(vector, call.lane_bytes * call.batch.total)
            own = max(own, sum(map(size, inputs)))
        elif equation.primitive.name in ("while", "scan"):
            vector = max(vector, made)
    return vector, own, largest
