"""Modified policy iteration that sweeps only while that pays, and what takes over from it."""

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.control import repeat
from jaxdp.core.pytrees import STATIC, model
from jaxdp.core.reductions import norm, peaks, pick, roundoff
from jaxdp.textbook.algorithms import (
    MOST_ITERATIONS,
    Algorithm,
    Iterate,
    Pace,
    PolicyIteration,
    Step,
)
from jaxdp.textbook.bellman import TIE_ROUNDINGS, Bellman

if TYPE_CHECKING:
    from jaxdp.fast.equation import FastBellman

_SHRINK, _SWEEPS_A_POLICY = 100, 40
"""A policy that may still improve is evaluated until its change has fallen by this factor, or for
this many sweeps."""
_SLOW_SWEEPS = 400
"""A linear solve is expected to beat this many sweeps."""
_DEAR_SOLVES = 32
"""Where a linear solve is known to be dear, a policy that still changes is swept until that has
cost as much as this many solves. Each new policy would need a solve of its own."""
_SETTLED_SHARE = 1 / 8
"""If a better policy makes up less of the change than this, evaluation is all that remains."""


class _Memory(NamedTuple):
    trial: Array
    """The policy to sweep under next: a greedy one, with its ties broken in turn."""
    ahead: Array
    """`T value`, which is also the first sweep under that policy."""
    spread: Array
    """The size of the last change."""
    turn: Array
    sweeps: Array
    is_settled: Array
    """Whether the policy has all but stopped improving."""


@model
class Sweeper(Algorithm):
    """An algorithm that sweeps for a while, and then gives up so that a linear solve takes over."""

    patience: int | None = dataclasses.field(metadata=STATIC)
    """It gives up after this many sweeps at the latest, or if this is None, never."""

    is_synchronous = True

    def end_turn(self, bellman: Bellman, pace: Pace, value: Array, moved: Array) -> Step:
        """The step of a turn that ends with a backup, which is bounded as in `ValueIteration`."""
        is_slow = self.patience is not None and pace.sweeps_so_far + pace.sweeps > self.patience
        return Step(Iterate(value), bellman.discount.gamma * moved, pace.sweeps + 1, moved, is_slow)

    def limit(self, bellman: Bellman) -> int:
        return MOST_ITERATIONS  # It stalls or gives up long before.


@model
class Adaptive(Sweeper):
    """Gives each policy as many sweeps as pay, and gives up once they are too slow to finish."""

    solve_sweeps: Array | None = None
    """What a linear solve has been seen to cost, if one has been made."""

    def start(self, bellman: "FastBellman", given: Iterate) -> Iterate:  # type: ignore[override]
        def read(q: Array, terminal: Array) -> tuple[Array, Array]:
            return bellman.greedy(q), bellman.rule.best(q, terminal)

        (policy, ahead), zero = bellman.read_q(read, given.value), jnp.int32(0)
        no, unknown = jnp.bool_(False), jnp.array(jnp.inf, ahead.dtype)
        return Iterate(given.value, policy, _Memory(policy, ahead, unknown, zero, zero, no))

    def step(self, bellman: "FastBellman", old: Iterate, pace: Pace) -> Step:  # type: ignore[override]
        known: _Memory = old.memory
        value, sweeps = _sweep_policy(bellman, known, pace)
        read = functools.partial(_improve, bellman, known.turn)
        ahead, kept, greedy, trial = bellman.read_q(read, value, known.trial)
        fall, rise, gain = peaks(value - ahead, ahead - value, ahead - kept)
        spread = measure_spread(bellman, fall, rise)
        is_settled = gain <= _SETTLED_SHARE * spread

        # At the pace of this turn, would the sweeps end sooner than a linear solve?
        later = spread * (spread / known.spread) ** (_SLOW_SWEEPS / sweeps)
        is_slow = is_settled & ~(later <= pace.goal) & (spread > _SHRINK * pace.goal)
        if self.solve_sweeps is not None:
            is_final = gain <= TIE_ROUNDINGS * roundoff(gain) * norm(ahead)
            is_slow &= is_final | (known.sweeps >= _DEAR_SOLVES * self.solve_sweeps)
        gives_up = self.patience is not None and is_slow | (known.sweeps > self.patience)

        memory = _Memory(trial, ahead, spread, known.turn + 1, known.sweeps + sweeps, is_settled)
        return Step(Iterate(value, greedy, memory), ahead - value, sweeps + 1, is_last=gives_up)


