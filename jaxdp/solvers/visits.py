"""How often a policy visits each state: its occupancy, and its successor representation."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.builders.arguments import check_model
from jaxdp.core.checks import Checks, Input, as_array, check_memory, check_shape, is_traced
from jaxdp.core.control import when
from jaxdp.core.discount import Discount
from jaxdp.core.reductions import norm, one_hot, roundoff
from jaxdp.core.solution import Status
from jaxdp.episodes import graph
from jaxdp.fast.choice import Brief, has_brief_horizon
from jaxdp.linear.system import arriving, stop_at
from jaxdp.models import capabilities
from jaxdp.models.barred import without_choice
from jaxdp.models.dense import DenseMDP
from jaxdp.models.transitions import knows_rows
from jaxdp.solvers import implicit
from jaxdp.solvers.arguments import check_policy, check_start
from jaxdp.solvers.harness import warn
from jaxdp.solvers.periods import Models, Periods
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.chain import System, follow
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import Maximum
from jaxdp.textbook.stop import ACCURACY
from jaxdp.unstable.compiling import compiled

_MATRICES = 3
"""Solving holds about this many arrays of the size of the answer, and of the matrix."""
_SWEEPS_A_SOLVE, _DENSE_SPEED = 1000, 50
"""An iterative solve takes about this many sweeps, and LAPACK does this many multiply-adds in the
time that a sweep does one."""
_LU_ROUNDINGS = 64
"""LU factors lose up to about 16 roundings for each step of an episode. This leaves a margin."""


def occupancy(
    mdp: Models, policy: Input, gamma: Input, *, start: Input = None, horizon: int | None = None
) -> Array:
    """Expected discounted visits to each state and action, `[S, A]`, not normalised.

    Summed against the rewards it gives `start @ V`, so it is also that number's gradient with
    respect to them. It is 0 in terminal states. At gamma 1, where the policy can stay forever, it
    is `inf` for pairs with a reward and 0 for the others. A lane with bad traced input is NaN.

    Args:
        mdp: the model.
        policy: in any form that `evaluate_policy` takes.
        gamma: the discount, in [0, 1].
        start: a distribution `[S]` or one state; by default the model's.
        horizon: as in `evaluate_policy`. The result is then `[H, S, A]`, and row t is the chance
            of each pair in period t, times `gamma ** t`. Bad traced input in one period makes it
            NaN from there on.

    >>> grid = jaxdp.envs.gridworld(4, 4)
    >>> float(jaxdp.occupancy(grid, jaxdp.solve(grid, 1.0).policy, 1.0).sum())
    6.0
    """
    if horizon is not None:
        return _occupancy_by_period(mdp, policy, gamma, start, horizon)
    checks = check_model(mdp)
    assert not callable(mdp)
    mdp.next_state_rule.require_mean("occupancy")
    policy = check_policy(checks, "policy", policy, mdp)
    discount = Discount.of(checks, gamma, mdp.dtype)
    start = check_start(checks, start, mdp)
    episodic = is_traced(discount) or bool(discount.is_near_one)
    if is_traced(mdp, policy, start) and has_brief_horizon(discount):
        discount = Brief(*discount)  # An eager call keeps to the program that serves every gamma.
    counts = _occupancy(
        Bellman(capabilities.for_solvers(mdp), discount, Maximum(), checks.valid),
        policy,
        start,
        episodic=episodic,
    )
    if not is_traced(counts) and np.isnan(counts).any():
        remedy = Status.PRECISION_LIMIT.remedy(mdp.dtype, takes_tol=False)
        warn(f"The occupancy is NaN, as its linear solve failed. {remedy}")
    return counts


@compiled
def _occupancy(bellman: Bellman, policy: Array, start: Array, *, episodic: bool) -> Array:
    mdp, valid, system = bellman.mdp, bellman.active & bellman.mdp.valid, bellman.system(policy)
    resting = implicit.resting(system, valid) if episodic else jnp.zeros_like(mdp.terminal)
    pinned = without_choice(mdp) | resting
    steps = None if episodic else bellman.horizon
    stopped = stop_at(system, pinned)
    visits = implicit.solve_linear(stopped, start, valid, transpose=True, steps=steps)
    visits -= lax.stop_gradient(jnp.minimum(visits, 0))  # Rounding must not make a count negative.
    weights = _weights(policy, mdp)
    counts = jnp.where(pinned, 0, visits)[None] * weights
    if episodic:
        entered = graph.may_follow(lax.stop_gradient(system.chain), start > 0, resting.any())
        forever = (resting & entered)[None] & (weights > 0) & (mdp.rewards != 0)
        counts = jnp.where(forever, jnp.inf, counts)
    return jnp.where(valid, counts, jnp.nan).T


def _weights(policy: Array, mdp: MDP) -> Array:
    return one_hot(policy, mdp.num_actions) if policy.ndim == 1 else policy


def _occupancy_by_period(
    models: Models, policy: Input, gamma: Input, start: Input, horizon: int
) -> Array:
    checks = Checks()
    periods = Periods.of(models, horizon).for_solvers().following(checks, policy)
    size = periods.horizon * periods.num_states * periods.num_actions
    check_memory(f"an occupancy of {periods.horizon:,} periods", size * periods.dtype.itemsize)
    gamma = checks.fraction("gamma", gamma, periods.dtype)
    if start is not None:
        start = checks.start(start, periods.num_states, periods.dtype)
    counts, valid = _forward(periods, gamma, start, checks.valid)
    periods.explain(models, valid)
    return counts


@compiled
def _forward(
    periods: Periods, gamma: Array, start: Array | None, is_valid: Array
) -> tuple[Array, Array]:
    def advance(chances: Array, t: Array) -> tuple[Array, tuple[Array, Array]]:
        mdp, policy, valid = periods.at(t)
        chances = jnp.where(is_valid & valid, jnp.where(without_choice(mdp), 0, chances), jnp.nan)
        onward = gamma * arriving(follow(mdp, policy), chances)
        return onward, (chances[:, None] * _weights(policy, mdp).T, valid)

    start = periods.model(0).start if start is None else start
    return lax.scan(jax.checkpoint(advance, prevent_cse=False), start, periods.times)[1]


def successor_representation(
    mdp: MDP, policy: Input, gamma: Input, *, features: Input = None
) -> Array:
    """The expected discounted sum of each feature under a policy: `(I - gamma P)^-1 features`.

    Column f is the policy's value if each state paid `features[:, f]`, so this evaluates many
    rewards at once. A terminal state counts once, on arrival: give it features of 0 to match
    `evaluate_policy`. The result is NaN with bad traced input, or if at gamma 1 the policy may
    never end.

    Args:
        mdp: the model.
        policy: in any form that `evaluate_policy` takes.
        gamma: the discount, in [0, 1].
        features: `[S, F]`. By default the identity, so that entry `[s, t]` counts the visits to t.

    >>> swap = jaxdp.dense_mdp([[[0.0, 1.0]], [[1.0, 0.0]]], [0.0, 0.0])
    >>> (3 * jaxdp.successor_representation(swap, [0, 0], 0.5)).round(6).tolist()
    [[4.0, 2.0], [2.0, 4.0]]
    """
    checks, size = check_model(mdp), mdp.num_states
    mdp.next_state_rule.require_mean("successor_representation")
    policy = check_policy(checks, "policy", policy, mdp)
    discount, width = Discount.of(checks, gamma, mdp.dtype), size
    if features is not None:
        features = as_array("features", features, mdp.dtype)
        check_shape("features", features, {"[S, F]": (size, None)})
        checks.require(
            abs(features) < np.inf,
            lambda s, f: f"features must be finite, found {features[s, f]} at [{s}, {f}]",
        )
        width = features.shape[1]
    # One LU factoring serves all columns. It is used if that beats an iterative solve for each.
    work = capabilities.work(mdp) // (mdp.num_actions if policy.ndim == 1 else 1)
    factors = size**3 < _DENSE_SPEED * _SWEEPS_A_SOLVE * work * width
    numbers = _MATRICES * size * (width + factors * size)
    check_memory(f"a representation of {size:,} states by {width:,}", numbers * mdp.dtype.itemsize)

    inputs = capabilities.for_solvers(mdp), policy, discount, features, checks.valid
    if not factors:
        found = _solve_by_column(*inputs)
    else:
        found, is_poor = _solve_at_once(*inputs)
        if is_traced(is_poor):
            found = _redo_if_poor(is_poor, found, *inputs)
        elif is_poor:  # Deciding here spares an eager call the compiling of a branch that it skips.
            found = _solve_by_column(*inputs)
    if not is_traced(found) and np.isnan(found).any():
        warn(
            "The successor representation is NaN, as its linear solve failed: episodes never end, "
            "or take too long. Use a smaller gamma."
        )
    return found


@compiled
def _solve_at_once(
    mdp: MDP, policy: Array, discount: Discount, features: Array | None, valid: Array
) -> tuple[Array, Array]:
    """The answer by one LU factoring, and whether episodes are too long for that to be accurate."""
    identity, valid = jnp.eye(mdp.num_states, dtype=mdp.dtype), valid & mdp.valid
    # A last column of ones counts the discounted steps of an episode.
    sides = jnp.pad(identity if features is None else features, ((0, 0), (0, 1)), constant_values=1)
    found = jnp.linalg.solve(identity - discount.gamma * _matrix(follow(mdp, policy)), sides)
    error = _LU_ROUNDINGS * roundoff(found) * norm(lax.stop_gradient(found[:, -1]))
    return jnp.where(valid, found[:, :-1], jnp.nan), valid & (error > ACCURACY[mdp.dtype.name])


def _matrix(chain: MDP) -> Array:
    """A chain's transitions, `[S, S]`. `capabilities.moves` would hold S backups at once."""
    if isinstance(chain, DenseMDP):
        return chain.matrix
    states = jnp.arange(chain.num_states, dtype=jnp.int32)
    if not knows_rows(chain):
        return lax.map(lambda s: chain.expect((states == s).astype(chain.dtype))[0], states).T
    successors, chances = jax.vmap(chain.successors_of)(states)
    empty = jnp.zeros((len(states), len(states)), chain.dtype)
    return empty.at[states[:, None, None], successors].add(chances)


@compiled
def _solve_by_column(
    mdp: MDP, policy: Array, discount: Discount, features: Array | None, valid: Array
) -> Array:
    chain, valid = follow(mdp, policy), valid & mdp.valid
    system = System(chain, discount, chain.rewards[0])
    sides = jnp.eye(mdp.num_states, dtype=mdp.dtype) if features is None else features
    found = jax.vmap(lambda side: implicit.solve_linear(system, side, valid), 1, 1)(sides)
    return jnp.where(valid & jnp.isfinite(found).all(), found, jnp.nan)


@compiled
def _redo_if_poor(flag: Array, found: Array, *inputs: Any) -> Array:
    return when(flag, lambda: _solve_by_column(*inputs), found)
