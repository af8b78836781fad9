"""The best reward per step in the long run."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp import linear
from jaxdp.bellman.equation import Bellman
from jaxdp.core.checks import Input
from jaxdp.core.lanes import repeat, when
from jaxdp.core.reductions import first_best, norm, one_hot, peak, peaks, pick, roundoff, top
from jaxdp.core.solution import Solution, Status
from jaxdp.episodes import graph
from jaxdp.models.base import MDP
from jaxdp.solvers.arguments import check_model, check_stop, report
from jaxdp.solvers.implicit import solve_linear

Stop = tuple

_BLOCK = 8
"""Sweeps between two tests."""


def average_reward(mdp: MDP, *, tol: Input = None, max_iterations: Input = None) -> Solution:
    """Solve `gain + h(s) = max_a r(s, a) + E[h(s')]` by relative value iteration.

    For any h, every state's best gain lies between the least and the greatest entry of `T h - h`
    (Odoni, 1969). Each sweep goes only part of the way, which makes periodic chains converge. If
    the best gain differs between states the status is `UNEQUAL_GAINS`, and no gain is reported.

    Args:
        mdp: the model. After an end, reward is 0 forever.
        tol: the most that the gain may be off. The default is as for the discounted solvers, with
            the gain in place of the values.
        max_iterations: a limit on the sweeps; by default a million.

    Returns:
        A solution with `gain`, and `error_bound` on that gain. `value` is the bias of the returned
        policy: its expected total reward in excess of the gain.

    >>> round(float(jaxdp.average_reward(jaxdp.envs.forest()).gain), 6)
    3.24
    """
    checks = check_model(mdp)
    stop = check_stop(checks, tol, max_iterations, mdp.dtype)
    return report(_solve(mdp, stop, checks.valid), mdp, limited=max_iterations is not None)


class _Search(NamedTuple):
    value: Array
    low: Array
    high: Array
    """Every state's best gain lies between these."""
    sweeps: Array
    reached: Array
    stalled: Array
    unequal: Array


@jax.jit
def _solve(mdp: MDP, stop: Stop, valid: Array) -> Solution:
    valid &= mdp.valid
    one = jnp.ones((), mdp.dtype)
    frozen, stop = Bellman(lax.stop_gradient(mdp), one, valid), lax.stop_gradient(stop)
    end = _search(frozen, stop)
    scale = _scale(frozen.mdp, end)
    policy = frozen.choose(end.value, 16 * roundoff(one) * (norm(end.value) + scale))
    system = Bellman(mdp, one, valid).system(policy)
    gains, bias = _evaluate(system, end.sweeps, valid & ~end.unequal)

    # The policy's own gain is far more accurate than the middle of the interval, if it was found.
    gain, is_found = (mdp.start * gains).sum(), jnp.isfinite(bias).all()
    inside = jnp.where(is_found, jnp.clip(gain, end.low, end.high), (end.low + end.high) / 2)
    gain = jnp.where(is_found, gain + lax.stop_gradient(inside - gain), inside)
    bound = lax.stop_gradient(jnp.maximum(end.high - gain, gain - end.low))
    acceptable = frozen.bounds().acceptable(stop.tol, scale)
    converged = end.reached | (end.stalled & (bound <= acceptable) & (bound < jnp.inf))
    failure = jnp.where(end.stalled, Status.PRECISION_LIMIT, Status.MAX_ITERATIONS)
    solution = Solution(
        value=jnp.where(is_found, bias, end.value),
        policy=policy,
        status=jnp.where(converged, Status.CONVERGED, failure).astype(jnp.int32),
        converged=converged,
        error_bound=jnp.where(bound >= 0, bound, jnp.inf),
        residual=end.high - end.low,
        iterations=end.sweeps,
        sweeps=end.sweeps,
        gain=gain,
    )
    return fail(fail(solution, end.unequal, Status.UNEQUAL_GAINS), ~valid, Status.INVALID_INPUT)


def _scale(mdp: MDP, state: _Search) -> Array:
    """The size of the gain, or near 0, of the smallest reward. A huge one-off reward has no say."""
    best = abs(top(mdp.rewards))
    smallest = jnp.minimum(-peak(jnp.where(best > 0, -best, -jnp.inf)), 1)
    return jnp.maximum(smallest, jnp.maximum(state.low, -state.high))


