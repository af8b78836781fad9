"""`solve`, and the adaptive method that it uses on all but the smallest models."""

from typing import NamedTuple, Unpack

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.bellman.bounds import Reading
from jaxdp.bellman.operator import Bellman, Start
from jaxdp.core.checks import Input
from jaxdp.core.lanes import repeat, when
from jaxdp.core.reductions import first, near_best, norm, peak, pick, roundoff
from jaxdp.core.solution import Solution
from jaxdp.linear import System
from jaxdp.models.base import MDP, model
from jaxdp.solvers import driver
from jaxdp.solvers.arguments import check_model
from jaxdp.solvers.loop import Iterate, Method
from jaxdp.solvers.policy_iteration import PolicyIteration

SMALL_STATES = 64
"""Up to this many states, a direct solve costs no more than a few dozen sweeps."""
SLOW_SWEEPS = 400
"""A linear solve is expected to beat this many sweeps."""
GREEDY_START = "the policy that takes each state's best immediate reward"


class _Memory(NamedTuple):
    policy: Array
    ahead: Array
    """`T value`, which is also the first sweep under the policy."""
    spread: Array
    """How far the change was from negligible at the last improvement."""
    turn: Array
    is_static: Array
    """Whether the last improvement gained little, so that evaluation is what remains."""
    is_slow: Array
    """Whether sweeps would need more than `SLOW_SWEEPS` to finish."""


@model
class Adaptive(Method):
    """Modified policy iteration that evaluates each policy only as well as pays.

    Sweeps go on until the change has fallen a hundredfold or a budget is spent. Once the policy has
    stopped improving and the sweeps are slow, a linear solve takes their place: inexact policy
    iteration, as in Gargiani and others (2024).
    """

    def start(self, bellman: Bellman, start: Start) -> Iterate:
        value = bellman.first_value(start, from_below=True)
        is_cold = start.value is None and not bellman.is_episodic
        if is_cold and not _follows_cheaply(bellman.mdp):
            # In-place sweeps gain only from below: from above, a maximum picks the stalest values.
            worst = -peak(-bellman.mdp.reward_range()[1])
            value = bellman.pin(value + worst / (1 - bellman.gamma))
            is_cold = False
        q = bellman.mdp.rewards if is_cold else bellman.q(value)
        turn, no = jnp.int32(0), jnp.bool_(False)
        policy, ahead = bellman.greedy(q), bellman.best(q, bellman.mdp.terminal)
        memory = _Memory(policy, ahead, _spread(bellman, ahead - value), turn, no, no)
        return Iterate.first(value, memory, policy=policy)

    def step(self, bellman: Bellman, state: Iterate, target: Array) -> Iterate:
        old = state.memory
        active = bellman.active & ~state.settled
        system = bellman.system(old.policy)
        floor = roundoff(target) * norm(old.ahead)
        enough = jnp.fmax(jnp.where(target < jnp.inf, target / 4, 0), floor)
        goal = jnp.where(old.is_static, enough, jnp.maximum(old.spread / 100, enough))

        exact = active & old.is_static & old.is_slow
        rough = jnp.maximum(old.spread / 1e4, enough)
        value, solving = when(
            exact,
            lambda: bellman.evaluate(old.policy, old.ahead, rough, exact),
            (old.ahead, jnp.int32(0)),
        )
        value, before, after, sweeps = _relax(
            bellman, system, value, goal, enough, old.turn, active
        )
        rate = jnp.log(after / before) / sweeps
        is_slow = (after > goal) & ~(jnp.log(enough / after) >= SLOW_SWEEPS * rate)

        q = bellman.q(value)
        ahead = bellman.best(q, bellman.mdp.terminal)
        reading = Reading.of(value, ahead - value)
        margin = 16 * roundoff(value) * reading.scale
        spread = _width(bellman, reading)
        kept = bellman.policy_backup(system, value) if bellman.is_soft else pick(q, old.policy)
        is_static = peak(ahead - kept) <= jnp.maximum(after / 8, margin)
        policy = bellman.greedy(q, margin)
        # Where all actions look alike, a fixed choice may point away from the news for ever. Taking
        # turns lets values spread by many states in each evaluation, not by one.
        trial = policy if bellman.is_soft else _by_turns(q, margin, old.turn)
        is_slow |= exact & old.is_slow
        memory = _Memory(trial, ahead, spread, old.turn + 1, is_static, is_slow)
        sweeps += state.sweeps + solving + 1
        is_stuck = exact & is_static & (spread > old.spread / 2)
        return Iterate(value, reading, reading.residual, sweeps, is_stuck, memory, policy)

    def limit(self, bellman: Bellman) -> Array:
        return jnp.minimum(super().limit(bellman), PolicyIteration().limit(bellman))


