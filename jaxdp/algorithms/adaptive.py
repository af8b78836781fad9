"""Modified policy iteration that sweeps only while that pays, and then hands over."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.algorithms.base import MOST_ITERATIONS, Algorithm, Machine, Pace, Start, Step
from jaxdp.algorithms.in_place import InPlace, patience
from jaxdp.algorithms.look_ahead import LookAhead
from jaxdp.bellman.equation import TIE_ROUNDINGS, Bellman
from jaxdp.core.lanes import repeat
from jaxdp.core.reductions import norm, peaks, roundoff
from jaxdp.core.sweeping import FIXED_SWEEPS
from jaxdp.models.base import STATIC, model

SHRINK = 100
"""A policy that may still improve is evaluated until the change has fallen by this factor."""
SLOW_SWEEPS = 400
"""A linear solve is expected to beat this many sweeps."""
DEAR_SOLVES = 32
"""While the policy still changes, this many solves' worth of sweeps saves more than it costs. An
elimination's count leaves out its overheads, which are most of its time."""
STATIC_SHARE = 1 / 8
"""If improving the policy makes up less of the change than this, evaluation is what remains."""
SWEEPS_A_TEST = 4, 20
SWEEPS_A_POLICY = 40
"""A model that mixes well is done in four turns of four sweeps. Later the tests are spread out."""
_LAUNCH_WORK = 2**21
"""An accelerator backs up this many entries in the time that it takes to launch any sweep."""
_FIXED_STRIDE = 8
"""There a test waits for the host, as long as this many sweeps of a larger model take."""


class _Memory(NamedTuple):
    policy: Array
    ahead: Array
    """`T value`, which is also the first sweep under the policy."""
    spread: Array
    turn: Array
    sweeps: Array
    is_static: Array


@model
class Adaptive(Algorithm):
    """Policy iteration takes over once the policy has stopped improving and the sweeps are slow."""

    solve_sweeps: Array | None = None
    """What a linear solve has been seen to cost, if one has been made."""

    stride: int | None = dataclasses.field(default=None, metadata=STATIC)
    """A fixed number of sweeps between two tests."""

    is_synchronous = True
    gives_policy = True

    def suited(self, bellman: Bellman, machine: Machine) -> Algorithm:
        mdp = bellman.mdp
        if not machine.is_cpu and mdp.work <= _LAUNCH_WORK:
            return InPlace(FIXED_SWEEPS)
        if sweeps_a_policy(bellman) and not (
            machine.lanes and mdp.backs_up_in_lanes(machine.lanes)
        ):
            return self if machine.is_cpu else Adaptive(stride=_FIXED_STRIDE)
        return InPlace(None if machine.is_cpu else FIXED_SWEEPS)

    def start(self, bellman: Bellman, start: Start) -> _Memory:
        def read(q: Array, terminal: Array) -> tuple[Array, Array]:
            return bellman.greedy(q), bellman.rule.best(q, terminal)

        (policy, ahead), zero = bellman.read_q(read, start.value), jnp.int32(0)
        no, unknown = jnp.bool_(False), jnp.array(jnp.inf, ahead.dtype)
        return _Memory(policy, ahead, unknown, zero, zero, no)

    def step(self, bellman: Bellman, value: Array, old: _Memory, pace: Pace) -> Step:
        value, sweeps = _evaluate(bellman, old, pace.goal, self.stride)
        read = functools.partial(_improved, bellman, old.turn)
        ahead, kept, greedy, trial = bellman.read_q(read, value, old.policy)
        fall, rise, gain = peaks(value - ahead, ahead - value, ahead - kept)
        spread = _spread(bellman, fall, rise)

        is_static = gain <= STATIC_SHARE * spread
        shrunk = (spread / old.spread) ** (SLOW_SWEEPS / sweeps)
        is_slow = is_static & ~(spread * shrunk <= pace.goal) & (spread > SHRINK * pace.goal)
        if self.solve_sweeps is not None:
            is_settled = gain <= TIE_ROUNDINGS * roundoff(gain) * norm(ahead)
            is_slow &= is_settled | (old.sweeps >= DEAR_SOLVES * self.solve_sweeps)
        is_slow |= old.sweeps > patience(bellman)

        memory = _Memory(trial, ahead, spread, old.turn + 1, old.sweeps + sweeps, is_static)
        return Step(value, ahead - value, sweeps + 1, memory, None, greedy, is_slow)

    def successor(self, goal: Array) -> Algorithm:
        return LookAhead(goal / 4)

    def limit(self, bellman: Bellman) -> int:
        return MOST_ITERATIONS  # It hands over long before.


def _improved(
    bellman: Bellman, turn: Array, q: Array, terminal: Array, policy: Array
) -> tuple[Array, Array, Array, Array]:
    """The best of `q`, what the policy earns of it, the greedy policy, and the one to try next."""
    rule, tied, action = bellman.rule, bellman.ties(q), turn % len(q)
    greedy = rule.greedy(q, tied)
    # Where all actions look alike, a fixed choice may never lead to the states whose values
    # have moved. Taking turns lets those values spread by many states in each evaluation.
    trial = jnp.where(tied[action], action, greedy) if greedy.ndim == 1 else greedy
    return rule.best(q, terminal), rule.earned(q, policy, terminal), greedy, trial


def sweeps_a_policy(bellman: Bellman) -> bool:
    """Whether a sweep under the greedy policy is less work than a backup."""
    chain = jax.eval_shape(lambda b: b.system(b.greedy(b.q(None))).chain, bellman)
    return chain.work < bellman.mdp.work


def _spread(bellman: Bellman, fall: Array, rise: Array) -> Array:
    """The size of a change. With no end, the bound extrapolates any common part of it."""
    return jnp.where(bellman.mdp.has_end, jnp.maximum(fall, rise), (fall + rise) / 2)


def _evaluate(
    bellman: Bellman, old: _Memory, goal: Array, fixed: int | None
) -> tuple[Array, Array]:
    """A turn of sweeps under the policy."""
    system = bellman.system(old.policy)
    goal = jnp.maximum(goal / 4, jnp.where(old.is_static, 0, old.spread / SHRINK))
    stride = fixed or jnp.clip(2 * (old.turn - SWEEPS_A_TEST[0]), *SWEEPS_A_TEST)

    def twice(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        # Two vectors take turns as input and output. With one, XLA copies it after each sweep.
        between = lax.optimization_barrier(system.sweep(pair[1]))
        return between, lax.optimization_barrier(system.sweep(between))

    def advance(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        previous, value = lax.fori_loop(
            0, stride // 2, twice, (state[0], state[0]), unroll=bool(fixed)
        )
        return (
            value,
            _spread(bellman, *peaks(previous - value, value - previous)),
            state[2] + stride,
        )

    value, _, sweeps = repeat(
        lambda _, state: bellman.active & (state[1] >= goal) & (state[2] < SWEEPS_A_POLICY),
        advance,
        (old.ahead, jnp.full_like(goal, jnp.inf), jnp.int32(0)),
    )
    return value, sweeps
