"""An error bound that needs no contraction: a floor under V*, and a ceiling over it.

Both are checked directly, rounding included, so neither trusts the solver or the linear solves.
"""

import jax.numpy as jnp
from jax import Array

from jaxdp.bellman.operator import Bellman
from jaxdp.core.lanes import repeat
from jaxdp.core.reductions import norm, peak, pick, roundoff, top


def error_bound(
    bellman: Bellman, value: Array, policy: Array, steps: Array, active: Array
) -> Array:
    """Bound `max|V* - value|`, given a policy that ends and about how many steps that takes."""
    advantages, rounding = bellman.advantages(value), bellman.rounding(value)
    mdp = bellman.mdp
    # An episode ends only once, so the rounding of a large last reward counts only once.
    once = 4 * mdp.relative_error * norm(value)
    exits = bellman.leak + bellman.gamma * mdp.expect(mdp.terminal.astype(mdp.dtype))
    rounding -= once * jnp.pad(exits, ((0, 1), (0, 0))) * (1 - 2 * mdp.relative_error)
    shortfall = jnp.maximum(peak(pick(rounding - advantages, policy)), 0)
    excess = jnp.maximum(peak(top(advantages + rounding)), 0)
    longest = _longest_episode(bellman, policy, steps)
    # The policy falls short of the value by at most `shortfall` a step, and V* is no worse.
    below = 2 * once + shortfall * longest
    raised = jnp.where(mdp.terminal, value, value + once)
    above = peak(_ceiling(bellman, raised, steps, excess, active & (longest < jnp.inf)) - value)
    bound = jnp.maximum(below, above) * (1 + 16 * roundoff(value))
    return jnp.where(longest < jnp.inf, bound, jnp.inf)


def _longest_episode(bellman: Bellman, policy: Array, steps: Array) -> Array:
    """If `steps >= 0` falls by at least d > 0 at each step, episodes last at most `steps / d`."""
    system = bellman.system(policy)
    size = system.leak * steps + system.discount * system.chain.drift(steps, jnp.abs)[0]
    rounding = system.chain.relative_error * size
    fall = -peak(rounding - system.apply(steps))
    return jnp.where((fall > 0) & (steps >= 0).all(), peak(steps) / fall, jnp.inf)


def _ceiling(bellman: Bellman, value: Array, steps: Array, excess: Array, active: Array) -> Array:
    """Some U just above `value` with `T U <= U`, which no policy can beat; else `inf`."""
    mdp = bellman.mdp
    slack = excess + 2 * roundoff(value) * norm(value)
    width = 4 * slack * peak(steps)
    is_free = mdp.rewards == 0

    def lift(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        upper = state[0]
        over = bellman.advantages(upper) + bellman.rounding(upper)
        wanted = jnp.where(over > 0, upper[None] + over + slack, -jnp.inf)
        # An action that pays nothing is worth at most its best successor, with no rounding. Without
        # this, the slack would build up around a free cycle forever.
        cap = mdp.largest(upper)
        cap = jnp.where(bellman.leak > 0, jnp.maximum(cap, 0), cap)
        moving = wanted[:-1]
        is_near = (cap - upper[None] <= width) & (over[:-1] > 0)
        capped = jnp.where(is_near, cap, jnp.minimum(moving, cap))
        by_moving, by_stopping = top(jnp.where(is_free, capped, moving)), wanted[-1]
        lifted = jnp.maximum(upper, jnp.maximum(by_moving, by_stopping))
        return lifted, ~(lifted == upper).all() | jnp.isnan(over).any()

    budget = min(10**5, max(1024, 2**28 // mdp.work))
    start = value + jnp.where(excess > 0, slack * steps, 0), active
    upper, rising = repeat(lambda n, state: state[1] & (n < budget), lift, start)
    return jnp.where(active & ~rising, upper, jnp.inf)
