"""Policy evaluation."""

from typing import Literal, Unpack

from jaxdp.algorithms.base import Algorithm
from jaxdp.algorithms.policy_iteration import PolicyIteration
from jaxdp.algorithms.value_iteration import GaussSeidel, Jacobi
from jaxdp.core.checks import Input
from jaxdp.core.solution import Solution
from jaxdp.models.base import MDP
from jaxdp.solvers import driver
from jaxdp.solvers.arguments import check_model, check_policy

_METHODS: dict[str, type[Algorithm]] = {
    "linear": PolicyIteration,
    "jacobi": Jacobi,
    "gauss_seidel": GaussSeidel,
}


def evaluate_policy(
    mdp: MDP,
    policy: Input,
    gamma: Input,
    *,
    method: Literal["linear", "jacobi", "gauss_seidel"] | None = None,
    **options: Unpack[driver.Options],
) -> Solution:
    """The value of a policy: the solution of `V = r + gamma P V`.

    The error bound is on the distance from that value. `Solution.policy` is the policy given, as
    actions `[S]` or probabilities `[S, A]`.

    Args:
        mdp: the model.
        policy: actions `[S]`, probabilities `[S, A]`, or a dict from state to an action or to
            `{action: probability}`. Terminal states need no entry.
        gamma: the discount, in [0, 1].
        method: "linear" solves the equation, with no S x S matrix unless S is small. "jacobi" and
            "gauss_seidel" sweep. The default is "linear", or "jacobi" if `history` or
            `max_iterations` is given, since those count sweeps.
        **options: see `Options`; all but `temperature`.

    >>> uniform = jnp.full((16, 4), 0.25)
    >>> round(float(jaxdp.evaluate_policy(jaxdp.envs.gridworld(4, 4), uniform, 0.9).value[0]), 4)
    -9.3609
    """
    if options.get("temperature") is not None:
        raise ValueError("evaluate_policy takes no temperature: the policy is given")
    if method is None:
        counts_sweeps = options.get("history") or options.get("max_iterations") is not None
        method = "jacobi" if counts_sweeps else "linear"
    if method not in _METHODS:
        known = ", ".join(map(repr, _METHODS))
        raise ValueError(f"method must be one of {known}, found {method!r}")
    checks = check_model(mdp)
    policy = check_policy(checks, "policy", policy, mdp)
    return driver.run(_METHODS[method](), mdp, gamma, checks, policy=policy, **options)
