"""Many rewards under one policy: one linear system, with many right-hand sides."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.builders.arguments import check_model
from jaxdp.core.checks import Input, as_array, check_memory, check_shape, is_traced
from jaxdp.core.control import any_lane
from jaxdp.core.discount import Discount
from jaxdp.core.reductions import norm
from jaxdp.linear import System, factored
from jaxdp.models.robust import refuse
from jaxdp.solvers import implicit
from jaxdp.solvers.arguments import check_policy
from jaxdp.solvers.harness import warn
from jaxdp.textbook.chain import follow
from jaxdp.textbook.model import MDP
from jaxdp.textbook.stop import ACCURACY
from jaxdp.unstable.compiling import compiled

_MATRICES = 3
"""Solving holds about this many arrays of the size of the answer, and of the matrix."""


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
    if not mdp.is_linear:
        refuse("successor_representation")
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
    factors = factored.pays(mdp, policy, width)
    numbers = _MATRICES * size * (width + factors * size)
    check_memory(f"a representation of {size:,} states by {width:,}", numbers * mdp.dtype.itemsize)

    inputs = mdp.for_solvers(), policy, discount, features, checks.valid
    if not factors:
        found = _solve_by_column(*inputs)
    else:
        found, is_poor = _solve_at_once(*inputs)
        if is_traced(is_poor):
            found = _redo_if_poor(is_poor, found, *inputs)
        elif is_poor:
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
    sides = jnp.eye(mdp.num_states, dtype=mdp.dtype) if features is None else features
    sides, valid = jnp.pad(sides, ((0, 0), (0, 1)), constant_values=1), valid & mdp.valid
    found = factored.solve(mdp, policy, discount.gamma, sides)
    error = factored.error(norm(lax.stop_gradient(found[:, -1])))
    return jnp.where(valid, found[:, :-1], jnp.nan), valid & (error > ACCURACY[mdp.dtype.name])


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
    return lax.cond(
        any_lane(flag), lambda: jnp.where(flag, _solve_by_column(*inputs), found), lambda: found
    )
