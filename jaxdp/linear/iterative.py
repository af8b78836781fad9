"""Large systems, whose matrix is only ever applied: sweeps and BiCGSTAB.

This is iterative refinement. Each round solves for a correction from the true residual, so no inner
method has to be trusted. Once the rounds prove slow, the system is offered to an elimination, with
an effort in proportion to what they have cost so far. Neither can then waste much more time than
the other would have needed.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.control import repeat, select
from jaxdp.core.reductions import full_precision, norm, peaks, roundoff
from jaxdp.linear.system import LinearSolver, Operator, Request, crossing, diagonal, operator
from jaxdp.models import capabilities
from jaxdp.textbook.chain import Solved
from jaxdp.unstable.host import lane_by_lane

_FIRST_LENGTH, _LAST_ROUND = 16, 38
"""Rounds come in pairs, each twice as long as the one before: from 16 steps up to four million."""
_SWEEPS_A_TEST = 4
_QUICK = 256
"""A round is quick if it shrinks the error by this factor, and slow otherwise."""
_NEAR_FLOOR = 32
"""A residual within this many times its rounding is good enough once it has stopped falling."""
ROUGHLY = 1 / (2 * _NEAR_FLOOR)
"""Where every state pays 1, asking for this residual gives an answer within a factor of 2."""
_INFLOW_ROUNDINGS = 16
"""A transposed equation rounds this many times more. It adds up whole terms from any number of
states, where the other adds up differences."""
_LEVERAGE = 64
"""An elimination may cost this many times the slow rounds before it: far more would follow them."""
_FAR = 256
"""A chain that takes this many steps to cross is slow, and needs no round to show it."""
_HAND_OVER = 2**18
"""Multiply-adds that take as long as handing a system over to an elimination does."""
LONG = {"float64": 2.0**32, "float32": 2.0**14}
"""The error is up to the residual times the length of an episode. Over this many steps, a residual
of one rounding may thus spoil the default accuracy, and an elimination is asked for."""
_TOO_LONG = 2**8
"""Over episodes that are this many times longer still, only an elimination is believed."""


class _Point(NamedTuple):
    """A candidate for the answer. A state is wrong if its residual is above its own rounding."""

    x: Array
    unsolved: Array
    """The residual, without the rounding of states whose values dwarf the wrong states' errors."""
    error: Array
    """The size of the residual in the wrong states."""
    goal: Array
    """A residual that would be small enough in all of them."""
    is_near_floor: Array


class _Scaled:
    """The system with each equation divided by its diagonal, as `y = b + onward(y)`.

    That takes the waiting out of a state that is slow to leave. In the transposed system it is the
    unknowns that are scaled, and it is the sum of the errors that shrinks and not the largest.
    """

    def __init__(self, request: Request, transpose: bool) -> None:
        self.request, self.transpose = request, transpose
        self.apply, own = operator(request.system, transpose), diagonal(request.system)
        scale = 1 / jnp.where(own > 0, own, 1)
        self.rows: Array | int = 1 if transpose else scale
        self.columns: Array | int = scale if transpose else 1

    def onward(self, y: Array) -> Array:
        return y - self.rows * self.apply(self.columns * y)

    def measure(self, x: Array) -> _Point:
        """Compare each state's residual with the rounding of the terms of its own equation."""
        b = self.request.system.rewards
        residual = self.rows * (b - self.apply(x))
        terms = abs(self.rows * b) + abs(x) + abs(abs(x) - self.apply(abs(x)))
        terms += jnp.minimum(norm(x), 1) / len(b)  # So that a state worth 0 can be right too.
        unit = roundoff(b) * (_INFLOW_ROUNDINGS if self.transpose else 1)
        floor = jnp.maximum(self.request.enough, unit * terms)
        is_wrong = ~(abs(residual) <= floor)
        excess = jnp.where(is_wrong, abs(residual), 0)
        worst, negated_floor, beyond = peaks(
            excess, jnp.where(is_wrong, -floor, -jnp.inf), abs(residual) - _NEAR_FLOOR * floor
        )
        return _Point(
            x=x,
            unsolved=jnp.where(abs(residual) > _NEAR_FLOOR * worst, 0, residual),
            error=excess.sum() if self.transpose else worst,
            goal=jnp.maximum(-negated_floor, roundoff(b) * worst) / 4,
            is_near_floor=beyond <= 0,
        )


class _Round(NamedTuple):
    point: _Point
    error_before: Array
    """The error at the start of this pair of rounds."""
    sweeps: Array
    finished: Array
    ok: Array


