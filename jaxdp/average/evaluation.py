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
from jaxdp.core.reductions import peaks
from jaxdp.linear import System
from jaxdp.models.base import MDP

Solver = Callable[[System], tuple[Array, Array]]
"""Gives a system's solution, and the sweeps that it took."""


class LongRun(NamedTuple):
    """What a chain earns in each step in the long run, and in all beyond that."""

    gains: Array
    bias: Array
    sweeps: Array


def until(chain: MDP, states: Array, rewards: Array) -> System:
    """The system for the total of `rewards`, up to and including a step from one of the states."""
    return System(chain, Discount.none(chain.dtype), rewards).stopped(states)


def long_run(
    chain: MDP, classes: Classes, rewards: Array, solve: Solver, *, with_bias: bool = True
) -> LongRun:
    """Evaluate a chain. It is differentiable if `solve` is."""
    is_head, is_recurrent = classes.is_head, classes.is_recurrent
    ones, never_ends = jnp.ones_like(rewards), ~(chain.ending > 0).any()

    def on_the_way(x: Array) -> Array:
        return jnp.where(is_head, 0, x)

    def in_classes(x: Array, total: Array, steps: Array) -> tuple[Array, Array]:
        """Each class's mean of x, and the part of it that all states are known to share."""
        means = classes.spread((x + chain.expect(total)[0]) / (1 + chain.expect(steps)[0]))
        frozen = lax.stop_gradient(means)
        fall, high = peaks(*(jnp.where(is_recurrent, y, -jnp.inf) for y in (-frozen, frozen)))
        return means, jnp.where(never_ends & (high == -fall), high, 0)

    def on_arrival(means: Array, shared: Array) -> Array:
        return jnp.where(is_head, means - shared, 0)

    def everywhere(means: Array, shared: Array, arriving: Array) -> Array:
        return jnp.where(is_recurrent, means, shared + arriving)

    def gains(steps: Array, total: Array, arriving: Array, *_: Array) -> Array:
        return everywhere(*in_classes(rewards, total, steps), arriving)

    # Each right-hand side is made from the solutions before it. Transient states have no part in
    # a round trip, and their own totals may be too large to hold.
    sides: list[Callable[..., Array]] = [
        lambda *_: on_the_way(is_recurrent * ones),
        lambda *_: on_the_way(is_recurrent * rewards),
        lambda steps, total, *_: on_arrival(*in_classes(rewards, total, steps)),
        lambda *earlier: on_the_way(rewards - gains(*earlier)),
        lambda *earlier: on_the_way(is_recurrent * earlier[3]),
        lambda *earlier: on_arrival(*in_classes(earlier[3], earlier[4], earlier[0])),
    ][: 6 if with_bias else 3]

    def solve_next(found: Array, turn: Array) -> tuple[Array, Array]:
        x, sweeps = solve(until(chain, is_head, lax.switch(turn, sides, *found)))
        return lax.dynamic_update_index_in_dim(found, x, turn, 0), sweeps

    # As a loop, the linear solver is compiled once.
    turns = jnp.arange(len(sides), dtype=jnp.int32)
    found, sweeps = lax.scan(solve_next, jnp.zeros((len(sides), len(ones)), ones.dtype), turns)
    bias = jnp.zeros_like(ones)
    if with_bias:  # The excess over the gains until a head is reached, less its long-run mean.
        steps, _, _, excess, total, arriving = found
        bias = excess - everywhere(*in_classes(excess, total, steps), arriving)
    return LongRun(gains(*found), bias, sweeps.sum(dtype=jnp.int32))