def _improve(
    bellman: Bellman, turn: Array, q: Array, terminal: Array, policy: Array
) -> tuple[Array, Array, Array, Array]:
    """The best of `q`, what the policy earns of it, the greedy policy, and the one to try next."""
    rule, tied, action = bellman.rule, bellman.ties(q), turn % len(q)
    greedy = rule.greedy(q, tied)
    # Where all actions look alike, a fixed choice may never lead to the states whose values
    # have moved. Taking turns lets those values spread by many states in each evaluation.
    trial = jnp.where(tied[action], action, greedy) if greedy.ndim == 1 else greedy
    return rule.best(q, terminal), rule.earned(q, policy, terminal), greedy, trial


def measure_spread(bellman: Bellman, fall: Array, rise: Array) -> Array:
    """The size of a change. With no end, the bound extrapolates any common part of it."""
    return jnp.where(bellman.mdp.has_end, jnp.maximum(fall, rise), (fall + rise) / 2)


def _sweep_policy(bellman: Bellman, known: _Memory, pace: Pace) -> tuple[Array, Array]:
    """One turn of sweeps under the trial policy: the value, and how many sweeps it took."""
    system, pairs = bellman.system(known.trial), pace.sweeps // 2
    is_fixed = isinstance(pairs, int)
    goal = jnp.maximum(pace.goal / 4, jnp.where(known.is_settled, 0, known.spread / _SHRINK))

    def sweep_twice(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        # Two vectors take turns as input and output. With one, XLA copies it after each sweep.
        between = lax.optimization_barrier(system.sweep(pair[1]))
        return between, lax.optimization_barrier(system.sweep(between))

    def advance(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        value, _, sweeps = state
        previous, value = lax.fori_loop(0, pairs, sweep_twice, (value, value), unroll=is_fixed)
        spread = measure_spread(bellman, *peaks(previous - value, value - previous))
        return value, spread, sweeps + 2 * pairs

    start = known.ahead, jnp.full_like(known.spread, jnp.inf), jnp.int32(0)
    if is_fixed:  # On an accelerator, one more test would be one more wait.
        value, _, sweeps = advance(jnp.int32(0), start)
        return value, sweeps
    value, _, sweeps = repeat(
        lambda _, state: bellman.active & (state[1] >= goal) & (state[2] < _SWEEPS_A_POLICY),
        advance,
        start,
    )
    return value, sweeps


@model
class LookAhead(PolicyIteration):
    """Each policy is greedy for several backups of the last one's value (Efroni and others, 2018).

    A plain improvement reaches only the states next to those whose values have risen, so a wide
    model would need an evaluation for each layer of states.
    """

    backups: int = dataclasses.field(default=0, metadata=STATIC)

    def step(self, bellman: "FastBellman", old: Iterate, pace: Pace) -> Step:  # type: ignore[override]
        step = super().step(bellman, old, pace)
        value, policy, _ = step.iterate
        if not self.backups:
            return step
        backups = jnp.where(step.is_last, 0, self.backups)
        q = bellman.q(bellman.backup(value, backups))
        is_kept = step.is_last | pick(bellman.ties(q), policy)
        better = bellman.repair(jnp.where(is_kept, policy, bellman.greedy(q)), policy)
        return step._replace(iterate=Iterate(value, better), sweeps=step.sweeps + backups)
