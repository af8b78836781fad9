"""Problems whose states lie on a line: a walk, a river, a forest's age and a gambler's capital."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.builders.function import function_mdp
from jaxdp.builders.sparse import check_lists_size, sparse_mdp
from jaxdp.core.checks import Input, as_array, check_count, check_size, namespace, precision
from jaxdp.envs._parameters import check_finite, check_fractions, concrete
from jaxdp.textbook.model import MDP


def slippery_walk(length: int = 7, *, stay: Input = 1 / 3, backwards: Input = 1 / 6) -> MDP:
    """A corridor with two terminal ends, of which the right one pays 1. Actions: 0 left, 1 right.

    Args:
        length: the number of states, both ends included. The walk starts in the middle.
        stay: the chance that a move goes nowhere.
        backwards: the chance that it goes the other way.
    """
    check_size(length := check_count("length", length, least=3))
    dtype = precision(stay, backwards)
    check_lists_size((length, 2, 3), dtype)
    stay, backwards = concrete(stay, backwards)
    check_fractions(stay=stay, backwards=backwards, **{"stay + backwards": stay + backwards})
    state = np.arange(length)
    steps = np.array([[-1, 0, 1], [1, 0, -1]])
    next_states = np.clip(state[:, None, None] + steps, 0, length - 1)
    chances = as_array("stay", [1 - (stay + backwards), stay, backwards], dtype)
    return sparse_mdp(
        next_states,
        namespace(chances).broadcast_to(chances, next_states.shape),
        next_states == length - 1,
        terminal=(state == 0) | (state == length - 1),
        start=length // 2,
    )


def river_swim(
    length: int = 6,
    *,
    forward: Input = 0.3,
    back: Input = 0.1,
    bank_reward: Input = 5.0,
    source_reward: Input = 10000.0,
) -> MDP:
    """Drift down a river (action 0) or swim up it (action 1): a test of exploration.

    Drifting always works, and pays `bank_reward` in state 0. Swimming goes up with chance
    `forward`, down with chance `back`, and otherwise nowhere. In the last state a stroke forward
    stays and pays `source_reward`, and any other is swept down. After Strehl and Littman (2008).
    """
    length = check_count("length", length, least=2)
    forward, back = concrete(forward, back)
    check_fractions(forward=forward, back=back, **{"forward + back": forward + back})
    check_finite(bank_reward=bank_reward, source_reward=source_reward)
    params = length - 1, forward, back, bank_reward, source_reward
    return function_mdp(_river_step, params, states=length, num_actions=2, num_events=3)


def _river_step(
    params: Input, state: Array, swims: Array, event: Array
) -> tuple[Array, Array, Array]:
    last, forward, back, bank_reward, source_reward = params
    chance = jnp.array([back, 1 - (forward + back), forward])[event]
    move = jnp.where((swims == 0) | ((state == last) & (event < 2)), -1, event - 1)
    reward = bank_reward * ((state == 0) & (swims == 0)) + source_reward * (state + move > last)
    return chance, jnp.clip(state + move, 0, last), reward


def forest(
    ages: int = 3, *, fire: Input = 0.1, wait_reward: Input = 4.0, cut_reward: Input = 2.0
) -> MDP:
    """Let a forest age (action 0) or cut it (action 1): the example of the MDP toolboxes.

    A cut or a fire sets the age back to 0. The oldest forest pays `wait_reward` or `cut_reward`.
    Cutting a younger one pays 1, or nothing at age 0.
    """
    ages = check_count("ages", ages, least=2)
    check_fractions(fire=fire)
    check_finite(wait_reward=wait_reward, cut_reward=cut_reward)
    params = ages - 1, fire, wait_reward, cut_reward
    return function_mdp(_forest_step, params, states=ages, num_actions=2, num_events=2)


def _forest_step(
    params: Input, age: Array, cuts: Array, burns: Array
) -> tuple[Array, Array, Array]:
    oldest, fire, wait_reward, cut_reward = params
    when_oldest = jnp.where(cuts, cut_reward, wait_reward)
    reward = jnp.where(age == oldest, when_oldest, jnp.where((cuts == 1) & (age > 0), 1.0, 0.0))
    next_age = jnp.where(cuts | burns, 0, jnp.minimum(age + 1, oldest))
    return jnp.where(burns, fire, 1 - fire), next_age, reward


def gambler(goal: int = 100, *, heads: Input = 0.4) -> MDP:
    """Bet on a coin until ruin or the goal, which pays 1 (Sutton and Barto, example 4.3).

    The state is the capital, starting at half the goal. The action is the stake, from 0 up to what
    the gambler has or still needs. At gamma 1 the value is the chance of winning.
    """
    goal = check_count("goal", goal, least=2)
    check_fractions(heads=heads)
    return function_mdp(
        _gambler_step,
        (heads, goal),
        states=goal + 1,
        num_actions=goal // 2 + 1,
        num_events=2,
        feasible=_can_stake,
        terminal=_is_over,
        start=goal // 2,
    )


def _gambler_step(
    params: Input, capital: Array, stake: Array, wins: Array
) -> tuple[Array, Array, Array]:
    heads, goal = params
    capital += jnp.where(wins, stake, -stake)
    return jnp.where(wins, heads, 1 - heads), capital, capital == goal


def _can_stake(params: Input, capital: Array, stake: Array) -> Array:
    return stake <= jnp.minimum(capital, params[1] - capital)


def _is_over(params: Input, capital: Array) -> Array:
    return (capital == 0) | (capital == params[1])
