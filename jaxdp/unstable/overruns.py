"""Finding where a function of the period reads past the end of a table.

JAX moves such an index back into range without a word, so a table of three periods would serve for
ten. The trace is followed here in NumPy for all periods at once, and nothing is compiled. Only
numbers that depend on the period alone are computed. A read that leaves its table marks all that
is made from it, and the function is at fault if a mark reaches a result.

Where it cannot be known whether the user's code discards a read, it is taken to do so.
"""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.unstable import jaxprs
from jaxdp.unstable.tracing import Traced

_JAX_FOLDER = f"{Path(jax.__file__).parent}{os.sep}"
_MOST_PERIODS = 2**20
"""Of a longer horizon only the first and the last periods are followed, to bound the memory."""
_IN_NUMPY: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "sign": np.sign,
    "floor": np.floor,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "div": np.divide,  # For integers, the cast that follows rounds towards 0, as JAX does.
    "clamp": lambda least, x, most: np.clip(x, least, most),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}
_REPACKING = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "device_put"}
_JOINING = {"concatenate", "stack", "pad", "scatter", "dynamic_update_slice"}
_PICKING = {"slice", "dynamic_slice", "gather", "dot_general"}
_PLAIN_READS = (
    ".op",
    "__getitem__",
    "dynamic_slice",
    "dynamic_slice_in_dim",
    "dynamic_index_in_dim",
)
"""How the names end of JAX's ways to read with no `mode`. For a tracer, `x[t]` calls `op`."""


class _Fact(NamedTuple):
    """What is known of one variable. Arrays here have an entry for each period, or are scalars."""

    value: Any = None
    """The number in each of its entries, if they are all equal and that number is known."""
    varies: bool = False
    """Whether it depends on the period."""
    mark: Any = 0
    """The number, from 1, of a read outside a table that went into it. 0 if there is none."""
    is_switch: bool = False
    """Whether it depends on the period only through comparisons, as `t < n` does."""
    is_joined: bool = False
    """Whether it was joined from several arrays, so that a mark may concern only a part."""
    columns: tuple["_Fact", ...] = ()
    """For an array of indices, the facts about the index along each axis."""
    table: Any = None
    """Its entries, if it is a concrete array of integers or flags."""


def find_overrun(function: Traced, count: int) -> str | None:
    """Describe the first read outside a table that `function(t)` uses, for t below `count`."""
    search = _Search()
    periods = np.arange(min(count, _MOST_PERIODS))
    periods[_MOST_PERIODS // 2 :] += count - len(periods)
    period = _Fact(periods.astype(np.int32), varies=True)
    inputs = [*map(_fact_of_constant, function.captured), period]
    outputs = search.follow(function.program.jaxpr, inputs, ())
    marks = np.broadcast_to(_mark_of(outputs), periods.shape)
    if not marks.any():
        return None
    first = marks.nonzero()[0][0]
    return f"in period {periods[first]}, {search.reads[marks[first] - 1]}"


def _fact_of_constant(x: Any) -> _Fact:
    is_key = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.extended)
    if is_key or isinstance(x, jax.core.Tracer):
        return _Fact()
    if not getattr(x, "ndim", 0):
        return _Fact(np.asarray(x))
    return _Fact(table=x if x.dtype.kind in "iub" else None)


def _mark_of(facts: Sequence[_Fact]) -> Any:
    marks: list[Any] = [fact.mark for fact in facts if isinstance(fact.mark, np.ndarray)]
    return functools.reduce(np.maximum, marks, 0)


def _merge(facts: Sequence[_Fact]) -> _Fact:
    """The fact about something that is computed from all of these, in an unknown way."""
    varying = [fact for fact in facts if fact.varies]
    return _Fact(
        varies=bool(varying),
        mark=_mark_of(facts),
        is_switch=all(fact.is_switch for fact in varying),
        is_joined=any(fact.is_joined for fact in facts),
    )


class _Search:
    """Follows a trace. A `path` is an equation and then those around it, from the inside out."""

    def __init__(self) -> None:
        self.reads: list[str] = []

    def follow(self, jaxpr: Any, inputs: list[_Fact], path: tuple[Any, ...]) -> list[_Fact]:
        def apply(equation: Any, facts: list[_Fact]) -> list[_Fact]:
            return self.apply((equation, *path), facts)

        return jaxprs.evaluate(jaxpr, inputs, apply, _fact_of_constant)

    def apply(self, path: tuple[Any, ...], facts: list[_Fact]) -> list[_Fact]:
        equation = path[0]
        name, params = equation.primitive.name, equation.params
        is_known = [x.value is not None or x.table is not None or x.columns for x in facts]
        gives_period = any(known and x.varies for known, x in zip(is_known, facts, strict=True))
        if not (all(is_known) or gives_period or isinstance(_mark_of(facts), np.ndarray)):
            is_flag = [variable.aval.dtype == bool for variable in equation.outvars]
            return [(x := _merge(facts))._replace(is_switch=x.is_switch or y) for y in is_flag]
        if (body := jaxprs.called(equation)) is not None:
            return self.follow(body, facts, path)
        if name == "cond":
            branches = [self.follow(branch, facts[1:], path) for branch in params["branches"]]
            return [_select(facts[0], cases, path) for cases in zip(*branches, strict=True)]
        if name == "scan":
            first, count = jaxprs.scan_sizes(equation)
            carried = [_merge([x])._replace(varies=True) for x in facts[first : first + count]]
            sliced = [_merge([x]) for x in facts[first + count :]]
            outputs = self.follow(params["jaxpr"], [*facts[:first], *carried, *sliced], path)
            return [_merge([x]) for x in outputs]
        if len(equation.outvars) != 1:
            return [_merge(facts)] * len(equation.outvars)
        if name == "select_n":
            return [_select(facts[0], facts[1:], path)]
        fact = _compute(path, facts)
        return [self.read(path, facts, fact) if name in ("dynamic_slice", "gather") else fact]

    def read(self, path: tuple[Any, ...], facts: list[_Fact], result: _Fact) -> _Fact:
        """Mark the result of a read in the periods in which it leaves its table."""
        params, shape = path[0].params, path[0].invars[0].aval.shape
        indices = dict(enumerate(facts[1:]))
        if path[0].primitive.name == "gather":
            axes = params["dimension_numbers"].start_index_map
            indices = dict(zip(axes, facts[1].columns or facts[1:] * len(axes), strict=True))
        starts = {axis: x.value for axis, x in indices.items() if x.value is not None}
        for axis, start in starts.items():
            is_outside = (start < 0) | (start > shape[axis] - params["slice_sizes"][axis])
            if indices[axis].varies and is_outside.any() and _has_no_mode(path):
                self.reads.append(
                    f"an index leaves axis {axis} of an array of shape {shape}{_place(path)}"
                )
                result = result._replace(mark=np.maximum(result.mark, is_outside * len(self.reads)))
        if facts[0].table is None or len(starts) < len(shape) or set(params["slice_sizes"]) != {1}:
            return result
        entry = tuple(starts[axis].clip(0, length - 1) for axis, length in enumerate(shape))
        return result._replace(value=np.asarray(facts[0].table)[entry])


