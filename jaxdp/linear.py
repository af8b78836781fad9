"""Solving `x = b + gamma P x`, the linear system behind evaluation, occupancies and gradients."""

from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.lanes import repeat, when
from jaxdp.core.reductions import is_single, norm, roundoff
from jaxdp.models.base import MDP

DIRECT_STATES = 128
"""Up to this many states the matrix is built and inverted. Above, it is only ever applied."""

Operator = Callable[[Array], Array]


class System(NamedTuple):
    """`x = rewards + discount * P x`, with P the transitions of a one-action model."""

    chain: MDP
    discount: Array
    """Gamma, or `[S]` with 0 in the states where the process is stopped."""
    rewards: Array

    @property
    def leak(self) -> Array:
        """`[S]`, the share of a state's value that one step loses to discounting or ending."""
        return 1 - self.discount + self.discount * self.chain.ending[0]

    def carry(self, x: Array) -> Array:
        """`discount * P x`."""
        return self.discount * self.chain.expect(x)[0]

    def apply(self, x: Array) -> Array:
        """`x - carry(x)`, without subtracting two large and nearly equal numbers."""
        return self.leak * x - self.discount * self.chain.drift(x)[0]

    def residual(self, x: Array) -> Array:
        """What one sweep would add to `x`."""
        return self.rewards - self.apply(x)

    def diagonal(self) -> Array:
        """The diagonal of `I - discount * P`, as a sum that keeps a tiny chance of leaving."""
        numbers = jnp.arange(self.chain.num_states, dtype=self.chain.dtype)
        leaving = self.chain.drift(numbers, lambda step: (step != 0).astype(step.dtype))[0]
        return self.leak + self.discount * leaving

    def matrix(self) -> Array:
        """`I - discount * P`, with its diagonal summed in the same way."""
        identity = jnp.eye(self.chain.num_states, dtype=self.chain.dtype)
        moves = jax.vmap(self.carry, out_axes=1)(identity) * (1 - identity)
        return jnp.diag(self.leak + moves.sum(1)) - moves


class Solved(NamedTuple):
    """The outcome of a linear solve."""

    x: Array
    ok: Array
    """Whether the true residual is small beside the right-hand side."""
    sweeps: Array


def solve(
    system: System,
    guess: Array | None = None,
    *,
    active: Array | bool = True,
    enough: Array | float = 0.0,
    transpose: bool = False,
) -> Solved:
    """Solve down to rounding, or until the residual is at most `enough`.

    This is iterative refinement: each round solves for a correction from the true residual, so no
    inner method has to be trusted. Lanes that are not `active` make no trips.
    """
    b = system.rewards
    chex.assert_shape(b, (system.chain.num_states,))
    apply: Operator = system.apply
    size: Operator = norm
    if transpose:  # P contracts in the sup norm, and its transpose in the 1-norm.
        apply, size = transposed(apply, b), _one_norm
    if len(b) <= DIRECT_STATES:
        matrix = system.matrix()
        x, error, sweeps = _refine_directly(matrix.T if transpose else matrix, apply, size, b)
    else:
        # Dividing each equation by its diagonal takes the waiting out of a state that is slow to
        # leave. In the transposed system that scales the unknowns.
        diagonal = system.diagonal()
        scale = 1 / jnp.where(diagonal > 0, diagonal, 1)
        rows, columns = (jnp.ones_like(b), scale) if transpose else (scale, jnp.ones_like(b))
        x = jnp.zeros_like(b) if guess is None else jnp.where((b == 0).all(), 0, guess)
        b = rows * b
        x, error, sweeps = _refine_iteratively(
            lambda x: rows * apply(x), columns, size, b, x, active, enough
        )
    return Solved(
        x, error <= jnp.maximum(enough, (4e-3 if is_single(b) else 1e-6) * size(b)), sweeps
    )


def transposed(operator: Operator, like: Array) -> Operator:
    """The transpose of a linear map on vectors like this one."""
    return lambda y: jax.vjp(operator, jnp.zeros_like(like))[1](y)[0]


def _one_norm(array: Array) -> Array:
    return jnp.abs(array).sum()


def _inverse(matrix: Array) -> Array:
    """Gauss-Jordan elimination. The diagonal dominates, so no pivoting is needed.

    LAPACK is not used: on a CPU, its batched calls can deadlock when several run at once.
    """
    index = jnp.arange(len(matrix), dtype=jnp.int32)

    def eliminate(k: Array, m: Array) -> Array:
        is_pivot = index == k
        row, column = (lax.dynamic_index_in_dim(m, k, axis, keepdims=False) for axis in (0, 1))
        row = (jnp.where(is_pivot, 1, row) / lax.dynamic_index_in_dim(row, k))[None]
        return jnp.where(
            is_pivot[:, None], row, jnp.where(is_pivot[None], 0, m) - column[:, None] * row
        )

    return lax.fori_loop(0, len(matrix), eliminate, matrix)


def _refine_directly(
    matrix: Array, apply: Operator, size: Operator, b: Array
) -> tuple[Array, Array, Array]:
    inverse = _inverse(matrix)

    def refine(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        x, residual = state
        step = jnp.matmul(inverse, residual, precision=lax.Precision.HIGHEST)
        x += jnp.where(jnp.isfinite(step), step, 0)
        return x, b - apply(x)

    rounds = 3 if is_single(b) else 2
    x, residual = lax.fori_loop(0, rounds, refine, (jnp.zeros_like(b), b))
    return x, size(residual), jnp.int32(rounds)


class _Round(NamedTuple):
    x: Array
    residual: Array
    error: Array
    sweeps: Array
    finished: Array


def _refine_iteratively(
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
            keep = tried[2] < error / 2
            return jax.tree.map(lambda p, q: jnp.where(keep, p, q), tried, swept), count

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
        return _Krylov(
            x,
            residual,
            direction,
            rho,
            error,
            best,
            jnp.fmin(error, old.best_error),
            old.sweeps + 2,
        )

    def unfinished(n: Array, state: _Krylov) -> Array:
        return live & (n < length) & (state.error > goal) & (state.error < 1 / roundoff(b))

    zero, one = jnp.zeros_like(b), jnp.ones((), b.dtype)
    end = repeat(
        unfinished, step, _Krylov(zero, b, b, dot(shadow, b), one, zero, one, jnp.int32(0))
    )
    return end.best, end.sweeps
