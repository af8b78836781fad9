"""A model from another, with new rewards."""

import numpy as np

from jaxdp.builders.arguments import by_row, check_model, check_rewards, choices
from jaxdp.core.checks import Input, as_array, namespace, on_device
from jaxdp.core.reductions import top
from jaxdp.models.barred import find_dead_ends
from jaxdp.models.capabilities import has_dead_ends
from jaxdp.models.rewarded import rewarded
from jaxdp.textbook.model import MDP
from jaxdp.unstable.fusion import once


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
    given = by_row(check_rewards(rewards, mdp.dtype, shape), shape)
    terminal, available = choices(mdp)
    xp = namespace(given, terminal, available)
    table = once(xp.where(available, xp.where(terminal[None], 0, given.T), -np.inf))

    def fault(s: int) -> str:
        if best[s] == -np.inf:
            return f"state {s} has no available action: rewards of -inf rule out all that it had"
        a = np.argmin(table[:, s] < np.inf)
        return f"rewards must be finite or -inf, found {table[a, s]} at state {s}, action {a}"

    best = table.max(0) if xp is np else top(xp.where(table < np.inf, table, np.inf))
    checks.require(abs(best) < np.inf, fault)
    if has_dead_ends(mdp):
        is_dead = as_array("available", find_dead_ends(mdp))
        table = namespace(table, is_dead).where(is_dead[None], -np.inf, table)
    return rewarded(mdp, on_device(table), on_device(np.zeros((), mdp.dtype)), checks.valid)
