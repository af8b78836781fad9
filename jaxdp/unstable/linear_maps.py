"""What the trace of a linear function shows: whether it is linear, and how much it can round."""

import functools
import math
from typing import Any, NamedTuple

import jax

from jaxdp.unstable import jaxprs
from jaxdp.unstable.internals import Literal, jaxprs_in_params
from jaxdp.unstable.tracing import Program, Traced, trace

_EXACT = {
    *("broadcast_in_dim", "concatenate", "convert_element_type", "copy", "neg", "pad", "reshape"),
    *("dynamic_slice", "dynamic_update_slice", "gather", "rev", "scatter", "select_n", "slice"),
    *("split", "squeeze", "stack", "tile", "transpose", "unstack"),
}
"""The primitives that only move numbers."""
_ROUNDS_ONCE = {"add", "add_any", "div", "mul", "sub"}


class Arithmetic(NamedTuple):
    """What a function does to its last argument."""

    terms: int
    """The most roundings on the way to one result. A sum of n terms counts as n."""
    work: int
    """About how many multiply-adds one call takes."""
    primitives: frozenset[str]
    dtypes: frozenset[Any]
    """The types that it passes through."""


@functools.lru_cache(maxsize=256)
def is_linear(program: Program) -> bool:
    """Whether the derivative by the last argument is computed without that argument.

    A constant term or a step has no derivative to show, so those need a test with numbers.
    """

    def slope(captured: Any, others: Any, at: Any, direction: Any) -> Any:
        return jax.jvp(functools.partial(Traced(program, captured), *others), (at,), (direction,))[
            1
        ]

    *others, last = program.arguments
    inputs = program.jaxpr.invars[: -len(jax.tree.leaves(program.arguments))]
    captured = tuple(jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in inputs)
    return not trace(slope, captured, others, last, last).program.dependence([-2]).any()


def without_nan_tests(function: Traced, *arguments: Any) -> Any:
    """`function(*arguments)`, as if no number that comes from the last argument could be NaN.

    `jnp.interp` tests for that, and so would not look linear, though it is on finite values. It
    also chooses between a number and its own `stop_gradient`, and here the number is taken.
    """

    def run(*inputs: Any) -> list[Any]:
        # These are keyed by identity, and hold their arrays so that no key is used again.
        derived = {id(inputs[-1]): inputs[-1]}
        false: dict[int, Any] = {}
        stopped: dict[int, Any] = {}

        def apply(equation: Any, given: list[Any]) -> list[Any]:
            name = equation.primitive.name
            if name == "jit":
                return jaxprs.evaluate(jaxprs.called(equation), given, apply)
            if name == "select_n" and id(given[0]) in false:
                return [given[1]]
            if name == "select_n" and all(
                stopped.get(id(x), [x])[0] is given[1] for x in given[2:]
            ):
                return [given[1]]
            results = jaxprs.bind(equation, given)
            if name == "stop_gradient":
                stopped[id(results[0])] = given[0], results[0]
            is_nan_test = name == "ne" and given[0] is given[1] and id(given[0]) in derived
            if is_nan_test or (name == "and" and any(id(x) in false for x in given)):
                false[id(results[0])] = results[0]
            if any(id(x) in derived for x in given):
                derived.update({id(x): x for x in results})
            return results

        return jaxprs.evaluate(function.program.jaxpr, inputs, apply)

    return jaxprs.run_pruned(run, *function.captured, *jax.tree.leaves(arguments))[0]


@functools.lru_cache(maxsize=256)
def measure(program: Program) -> Arithmetic:
    """Follow the last argument through a trace.

    Where the trace does not show how long a sum is, it is taken to cover that whole argument.
    """
    *_, last = program.jaxpr.invars
    walk = _Walk(last.aval.size)
    depths = walk.follow(program.jaxpr, [None] * (len(program.jaxpr.invars) - 1) + [0])
    seen = frozenset(walk.primitives), frozenset(walk.dtypes)
    return Arithmetic(max(depths[0] or 0, 1), walk.work, *seen)


def find_distinct(program: Program) -> tuple[slice, ...]:
    """The part of the result that all of it is copied from, if its last step is a broadcast."""
    (result,), last = program.jaxpr.outvars, program.jaxpr.eqns[-1:]
    is_copy = [False] * result.aval.ndim
    if last and last[0].primitive.name == "broadcast_in_dim" and last[0].outvars[0] is result:
        sizes = zip(
            last[0].params["broadcast_dimensions"], last[0].invars[0].aval.shape, strict=True
        )
        kept = {axis for axis, size in sizes if size > 1}
        is_copy = [axis not in kept for axis in range(result.aval.ndim)]
    return tuple(slice(1 if flag else None) for flag in is_copy)


class _Walk:
    """Gives each variable its depth: the roundings since the argument, or None if it is apart."""

    def __init__(self, longest_sum: int) -> None:
        self.longest_sum, self.work = longest_sum, 0
        self.primitives: set[str] = set()
        self.dtypes: set[Any] = set()

    def follow(self, jaxpr: Any, inputs: list[int | None]) -> list[int | None]:
        body = jaxprs.parts(jaxpr)[0]
        depths = dict(zip(body.invars, inputs, strict=True))

        def read(variables: Any) -> list[int | None]:
            return [None if isinstance(x, Literal) else depths.get(x) for x in variables]

        for equation in body.eqns:
            given = read(equation.invars)
            if not (known := [depth for depth in given if depth is not None]):
                continue
            if (inner := jaxprs.called(equation)) is not None:
                found = self.follow(inner, given)
            else:
                found = [max(known) + self._roundings(equation)] * len(equation.outvars)
            depths.update(zip(equation.outvars, found, strict=True))
        return read(body.outvars)

    def _roundings(self, equation: Any) -> int:
        name, settings = equation.primitive.name, equation.params
        self.primitives.add(name)
        self.dtypes.update(x.aval.dtype for x in equation.outvars)
        if name in ("scan", "cond"):
            before, times = self.work, settings.get("length", 1)
            bodies = jaxprs_in_params(settings)
            deepest = max(d or 0 for x in bodies for d in self.follow(x, [0] * len(x.invars)))
            self.work += (times - 1) * (self.work - before)
            return times * deepest
        shapes, size = [x.aval.shape for x in equation.invars], equation.outvars[0].aval.size
        if name == "dot_general":
            terms = math.prod(shapes[0][axis] for axis in settings["dimension_numbers"][0][0])
        elif name == "reduce_sum":
            terms = math.prod(shapes[0][axis] for axis in settings["axes"])
        elif name == "conv_general_dilated":
            terms = math.prod(shapes[1])
        else:
            self.work += max(size, *map(math.prod, shapes))
            if name == "cumsum":
                return shapes[0][settings["axis"]]
            return 0 if name in _EXACT else 1 if name in _ROUNDS_ONCE else self.longest_sum
        self.work += size * terms
        return terms
