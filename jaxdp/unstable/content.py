"""Describing traces and arrays exactly, so that equal ones can be recognised.

A printed jaxpr will not do: it rounds literals, and leaves out constants and derivative rules.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import itertools
import sys
import types
import uuid
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.unstable.internals import ClosedJaxpr, Jaxpr, Literal

_PACKAGE = str(Path(__file__).parents[1] / "_")[:-1]
_LIBRARIES = {"jax", "jaxlib", "numpy", "scipy", "jaxdp", *sys.stdlib_module_names}
"""Their functions are described by name. What a user's function reads is described too."""
_RULE_OF = {"custom_jvp_call": "jvp_jaxpr_fun", "custom_vjp_call": "bwd"}
"""The primitives with a derivative rule that is not yet traced, and the parameter that holds it."""


class Content(NamedTuple):
    """Equal for two things only if they compute the same."""

    digest: bytes
    objects: tuple[Any, ...]
    """What the digest may not tell apart, such as callbacks and devices: compared by `==`."""
    is_complete: bool
    """False if the digest had to leave something out."""

    @staticmethod
    def of(*things: Any) -> "Content":
        """Describe arrays, jaxprs, tree structures and containers of them."""
        reader = _Reader(())
        reader.add(things)
        return reader.content()

    def portable_digest(self) -> str:
        """A digest that can be trusted without the `objects`."""
        return self.digest.hex() if self.is_complete else uuid.uuid4().hex


class Described:
    """Something that already knows its own content."""

    content: Content


_KNOWN: weakref.WeakKeyDictionary[Any, Content] = weakref.WeakKeyDictionary()
"""Jaxprs never change, and `jit` hands out the same ones again and again."""


