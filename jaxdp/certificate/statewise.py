"""A bound for each state, so that a huge value in one excuses no error in another.

The errors obey Bellman equations of their own, with the advantages of the value as rewards:

    (V* - v)(s)   = max_a advantage(s, a)   + gamma E[(V* - v)(s')]
    (V_pi - v)(s) =       advantage(s, pi)  + gamma E[(V_pi - v)(s')]

So a backup turns a bound on either into another, which is better near the end of an episode.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxdp.certificate import ties
from jaxdp.core.control import repeat
from jaxdp.core.reductions import norm, peaks, roundoff, top, total
from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.bounds import round_up
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import LogSumExp, Mean
from jaxdp.textbook.stop import Tolerance

MOST_BACKUPS = 2**16
"""A horizon's worth of backups shrinks an error by e. At a horizon of 1,000, these do by 10^28."""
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
        return round_up(jnp.maximum(self.below, self.above).clip(min=0))

    def joined(self, other: "Errors") -> "Errors":
        """What both know."""
        below, above = jnp.fmin(self.below, other.below), jnp.fmin(self.above, other.above)
        return Errors(below, above, jnp.fmax(self.scale, other.scale))

    def beside(self, tolerance: Tolerance, largest: Array) -> tuple[Array, Array]:
        """How far off each state is, and may be. By default the policy's loss counts too."""
        off = self.below + self.above if tolerance.tol is None else self.bound
        return off, tolerance.allowed(self.scale, largest)


def gaps_by_steps(bellman: Bellman, value: Array, later: Array) -> Array:
    """`[2, A, S]`, a lower and an upper bound on `q(later) - value`."""
    step = (later - value)[None]
    gap = step + bellman.advantages(later)
    rounding = bellman.rounding(later) + 4 * roundoff(value) * abs(step)
    return jnp.stack([gap - rounding, gap + rounding])


def gross_rewards(mdp: MDP) -> Array:
    """`[A, S]`, at most `E[|reward|]`. The part that cancels shows in the error of the mean."""
    if mdp.row_errors is None:
        return abs(mdp.rewards)
    return abs(mdp.rewards) + mdp.row_errors / (2 * mdp.relative_error)


def back_up_errors(
    bellman: Bellman, value: Array, policy: Array, gaps: Any, next_value: Array, later: Errors
) -> Errors:
    """The errors of `value`, from those of the value one step later.

    `gaps`, two tables `[A, S]`, are a lower and an upper bound on `q - value`. A state's scale is
    the least among the actions that may be optimal, so that a large reward cannot excuse the very
    error by which it was chosen. But an action that is optimal to within rounding counts in full.
    """
    mdp = bellman.linearise(next_value).mdp
    below, above, ahead = bellman.discount.gamma * jax.vmap(mdp.expect)(jnp.stack(later))
    share = 2 * mdp.relative_error  # No input is negative, so a mean rounds by a share of itself.
    lowest, highest = gaps[0] - below * (1 + share), gaps[1] + above * (1 + share)
    if not isinstance(bellman.mdp.next_state_rule, Mean):
        lowest, highest = _at_both_ends(bellman, value, next_value, later)
    below = jnp.maximum(-bellman.rule.earned(lowest, policy, mdp.terminal), 0)
    above = jnp.maximum(bellman.best(highest), 0)
    reach = below + _LIKELY * bellman.rule.largest_bonus(mdp.num_actions)
    may_be_optimal = mdp.available & (highest >= -reach[None])
    gross = (gross_rewards(mdp) + ahead) * (1 - share)
    scale = -top(jnp.where(may_be_optimal, -gross, -jnp.inf))
    is_tied = mdp.available & (gaps[1] >= (top(gaps[0]) - ties.own_margin(value))[None])
    scale = jnp.maximum(scale, top(jnp.where(is_tied, gross, 0)))
    if isinstance(bellman.rule, LogSumExp):
        # The best policy gives each action at least this share of the weight that ours does.
        doubt = top(jnp.where(mdp.available, highest - lowest, 0))
        least = jnp.exp(-2 * doubt / bellman.rule.temperature)
        scale = jnp.fmax(scale, least * total(policy * jnp.where(mdp.available, gross, 0)))
    scale = jnp.fmax(jnp.where(scale < jnp.inf, scale, 0), abs(value) - below - above)
    return Errors(below, above, scale)


def _verdict(off: Array, allowed: Array, gain: Array) -> tuple[Array, Array]:
    """Whether all states are within tolerance, and whether any would get there at this pace."""
    excess, pace = peaks(off - allowed, jnp.where(gain * MOST_BACKUPS > off + allowed, gain, 0))
    return excess <= 0, pace > 0


def _at_both_ends(
    bellman: Bellman, value: Array, next_value: Array, later: Errors
) -> tuple[Array, Array]:
    """Nature may choose otherwise at the true value, but `q` is monotone whatever it does."""
    reach = jnp.stack([later.below, later.above])
    reach += 4 * roundoff(value) * (reach + abs(next_value)[None])
    ends = jnp.stack([next_value - reach[0], next_value + reach[1]])
    found = jax.vmap(functools.partial(gaps_by_steps, bellman, value))(ends)
    return found[0, 0], found[1, 1]


def tighten(
    bellman: Bellman, value: Array, policy: Array, errors: Errors, tolerance: Tolerance
) -> tuple[Errors, Array]:
    """Back the bounds up until every state is within its tolerance. Says whether they all are."""
    advantages, rounding, largest = bellman.advantages(value), bellman.rounding(value), norm(value)
    gaps = advantages - rounding, advantages + rounding

    def back_up(_: Array, state: tuple[Errors, Array, Array]) -> tuple[Errors, Array, Array]:
        old = state[0]
        new = back_up_errors(bellman, value, policy, gaps, value, old)
        new = old.joined(new)
        (was_off, was_allowed), (off, allowed) = (x.beside(tolerance, largest) for x in (old, new))
        gain = was_off - off + allowed - was_allowed
        return new, *_verdict(off, allowed, gain)

    def unfinished(n: Array, state: tuple[Errors, Array, Array]) -> Array:
        return bellman.active & ~state[1] & state[2] & (n < MOST_BACKUPS)

    errors, holds, _ = repeat(unfinished, back_up, (errors, jnp.bool_(False), jnp.bool_(True)))
    return errors, holds & (largest < jnp.inf)
