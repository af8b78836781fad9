"""Models from `operator_mdp`, build included, against a loop by hand with the same expectation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxdp
from experiments.benchmark import expectations as models
from experiments.benchmark.suites import Figures, Runs, once, peak, warm
from experiments.benchmark.versus import seconds

TOL = 1e-6

Row = tuple[Callable[..., Array], Callable[..., Array], tuple[Any, ...]]
"""Our function, the rival's, and the arguments of both."""


def lost_sales() -> Row:
    """The best gain of 47,916 states and 11 actions."""

    def ours(params: Array, rewards: Array) -> Any:
        mdp = jaxdp.operator_mdp(models.expect_sales, params, rewards=rewards)
        return jaxdp.average_reward(mdp, tol=TOL).gain

    return ours, partial(models.gain_by_hand, models.expect_sales, tol=TOL), models.lost_sales()


def entry() -> Row:
    """The gradient of a mean log-likelihood over 15,552 states."""
    gamma, shares = 0.95, np.random.default_rng(0).dirichlet(np.ones(4 * 6**5)).reshape(-1, 2)

    def ours(theta: Array) -> Array:
        params, rewards = models.entry(theta)
        mdp = jaxdp.operator_mdp(models.expect_entry, params, rewards=rewards)
        value = jaxdp.solve(mdp, gamma, temperature=1.0, tol=TOL).value
        return (shares * jaxdp.log_policy(mdp, value, gamma, 1.0)).sum()

    def theirs(theta: Array) -> Array:
        logs = models.logit_by_hand(models.expect_entry, *models.entry(theta), gamma)
        return (shares * logs).sum()

    return jax.grad(ours), jax.grad(theirs), (jnp.asarray(models.ENTRY_THETA),)


def growth() -> Row:
    """The values of 500 states and 500 actions."""
    gamma = 0.96

    def ours(params: Any, rewards: Array) -> Array:
        mdp = jaxdp.operator_mdp(models.expect_growth, params, rewards=rewards)
        return jaxdp.solve(mdp, gamma, tol=TOL).value

    theirs = partial(models.value_by_hand, models.expect_growth, gamma=gamma, tol=TOL)
    return ours, theirs, models.growth()


def compare(row: Callable[[], Row], is_jitted: bool) -> Figures:
    """The rival is always jitted."""
    function, by_hand, arguments = row()
    ours = partial(jax.jit(function) if is_jitted else function, *arguments)
    rival = partial(jax.jit(by_hand), *arguments)
    (first, found), own, memory = once(ours), warm(ours), peak()
    (rival_first, expected), theirs = once(rival), warm(rival)
    difference = np.abs(found - expected).max()
    assert difference <= 2 * TOL
    name = row.__name__.replace("_", " ") + ("" if is_jitted else ", eagerly")
    return {
        name: f"{seconds(own)}, by hand {seconds(theirs)}: {theirs / own:.3g}x; first call "
        f"{seconds(first)}, by hand {seconds(rival_first)}; difference {difference:.1e}; {memory}"
    }


RUNS: Runs = [
    partial(compare, row, is_jitted)
    for row in (lost_sales, entry, growth)
    for is_jitted in (True, False)
]
