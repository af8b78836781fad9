"""Reading the policy off a value: the first action that ties, at each state's own scale."""

import jax.numpy as jnp
from jax import Array, lax

from jaxdp.core.control import repeat
from jaxdp.core.reductions import anywhere, first, near_best, roundoff, top
from jaxdp.models.capabilities import work
from jaxdp.textbook.bellman import TIE_ROUNDINGS, Bellman

SETTLING_WORK = 2**26
"""Multiply-adds that may go into telling a tie from a near tie."""
_FEWEST_SWEEPS = 64
"""Fewer than these would settle little."""
_SWEEPS_A_TEST = 8
_DAMPING = 7 / 8
"""Sweeps that go only part of the way keep rounding errors from circling a periodic chain."""


def tied(advantages: Array, rounding: Array, margin: Array, most: Array | float = jnp.inf) -> Array:
    """`[A, S]`, the actions that may be within `margin` of the best, and lose at most `most`.

    Each advantage is known only to within its rounding. "The best" is the action with the highest
    lower end, so that one always ties.
    """
    sure = top(advantages - rounding)
    may_tie = advantages + rounding >= (sure - margin)[None]
    return may_tie & (advantages - rounding >= (sure - most)[None])


def own_margin(value: Array) -> Array:
    """`[S]`, the gap between two advantages that the rounding of the value alone can make."""
    return TIE_ROUNDINGS * roundoff(value) * abs(value)


def can_settle(bellman: Bellman) -> bool:
    """Whether the model is small enough for `settle`."""
    return bellman.mdp.num_actions > 1 and _FEWEST_SWEEPS * work(bellman.mdp) <= SETTLING_WORK


def is_in_doubt(q: Array, policy: Array, bound: Array) -> Array:
    """Whether an earlier action might tie with the policy's under the exact value."""
    if policy.ndim == 2:  # Probabilities move smoothly with the value, and break no tie.
        return jnp.bool_(False)
    return anywhere(first(near_best(q, 2 * bound)) != policy)


def settle(bellman: Bellman, value: Array, sweeps: Array) -> Array:
    """A copy of the value, taken down to rounding.

    Two actions that tie under V* can differ by twice the bound under the value, and which is ahead
    would depend on the algorithm. Calling all such pairs tied could lose that much in every step.
    The value took `sweeps` to gain six digits, so four times as many gain the rest.
    """
    budget = jnp.minimum(SETTLING_WORK // work(bellman.mdp), 4 * (sweeps + _FEWEST_SWEEPS))

    def sweep(_: Array, v: Array) -> Array:
        return v + _DAMPING * bellman.best(bellman.advantages(v))

    def advance(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        new = lax.fori_loop(0, _SWEEPS_A_TEST, sweep, state[0])
        return new, anywhere(abs(new - state[0]) > roundoff(new) * abs(new))

    def unfinished(n: Array, state: tuple[Array, Array]) -> Array:
        return state[1] & (_SWEEPS_A_TEST * n < budget)

    return repeat(unfinished, advance, (value, bellman.active))[0]


def settled_margin(bellman: Bellman, value: Array, bound: Array, horizon: Array) -> Array:
    """`[S]`, the gap within which two actions tie under a value that is right to rounding.

    Rounding can pile up over a horizon of steps. But the gap is capped, so that taking the worse
    action at every step would still lose no more than `bound`.
    """
    margin = own_margin(value) + own_margin(bellman.mdp.reward_range()[1])
    return jnp.where(horizon < jnp.inf, jnp.minimum(margin * horizon, bound / horizon), 0)
