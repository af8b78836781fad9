"""What a solver returns."""

import dataclasses
import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.core.checks import is_traced
from jaxdp.core.control import select


class Status(enum.IntEnum):
    """Why a solver stopped. `Status(int(solution.status)).message` says what to do about it."""

    CONVERGED = 0
    MAX_ITERATIONS = 1
    PRECISION_LIMIT = 2
    UNBOUNDED = 3
    INVALID_INPUT = 4
    CANCELLING_CYCLE = 5
    UNEQUAL_GAINS = 6
    INFEASIBLE = 7

    @property
    def message(self) -> str:
        """The meaning of this status, and its remedy."""
        return _MESSAGES[self]

    def remedy(self, dtype: Any, *, takes_tol: bool = True) -> str:
        """The message, with only the remedies that could help in this precision and this call."""
        text = self.message
        if self is Status.PRECISION_LIMIT and dtype == np.float64:
            text = _BEYOND_FLOAT64
        return text if takes_tol else text.replace("a larger tol", "shorter episodes")


_BEYOND_FLOAT64 = (
    "Rounding in float64 keeps the bound above the tolerance: the values are too large, or the "
    "episodes too long. Use a larger tol, a smaller gamma or smaller rewards."
)
_MESSAGES = {
    Status.CONVERGED: "The value is within error_bound of the exact answer.",
    Status.MAX_ITERATIONS: (
        "The iteration limit came before the tolerance. Raise max_iterations, or call jaxdp.solve, "
        "which does not slow down as gamma nears 1."
    ),
    Status.PRECISION_LIMIT: (
        "Rounding, or a nearly singular chain, keeps the bound above the tolerance. Use float64 "
        "(jax.config.update('jax_enable_x64', True)), a larger tol or a smaller gamma."
    ),
    Status.UNBOUNDED: (
        "Reward can be gained forever from the states whose value is inf. Use gamma below 1, "
        "backward_induction or average_reward."
    ),
    Status.INVALID_INPUT: (
        "A traced input is invalid. Make the same call outside jit and vmap to see which."
    ),
    Status.CANCELLING_CYCLE: (
        "The rewards around a cycle cancel, to within rounding, so their total has no limit. "
        "Use gamma below 1, or give the cycle a cost."
    ),
    Status.UNEQUAL_GAINS: (
        "The best average reward depends on the first state, and for a risk-sensitive, robust or "
        "interval model only a single gain can be proven. Use gamma below 1."
    ),
    Status.INFEASIBLE: (
        "No policy is within the budget. The result holds the cheapest one: raise the budget to "
        "its cost or more."
    ),
}


class ConvergenceWarning(RuntimeWarning):
    """A concrete call ended without converging."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class History:
    """Row i is the state after iteration i + 1. Unused rows hold NaN, or -1 for actions.

    Attributes:
        residual: `[n]`, the sup-norm change made by that iteration's last backup.
        value: `[n, S]`.
        policy: `[n, S]`, greedy for that row's value; `[n, S, A]` with a temperature.
    """

    residual: Array
    value: Array
    policy: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Solution:
    """A solver's answer, and how far it can be from the truth. A pytree of arrays.

    Attributes:
        value: `[S]`.
        policy: `[S]` actions, or `[S, A]` probabilities with a temperature.
        status: a `Status` code.
        converged: whether the status is `CONVERGED`.
        error_bound: at least `max|value - V*|`, rounding included, whatever the status.
        residual: the sup-norm change made by the last backup. It is not a bound on the error.
        iterations: outer steps.
        sweeps: passes over the states made by those steps.
        history: a `History` if one was asked for.
        gain: the best reward per step from the model's start, from `average_reward` only.
        gains: `[S]`, the same from each state.
    """

    value: Array
    policy: Array
    status: Array
    converged: Array
    error_bound: Array
    residual: Array
    iterations: Array
    sweeps: Array
    history: History | None = None
    gain: Array | None = None
    gains: Array | None = None

    def __repr__(self) -> str:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if not all(_holds_numbers(leaf) for leaf in jax.tree.leaves(self)) or self.status is None:
            return f"Solution({', '.join(f'{name}={x!r}' for name, x in fields.items())})"
        status = np.asarray(self.status)
        if status.ndim:
            return (
                f"Solution(batch of {status.shape}, {np.sum(self.converged)} of {status.size} "
                f"converged, worst error_bound={np.max(self.error_bound, initial=0):.2g})"
            )
        shown = [name for name in ("gain", "value", "policy") if fields[name] is not None]
        lines = [f"  {name}={_abridged(fields[name], indent=len(name) + 3)}" for name in shown]
        head = (
            f"Solution({Status(int(status)).name}, error_bound={float(self.error_bound):.2g}, "
            f"iterations={self.iterations}, sweeps={self.sweeps}"
        )
        return ",\n".join([head, *lines]) + ")"


def unused(like: Any, rows: tuple[int, ...] = ()) -> Array:
    """An array that marks entries like these as not filled in."""
    fill = {"f": jnp.nan, "b": False}.get(like.dtype.kind, -1)
    return jnp.full(rows + like.shape, fill, like.dtype)


def with_status(solution: Solution, status: Array | Status) -> Solution:
    """The same solution with this status."""
    code = jnp.asarray(status, jnp.int32)
    return dataclasses.replace(solution, status=code, converged=code == Status.CONVERGED)


def fail(solution: Solution, flag: Array, status: Status) -> Solution:
    """Where `flag` holds, replace a solution by one with this status and no numbers."""
    blank = jax.tree.map(unused, solution)
    failed = dataclasses.replace(
        with_status(blank, status),
        policy=0 * blank.policy,  # Actions become 0, a valid index. Probabilities stay NaN.
        error_bound=jnp.full_like(solution.error_bound, jnp.inf),
        iterations=jnp.int32(0),
        sweeps=jnp.int32(0),
    )
    return select(flag, failed, solution)


def _holds_numbers(leaf: Any) -> bool:
    return isinstance(leaf, Array | np.ndarray | np.generic) and not is_traced(leaf)


def _abridged(array: Array, indent: int) -> str:
    return np.array2string(np.asarray(array), precision=6, threshold=24, prefix=" " * indent)
