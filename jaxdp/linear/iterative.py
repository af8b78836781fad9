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
from jaxdp.linear.base import LinearSolver, Request
from jaxdp.linear.system import Operator
from jaxdp.textbook.chain import Solved
from jaxdp.unstable.host import lane_by_lane

_FIRST_LENGTH = 16
"""Steps in the first pair of rounds. Each pair is twice as long as the one before."""
_MOST_PAIRS = 19
"""Eight million steps in the last of them."""
_QUICK = 256
"""Sweeps that shrink the error by this factor in one round need no help."""
_NEAR_FLOOR = 32
"""Within this many roundings, a round that does not halve the error shows that it is noise."""
ROUGHLY = 1 / (2 * _NEAR_FLOOR)
"""Where every state pays 1, asking for this residual gives an answer within a factor of 2."""
_INFLOW_ROUNDINGS = 16
"""A transposed equation adds up whole terms and not differences, from any number of states."""
_SWEEPS_A_TEST = 4
_LEVERAGE = 64
"""An elimination may cost this many times the slow rounds before it: far more would follow them."""
_FAR = 256
"""A chain that takes this many steps to cross is slow, and needs no round to show it."""
_HAND_OVER = 2**18
"""Multiply-adds that take as long as handing a system over does."""
LONG = {"float64": 2.0**32, "float32": 2.0**14}
"""The error is up to the residual times the length of an episode. Over this many steps, a residual
of one rounding may thus spoil the default accuracy, and an elimination is asked for."""
_TOO_LONG = 2**8
"""Over episodes that are this many times longer still, only an elimination is believed."""


class _Point(NamedTuple):
    x: Array
    unsolved: Array
    """The residual, less any noise in states far larger than those that are still wrong."""
    error: Array
    """The size of the residual in the states where it is above their rounding."""
    goal: Array
    """A residual that would do in all of those states."""
    is_near_floor: Array


class _Round(NamedTuple):
    point: _Point
    error_before: Array
    """The error at the start of this pair of rounds."""
    sweeps: Array
    finished: Array
    ok: Array


def iteration(request: Request, *, transpose: bool, helper: LinearSolver | None = None) -> Solved:
    """Rounds of sweeps, which never do harm, in turn with rounds of BiCGSTAB if they were slow."""
    system, b = request.system, request.system.rewards
    apply, is_zero = system.operator(transpose), (b == 0).all()
    # Dividing each equation by its diagonal takes the waiting out of a state that is slow to leave.
    # In the transposed system that scales the unknowns, and the sum of the errors contracts.
    diagonal = system.diagonal()
    scale = 1 / jnp.where(diagonal > 0, diagonal, 1)
    rows, columns = (1, scale) if transpose else (scale, 1)
    size = (lambda x: abs(x).sum()) if transpose else norm
    unit = roundoff(b) * (_INFLOW_ROUNDINGS if transpose else 1)
    crossing, long = system.crossing(), LONG[b.dtype.name]
    patience = 4 * len(b) + 1024  # Long enough for a value to cross the longest path many times.

    def onward(y: Array) -> Array:
        return y - rows * apply(columns * y)

    def measured(x: Array) -> _Point:
        residual = rows * (b - apply(x))
        terms = (
            abs(rows * b) + abs(x) + abs(abs(x) - apply(abs(x))) + jnp.minimum(norm(x), 1) / len(b)
        )
        floor = jnp.maximum(request.enough, unit * terms)
        is_wrong = ~(abs(residual) <= floor)
        excess = jnp.where(is_wrong, abs(residual), 0)
        worst, goal, far = peaks(
            excess, jnp.where(is_wrong, -floor, -jnp.inf), abs(residual) - _NEAR_FLOOR * floor
        )
        unsolved = jnp.where(abs(residual) > _NEAR_FLOOR * worst, 0, residual)
        goal = jnp.maximum(-goal, roundoff(b) * worst)
        return _Point(x, unsolved, size(excess), goal / 4, far <= 0)

    def one_round(n: Array, old: _Round) -> _Round:
        # Round 0 only measures the guess. Then odd rounds sweep, and even ones use BiCGSTAB.
        point, live, is_sweeping = old.point, ~old.finished & (n > 0), n % 2 == 1
        length = _FIRST_LENGTH << jnp.maximum(n - 1, 0) // 2
        is_slow = live & ~is_sweeping & (point.error > old.error_before / _QUICK)
        swept, sweeps = _sweeps(onward, point, length, live & is_sweeping)
        jump, steps = _bicgstab(onward, point, length, is_slow)
        tried = measured(point.x + columns * (swept + jump))
        point = select(is_sweeping | (n == 0) | (tried.error < point.error / 2), tried, point)
        is_noise = point.is_near_floor & (point.error > old.error_before / 2)
        hopeless = ~(point.error < 0.99 * old.error_before) & (length >= patience)
        ended = ~is_sweeping & (is_noise | hopeless | (n >= 2 * _MOST_PAIRS))
        before = jnp.where(is_sweeping, old.error_before, point.error)
        finished = ended | (point.error == 0)
        ok = point.is_near_floor & ((request.steps <= _TOO_LONG * long) | is_zero)
        new = _Round(point, before, old.sweeps + sweeps + steps + 1, finished, ok)
        return new if helper is None else helped(helper, old, new, n)

    def helped(helper: LinearSolver, old: _Round, new: _Round, n: Array) -> _Round:
        x, sweeps = new.point.x, jnp.where(n == 0, crossing, new.sweeps)
        spent = sweeps * float(system.chain.work)
        is_slow = (n % 2 == 0) & ~(new.point.error <= old.error_before / _QUICK)
        is_slow = ~new.ok & jnp.where(n == 0, crossing >= _FAR, is_slow)
        is_long = (norm(x) > long * norm(b)) | ((request.steps > long) & ~is_zero)
        asks = jnp.where(new.finished, ~new.ok | is_long, is_slow & (spent >= _HAND_OVER))
        effort = jnp.where(new.finished & ~new.ok, jnp.inf, _LEVERAGE * jnp.fmax(spent, _HAND_OVER))
        solved = lane_by_lane(
            asks & ~old.finished,
            lambda request: helper(request, transpose=transpose),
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


def _sweeps(onward: Operator, point: _Point, length: Array, live: Array) -> tuple[Array, Array]:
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
        # Starting again would lose what it has learnt, so it goes on while it is quick.
        has_time = (n < length) | (state.best_error < _QUICK ** (-n / length))
        return live & has_time & (state.error > goal) & (state.error < 1 / roundoff(b))

    zero, one = jnp.zeros_like(b), jnp.ones((), b.dtype)
    start = _Krylov(zero, b, b, dot(shadow, b), one, zero, one, jnp.int32(0))
    end = repeat(unfinished, step, start)
    return size * end.best, end.sweeps
