"""What a linear solver is asked, and what it may ask of a system."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.reductions import gather
from jaxdp.models import capabilities
from jaxdp.models.scaled import Stopped
from jaxdp.models.transitions import Entries
from jaxdp.textbook.chain import Solved, System
from jaxdp.textbook.model import MDP

Operator = Callable[[Array], Array]


class Request(NamedTuple):
    """A system to solve, and how well."""

    system: System
    guess: Array
    enough: Array | float
    """A residual that is small enough. At 0, each equation is solved down to its own rounding."""
    active: Array | bool
    """False in a lane whose answer is not needed."""
    steps: Array | float
    """The longest expected episode, or 0 if it is not known. See `longest_episode`."""
    effort: Array | float = math.inf
    """The multiply-adds that are worth spending. An elimination declines if it would need more."""


class LinearSolver(Protocol):
    """Solves `(I - gamma P) x = rewards`, or with `transpose`, the same with P transposed."""

    def __call__(self, request: Request, *, transpose: bool) -> Solved: ...


def stop_at(system: System, states: Array) -> System:
    """The same system, with the chain ending after a step from any of these states."""
    return system._replace(chain=Stopped(system.chain, states, system.chain.rewards))


def diagonal(system: System) -> Array:
    """The diagonal of `I - gamma P`, as a sum that keeps a tiny chance of leaving."""
    leaving = _mean_jump(system.chain, lambda step: (step != 0).astype(step.dtype))
    return jnp.minimum(system.leak + system.discount.gamma * leaving, 1)


def crossing(system: System) -> Array:
    """About how many steps it takes to get from one end of the states to the other, or to end.

    No method that only applies the matrix needs fewer. A poor numbering makes it too small.
    """
    rates = jnp.maximum(_mean_jump(system.chain, jnp.abs) / len(system.rewards), system.leak)
    return 1 / rates.mean()


def _mean_jump(chain: MDP, through: Operator) -> Array:
    numbers = jnp.arange(1, chain.num_states + 1, dtype=chain.dtype)
    numbers = lax.optimization_barrier(numbers)  # Or XLA folds it into huge constants.
    return chain.drift(numbers, through)[0]


def operator(system: System, transpose: bool) -> Operator:
    """`system.apply`, or its transpose."""
    if not transpose:
        return system.apply
    if (
        not capabilities.is_listed(system.chain)
        or (entries := capabilities.entries(system.chain)) is None
    ):
        return transposed(system.apply, system.rewards)
    state, successor, chance = entries
    flow = jnp.where(state == successor, 0, -system.discount.gamma * chance)
    leaving, own = entries._replace(probability=flow), diagonal(system)
    return lambda x: _scattered(leaving, x, own * x)


def transposed(operator: Operator, like: Array) -> Operator:
    """The transpose of a linear map on vectors like this one."""
    return lambda y: jax.vjp(operator, jnp.zeros_like(like))[1](y)[0]


def arriving(chain: MDP, mass: Array) -> Array:
    """`mass @ P`: where one step of the chain takes a distribution."""
    if not capabilities.is_listed(chain) or (entries := capabilities.entries(chain)) is None:
        return transposed(lambda x: chain.expect(x)[0], mass)(mass)
    return _scattered(entries, mass, jnp.zeros_like(mass))


def _scattered(entries: Entries, mass: Array, onto: Array) -> Array:
    """`onto + mass @ P`. One scatter is twice as fast as transposing a gather for each list."""
    flow = entries.probability * gather(mass, entries.state)
    return onto.at[entries.successor].add(
        flow, mode="promise_in_bounds", wrap_negative_indices=False
    )