def _search(bellman: Bellman, stop: Stop) -> _Search:
    mdp, bounds = bellman.mdp, bellman.bounds()
    limit = 10**6 if stop.max_iterations is None else stop.max_iterations

    def sweep(_: Array, value: Array) -> Array:
        value += 0.75 * bellman.change(value)
        return value - jnp.where(mdp.has_end, 0, value[0])

    def block(n: Array, old: _Search) -> _Search:
        length = jnp.minimum(_BLOCK, limit - old.sweeps)
        value = lax.fori_loop(0, length, sweep, old.value)
        advantages, rounding = bellman.advantages(value), bellman.rounding(value)
        below, above = top(advantages - rounding), top(advantages + rounding)
        policy = first_best(advantages - rounding)
        fall, high, noise = peaks(-below, above, above - below)
        low = jnp.where((pick(mdp.ending, policy) > 0).any(), jnp.minimum(-fall, 0), -fall)
        high = jnp.where(mdp.has_end, jnp.maximum(high, 0), high)
        new = old._replace(value=value, low=low, high=high, sweeps=old.sweeps + length)
        noise += 4 * roundoff(value) * norm(value)
        no_better = (high - low >= old.high - old.low) & (high - low <= 4 * noise)
        is_due = (n & (n + 1) == 0) & (high - low > 4 * noise)
        return new._replace(
            reached=high - low <= bounds.target(stop.tol, _scale(mdp, new)),
            stalled=no_better | ~(high - low < jnp.inf),
            unequal=when(
                is_due, lambda: _splits(mdp, policy, below, above, low, high, is_due), old.unequal
            ),
        )

    def unfinished(n: Array, state: _Search) -> Array:
        ended = state.reached | state.stalled | state.unequal
        return bellman.active & ~ended & ((state.sweeps < limit) | (n == 0))

    unknown, no = jnp.array(jnp.inf, mdp.dtype), jnp.bool_(False)
    start = _Search(jnp.zeros_like(mdp.start), -unknown, unknown, jnp.int32(0), no, no, no)
    return repeat(unfinished, block, start)


def _splits(
    mdp: MDP, policy: Array, below: Array, above: Array, low: Array, high: Array, active: Array
) -> Array:
    """Whether some states provably gain more than the middle of `[low, high]`, and others less.

    The policy earns more wherever it stays for good among states that change by more. No policy can
    do so from where all that can be reached changes by less.
    """
    middle = (low + high) / 2
    is_taken = one_hot(policy, mdp.num_actions) & ((mdp.ending == 0) | (middle < 0))
    richer = graph.closed(mdp, is_taken & (below > middle)[None], active).any()
    may_end = top(mdp.available & (mdp.ending > 0))
    can_rise = graph.may_reach(mdp, (above >= middle) | (may_end & (middle <= 0)), active)
    return richer & ~can_rise.all()


def _evaluate(system: linear.System, mixing: Array, active: Array) -> tuple[Array, Array]:
    """A chain's gain and bias in every state, by differentiable linear solves.

    The long-run mean of a quantity is its sum over one round trip from a state, divided by the
    length of that trip. A state that is visited often keeps the trips short.
    """
    chain = lax.stop_gradient(system.chain)
    push = linear.transposed(lambda x: chain.expect(x)[0], chain.start)
    visits = lax.fori_loop(
        0,
        jnp.where(active, mixing + 64, 0),
        lambda _, x: (x + push(x)) / 2,
        jnp.ones_like(chain.start),
    )
    is_head = graph.class_heads(chain, jnp.argsort(jnp.argsort(visits)), active)
    to_head = system._replace(discount=jnp.where(is_head, 0, system.discount))

    def until_head(x: Array) -> Array:
        return solve_linear(to_head, jnp.where(is_head, 0, x), active)

    def round_trip(x: Array) -> Array:
        return x + system.carry(until_head(x))

    trip_length = round_trip(jnp.ones_like(visits))

    def centre(x: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        mean = solve_linear(to_head, jnp.where(is_head, round_trip(x) / trip_length, 0), active)
        return until_head(x - mean), (x, mean)

    _, ((_, excess), (gain, offset)) = lax.scan(centre, system.rewards, length=2)
    return gain, excess - offset
