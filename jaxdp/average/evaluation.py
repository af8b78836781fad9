"""A chain's gains and bias, by linear solves that all have one matrix.

The long-run mean of a quantity in a closed class is its sum over one round trip from the head,
divided by the time of that trip. A transient state has the mean of the classes that it ends in.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.average.classes import Classes
from jaxdp.core.discount import Discount
from jaxdp.core.reductions import norm, peaks
from jaxdp.linear.system import stop_at
from jaxdp.textbook.chain import Solved, System
from jaxdp.textbook.model import MDP

Solver = Callable[[System, Array], Solved]
"""Solves a system, given the length of its longest episodes, or 0 if that is not yet known."""


class Value(NamedTuple):
    """What a chain earns in each step in the long run, and in all beyond that. `[S]` each."""

    gains: Array
    bias: Array
    steps: Array
    """The expected steps to a head or an end, or `inf` if a linear solve failed."""


def sum_until(chain: MDP, states: Array, rewards: Array) -> System:
    """The system for the total of `rewards`, up to and including a step from one of the states."""
    return stop_at(System(chain, Discount.none(chain.dtype), rewards), states)


class _Totals(NamedTuple):
    """The solutions of the linear systems, `[S]` each. Most are sums on the way to a head."""

    steps: Array
    time: Array
    reward: Array
    gain_ahead: Array
    """The mean gain of the classes that a state ends in, less any gain that all of them share."""
    excess: Array
    """The sum of the rewards beyond the gains. It differs from the bias by its long-run mean."""
    summed_excess: Array
    excess_ahead: Array


def evaluate(
    chain: MDP,
    classes: Classes,
    rewards: Array,
    solve: Solver,
    *,
    durations: Array | None = None,
    with_bias: bool = True,
    smooth: bool = False,
) -> tuple[Value, Array]:
    """The value and the sweeps. With `smooth`, it is differentiable by the probabilities too."""
    is_head, is_recurrent = classes.is_head, classes.is_recurrent
    ones, ending = jnp.ones_like(rewards), chain.ending[0]
    times = ones if durations is None else durations
    # No round trip passes a transient state, whose own totals may be too large to hold. But one
    # will as soon as a probability of 0 grows, so a derivative needs those totals too.
    is_counted = is_recurrent | smooth

    def on_the_way(x: Array, states: Array | bool = True) -> Array:
        return jnp.where(states & ~is_head, x, 0)

    def in_classes(x: Array, total: Array, found: _Totals) -> tuple[Array, Array]:
        """Each class's mean of x, and that mean if all states share it, which saves a solve."""
        trip = times + chain.expect(found.steps if durations is None else found.time)[0]
        means = classes.spread((x + chain.expect(total)[0]) / jnp.where(is_head, trip, 1))
        frozen = lax.stop_gradient(means)
        fall, high = peaks(*(jnp.where(is_recurrent, y, -jnp.inf) for y in (-frozen, frozen)))
        return means, jnp.where(~(ending > 0).any() & (high == -fall), high, 0)

    def on_arrival(means: Array, shared: Array) -> Array:
        return jnp.where(is_head, means - shared, -ending * shared)

    def everywhere(means: Array, shared: Array, ahead: Array) -> Array:
        return jnp.where(is_recurrent, means, shared + ahead)

    def gains(found: _Totals) -> Array:
        return everywhere(*in_classes(rewards, found.reward, found), found.gain_ahead)

    def mean_excess(found: _Totals) -> tuple[Array, Array]:
        return in_classes(times * found.excess, found.summed_excess, found)

    # The right-hand side for each of the totals, which is made from those before it.
    sides: list[Callable[[_Totals], Array]] = [
        lambda _: on_the_way(ones, is_counted | with_bias),
        lambda _: on_the_way(times, is_counted),
        lambda _: on_the_way(rewards, is_counted),
        lambda found: on_arrival(*in_classes(rewards, found.reward, found)),
        lambda found: on_the_way(rewards - times * gains(found)),
        lambda found: on_the_way(times * found.excess, is_counted),
        lambda found: on_arrival(*mean_excess(found)),
    ][: None if with_bias else _Totals._fields.index("excess")]

    def solve_next(rows: Array, turn: Array) -> tuple[Array, Any]:
        system = sum_until(chain, is_head, lax.switch(turn, sides, _Totals(*rows)))
        x, ok, sweeps = solve(system, norm(lax.stop_gradient(rows[0])))
        return lax.dynamic_update_index_in_dim(rows, x, turn, 0), (ok, sweeps)

    # As a loop, the linear solver is compiled once. Every solve after the first is told the steps.
    # The derivative of the steps is such a solve, so where it is needed they are found twice.
    second = [1] if durations is not None else [0] if smooth else []
    turns = jnp.array([0, *second, *range(2, len(sides))], jnp.int32)
    nothing = jnp.zeros((len(_Totals._fields), len(ones)), ones.dtype)
    rows, (ok, sweeps) = lax.scan(solve_next, nothing, turns)
    found = _Totals(*rows)
    bias = found.excess - everywhere(*mean_excess(found), found.excess_ahead)
    steps = jnp.where(ok.all(), found.steps, jnp.inf)
    return Value(gains(found), bias, steps), sweeps.sum(dtype=jnp.int32)
