"""What every criterion does around its own mathematics: run, differentiate and report."""

import abc
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxdp.core.checks import is_traced
from jaxdp.core.solution import ConvergenceWarning, Solution, Status
from jaxdp.unstable import on_demand
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.on_demand import Branches

Point = dict[int, Array]
"""Those arrays of a problem that are being differentiated, by their place in it."""


class Criterion(abc.ABC):
    """What is optimised, such as the discounted or the average reward.

    It is a frozen dataclass of what is known while tracing. Its problems are pytrees of arrays,
    and its results are dataclasses with a `value`, a `status` and `converged`.
    """

    @abc.abstractmethod
    def __call__(self, branches: Branches, problem: Any) -> Any:
        """Solve a problem. This is never differentiated."""

    @abc.abstractmethod
    def shapes(self, problem: Any) -> Any:
        """The result, with a `jax.ShapeDtypeStruct` for each array."""

    @abc.abstractmethod
    def differentiate(
        self, result: Any, problem_at: Callable[[Point], Any], point: Point, direction: Point
    ) -> dict[str, Any]:
        """How fast the fields of a converged result change. Those that are left out do not."""

    def has_derivative(self, result: Any) -> Array:
        """Whether `differentiate` holds for this result. Otherwise its derivative is NaN."""
        return result.converged


def reads_proof(wanted: Solution) -> bool:
    """Whether a caller who reads these fields needs to know how good the answer is."""
    return bool(wanted.status or wanted.converged or wanted.error_bound)


def run(criterion: Criterion, problem: Any) -> Any:
    """The result. It works under all of JAX's transformations."""
    return (_differentiable if is_traced(problem) else _solve)(criterion, problem)


def _solve(criterion: Criterion, problem: Any) -> Any:
    like = criterion.shapes(problem)
    return on_demand.call(
        criterion, (problem,), like, like.value.shape[-1] * like.value.dtype.itemsize
    )


_differentiable = jax.custom_jvp(_solve, nondiff_argnums=(0,))


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _with_tangents(criterion: Criterion, primals: Any, tangents: Any) -> tuple[Any, Any]:
    result = _differentiable(criterion, *primals)
    direction = {
        place: tangent
        for place, tangent in enumerate(jax.tree.leaves(tangents))
        if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
    }
    found = _differentiate(result, primals[0], direction, criterion=criterion)
    still = jax.tree.map(lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), result)
    if rows := found.pop("history", None):
        found["history"] = dataclasses.replace(still.history, **rows)
    return result, dataclasses.replace(still, **found)


@compiled
def _differentiate(result: Any, problem: Any, direction: Point, *, criterion: Criterion) -> Any:
    """The criterion's derivative, which holds only at the answer, and NaN for any other iterate."""
    leaves, structure = jax.tree.flatten(problem)

    def problem_at(point: Point) -> Any:
        return jax.tree.unflatten(structure, [point.get(i, leaf) for i, leaf in enumerate(leaves)])

    point = {place: leaves[place] for place in direction}
    found = criterion.differentiate(result, problem_at, point, direction)
    has_derivative = criterion.has_derivative(result)
    anything = sum(x.sum().astype(result.value.dtype) for x in direction.values())
    found = {name: x + _nan_where(~has_derivative, anything, x) for name, x in found.items()}
    if (history := getattr(result, "history", None)) is not None:
        rows = {name: x for name, x in vars(history).items() if x.dtype == result.value.dtype}
        found["history"] = jax.tree.map(lambda x: _nan_where(jnp.bool_(True), anything, x), rows)
    return found


def _nan_where(flag: Array, tangent: Array | int, like: Array) -> Array:
    """A tangent that is NaN where `flag` holds, and 0 elsewhere.

    Multiplying by NaN would spoil a gradient even if the result were never used. A linear solve is
    JAX's one linear operation whose transpose we may write ourselves, so it is used for that here.
    """

    def forward(_: Any, x: Array) -> Array:
        return jnp.where(flag, jnp.nan, jnp.zeros_like(x))

    def backward(_: Any, x: Array) -> Array:
        return jnp.where(flag & (x != 0), jnp.nan, jnp.zeros_like(x))

    spread = jnp.broadcast_to(tangent, like.shape).astype(like.dtype)
    return lax.custom_linear_solve(lambda x: x, spread, forward, backward)


@functools.lru_cache(maxsize=64)
def solution_shapes(value: tuple[int, ...], policy: tuple[int, ...], dtype: np.dtype) -> Solution:
    """The shapes of a `Solution`. A policy with more axes than the value holds probabilities."""
    real, whole = jax.ShapeDtypeStruct((), dtype), jax.ShapeDtypeStruct((), np.int32)
    policy_like = (real if len(policy) > len(value) else whole).update(shape=policy)
    flag = whole.update(dtype=bool)
    fields: Any = real.update(shape=value), policy_like, whole, flag, real, real, whole, whole
    return Solution(*fields)


def report(
    result: Any,
    *,
    is_limited: bool = False,
    takes_tol: bool = True,
    if_invalid: Callable[[], Any] = str,
) -> Any:
    """Raise or warn about a concrete failure. Reaching the caller's own limit is not one.

    `if_invalid` may raise a more precise error for the status `INVALID_INPUT`.
    """
    if is_traced(result.status):
        return result
    status = Status(int(result.status))
    if status == Status.INVALID_INPUT:
        if_invalid()
        raise ValueError("mdp was built from invalid traced input; build it outside jit to see why")
    if status != Status.CONVERGED and not (is_limited and status == Status.MAX_ITERATIONS):
        remedy = status.remedy(result.value.dtype, takes_tol=takes_tol)
        warn(f"{status.name} with error_bound {float(result.error_bound):.3g}. {remedy}")
    return result


def warn(text: str) -> None:
    """Tell the caller that a concrete call could not give its answer."""
    package, frame, level = str(Path(__file__).parents[1]), inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, ConvergenceWarning, stacklevel=level)
