"""Large systems, whose matrix is only ever applied: sweeps and BiCGSTAB."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.lanes import repeat, select, when
from jaxdp.core.reductions import roundoff
from jaxdp.linear.system import Operator


class _Round(NamedTuple):
    x: Array
    residual: Array
    error: Array
    sweeps: Array
    finished: Array


def refine_iteratively(
    apply: Operator,
    columns: Array,
    size: Operator,
    b: Array,
    x: Array,
    active: Array | bool,
    enough: Array | float,
) -> tuple[Array, Array, Array]:
    """Rounds of doubling length: sweeps, which never do harm, then BiCGSTAB if they were slow."""
    unit = roundoff(b)
    patience = 4 * len(b) + 1024

    def carry(y: Array) -> Array:
        return y - apply(columns * y)

    def goal(x: Array) -> Array:
        return jnp.maximum(enough, unit * size(x))

    def measured(x: Array) -> tuple[Array, Array, Array]:
        residual = b - apply(x)
        return x, residual, size(residual)

    def one_round(n: Array, old: _Round) -> _Round:
        length = 16 << n
        live = ~old.finished
        step, sweeps = _sweep(carry, size, old.residual, goal(old.x) / 4, length, live)
        swept = measured(old.x + columns * step)
        slow = live & (swept[2] > old.error / 256) & (swept[2] > 4 * goal(swept[0]))

        def accelerate() -> tuple[tuple[Array, Array, Array], Array]:
            x, residual, error = swept
            step, count = _bicgstab(
                carry, size, residual / error, goal(x) / error / 4, length, slow
            )
            tried = measured(x + error * columns * step)
            return select(tried[2] < error / 2, tried, swept), count

        (x, residual, error), count = when(slow, accelerate, (swept, jnp.int32(0)))
        at_floor = (error > old.error / 2) & (error <= 32 * unit * size(x))
        hopeless = ~(error < 0.99 * old.error) & (length >= patience)
        finished = ~(error > 2 * goal(x) - enough) | at_floor | hopeless | (n >= 18)
        return _Round(x, residual, error, old.sweeps + sweeps + count + 1, finished)

    x, residual, error = measured(x)
    start = _Round(x, residual, error, jnp.int32(1), ~(active & (error > goal(x))))
    end = repeat(lambda _, state: ~state.finished, one_round, start)
    return end.x, end.error, end.sweeps


def _sweep(
    carry: Operator, size: Operator, b: Array, goal: Array, length: Array, live: Array
) -> tuple[Array, Array]:
    """Sum the series `b + carry(b) + ...`. The next term is the residual of the sum so far."""

    def add_terms(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, term = lax.fori_loop(0, 4, lambda _, s: (s[0] + s[1], carry(s[1])), state[:2])
        return x, term, state[2] + 4

    x, _, sweeps = repeat(
        lambda n, state: live & (4 * n < length) & (size(state[1]) > goal),
        add_terms,
        (jnp.zeros_like(b), b, jnp.int32(0)),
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


def _bicgstab(
    carry: Operator, size: Operator, b: Array, goal: Array, length: Array, live: Array
) -> tuple[Array, Array]:
    """BiCGSTAB (van der Vorst, 1992) on a right-hand side of size 1. Returns its best iterate."""
    # The usual shadow vector, b, breaks down at once on a chain that never returns to a state.
    shadow = jnp.cos(jnp.arange(len(b), dtype=b.dtype) * 2.399963) + 0.5 + b

    def dot(p: Array, q: Array) -> Array:
        return jnp.vdot(p, q, precision=lax.Precision.HIGHEST)

    def step(_: Array, old: _Krylov) -> _Krylov:
        along = old.direction - carry(old.direction)
        alpha = old.rho / dot(shadow, along)
        half = old.residual - alpha * along
        bent = half - carry(half)
        omega = dot(bent, half) / jnp.maximum(dot(bent, bent), jnp.finfo(b.dtype).tiny)
        x = old.x + alpha * old.direction + omega * half
        residual = half - omega * bent
        rho, error = dot(shadow, residual), size(residual)
        direction = residual + (rho / old.rho) * (alpha / omega) * (old.direction - omega * along)
        best = jnp.where(error < old.best_error, x, old.best)
        best_error = jnp.fmin(error, old.best_error)
        return _Krylov(x, residual, direction, rho, error, best, best_error, old.sweeps + 2)

    def unfinished(n: Array, state: _Krylov) -> Array:
        return live & (n < length) & (state.error > goal) & (state.error < 1 / roundoff(b))

    zero, one = jnp.zeros_like(b), jnp.ones((), b.dtype)
    start = _Krylov(zero, b, b, dot(shadow, b), one, zero, one, jnp.int32(0))
    end = repeat(unfinished, step, start)
    return end.best, end.sweeps
