"""The optimal discounted or total reward: `solve`, and the classic algorithms by name."""

from typing import Literal, NamedTuple, Unpack

from jaxdp.builders.arguments import check_model
from jaxdp.core.checks import Input
from jaxdp.core.discount import Discount
from jaxdp.core.solution import Solution
from jaxdp.fast import choice
from jaxdp.fast.in_place import GaussSeidel
from jaxdp.models import capabilities
from jaxdp.solvers import driver
from jaxdp.solvers.arguments import check_limit, check_policy, check_rule
from jaxdp.textbook.algorithms import ModifiedPolicyIteration, PolicyIteration, ValueIteration
from jaxdp.textbook.model import MDP

GREEDY_START = "the policy that takes each state's best immediate reward"
_UPDATES = {"jacobi": ValueIteration, "gauss_seidel": GaussSeidel}


def solve(mdp: MDP, gamma: Input, **options: Unpack[driver.Options]) -> Solution:
    """The optimal value and policy, by the method that suits the model. See `choose_method`.

    Args:
        mdp: the model.
        gamma: the discount, in [0, 1].
        **options: see `Options`. An iteration is one improvement of the policy.

    >>> solution = jaxdp.solve(jaxdp.envs.gridworld(4, 4, slip=0.1), 0.99)
    >>> round(float(solution.value[0]), 8), bool(solution.converged)
    (-6.42825187, True)
    """
    return driver.run(None, mdp, gamma, check_model(mdp), options)


class Choice(NamedTuple):
    """The method that `solve` uses on a model, and why."""

    method: str
    reason: str
    start: str
    """Where it begins below gamma 1, if no `init` is given."""


def choose_method(mdp: MDP, gamma: Input = 0.99, *, temperature: Input = None) -> Choice:
    """What one call of `solve` will do with this model, and why. Under `vmap` it may do otherwise.

    Args:
        mdp: the model.
        gamma: the discount. It matters only to large sparse models.
        temperature: as in `Options`.

    >>> jaxdp.choose_method(jaxdp.envs.gridworld(4, 4)).method
    'policy iteration'
    >>> jaxdp.choose_method(jaxdp.envs.gridworld(40, 40)).method
    'in-place value iteration'
    """
    checks = check_model(mdp)
    discount, rule = (
        Discount.of(checks, gamma, mdp.dtype),
        check_rule(checks, temperature, mdp.dtype),
    )
    method = choice.choose(choice.study(mdp, discount, rule)[0], rule)
    start = "a constant that is surely below V*" if capabilities.relaxes_in_place(mdp) else "V = 0"
    if isinstance(method.algorithm, PolicyIteration):
        start = GREEDY_START
    size = f"|S| = {mdp.num_states:,} and |A| = {mdp.num_actions:,}"
    return Choice(method.name, f"With {size}, {method.reason}", start)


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
    return driver.run(_UPDATES[update](), mdp, gamma, check_model(mdp), options)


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
    return driver.run(PolicyIteration(), mdp, gamma, checks, options, init_policy=init_policy)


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
    return driver.run(ModifiedPolicyIteration(count), mdp, gamma, checks, options)