def solve_by_rounds(
    request: Request, *, transpose: bool, eliminate: LinearSolver | None = None
) -> Solved:
    """Rounds of sweeps, which never do harm, in turn with rounds of BiCGSTAB if they were slow."""
    b, scaled = request.system.rewards, _Scaled(request, transpose)
    is_zero, long = (b == 0).all(), LONG[b.dtype.name]
    steps = jnp.where(is_zero, 0, request.steps)  # An answer of 0 is exact, however long they are.
    steps_across = crossing(request.system)
    patience = 4 * len(b) + 1024  # Long enough for a value to cross the longest path many times.

    def one_round(n: Array, old: _Round) -> _Round:
        # Round 0 only measures the guess. Then odd rounds sweep, and even ones use BiCGSTAB.
        point, live, is_sweeping = old.point, ~old.finished & (n > 0), n % 2 == 1
        length = _FIRST_LENGTH << jnp.maximum(n - 1, 0) // 2
        is_slow = live & ~is_sweeping & (point.error > old.error_before / _QUICK)
        swept, sweeps = _sweep(scaled.onward, point, length, live & is_sweeping)
        jump, more = _bicgstab(scaled.onward, point, length, is_slow)
        tried = scaled.measure(point.x + scaled.columns * (swept + jump))
        point = select(is_sweeping | (n == 0) | (tried.error < point.error / 2), tried, point)
        is_noise = point.is_near_floor & (point.error > old.error_before / 2)
        is_hopeless = ~(point.error < 0.99 * old.error_before) & (length >= patience)
        gives_up = ~is_sweeping & (is_noise | is_hopeless | (n >= _LAST_ROUND))
        new = _Round(
            point=point,
            error_before=jnp.where(is_sweeping, old.error_before, point.error),
            sweeps=old.sweeps + sweeps + more + 1,
            finished=gives_up | (point.error == 0),
            ok=point.is_near_floor & (steps <= _TOO_LONG * long),
        )
        return new if eliminate is None else offer(eliminate, old, new, n)

    def offer(eliminate: LinearSolver, old: _Round, new: _Round, n: Array) -> _Round:
        """Offer the system to an elimination if the rounds are slow, failed, or leave a doubt."""
        x, sweeps = new.point.x, jnp.where(n == 0, steps_across, new.sweeps.astype(b.dtype))
        spent = sweeps * float(capabilities.work(request.system.chain))
        is_slow = (n % 2 == 0) & ~(new.point.error <= old.error_before / _QUICK)
        is_slow = ~new.ok & jnp.where(n == 0, steps_across >= _FAR, is_slow)
        is_long = (norm(x) > long * norm(b)) | (steps > long)
        asks = jnp.where(new.finished, ~new.ok | is_long, is_slow & (spent >= _HAND_OVER))
        effort = jnp.where(new.finished & ~new.ok, jnp.inf, _LEVERAGE * jnp.fmax(spent, _HAND_OVER))
        solved = lane_by_lane(
            asks & ~old.finished,
            lambda request: eliminate(request, transpose=transpose),
            Solved(x, jnp.bool_(False), jnp.int32(0)),
            request._replace(effort=effort),
        )
        point = new.point._replace(x=jnp.where(solved.ok, solved.x, x))
        # An elimination that ran and failed has overflowed, and no more rounds would help.
        finished = new.finished | (solved.sweeps > 0)
        outcome = new.sweeps + solved.sweeps, finished, new.ok | solved.ok
        return _Round(point, new.error_before, *outcome)

    unknown = jnp.array(jnp.inf, b.dtype)
    guess = jnp.where(is_zero, 0, request.guess)
    first = _Point(guess, jnp.zeros_like(b), unknown, unknown, jnp.bool_(False))
    start = _Round(first, unknown, jnp.int32(0), ~jnp.asarray(request.active), jnp.bool_(False))
    end = repeat(lambda _, state: ~state.finished, one_round, start)
    return Solved(end.point.x, end.ok, end.sweeps)


def _sweep(onward: Operator, point: _Point, length: Array, live: Array) -> tuple[Array, Array]:
    """Sum the series `b + onward(b) + ...`. The next term is the residual of the sum so far."""

    def add_terms(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        def add(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            return pair[0] + pair[1], onward(pair[1])

        total, term = lax.fori_loop(0, _SWEEPS_A_TEST, add, state[:2])
        return total, term, state[2] + _SWEEPS_A_TEST

    x, _, sweeps = repeat(
        lambda _, state: live & (state[2] < length) & (norm(state[1]) > point.goal),
        add_terms,
        (jnp.zeros_like(point.x), point.unsolved, jnp.int32(0)),
    )
    return x, sweeps


class _Krylov(NamedTuple):
    x: Array
    residual: Array
    direction: Array
    rho: Array
    error: Array
    best: Array
    best_error: Array
    sweeps: Array


def _bicgstab(onward: Operator, point: _Point, length: Array, live: Array) -> tuple[Array, Array]:
    """BiCGSTAB (van der Vorst, 1992), on the residual scaled to size 1. Gives its best iterate."""
    size = jnp.where(live, point.error, 1)
    b, goal = point.unsolved / size, point.goal / size
    # The usual shadow vector, b, breaks down at once on a chain that never returns to a state.
    # Steps of the golden angle give one that has no period.
    shadow = jnp.cos(jnp.arange(len(b), dtype=b.dtype) * 2.399963) + 0.5 + b

    def dot(p: Array, q: Array) -> Array:
        return jnp.vdot(p, q, precision=full_precision(b))

    def step(_: Array, old: _Krylov) -> _Krylov:
        along = old.direction - onward(old.direction)
        alpha = old.rho / dot(shadow, along)
        half = old.residual - alpha * along
        bent = half - onward(half)
        omega = dot(bent, half) / jnp.maximum(dot(bent, bent), jnp.finfo(b.dtype).tiny)
        x = old.x + alpha * old.direction + omega * half
        residual = half - omega * bent
        rho, error = dot(shadow, residual), norm(residual)
        direction = residual + (rho / old.rho) * (alpha / omega) * (old.direction - omega * along)
        best = jnp.where(error < old.best_error, x, old.best)
        best_error = jnp.fmin(error, old.best_error)
        return _Krylov(x, residual, direction, rho, error, best, best_error, old.sweeps + 2)

    def unfinished(n: Array, state: _Krylov) -> Array:
        # A new round would lose the directions found so far, so a quick one may overrun its length.
        has_time = (n < length) | (state.best_error < _QUICK ** (-n / length).astype(b.dtype))
        return live & has_time & (state.error > goal) & (state.error < 1 / roundoff(b))

    zero, one = jnp.zeros_like(b), jnp.ones((), b.dtype)
    start = _Krylov(zero, b, b, dot(shadow, b), one, zero, one, jnp.int32(0))
    end = repeat(unfinished, step, start)
    return size * end.best, end.sweeps
