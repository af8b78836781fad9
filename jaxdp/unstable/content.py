"""Hashing traces and arrays exactly, so that equal ones can be recognised.

A printed jaxpr will not do: it rounds literals, and leaves out constants and derivative rules.

Python code is not hashed, since there is no end to what it may read. Within one process a callback
is recognised by `==`, and from one process to the next it counts as changed.
"""

import dataclasses
import enum
import functools
import hashlib
import itertools
import types
import uuid
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.unstable import jaxprs
from jaxdp.unstable.internals import ClosedJaxpr, Jaxpr, Literal

_LIBRARIES = {"jax", "jaxlib", "numpy", "jaxdp"}
"""Their code stays the same from run to run, so a name is enough to describe it."""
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
        """Hash arrays, jaxprs, tree structures and containers of them."""
        hasher = _Hasher(())
        hasher.add(things)
        return hasher.content()

    def portable_digest(self) -> str:
        """A digest that can be trusted without the `objects`. If there is none, a random one."""
        return self.digest.hex() if self.is_complete else uuid.uuid4().hex


class Hashed:
    """Something that already knows its own content."""

    content: Content


_KNOWN: weakref.WeakKeyDictionary[Any, Content] = weakref.WeakKeyDictionary()
"""Jaxprs never change, and `jit` hands out the same ones again and again."""


class _Hasher:
    """Feeds things to a hash, each with its kind and length so that no two read alike."""

    def __init__(self, open_rules: tuple[str, ...]) -> None:
        # A derivative rule usually calls its own function, and must not be followed again there.
        self.open_rules = open_rules
        self.hash = hashlib.sha256()
        self.objects: list[Any] = []
        self.is_complete = True

    def content(self) -> Content:
        return Content(self.hash.digest(), tuple(self.objects), self.is_complete)

    def add(self, x: Any) -> None:
        if x is None or isinstance(x, int | float | complex | str | bytes | enum.Enum | np.dtype):
            self.add_text(x)
        elif isinstance(x, Jaxpr | ClosedJaxpr):
            self.include(_content_of_jaxpr(x, self.open_rules))
        elif isinstance(x, Hashed):
            self.include(x.content)
        elif isinstance(x, jax.core.Tracer):
            self.give_up()
        elif isinstance(x, np.ndarray | np.generic | jax.Array):
            self.add_array(x)
        elif (parts := _parts(x)) is not None:
            self.add_object(type(x))
            self.add_text(len(parts))
            for part in parts:
                self.add(part)
        else:
            self.add_object(x)

    def add_text(self, *words: Any) -> None:
        self.hash.update(repr(words).encode())

    def include(self, content: Content) -> None:
        self.hash.update(content.digest)
        self.objects += [content.objects] if content.objects else []
        self.is_complete &= content.is_complete

    def give_up(self) -> None:
        """Make this content differ from every other."""
        self.add_object(object())

    def add_object(self, x: Any) -> None:
        self.objects.append(x)
        self.add_text(name := _lasting_name(x))
        self.is_complete &= name is not None

    def add_array(self, x: Any) -> None:
        self.add_text(str(x.dtype), x.shape)
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            with jax.ensure_compile_time_eval():
                x = jax.random.key_data(x)
        if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
            self.give_up()
        elif x.dtype == object:
            self.add(x.tolist())
        else:
            self.hash.update(np.ascontiguousarray(x).reshape(-1).view(np.uint8).data)

    def add_equations(self, jaxpr: Any) -> None:
        """Variables are numbered in the order of their definitions."""
        numbers: dict[Any, int] = {}
        counter = itertools.count()

        def define(variables: Any) -> None:
            self.add_text([_cached_repr(variable.aval) for variable in variables])
            numbers.update(zip(variables, counter, strict=False))

        def use(atoms: Any) -> None:
            self.add_text([None if isinstance(x, Literal) else numbers[x] for x in atoms])
            for atom in atoms:
                if isinstance(atom, Literal):
                    self.add_text(_cached_repr(atom.aval))
                    self.add_array(np.asarray(atom.val))

        define([*jaxpr.constvars, *jaxpr.invars])
        for equation in jaxpr.eqns:
            params = equation.params
            self.is_complete &= "callback" not in equation.primitive.name
            if equation.primitive.name in _RULE_OF:
                self.add_rule(equation)
                params = {key: params[key] for key in ("call_jaxpr", "num_consts")}
            self.add_text(equation.primitive.name, _cached_repr(equation.ctx), sorted(params))
            for key in sorted(params):
                self.add(params[key])
            use(equation.invars)
            define(equation.outvars)
        use(jaxpr.outvars)

    def add_rule(self, equation: Any) -> None:
        """Hash a custom derivative rule by its own trace."""
        source = equation.params[_RULE_OF[equation.primitive.name]].debug_info.func_src_info
        # This package's rules read nothing that can change, and are long to trace.
        if source in self.open_rules or jaxprs.JAXDP_FOLDER in source:
            self.add_text(source.partition(" at ")[0])
            return
        try:
            derivative = _trace_derivative(equation)
        except Exception:  # It is the user's code, and may fail only because nobody needs it.
            self.give_up()
        else:
            self.include(_content_of_jaxpr(derivative, (*self.open_rules, source)))