def _compute(path: tuple[Any, ...], facts: list[_Fact]) -> _Fact:
    """The fact about the one result of an equation."""
    name, output = path[0].primitive.name, path[0].outvars[0].aval
    result, values = _merge(facts), [fact.value for fact in facts]
    if name in _REPACKING and len(facts) == 1:
        is_same = path[0].invars[0].aval.shape == output.shape
        keeps_columns = output.shape[-1:] == (len(facts[0].columns),)
        result = result._replace(
            value=values[0],
            table=facts[0].table if is_same else None,
            columns=facts[0].columns if keeps_columns else (),
        )
    elif name in _IN_NUMPY and all(value is not None for value in values):
        with np.errstate(all="ignore"):
            result = result._replace(value=_IN_NUMPY[name](*values))
    elif name in _JOINING:
        is_by_column = name == "concatenate" and path[0].params["dimension"] == output.ndim - 1
        columns = tuple(facts) if is_by_column and output.shape[-1] == len(facts) else ()
        result = result._replace(is_joined=True, columns=columns)
    if name in _PICKING and result.is_joined and _is_users(path):
        result = result._replace(mark=_mark_of([x for x in facts if not x.is_joined]))
    if name in ("mul", "and", "or") and np.any(result.mark):
        marks = (x.mark * _lets_through(other, path) for x, other in itertools.permutations(facts))
        result = result._replace(mark=np.maximum(*marks))
    if result.value is not None:
        with np.errstate(all="ignore"):
            result = result._replace(value=np.asarray(result.value).astype(output.dtype))
    return result._replace(is_switch=result.is_switch or output.dtype == bool)


def _select(which: _Fact, cases: Sequence[_Fact], path: tuple[Any, ...]) -> _Fact:
    """The fact about the result of `where` or `cond`, which takes the marks of its chosen case."""
    result = _merge([which, *cases])
    if which.value is None:
        return result._replace(mark=which.mark) if which.varies and _is_users(path) else result
    choose = functools.partial(_IN_NUMPY["select_n"], which.value)
    if np.any(result.mark):
        result = result._replace(mark=np.maximum(which.mark, choose(*(x.mark for x in cases))))
    if any(case.value is None for case in cases):
        return result
    return result._replace(value=np.asarray(choose(*(case.value for case in cases))))


def _lets_through(factor: _Fact, path: tuple[Any, ...]) -> Any:
    """Whether the other operand counts: not beside a factor of 0, nor in `True or x`."""
    if factor.value is None:
        may_hide = factor.varies and factor.is_switch and _is_users(path)
        return (factor.mark > 0) | (not may_hide)
    hides = path[0].primitive.name == "or"
    return (factor.mark > 0) | (factor.value != hides)


def _frames(path: tuple[Any, ...]) -> Iterator[Any]:
    """The Python calls that made an equation, from the innermost on."""
    for equation in path:
        if (traceback := equation.source_info.traceback) is not None:
            yield from traceback.frames


def _caller(path: tuple[Any, ...]) -> Any:
    """The call into JAX that made an equation, or None if JAX has not recorded it."""
    return next((x for x in _frames(path) if not x.file_name.startswith(_JAX_FOLDER)), None)


def _is_users(path: tuple[Any, ...]) -> bool:
    """jaxdp's own masks lie between every table and the model, and guard no period."""
    caller = _caller(path)
    return caller is None or not caller.file_name.startswith(jaxprs.JAXDP_FOLDER)


def _has_no_mode(path: tuple[Any, ...]) -> bool:
    """`x.at[t].get(mode="clip")` gives the same equations as `x[t]`. Only the calls differ."""
    in_jax = list(itertools.takewhile(lambda x: x.file_name.startswith(_JAX_FOLDER), _frames(path)))
    names = [x.function_name for x in in_jax[-1:]] + [x.params.get("name", "") for x in path[1:2]]
    return _caller(path) is not None and any(name.endswith(_PLAIN_READS) for name in names)


def _place(path: tuple[Any, ...]) -> str:
    caller = _caller(path)
    return f", in line {caller.line_num} of {Path(caller.file_name).name}"
