"""Drawing experience from a model, to test a learner against the exact answer."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxdp.builders.arguments import check_model
from jaxdp.core.checks import Checks, Input, check_memory
from jaxdp.models import capabilities
from jaxdp.models.transitions import Outcomes
from jaxdp.solvers.periods import Models, Periods
from jaxdp.textbook.model import MDP
from jaxdp.unstable.compiling import compiled

_STEP_BYTES = 3 * 4 + 2 + 8
"""What a step takes beside its reward: three indices, two flags and a key."""


class Step(NamedTuple):
    """One transition, or with a leading axis of time, a trajectory."""

    state: Array
    action: Array
    reward: Array
    """The reward of the transition that was drawn."""
    next_state: Array
    """The same as `state` after a transition marked done."""
    done: Array
    """Whether the episode is over after this step."""
    live: Array
    """False for the padding after an episode's end, whose reward is 0."""


def sample_step(mdp: MDP, state: Input, action: Input, key: Array) -> Step:
    """Draw one transition. With a bad traced state or action, the reward is NaN.

    >>> step = jaxdp.sample_step(jaxdp.envs.gridworld(4, 4), 14, 3, jax.random.key(0))
    >>> int(step.next_state), float(step.reward), bool(step.done)
    (15, -1.0, True)
    """
    checks = check_model(mdp)

    def index(name: str, x: Input, count: int) -> Input:
        rule = f"from 0 to {count - 1}"
        return checks.scalar(
            name, x, jnp.int32, lambda n: (n >= 0) & (n < count) & (n % 1 == 0), rule
        )

    state, action = index("state", state, mdp.num_states), index("action", action, mdp.num_actions)
    return _one_step(mdp, state, action, key, checks.valid)


@compiled
def _one_step(mdp: MDP, state: Array, action: Array, key: Array, valid: Array) -> Step:
    return _step(mdp, state, action, _uniform(key, (), mdp.dtype), valid, mdp.terminal)


def _step(mdp: MDP, state: Array, action: Array, luck: Array, valid: Array, ends: Array) -> Step:
    row = Outcomes(*(table[action] for table in capabilities.outcomes_of(mdp, state)))
    drawn = _draw(luck, row.probability)
    next_state = row.next_state[drawn].astype(jnp.int32)
    done = row.done[drawn] | ends[next_state]
    reward = jnp.where(valid & mdp.valid, row.reward[drawn], jnp.nan)
    return Step(state, action, reward, next_state, done, ~mdp.terminal[state])


def _uniform(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Numbers from [0, 1). JAX cannot draw a float64 under a local `jax.enable_x64`.

    So two float32 draws, each a multiple of 2^-23, give the leading digits and the next ones.
    """
    high, low = jax.random.uniform(key, (2, *shape), jnp.float32).astype(dtype)
    return high if dtype == jnp.float32 else high + low * 2.0**-23


def _draw(luck: Array, chances: Array) -> Array:
    """The outcome on which a uniform number from [0, 1) falls. It never has a chance of 0."""
    totals = jnp.where(chances > 0, jnp.cumsum(lax.stop_gradient(chances)), 0)
    return lax.argmax(totals >= (1 - luck) * totals.max(), 0, jnp.int32)


def sample_trajectory(
    mdp: Models, policy: Input, key: Array, steps: int, *, start: Input = None
) -> Step:
    """Follow a policy for one episode, cut or padded to `steps`. `vmap` over keys for many.

    Args:
        mdp: the model, or a function of the period as in `backward_induction`.
        policy: in any form that `evaluate_policy` takes. One for each period, `[H, S]` or
            `[H, S, A]`, must cover the steps.
        key: a PRNG key.
        steps: the length of the result.
        start: a distribution `[S]` or one state; by default the model's.

    >>> grid = jaxdp.envs.gridworld(2, 2)
    >>> path = jaxdp.sample_trajectory(grid, [1, 1, 3, 0], jax.random.key(0), 3)
    >>> path.state.tolist(), path.reward.tolist()
    ([0, 2, 3], [-1.0, -1.0, 0.0])
    """
    checks, periods = Checks(), Periods.of(mdp, steps, "steps")
    steps, dtype = periods.horizon, periods.dtype
    periods = periods.following(checks, policy, may_be_longer=True)
    if start is not None:
        start = checks.start(start, periods.num_states, dtype)
    check_memory(f"a trajectory of {steps:,} steps", steps * (_STEP_BYTES + dtype.itemsize))
    path, valid = _trajectory(periods, key, start, checks.valid)
    periods.explain(mdp, valid)
    return path


@compiled
def _trajectory(
    periods: Periods, key: Array, start: Array | None, is_valid: Array
) -> tuple[Step, Array]:
    def advance(carry: tuple[Array, Array], period: tuple[Array, Array]) -> tuple[Any, Any]:
        (state, over), (t, (choose, move)) = carry, period
        mdp, policy, valid = periods.at(t)
        action = policy[state] if policy.ndim == 1 else _draw(choose, policy[:, state])
        # Whether the next state is terminal is for the next period's model to say.
        terminal = periods.model(jnp.minimum(t + 1, periods.horizon - 1)).terminal
        step = _step(mdp, state, action, move, is_valid & valid, terminal)
        padding = Step(state, action, jnp.zeros_like(step.reward), state, over, ~over)
        step = jax.tree.map(lambda a, b: jnp.where(over, a, b), padding, step)
        return (step.next_state, step.done), (step, valid)

    # One call draws all the numbers, which costs far less than a key for each step.
    luck = _uniform(key, (periods.horizon + 1, 2), periods.dtype)
    first = _draw(luck[0, 0], periods.model(0).start if start is None else start)
    return lax.scan(advance, (first, jnp.bool_(False)), (periods.times, luck[1:]))[1]
