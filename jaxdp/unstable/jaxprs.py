"""Walking a jaxpr, which is JAX's record of a traced function as a list of equations.

Some equations hold further jaxprs: the body of a call or a loop, or the branches of a `cond`.
The functions here look inside those too. Each takes a jaxpr with or without its constants.
"""

import itertools
import operator
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxdp.unstable.internals import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    dce_jaxpr,
    jaxprs_in_params,
)

Apply = Callable[[Any, list[Any]], Sequence[Any]]
"""Gives the outputs of an equation from its inputs."""

JAXDP_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
"""How the file name begins in the source of an equation or a rule that is jaxdp's own."""

_BODY_OF_CALL = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
"""The primitives that only call a jaxpr on their inputs, and the parameter that holds it."""


def called(equation: Any) -> Any | None:
    """The jaxpr that an equation calls on its inputs, or None if it is no plain call."""
    name = _BODY_OF_CALL.get(equation.primitive.name)
    return None if name is None else equation.params[name]


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, at any depth."""
    for equation in jaxpr.eqns:
        yield from within(equation)


def within(equation: Any) -> Iterator[Any]:
    """This equation, and then every equation inside it."""
    yield equation
    for inner in jaxprs_in_params(equation.params):
        yield from equations(inner)


def parts(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr's variables and equations, and the values of its constants."""
    return (jaxpr.jaxpr, jaxpr.consts) if hasattr(jaxpr, "consts") else (jaxpr, ())


def open_constants(closed: Any) -> Any:
    """The same jaxpr with no constants. It takes their values as its first inputs."""
    jaxpr = closed.jaxpr
    inputs, names = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info.with_unknown_names()
    return Jaxpr((), inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, names)


def prune(jaxpr: Any) -> Any:
    """The same jaxpr without the equations that no output needs. It must have no constants."""
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def run_pruned(function: Callable[..., list[Any]], *inputs: Any) -> list[Any]:
    """`function(*inputs)`, without what no result needs. XLA misses some of that inside loops."""
    closed = jax.make_jaxpr(function)(*inputs)
    return evaluate(prune(open_constants(closed)), [*closed.consts, *inputs])


