"""What an algorithm is."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.bellman.equation import Bellman

MOST_ITERATIONS = 2**30
"""Counts are 32-bit integers."""


class Start(NamedTuple):
    """Where an algorithm begins. A value of None is 0, and a policy of None is greedy for it."""

    value: Array | None
    policy: Array | None


class Machine(NamedTuple):
    """Where a call runs. It is known only when the call is compiled."""

    is_cpu: bool
    lanes: Any
    """Under `vmap`, the model with True for each array that the lanes do not share. Else None."""
    own_lanes: bool = False
    """Whether the algorithm itself holds an array that the lanes do not share."""


class Pace(NamedTuple):
    """What the loop asks of one step."""

    iterations: Array | int
    """How many to take. It is 1 unless the algorithm `is_sweeping`."""
    goal: Array
    """The loop will stop once `T v - v` is about this small."""
    done: Array
    """The iterations so far. Unlike a memory it is one number for all lanes, as a count must be
    if they are to share a loop."""


class Step(NamedTuple):
    """The outcome of one step."""

    value: Array
    change: Array
    """`T value - value`, or a vector within whose range that lies."""
    sweeps: Array | int
    memory: Any = None
    """Whatever else the next step needs."""
    moved: Array | None = None
    """What the last sweep added to the value, if that is not `change`."""
    policy: Array | None = None
    """`greedy(q(value))`, if it is at hand."""
    is_last: Array | bool = False
    """Whether another step would change nothing, or should be left to the `successor`."""


class Algorithm(abc.ABC):
    """A start and a step. It is a pytree, so its settings may be traced.

    The loop adds the stop, the error bound, the history and `vmap`. An algorithm cannot make the
    answer wrong, as long as `Step.change` is true.
    """

    is_sweeping: ClassVar[bool] = False
    """Whether an iteration is one sweep. Then a step takes several, and the stop is tested less."""
    is_synchronous: ClassVar[bool] = False
    """Whether a constant added to the start comes through each sweep times gamma."""
    needs_policy: ClassVar[bool] = False
    """Whether it starts from a policy, and not from a value."""
    is_exact: ClassVar[bool] = False
    """Whether each value is that of a policy, down to rounding."""
    gives_policy: ClassVar[bool] = False
    """Whether its steps fill in `Step.policy`. Its memory must then begin with a greedy policy."""
    needs_rising_start: ClassVar[bool] = False
    """Whether, without a contraction, it converges only from a value with `T v >= v`."""

    def suited(self, bellman: Bellman, machine: Machine) -> "Algorithm":
        """The algorithm to run in place of this one, for the same answer sooner.

        Another algorithm must hold no arrays.
        """
        return self

    def guess(self, bellman: Bellman) -> Array | None:
        """The value to start from if the caller gives none."""
        return None

    def start(self, bellman: Bellman, start: Start) -> Any:
        """The memory before the first step."""
        return None

    @abc.abstractmethod
    def step(self, bellman: Bellman, value: Array, memory: Any, pace: Pace) -> Step:
        """Take `pace.iterations` iterations."""

    def successor(self, goal: Array) -> "Algorithm | None":
        """The algorithm that goes on if this one calls a step its last."""
        return None

    def limit(self, bellman: Bellman) -> Array | int:
        """The default for `max_iterations`."""
        return sweep_limit(bellman)


def sweep_limit(bellman: Bellman) -> Array:
    """Enough sweeps to cross the range of a float, e^800. If that is too many, a fixed number."""
    by_contraction = 1000 + 800 / bellman.discount.complement
    fixed = max(10**6, min(16 * bellman.mdp.num_states, MOST_ITERATIONS))
    limit = jnp.minimum(by_contraction, MOST_ITERATIONS)
    return jnp.where(bellman.discount.complement < 5e-8, fixed, limit).astype(jnp.int32)
