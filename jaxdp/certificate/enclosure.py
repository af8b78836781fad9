"""Bounds for each state that need no contraction, for long horizons and gamma 1."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp import linear
from jaxdp.bellman.equation import Bellman
from jaxdp.certificate.bounds import rounded_up
from jaxdp.certificate.statewise import MOST_BACKUPS, Errors
from jaxdp.core.lanes import repeat
from jaxdp.core.reductions import norm, peak, roundoff

_ENCLOSING_WORK, _FEWEST_BACKUPS = 2**28, 1024
"""The multiply-adds that `enclose` may spend, unless they would be fewer backups than this."""


def enclose(bellman: Bellman, value: Array, policy: Array) -> Errors:
    """Bounds that need no contraction: some U with `T U <= U`, and L with `T_pi L >= L`.

    No policy can beat U, and a policy that ends earns at least L. Both are checked directly,
    rounding included, so neither trusts the algorithm or the linear solve that suggests them.
    """
    mdp, unit = bellman.mdp, roundoff(value)

    def earned(table: Array) -> Array:
        return bellman.rule.earned(table, policy, mdp.terminal)

    advantages, rounding = bellman.advantages(value), bellman.rounding(value)
    high, low = bellman.best(advantages + rounding), earned(advantages - rounding)
    # What each step may be off, and the rounding of U or L itself here and at the next state.
    slack = jnp.maximum(high, -low).clip(min=0) + 2 * unit * abs(value)
    system = bellman.system(policy)
    guess = linear.solve(system._replace(rewards=slack / unit), active=bellman.active).x * unit
    guess = jnp.where(jnp.isfinite(guess), guess, 0).clip(min=0)
    scale = system.magnitude(value) + jnp.clip(norm(value), jnp.finfo(value.dtype).tiny, 1)
    width = 4 * scale * peak(guess / scale)

    def widen(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        both = lower, upper = state[0]
        advantages, rounding = (jax.vmap(f)(both) for f in (bellman.advantages, bellman.rounding))
        least, excess = earned(advantages[0] - rounding[0]), advantages[1] + rounding[1]
        step = slack + 2 * unit * abs(both).max(0)
        lower = jnp.where(least >= 0, lower, lower + least - step)
        new = jnp.stack([lower, bellman.raised(upper, excess, step, width)])
        return new, (new != both).any() | jnp.isnan(excess).any()

    budget = min(MOST_BACKUPS, max(_FEWEST_BACKUPS, _ENCLOSING_WORK // mdp.work))
    start = jnp.stack([value - guess, value + guess]), bellman.active
    (lower, upper), failed = repeat(lambda n, state: state[1] & (n < budget), widen, start)
    gaps = (rounded_up(jnp.where(failed, jnp.inf, x)) for x in (value - lower, upper - value))
    return Errors(*gaps, jnp.zeros_like(value))