_COPIES: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""What `copy_arrays` made of each jaxpr, or None if it had no array to copy."""


def copy_arrays(jaxpr: Any) -> Any:
    """The same jaxpr with its own copy of each NumPy array, since the user may change theirs.

    `jit` hands out one jaxpr again and again. Each is copied only once, so equal calls still share
    theirs and are compiled once.
    """
    if jaxpr not in _COPIES:
        body, constants = parts(jaxpr)
        old = body.eqns, body.outvars, constants
        eqns, outvars, constants = new = [list(map(_copy, items)) for items in old]
        copy = None
        if any(map(operator.is_not, itertools.chain(*old), itertools.chain(*new))):
            copy = body.replace(eqns=eqns, outvars=outvars)
            if isinstance(jaxpr, ClosedJaxpr):
                copy = jaxpr.replace(jaxpr=copy, consts=constants)
        _COPIES[jaxpr] = copy
    return _COPIES[jaxpr] or jaxpr


def _copy(x: Any) -> Any:
    """A part of a jaxpr with its NumPy arrays copied, or the very same part if it has none."""
    if isinstance(x, np.ndarray):
        return x.copy()
    if isinstance(x, Literal) and isinstance(x.val, np.ndarray):
        return Literal(x.val.copy(), x.aval)
    if isinstance(x, Jaxpr | ClosedJaxpr):
        return copy_arrays(x)
    if not isinstance(x, JaxprEqn):
        return x
    nested = {key: value for key, value in x.params.items() if any(jaxprs_in_params({key: value}))}
    old, structure = jax.tree.flatten((x.invars, nested))
    new = list(map(_copy, old))
    if all(map(operator.is_, old, new)):
        return x
    invars, nested = jax.tree.unflatten(structure, new)
    return x.replace(invars=invars, params=x.params | nested)


def bind(equation: Any, inputs: Sequence[Any]) -> list[Any]:
    """Compute the outputs of one equation, as JAX would."""
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(outputs) if primitive.multiple_results else [outputs]


def evaluate(
    jaxpr: Any,
    inputs: Sequence[Any],
    apply: Apply = bind,
    constant: Callable[[Any], Any] = lambda value: value,
) -> list[Any]:
    """The outputs of a jaxpr, with `apply` for each equation and `constant` for each constant.

    To change what happens inside an equation, `apply` evaluates that equation's jaxprs in turn.
    """
    jaxpr, constants = parts(jaxpr)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    values = dict(zip(variables, [*map(constant, constants), *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [constant(x.val) if isinstance(x, Literal) else values[x] for x in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, apply(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def dependent_outputs(jaxpr: Any, marked: Sequence[bool]) -> list[bool]:
    """For each output, whether it may depend on the marked inputs. False is certain."""
    return _spread(jaxpr, marked, {})


def dependent_equations(jaxpr: Any, marked: Sequence[bool]) -> list[tuple[Any, list[Any]]]:
    """Each equation, at any depth, that may depend on the marked inputs, and its inputs that do."""
    found: dict[int, tuple[Any, list[Any]]] = {}
    _spread(jaxpr, marked, found)
    return list(found.values())


def scan_sizes(equation: Any) -> tuple[int, int]:
    """How many inputs of a `scan` are constants, and how many after those are carried."""
    params = equation.params
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def _spread(jaxpr: Any, marked: Sequence[bool], found: dict[int, Any]) -> list[bool]:
    """Carry the marks from inputs to outputs, and note in `found` each equation that they reach."""

    def apply(equation: Any, marks: list[bool]) -> list[bool]:
        if not any(marks):
            return [False] * len(equation.outvars)
        # JAX shares one jaxpr among equal calls, so an equation can be reached more than once.
        inputs = found.setdefault(id(equation), (equation, []))[1]
        inputs += [x for x in itertools.compress(equation.invars, marks) if x not in inputs]
        return _spread_through(equation, marks, found)

    return evaluate(jaxpr, marked, apply, constant=lambda _: False)


def _spread_through(equation: Any, marks: list[bool], found: dict[int, Any]) -> list[bool]:
    name, params = equation.primitive.name, equation.params
    everything = [True] * len(equation.outvars)
    if (body := called(equation)) is not None:
        outputs = _spread(body, marks, found)
        # A custom derivative rule may read an input that the function itself ignores.
        return everything if name.startswith("custom") else outputs
    if name == "cond":
        branches = [_spread(branch, marks[1:], found) for branch in params["branches"]]
        return [marks[0] or any(output) for output in zip(*branches, strict=True)]
    if name == "scan":
        first, count = scan_sizes(equation)
        return _spread_around(params["jaxpr"], marks, first, count, found)
    if name == "while":
        tested = params["cond_nconsts"]
        body, first = params["body_jaxpr"], params["body_nconsts"]
        carried = _spread_around(body, marks[tested:], first, len(everything), found)
        (ends_by_mark,) = _spread(params["cond_jaxpr"], [*marks[:tested], *carried], found)
        if not ends_by_mark:
            return carried
        _spread(body, [*marks[tested : tested + first], *everything], found)
        return everything
    for inner in within(equation):  # Of any other primitive nothing is known, so assume the worst.
        if inner is not equation:
            found[id(inner)] = inner, [x for x in inner.invars if not isinstance(x, Literal)]
    return everything


def _spread_around(
    body: Any, marks: list[bool], first: int, count: int, found: dict[int, Any]
) -> list[bool]:
    """Go round a loop until no more of its `count` carried inputs, from `first` on, get marked."""
    while True:
        outputs, before = _spread(body, marks, found), marks[first : first + count]
        carried = [old or new for old, new in zip(before, outputs[:count], strict=True)]
        if carried == before:
            return [*carried, *outputs[count:]]
        marks = [*marks[:first], *carried, *marks[first + count :]]
