"""A bound for each state, so that a huge value in one excuses no error in another.

The errors obey Bellman equations of their own, with the advantages of the value as rewards:

    (V* - v)(s)   = max_a advantage(s, a)   + gamma E[(V* - v)(s')]
    (V_pi - v)(s) =       advantage(s, pi)  + gamma E[(V_pi - v)(s')]

So a backup turns a bound on either into another, which is better near the end of an episode.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp import linear
from jaxdp.bellman.equation import Bellman
from jaxdp.certificate.bounds import rounded_up
from jaxdp.certificate.stop import Tolerance
from jaxdp.core.lanes import repeat
from jaxdp.core.reductions import norm, peak, roundoff, top

SHORT_HORIZON = 1000
"""Up to this horizon, backups alone bring a bound down. Beyond it they start from `enclose`."""
_MOST_BACKUPS = 2**16
"""A horizon's worth gains a factor of e, so over a short horizon these gain 10^28."""
_ENCLOSING_WORK, _FEWEST_BACKUPS = 2**28, 1024
"""The multiply-adds that `enclose` may spend, unless they would be fewer backups than this."""
_LIKELY = 16
"""An action that is this many times the largest bonus behind has no weight in a soft policy."""


class Errors(NamedTuple):
    """`V_pi <= V*` both lie between `v - below` and `v + above`."""

    below: Array
    above: Array
    scale: Array
    """At most the expected discounted sum of |reward| under the optimal policy."""

    @property
    def bound(self) -> Array:
        """`[S]`, the most that `v` is off."""
        return rounded_up(jnp.maximum(self.below, self.above).clip(min=0))

    def beside(self, tolerance: Tolerance, largest: Array) -> tuple[Array, Array]:
        """How far off each state is, and may be. By default the policy's loss counts too."""
        off = self.below + self.above if tolerance.tol is None else self.bound
        return off, tolerance.allowed(self.scale, largest)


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

    budget = min(_MOST_BACKUPS, max(_FEWEST_BACKUPS, _ENCLOSING_WORK // mdp.work))
    start = jnp.stack([value - guess, value + guess]), bellman.active
    (lower, upper), failed = repeat(lambda n, state: state[1] & (n < budget), widen, start)
    gaps = (rounded_up(jnp.where(failed, jnp.inf, x)) for x in (value - lower, upper - value))
    return Errors(*gaps, jnp.zeros_like(value))


def backed_up(bellman: Bellman, value: Array, policy: Array, gaps: Array, later: Errors) -> Errors:
    """The errors of `value`, from those one step later.

    `gaps[2, A, S]` are a lower and an upper bound on `q - value`. A state's scale is backed up by
    the least of the actions that may be optimal.
    """
    mdp = bellman.mdp
    below, above, ahead = bellman.discount.gamma * jax.vmap(mdp.expect)(jnp.stack(later))
    share = 2 * mdp.relative_error  # No input is negative, so a mean rounds by a share of itself.
    lowest, highest = gaps[0] - below * (1 + share), gaps[1] + above * (1 + share)
    below = jnp.maximum(-bellman.rule.earned(lowest, policy, mdp.terminal), 0)
    above = jnp.maximum(bellman.best(highest), 0)
    reach = below + _LIKELY * bellman.rule.largest_bonus(mdp.num_actions)
    may_be_optimal = mdp.available & (highest >= -reach[None])
    scale = -top(jnp.where(may_be_optimal, -(abs(mdp.rewards) + ahead), -jnp.inf)) * (1 - share)
    scale = jnp.fmax(jnp.where(scale < jnp.inf, scale, 0), abs(value) - below - above)
    return Errors(below, above, scale)


def tighten(
    bellman: Bellman, value: Array, policy: Array, errors: Errors, tolerance: Tolerance
) -> tuple[Errors, Array]:
    """Back the bounds up until every state is within its tolerance. Says whether they all are."""
    advantages, rounding, largest = bellman.advantages(value), bellman.rounding(value), norm(value)
    gaps = jnp.stack([advantages - rounding, advantages + rounding])

    def back_up(_: Array, state: tuple[Errors, Array, Array]) -> tuple[Errors, Array, Array]:
        old = state[0]
        new = backed_up(bellman, value, policy, gaps, old)
        new = Errors(*map(jnp.fmin, old[:2], new[:2]), jnp.fmax(old.scale, new.scale))
        (was_off, was_allowed), (off, allowed) = (x.beside(tolerance, largest) for x in (old, new))
        gain = was_off - off + allowed - was_allowed
        return new, (off <= allowed).all(), (gain * _MOST_BACKUPS > off + allowed).any()

    def unfinished(n: Array, state: tuple[Errors, Array, Array]) -> Array:
        return bellman.active & ~state[1] & state[2] & (n < _MOST_BACKUPS)

    errors, holds, _ = repeat(unfinished, back_up, (errors, jnp.bool_(False), jnp.bool_(True)))
    return errors, holds & (largest < jnp.inf)