def _content_of_jaxpr(jaxpr: Any, open_rules: tuple[str, ...]) -> Content:
    if not open_rules and (known := _KNOWN.get(jaxpr)):
        return known
    hasher = _Hasher(open_rules)
    body, constants = jaxprs.parts(jaxpr)
    hasher.add(tuple(constants))
    hasher.add_equations(body)
    if not open_rules:
        _KNOWN[jaxpr] = hasher.content()
    return hasher.content()


def _parts(x: Any) -> list[Any] | None:
    """What a container holds, or None if this is no container."""
    if isinstance(x, tuple | list):
        return list(x)
    if isinstance(x, Mapping):
        return list(x.items())
    if isinstance(x, set | frozenset):
        return sorted(x, key=repr)
    if isinstance(x, jax.tree_util.PyTreeDef):
        return [x.node_data(), *x.children()]
    if dataclasses.is_dataclass(x) and _is_from_library(type(x)):
        return [getattr(x, field.name) for field in dataclasses.fields(x)]
    return None


def _lasting_name(x: Any) -> str | None:
    """Words that mean this same object in another process, if there are any.

    A class is met only as the kind of a container. Its name says nothing about its methods, so
    whoever relies on those must hash their traces too.
    """
    if isinstance(x, type):
        return repr(x)
    if isinstance(x, types.FunctionType):
        is_plain = _is_from_library(x) and x.__closure__ is None  # A closure may hold anything.
        return f"{x.__module__}.{x.__qualname__}" if is_plain else None
    return repr(x) if _is_from_library(type(x)) and " at 0x" not in repr(x) else None


def _is_from_library(x: Any) -> bool:
    return (getattr(x, "__module__", None) or "").partition(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _cached_repr(x: Any) -> str:
    """For the type of a variable, or the settings of an equation. The same few recur."""
    return repr(x)


def _trace_derivative(equation: Any) -> Any:
    """The trace of one equation's derivative, forward or backward as its rule is."""
    inputs = [atom.aval for atom in equation.invars]
    varied = [
        i
        for i in range(equation.params["num_consts"], len(inputs))
        if jnp.issubdtype(inputs[i].dtype, jnp.inexact)
    ]

    def differentiate(*args: Any) -> Any:
        def call(*changed: Any) -> list[Any]:
            given = dict(enumerate(args)) | dict(zip(varied, changed, strict=True))
            results = jaxprs.bind(equation, list(given.values()))
            return [x for x in results if jnp.issubdtype(x.dtype, jnp.inexact)]

        # Negating makes each direction a variable of its own, which the hash tells from the point.
        point = [args[i] for i in varied]
        if equation.primitive.name == "custom_jvp_call":
            return jax.jvp(call, point, [-x for x in point])
        results, backward = jax.vjp(call, *point)
        return backward([-x for x in results])

    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in inputs]
    return jax.make_jaxpr(differentiate)(*shapes)
