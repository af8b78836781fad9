"""The stages of an average-reward run: a first policy, policy iteration, and a finer bound."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.algorithms.adaptive import Adaptive
from jaxdp.algorithms.base import Algorithm, Start
from jaxdp.algorithms.loop import Run, iterate
from jaxdp.algorithms.policy_iteration import PolicyIteration
from jaxdp.average import bounds
from jaxdp.average.equation import AverageBellman, faintly_discounted, paying, slopes, undiscounted
from jaxdp.bellman.equation import Bellman, finite_guess
from jaxdp.certificate.bounds import rounded_up
from jaxdp.certificate.stop import NEGLIGIBLE, Never, Tolerance
from jaxdp.core.lanes import select
from jaxdp.core.reductions import is_single, norm, one_hot, peak, roundoff, total
from jaxdp.models.base import MDP


class Task(NamedTuple):
    """A model whose best gains are wanted."""

    mdp: MDP
    tol: Array | None
    max_iterations: Array | None
    active: Array

    def allowed(self, own: Array, gains: Array) -> Array:
        """`[S]`, the error that counts as converged where the mean of |reward| is `own`."""
        least, most = self.mdp.reward_range()
        size = peak(jnp.maximum(-least, most))
        # Gains of exactly 0 can be proven only to within the rounding of a rounding.
        scale = jnp.maximum(norm(gains), roundoff(gains) * jnp.minimum(size, 1))
        return Tolerance(self.tol, size).allowed(own, scale)


class Found(NamedTuple):
    """A policy with its gains and bias. They, and the best gains, are from `low` to `high`."""

    policy: Array
    value: Array
    """`[2, S]`."""
    low: Array
    high: Array
    iterations: Array
    sweeps: Array
    is_cut: Array
    """Whether the limit on iterations ended the search."""
    holds: Array
    """Whether the interval is narrow enough."""

    @property
    def gains(self) -> Array:
        """`[S]`, within the interval even if the evaluation failed."""
        gains = jnp.where(jnp.isfinite(self.value[0]), self.value[0], (self.low + self.high) / 2)
        return jnp.fmin(jnp.fmax(gains, self.low), self.high)

    @property
    def errors(self) -> Array:
        """`[S]`, the most that each of the gains is off."""
        return rounded_up(jnp.maximum(self.high - self.gains, self.gains - self.low))

    def judged(self, task: Task, own: Array) -> "Found":
        """With `holds` filled in. By default the policy's loss counts too."""
        off = rounded_up(self.high - self.low) if task.tol is None else self.errors
        holds = (off <= task.allowed(own, self.gains)) & (off < jnp.inf)
        return self._replace(holds=holds.all())


class _Exactly(Never):
    """Leaves the end to the algorithm, with a goal in the model's precision."""

    def __init__(self, goal: Array) -> None:
        self._goal = goal

    def goal(self, notes: None) -> Array:
        return self._goal


def _run(
    algorithm: Algorithm, bellman: Bellman, start: Start, value: Array, limit: Array | int | None
) -> tuple[Run, Array]:
    stop = _Exactly(jnp.zeros((), value.dtype))
    return iterate(algorithm, bellman, stop, start, Run.first(bellman, value, stop), limit)


def _left(task: Task, iterations: Array) -> Array | None:
    return None if task.max_iterations is None else task.max_iterations - iterations


@functools.partial(jax.jit, static_argnames="sweeps_first")
def first_policy(task: Task, init: Array | None, sweeps_first: bool) -> Found:
    """The best policy under a faint discount, which is nearly always the best without one.

    On the way to it lie policies with a set of states that takes 10^100 steps to leave. No float
    holds their bias, but a discount bounds their values.
    """
    mdp, zero, no = task.mdp, jnp.int32(0), jnp.bool_(False)
    bellman = faintly_discounted(mdp, task.active)
    value = jnp.zeros_like(mdp.start)
    init = None if init is None else finite_guess(init, mdp)
    policy, iterations, sweeps = bellman.greedy(bellman.q(init)), zero, zero
    if mdp.num_actions > 1:
        if sweeps_first:
            # The policy that is greedy for the rewards may trap a long chain at its worst end, from
            # which each improvement frees only a few states. Acting at random sets no such trap.
            at_random = mdp.available / total(mdp.available.astype(mdp.dtype))[None]
            value, sweeps = bellman.evaluate(at_random, value, 0.0)
            value = jnp.where(jnp.isfinite(value), value, 0)
            run, _ = _run(Adaptive(sweeps), bellman, Start(value, None), value, task.max_iterations)
            assert run.policy is not None
            policy, value = run.policy, run.value
            iterations, sweeps = run.iterations, sweeps + run.sweeps
        left = _left(task, iterations)
        run, policy = _run(PolicyIteration(), bellman, Start(None, policy), value, left)
        iterations, sweeps = iterations + run.iterations, sweeps + run.sweeps
    unknown = jnp.full_like(value, jnp.inf)
    return Found(policy, jnp.stack([value, value]), -unknown, unknown, iterations, sweeps, no, no)


def _improved(
    mdp: MDP, rewards: Array, found: Found, active: Array, limit: Array | int
) -> tuple[Run, Array]:
    """Policy iteration from the policy found, with other rewards."""
    equation = AverageBellman.of(paying(mdp, rewards), active)
    return _run(PolicyIteration(), equation, Start(None, found.policy), found.value, limit)


def _only(policy: Array, table: Array) -> Array:
    return jnp.where(one_hot(policy, len(table)), table, -jnp.inf)


