"""A chain's gains and bias, by linear solves that all have one matrix.

The long-run mean of a quantity in a closed class is its sum over one round trip from the head,
divided by the length of that trip. A transient state has the mean of the classes that it ends in.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.average.classes import Classes
from jaxdp.core.discount import Discount
from jaxdp.core.reductions import norm, peaks
from jaxdp.linear import Solved, System
from jaxdp.textbook.model import MDP

Solver = Callable[[System, Array], Solved]
"""Solves a system, given the length of its longest episodes, or 0 if that is not yet known."""


class Value(NamedTuple):
    """What a chain earns in each step in the long run, and in all beyond that. `[S]` each."""

    gains: Array
    bias: Array
    steps: Array
    """The expected steps to a head or an end, or `inf` if a linear solve failed."""


def until(chain: MDP, states: Array, rewards: Array) -> System:
    """The system for the total of `rewards`, up to and including a step from one of the states."""
    return System(chain, Discount.none(chain.dtype), rewards).stopped(states)


def evaluate(
    chain: MDP,
    classes: Classes,
    rewards: Array,
    solve: Solver,
    *,
    with_bias: bool = True,
    smooth: bool = False,
) -> tuple[Value, Array]:
    """The value and the sweeps. With `smooth`, it is differentiable by the probabilities too."""
    is_head, is_recurrent = classes.is_head, classes.is_recurrent
    ones, ending = jnp.ones_like(rewards), chain.ending[0]
    # No round trip passes a transient state, whose own totals may be too large to hold. But one
    # will as soon as a probability of 0 grows, so a derivative needs those totals too.
    is_counted = is_recurrent | smooth

    def on_the_way(x: Array, states: Array | bool = True) -> Array:
        return jnp.where(states & ~is_head, x, 0)

    def in_classes(x: Array, total: Array, steps: Array) -> tuple[Array, Array]:
        """Each class's mean of x, and that mean if all states share it, which saves a solve."""
        means = classes.spread((x + chain.expect(total)[0]) / (1 + chain.expect(steps)[0]))
        frozen = lax.stop_gradient(means)
        fall, high = peaks(*(jnp.where(is_recurrent, y, -jnp.inf) for y in (-frozen, frozen)))
        return means, jnp.where(~(ending > 0).any() & (high == -fall), high, 0)

    def on_arrival(means: Array, shared: Array) -> Array:
        return jnp.where(is_head, means - shared, -ending * shared)

    def everywhere(means: Array, shared: Array, arriving: Array) -> Array:
        return jnp.where(is_recurrent, means, shared + arriving)

    def gains(steps: Array, total: Array, arriving: Array, *_: Array) -> Array:
        return everywhere(*in_classes(rewards, total, steps), arriving)

    # Each right-hand side is made from the solutions before it. The first three give the gains.
    # The others give the excess of the rewards over the gains, and its own long-run mean.
    sides: list[Callable[..., Array]] = [
        lambda *_: on_the_way(ones, is_counted | with_bias),
        lambda *_: on_the_way(rewards, is_counted),
        lambda steps, total, *_: on_arrival(*in_classes(rewards, total, steps)),
        lambda *earlier: on_the_way(rewards - gains(*earlier)),
        lambda *earlier: on_the_way(earlier[3], is_counted),
        lambda *earlier: on_arrival(*in_classes(earlier[3], earlier[4], earlier[0])),
    ][: 6 if with_bias else 3]

    def solve_next(found: Array, turn: Array) -> tuple[Array, tuple[Array, Array]]:
        system = until(chain, is_head, lax.switch(turn, sides, *found))
        x, ok, sweeps = solve(system, norm(lax.stop_gradient(found[0])))
        return lax.dynamic_update_index_in_dim(found, x, turn, 0), (ok, sweeps)

    # As a loop, the linear solver is compiled once. Every solve after the first is told the steps.
    # The derivative of the steps is such a solve, so for its sake they are found twice.
    turns = jnp.array([0] * smooth + list(range(len(sides))), jnp.int32)
    nothing = jnp.zeros((len(sides), len(ones)), ones.dtype)
    found, (ok, sweeps) = lax.scan(solve_next, nothing, turns)
    steps, bias = found[0], jnp.zeros_like(ones)
    if with_bias:
        excess, total, arriving = found[3:]
        bias = excess - everywhere(*in_classes(excess, total, steps), arriving)
    steps = jnp.where(ok.all(), steps, jnp.inf)
    return Value(gains(*found), bias, steps), sweeps.sum(dtype=jnp.int32)
