"""The classic solvers for the discounted and the total reward. Each is in `algorithms`."""

from typing import Literal, Unpack

from jaxdp.algorithms.modified_policy_iteration import ModifiedPolicyIteration
from jaxdp.algorithms.policy_iteration import PolicyIteration
from jaxdp.algorithms.value_iteration import GaussSeidel, Jacobi
from jaxdp.core.checks import Input
from jaxdp.core.solution import Solution
from jaxdp.models.base import MDP
from jaxdp.solvers import driver
from jaxdp.solvers.arguments import check_limit, check_model, check_policy

_UPDATES = {"jacobi": Jacobi, "gauss_seidel": GaussSeidel}


def value_iteration(
    mdp: MDP,
    gamma: Input,
    *,
    update: Literal["jacobi", "gauss_seidel"] = "jacobi",
    **options: Unpack[driver.Options],
) -> Solution:
    """Repeat the backup `V(s) <- max_a r(s, a) + gamma E[V(s')]` (Bellman, 1957).

    Each sweep shrinks the error by at least the factor gamma. The run starts from zero, and stops
    when its bound on `max|value - V*|` meets the tolerance.

    Args:
        mdp: the model.
        gamma: the discount, in [0, 1].
        update: "jacobi" backs up all states at once. "gauss_seidel" backs them up in order and in
            place, which takes fewer sweeps but cannot be vectorised.
        **options: see `Options`. An iteration is one sweep.

    >>> grid = jaxdp.envs.gridworld(4, 4, slip=0.1)
    >>> round(float(jaxdp.value_iteration(grid, 0.99).value[0]), 5)
    -6.42825
    """
    if update not in _UPDATES:
        raise ValueError(f"update must be 'jacobi' or 'gauss_seidel', found {update!r}")
    return driver.run(_UPDATES[update](), mdp, gamma, check_model(mdp), **options)


def policy_iteration(
    mdp: MDP, gamma: Input, *, init_policy: Input = None, **options: Unpack[driver.Options]
) -> Solution:
    """Solve `V = r + gamma P V` for a policy, make the policy greedy, and repeat (Howard, 1960).

    No state's value ever falls, and the number of steps hardly grows with gamma. With a temperature
    this is Newton's method on the soft Bellman equation.

    Args:
        mdp: the model.
        gamma: the discount, in [0, 1].
        init_policy: the first policy, in any form that `evaluate_policy` takes. By default it is
            greedy for `init`. At gamma 1 it is changed wherever it would never end.
        **options: see `Options`. Row i of the history holds the value of policy i, counting from 0,
            and the policy that is greedy for it.

    >>> grid = jaxdp.envs.gridworld(4, 4, slip=0.1)
    >>> round(float(jaxdp.policy_iteration(grid, 1.0).value[0]), 8)
    -6.61699933
    """
    checks = check_model(mdp)
    if init_policy is not None:
        init_policy = check_policy(checks, "init_policy", init_policy, mdp)
    return driver.run(PolicyIteration(), mdp, gamma, checks, init_policy=init_policy, **options)


def modified_policy_iteration(
    mdp: MDP, gamma: Input, *, evaluation_sweeps: Input = 20, **options: Unpack[driver.Options]
) -> Solution:
    """Make the policy greedy, evaluate it by k sweeps, and repeat (Puterman and Shin, 1978).

    One sweep is value iteration, and very many are policy iteration. A sweep under a fixed policy
    looks at one action in place of A.

    Args:
        mdp: the model.
        gamma: the discount, in [0, 1].
        evaluation_sweeps: k, the sweeps from one improvement to the next.
        **options: see `Options`.

    >>> grid = jaxdp.envs.gridworld(4, 4, slip=0.1)
    >>> round(float(jaxdp.modified_policy_iteration(grid, 0.9, evaluation_sweeps=5).value[0]), 5)
    -4.98878
    """
    checks = check_model(mdp)
    count = check_limit(checks, "evaluation_sweeps", evaluation_sweeps, least=1)
    return driver.run(ModifiedPolicyIteration(count), mdp, gamma, checks, **options)
