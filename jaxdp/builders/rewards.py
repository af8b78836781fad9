"""A model from another, with new rewards."""

import numpy as np

from jaxdp.builders.arguments import by_row, check_model, check_rewards, choices
from jaxdp.core.checks import Input, as_array, namespace, on_device
from jaxdp.models.barred import find_dead_ends
from jaxdp.models.capabilities import has_dead_ends
from jaxdp.models.rewarded import rewarded
from jaxdp.textbook.model import MDP


def with_rewards(mdp: MDP, rewards: Input) -> MDP:
    """The same transitions, which are not copied, with other rewards.

    Args:
        mdp: the model. Its unavailable actions stay so, and its terminal states stay worth 0,
            whatever `rewards` holds for them.
        rewards: `[S]` (paid in the state left) or `[S, A]`. `-inf` rules out one more action.

    >>> grid = jaxdp.with_rewards(jaxdp.envs.gridworld(2, 2), [-1.0, -5.0, -2.0, 9.0])
    >>> jaxdp.solve(grid, 1.0).value.tolist()
    [-3.0, -5.0, -2.0, 0.0]
    """
    checks, shape = check_model(mdp), (mdp.num_states, mdp.num_actions)
    mdp.next_state_rule.require_mean("with_rewards")
    rewards = by_row(check_rewards(rewards, mdp.dtype, shape), shape)
    terminal, available = choices(mdp)
    xp = namespace(rewards, terminal, available)
    rewards = xp.where(available.T, xp.where(terminal[:, None], 0, rewards), -np.inf)
    checks.require(
        rewards < np.inf,
        lambda s, a: (
            f"rewards must be finite or -inf, found {rewards[s, a]} at state {s}, action {a}"
        ),
    )
    checks.require(
        (rewards != -np.inf).any(1),
        lambda s: f"state {s} has no available action: rewards of -inf rule out all that it had",
    )
    if has_dead_ends(mdp):
        is_dead = as_array("available", find_dead_ends(mdp))
        rewards = namespace(rewards, is_dead).where(is_dead[:, None], -np.inf, rewards)
    return rewarded(mdp, on_device(rewards.T), on_device(np.zeros((), mdp.dtype)), checks.valid)