def _against(mdp: MDP, found: Found) -> Array:
    """The most that the negated rate of each of the policy's pairs can be, `[A, S]`."""
    bellman = undiscounted(mdp, jnp.bool_(True))
    bias = found.value[1]
    return _only(found.policy, bellman.rounding(bias) - bellman.advantages(bias))


@jax.jit
def search(task: Task, found: Found) -> Found:
    """Improve the policy to the end. Then take the first of tied actions, and evaluate that."""
    mdp = task.mdp
    left = _left(task, found.iterations)
    equation = AverageBellman.of(mdp, task.active)
    limit = PolicyIteration().limit(equation) if left is None else left

    def one_pass(n: Array, carry: tuple[Found, Array]) -> tuple[Found, Array]:
        old, active = carry
        is_first = n == 0
        run, better = _improved(mdp, mdp.rewards, old, active, jnp.where(is_first, limit, 1))
        gains = run.value[0]
        most = NEGLIGIBLE * task.allowed(jnp.zeros_like(gains), gains)
        tied = jnp.where(run.is_last, equation.first_tied(better, run.value, most), better)
        new = old._replace(
            policy=jnp.where(is_first, tied, old.policy),
            value=run.value,
            high=jnp.fmin(old.high, bounds.highest(mdp, bounds.rates(mdp, run.value[1]))),
            iterations=old.iterations + is_first * run.iterations,
            sweeps=old.sweeps + run.sweeps,
            is_cut=jnp.where(is_first, ~run.is_last, old.is_cut),
        )
        return select(active, new, old), active & (new.is_cut | (tied != better).any())

    found, _ = lax.fori_loop(0, 2, one_pass, (found, task.active))
    low = -bounds.highest(paying(mdp, _only(found.policy, mdp.rewards)), _against(mdp, found))
    found = found._replace(low=jnp.full_like(found.low, low))
    # Float64 aims at the same small error in every state, however large its gain.
    return found.judged(task, abs(found.gains) * is_single(low))


_UPPER, _AGAIN, _LOWER, _SCALE = range(4)
_MOST_CORRECTIONS = 32
"""These change only actions that were within rounding of the best, and the bound holds anyway."""


def _may_be_optimal(mdp: MDP, found: Found) -> Array:
    """`[A, S]`, the policy's pairs and those that the interval cannot tell from them.

    A state's own scale is the least mean of |reward| among these. The policy's alone would let
    large rewards excuse the very error by which they were chosen.
    """
    keeps_gain = slopes(mdp, found.high)[0] >= (found.low - found.high)[None]
    keeps_rate = bounds.rates(mdp, found.value[1]) >= (2 * found.low - found.high)[None]
    return (keeps_gain & keeps_rate) | one_hot(found.policy, mdp.num_actions)


@jax.jit
def sharpen(task: Task, found: Found) -> Found:
    """A bound for each state, and one that does not grow with the bias.

    What the rates leave of the gains are the rewards of another average-reward model. Its bias is a
    correction that is too fine to be added to the first, and so is applied after it. Its best
    policy may also be better than the one found. The four passes share one compiled search.
    """
    mdp = task.mdp
    equation = AverageBellman.of(mdp, task.active)

    def one_pass(n: Array, carry: tuple[Found, Array, Array]) -> tuple[Found, Array, Array]:
        old, is_stale, _ = carry
        sign = jnp.where(n == _UPPER, 1, -1).astype(mdp.dtype)
        gains = sign * old.value[0]
        rate = jnp.where(n == _UPPER, bounds.rates(mdp, old.value[1]), _against(mdp, old))
        left = bounds.above(rate - gains[None], jnp.zeros_like(rate))
        rewards = jnp.select(
            [n == _UPPER, n == _AGAIN, n == _LOWER],
            [
                jnp.where(equation.level(old.policy, gains), left, -jnp.inf),
                _only(old.policy, mdp.rewards),
                left,
            ],
            jnp.where(_may_be_optimal(mdp, old), -(mdp.gross_rewards), -jnp.inf),
        )
        active = task.active & ((n != _AGAIN) | is_stale)
        run, policy = _improved(mdp, rewards, old, active, _MOST_CORRECTIONS)

        errors = paying(mdp, left)
        rate = bounds.above(bounds.rates(errors, run.value[1]), gains[None])
        bounding = task.active & ((n == _UPPER) | (n == _LOWER))
        allowed = task.allowed(jnp.zeros_like(gains), gains)
        rate = bounds.lasting(errors, rate, gains + NEGLIGIBLE * allowed, bounding)
        bound = bounds.ceiling(errors, old.policy, gains, rate, bounding)
        is_better = (n == _UPPER) & (run.value[0] > NEGLIGIBLE * allowed).any()
        new = old._replace(
            policy=jnp.where(is_better, policy, old.policy),
            value=jnp.where((n == _AGAIN) & is_stale, run.value, old.value),
            high=jnp.where(n == _UPPER, jnp.fmin(old.high, bound), old.high),
            low=jnp.where(n == _LOWER, jnp.fmax(-bound, -jnp.inf), old.low),
            sweeps=old.sweeps + run.sweeps,
        )
        return new, is_better & (policy != old.policy).any(), run.value[0]

    start = found, jnp.bool_(False), found.low
    found, _, own = lax.fori_loop(_UPPER, _SCALE + 1, one_pass, start)
    return found.judged(task, jnp.fmax(-own, abs(found.gains)))