class _Reader:
    """Feeds things to a hash, each with its kind and length so that no two read alike."""

    def __init__(self, rules: tuple[str, ...]) -> None:
        self.rules = rules  # Those being traced. A rule usually calls its own function.
        self.hash = hashlib.sha256()
        self.objects: list[Any] = []
        self.is_complete = True
        self.open: list[int] = []

    def content(self) -> Content:
        return Content(self.hash.digest(), tuple(self.objects), self.is_complete)

    def text(self, *words: Any) -> None:
        self.hash.update(repr(words).encode())

    def include(self, content: Content) -> None:
        self.hash.update(content.digest)
        self.objects += [content.objects] if content.objects else []
        self.is_complete &= content.is_complete

    def give_up(self) -> None:
        """Make this content differ from every other."""
        self.objects.append(object())
        self.is_complete = False

    def add(self, x: Any) -> None:
        if x is None or isinstance(x, int | float | complex | str | bytes | enum.Enum | np.dtype):
            self.text(x)
        elif isinstance(x, Jaxpr | ClosedJaxpr):
            self.include(self.nested(x))
        elif isinstance(x, Described):
            self.include(x.content)
        elif isinstance(x, jax.core.Tracer):
            self.give_up()
        elif isinstance(x, np.ndarray | np.generic | jax.Array):
            self.array(x)
        elif id(x) in self.open:
            self.text("again", self.open.index(id(x)))
        else:
            self.open.append(id(x))
            self.text(type(x).__name__)
            parts = list(self.parts(x))
            self.text(len(parts))
            for part in parts:
                self.add(part)
            self.open.pop()

    def array(self, x: Any) -> None:
        self.text(str(x.dtype), x.shape)
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                x = jax.random.key_data(x)
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            self.give_up()
        elif x.dtype == object:
            self.add(x.tolist())
        else:
            self.hash.update(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)

    def parts(self, x: Any) -> Iterator[Any]:
        """What anything else is made of."""
        if isinstance(x, tuple | list):
            yield from x
        elif isinstance(x, Mapping):
            yield from x.items()
        elif isinstance(x, set | frozenset):
            yield from sorted(x, key=repr)
        elif isinstance(x, jax.tree_util.PyTreeDef):
            yield from (x.node_data(), *x.children())
        elif isinstance(x, types.CodeType):
            yield from (x.co_code, x.co_consts, x.co_names)
        elif isinstance(x, types.ModuleType):
            self.is_complete &= x.__name__.partition(".")[0] in _LIBRARIES
            yield x.__name__
        elif dataclasses.is_dataclass(x) and not isinstance(x, type):
            self.objects.append(type(x))
            yield from (getattr(x, field.name) for field in dataclasses.fields(x))
        else:
            self.objects.append(x)
            yield from self.object_parts(x)

    def object_parts(self, x: Any) -> Iterator[Any]:
        if isinstance(x, types.FunctionType):
            yield from _function_parts(x)
        elif isinstance(x, functools.partial):
            yield from (x.func, x.args, x.keywords)
        elif isinstance(x, types.MethodType):
            yield from (x.__func__, x.__self__)
        elif hasattr(x, "__wrapped__"):
            yield x.__wrapped__
        elif isinstance(x, type) or (_is_library(type(x)) and " at 0x" not in repr(x)):
            yield repr(x)
        elif hasattr(x, "__dict__") and not _is_library(type(x)):
            methods = [f for f in vars(type(x)).values() if isinstance(f, types.FunctionType)]
            yield from (vars(x), methods)
        else:
            self.is_complete = False

    def nested(self, jaxpr: Any) -> Content:
        if not self.rules and (known := _KNOWN.get(jaxpr)):
            return known
        reader = _Reader(self.rules)
        reader.add(tuple(getattr(jaxpr, "consts", ())))
        reader.equations(getattr(jaxpr, "jaxpr", jaxpr))
        if not self.rules:
            _KNOWN[jaxpr] = reader.content()
        return reader.content()

    def equations(self, jaxpr: Any) -> None:
        numbers: dict[Any, int] = {}
        counter = itertools.count()

        def define(variables: Any) -> None:
            self.text([_described(variable.aval) for variable in variables])
            numbers.update(zip(variables, counter, strict=False))

        def use(atoms: Any) -> None:
            self.text([None if isinstance(atom, Literal) else numbers[atom] for atom in atoms])
            for atom in atoms:
                if isinstance(atom, Literal):
                    self.text(_described(atom.aval))
                    if isinstance(atom.val, np.ndarray):  # It may be a view of the user's array.
                        atom.val = atom.val.copy()
                    self.array(np.asarray(atom.val))

        define([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            params = equation.params
            if equation.primitive.name in _RULE_OF:
                self.rule(equation)
                params = {key: params[key] for key in ("call_jaxpr", "num_consts")}
            self.text(equation.primitive.name, _described(equation.ctx), sorted(params))
            for key in sorted(params):
                self.add(params[key])
            use(equation.invars)
            define(equation.outvars)
        use(jaxpr.outvars)

    def rule(self, equation: Any) -> None:
        """Describe a custom derivative rule by its own trace."""
        source = equation.params[_RULE_OF[equation.primitive.name]].debug_info.func_src_info
        # This package's rules read nothing that can change, and are long to trace.
        if source in self.rules or _PACKAGE in source:
            self.text(source.partition(" at ")[0])
            return
        try:
            derivative = _derivative(equation)
        except Exception:  # It is the user's code, and may fail only because nobody needs it.
            self.give_up()
        else:
            self.include(_Reader((*self.rules, source)).nested(derivative))


@functools.lru_cache(maxsize=1024)
def _described(x: Any) -> str:
    """The type of a variable, or the settings of an equation. The same few recur."""
    return repr(x)


def _derivative(equation: Any) -> Any:
    """The trace of one equation's derivative, forward or backward as its rule is."""
    inputs = [atom.aval for atom in equation.invars]
    varied = [
        i
        for i in range(equation.params["num_consts"], len(inputs))
        if jnp.issubdtype(inputs[i].dtype, jnp.inexact)
    ]

    def differentiated(*args: Any) -> Any:
        def call(*changed: Any) -> list[Any]:
            given = dict(enumerate(args)) | dict(zip(varied, changed, strict=True))
            params = equation.primitive.get_bind_params(equation.params)
            results = equation.primitive.bind(*given.values(), **params)
            return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]

        # Arithmetic makes each direction a variable of its own, apart from the point.
        point = [args[i] for i in varied]
        if equation.primitive.name == "custom_jvp_call":
            return jax.jvp(call, point, [-x for x in point])
        results, backward = jax.vjp(call, *point)
        return backward([-x for x in results])

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in inputs]
    return jax.make_jaxpr(differentiated)(*shapes)


def _is_library(x: Any) -> bool:
    return (x.__module__ or "").partition(".")[0] in _LIBRARIES


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    """A callback's code, and what that code can read."""
    yield function.__qualname__
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents
    if not _is_library(function):
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        scope = function.__globals__
        yield {name: scope[name] for name in _names(function.__code__) if name in scope}


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