def _follows_cheaply(mdp: MDP) -> bool:
    """Whether a sweep under one policy costs less than a backup."""
    return type(mdp).restrict is not MDP.restrict


def _by_turns(q: Array, margin: Array, turn: Array) -> Array:
    """A greedy policy that prefers action `turn`, modulo A, among those that tie."""
    tied, action = near_best(q, margin), turn % len(q)
    return jnp.where(tied[action], action, first(tied))


def _width(bellman: Bellman, reading: Reading) -> Array:
    """The part of a change that the error bound cannot extrapolate away."""
    if bellman.is_episodic:  # So near gamma 1, extrapolating would magnify rounding too much.
        return reading.residual
    return jnp.where(bellman.mdp.has_end, reading.residual, (reading.high - reading.low) / 2)


def _spread(bellman: Bellman, change: Array) -> Array:
    return _width(bellman, Reading.of(change, change))


class _Relaxed(NamedTuple):
    value: Array
    first_change: Array
    last_change: Array
    sweeps: Array


def _relax(
    bellman: Bellman,
    system: System,
    value: Array,
    goal: Array,
    enough: Array,
    turn: Array,
    active: Array,
) -> _Relaxed:
    """Sweep towards `goal`."""
    if bellman.is_soft or not _follows_cheaply(bellman.mdp):
        # Following a policy would cost as much as a backup, which improves it too.
        stride, budget, goal = 8 << jnp.minimum(turn, 3), 32 << jnp.minimum(turn, 8), enough

        def sweeps(value: Array) -> tuple[Array, Array]:
            value = bellman.backups(value, stride - 1, in_any_order=True)
            return value, bellman.backup(value)
    else:
        # A model that mixes well is done in a few turns. After those, test the change less often.
        stride, budget = jnp.clip(2 * (turn - 4), 4, 20), jnp.int32(40)

        def twice(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
            # Two vectors take turns as input and output. With one, XLA copies it after each sweep.
            between = bellman.policy_backup(system, pair[1])
            return between, bellman.policy_backup(system, between)

        def sweeps(value: Array) -> tuple[Array, Array]:
            return lax.fori_loop(0, stride // 2, twice, (value, value))

    def advance(n: Array, old: _Relaxed) -> _Relaxed:
        previous, value = sweeps(old.value)
        change = _spread(bellman, value - previous)
        first_change = jnp.where(n == 0, change, old.first_change)
        return _Relaxed(value, first_change, change, old.sweeps + stride)

    unknown = jnp.full_like(goal, jnp.inf)
    return repeat(
        lambda _, state: active & (state.last_change > goal) & (state.sweeps < budget),
        advance,
        _Relaxed(value, unknown, unknown, jnp.int32(0)),
    )


class Choice(NamedTuple):
    """The method that `solve` uses on a model, and why."""

    method: str
    reason: str
    start: str
    """Where it begins below gamma 1, if no `init` is given."""


def choose_method(mdp: MDP) -> Choice:
    """What `solve` will do with this model. It depends on sizes only, since gamma may be traced.

    >>> jaxdp.choose_method(jaxdp.envs.gridworld(4, 4)).method
    'policy iteration'
    """
    check_model(mdp)
    size = f"|S| = {mdp.num_states:,} and |A| = {mdp.num_actions:,}"
    if mdp.num_states <= SMALL_STATES:
        return Choice(
            "policy iteration",
            f"With {size}, solving for a policy's value directly is cheap, and the number of "
            "improvements hardly grows with gamma.",
            GREEDY_START,
        )
    return Choice(
        "adaptive policy iteration",
        f"With {size}, an exact evaluation of every policy would cost too much. Each gets only "
        "as many sweeps as pay, and a linear solve takes over if gamma makes them slow.",
        "V = 0" if _follows_cheaply(mdp) else "a constant that is surely below V*",
    )


def solve(mdp: MDP, gamma: Input, **options: Unpack[driver.Options]) -> Solution:
    """The optimal value and policy, by the method that suits the model. See `choose_method`.

    Args:
        mdp: the model.
        gamma: the discount, in [0, 1].
        **options: see `Options`. An iteration is one improvement of the policy.

    >>> solution = jaxdp.solve(jaxdp.envs.gridworld(4, 4, slip=0.1), 0.99)
    >>> round(float(solution.value[0]), 8), bool(solution.converged)
    (-6.42825187, True)
    """
    checks = check_model(mdp)
    method = PolicyIteration() if mdp.num_states <= SMALL_STATES else Adaptive()
    return driver.run(method, mdp, gamma, checks, **options)
