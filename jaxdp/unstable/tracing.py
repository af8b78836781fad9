"""Tracing a Python function afresh, into a value that is equal whenever the trace is.

`jit` recognises a function by its identity, so it misses a changed global and compiles an equal
copy again. A `Traced` passed to `jit` as an argument is recognised by what it computes.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxdp.core.checks import on_device
from jaxdp.core.pytrees import STATIC, model
from jaxdp.unstable import meshes
from jaxdp.unstable.content import Content, Hashed
from jaxdp.unstable.internals import fresh_control_flow
from jaxdp.unstable.jaxprs import copy_arrays, dependent_outputs, open_constants

_TRACED = (
    "jaxdp traces your function, as jax.jit does, so its arguments are not numbers yet. Write "
    "jnp.where in place of if, and jnp.asarray(table)[i] in place of a NumPy array or a list."
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Program(Hashed):
    """The operations of a trace, without the arrays that it captured. Hashable."""

    jaxpr: Any
    """Takes the captured arrays, and then the leaves of the arguments."""
    outputs: Any
    """The results, as a pytree of `jax.ShapeDtypeStruct`."""
    content: Content
    arguments: Any
    """The arguments, as a pytree of `jax.ShapeDtypeStruct`."""
    function: Callable[[], Any]
    """A weak reference, since the function may close over tracers or large arrays."""

    def dependence(self, arguments: Sequence[int]) -> np.ndarray:
        """For each of these leaves of the arguments, which leaves of the results may depend on it.

        False is certain. A negative number counts from the last leaf.
        """
        inputs = np.arange(len(self.jaxpr.invars))
        places = inputs[len(inputs) - len(jax.tree.leaves(self.arguments)) :]
        rows = [dependent_outputs(self.jaxpr, (inputs == places[i]).tolist()) for i in arguments]
        return np.array(rows, bool).reshape(len(arguments), -1)

    def __reduce__(self) -> tuple[Any, ...]:
        # A jaxpr cannot be pickled, but a function at the top of a module can.
        if (function := self.function()) is None:
            raise TypeError("only the trace of a function at the top of a module can be pickled")
        leaves, structure = jax.tree.flatten(self.arguments)
        types = [(x.shape, x.dtype, x.weak_type) for x in leaves]
        return _traced_again, (function, structure, types, self.content.digest)

    def __deepcopy__(self, _: Any) -> "Program":
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.content == other.content

    def __hash__(self) -> int:
        return hash(self.content.digest)

    def __repr__(self) -> str:
        return f"Program({self.content.digest.hex()[:12]})"


@model
class Traced:
    """A function as it was when traced: a callable pytree whose leaves are the captured arrays."""

    program: Program = dataclasses.field(metadata=STATIC)
    captured: tuple[Any, ...]

    def __call__(self, *args: Any) -> Any:
        """The results for arguments of the shapes and types that were traced."""
        flat = jax.core.eval_jaxpr(self.program.jaxpr, (), *self.captured, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(self.program.outputs), flat)


def trace(function: Callable[..., Any], *args: Any) -> Traced:
    """Trace `function` now, for pytrees of arrays or of `jax.ShapeDtypeStruct`.

    Its branches and loop bodies are traced now too, and a jitted function follows `jit`'s rules.
    Later changes to what it reads do not reach the result.

    >>> scale = np.array([1.0, 2.0])
    >>> before = trace(lambda x: x * scale, 1.0)
    >>> scale[0] = 5
    >>> after = trace(lambda x: x * scale, 1.0)
    >>> before.program == after.program, before(1.0).tolist(), after(1.0).tolist()
    (True, [1.0, 2.0], [5.0, 2.0])
    """

    @functools.wraps(function, updated=())  # JAX's errors then name the user's function.
    def afresh(*args: Any) -> Any:  # A new function, which no cache has seen.
        with fresh_control_flow():
            return function(*args)

    try:
        with meshes.unchecked():  # The trace is only ever run inside a `compiled` function.
            closed, outputs = jax.make_jaxpr(afresh, return_shape=True)(*args)
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        error.add_note(_TRACED)
        raise
    jaxpr = copy_arrays(open_constants(closed))
    content = Content.of(jaxpr, jax.tree.structure(args), jax.tree.structure(outputs))
    types: list[Any] = [x.aval for x in jaxpr.invars[len(closed.consts) :]]
    shapes = [_shape_of(x.shape, x.dtype, x.weak_type) for x in types]
    arguments = jax.tree.unflatten(jax.tree.structure(args), shapes)
    program = Program(jaxpr, outputs, content, arguments, _weakly(function))
    return Traced(program, snapshot(tuple(closed.consts)))


def _shape_of(shape: tuple[int, ...], dtype: Any, is_weak: bool) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak)


def _weakly(function: Any) -> Callable[[], Any]:
    try:
        return weakref.ref(function)
    except TypeError:
        return lambda: None


def _traced_again(function: Any, structure: Any, types: list[Any], known: bytes) -> Program:
    """Unpickle a program."""
    program = trace(function, *structure.unflatten(_shape_of(*x) for x in types)).program
    if program.content.digest != known:
        raise ValueError(f"{function!r} no longer computes what it did when its trace was pickled")
    return program


def snapshot(tree: Any) -> Any:
    """The same pytree, with copies on the device in place of NumPy arrays, which can change."""
    return jax.tree.map(lambda x: on_device(np.array(x)) if isinstance(x, np.ndarray) else x, tree)


def digest(tree: Any) -> str:
    """A hash of a concrete pytree, such as a `Traced` or a model, that is the same in any process.

    It covers the structure, every program in it and every array, but not the methods of a class.
    If it holds other Python code, such as a callback, no two digests agree, so that nothing is
    taken for unchanged that may have changed.
    """
    return Content.of(*jax.tree.flatten(tree)).portable_digest()
