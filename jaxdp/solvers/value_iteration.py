"""Value iteration."""

from typing import Literal, Unpack

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.bellman.bounds import Reading
from jaxdp.bellman.operator import Bellman, Start
from jaxdp.core.checks import Input
from jaxdp.core.solution import Solution
from jaxdp.models.base import MDP, model
from jaxdp.solvers import driver
from jaxdp.solvers.arguments import check_model
from jaxdp.solvers.loop import Iterate, Method


@model
class Jacobi(Method):
    """Every state is backed up from the old values."""

    single_sweeps = True

    def start(self, bellman: Bellman, start: Start) -> Iterate:
        return Iterate.first(bellman.first_value(start))

    def skip(self, bellman: Bellman, value: Array, count: Array) -> Array:
        return bellman.backups(value, count)

    def step(self, bellman: Bellman, state: Iterate, target: Array) -> Iterate:
        value = bellman.backup(state.value)
        last = Reading.of(value, value - state.value)
        # The next change is a discounted mean of this one.
        ahead = last._replace(low=bellman.gamma * last.low, high=bellman.gamma * last.high)
        return state._replace(
            value=value, reading=ahead, residual=last.residual, sweeps=state.sweeps + 1
        )


@model
class GaussSeidel(Method):
    """States are backed up in order, each from the newest values."""

    single_sweeps = True

    def start(self, bellman: Bellman, start: Start) -> Iterate:
        return Iterate.first(bellman.first_value(start))

    def step(self, bellman: Bellman, state: Iterate, target: Array) -> Iterate:
        rewards, leak, terminal = bellman.mdp.rewards, bellman.leak, bellman.mdp.terminal

        def update(s: Array, value: Array) -> Array:
            change = bellman.best(bellman.advantages_at(s, value, rewards, leak), terminal[s])
            return value.at[s].add(change)

        value = lax.fori_loop(0, len(state.value), update, state.value)
        last = Reading.of(value, value - state.value)
        # Each backup saw some states as they are now, and the others before this change.
        low, high = jnp.minimum(last.low, 0), jnp.maximum(last.high, 0)
        ahead = last._replace(low=bellman.gamma * low, high=bellman.gamma * high)
        return state._replace(
            value=value, reading=ahead, residual=last.residual, sweeps=state.sweeps + 1
        )


_UPDATES = {"jacobi": Jacobi, "gauss_seidel": GaussSeidel}


def value_iteration(
    mdp: MDP,
    gamma: Input,
    *,
    update: Literal["jacobi", "gauss_seidel"] = "jacobi",
    **options: Unpack[driver.Options],
) -> Solution:
    """Repeat the backup `V(s) <- max_a r(s, a) + gamma E[V(s')]` (Bellman, 1957).

    Each sweep shrinks the error by at least the factor gamma. The run starts from zero, and stops
    when its bound on `max|value - V*|` meets the tolerance.

    Args:
        mdp: the model.
        gamma: the discount, in [0, 1].
        update: "jacobi" backs up all states at once. "gauss_seidel" backs them up in order and in
            place, which takes fewer sweeps but cannot be vectorised.
        **options: see `Options`. An iteration is one sweep.

    >>> grid = jaxdp.envs.gridworld(4, 4, slip=0.1)
    >>> round(float(jaxdp.value_iteration(grid, 0.99).value[0]), 5)
    -6.42825
    """
    if update not in _UPDATES:
        raise ValueError(f"update must be 'jacobi' or 'gauss_seidel', found {update!r}")
    return driver.run(_UPDATES[update](), mdp, gamma, check_model(mdp), **options)
