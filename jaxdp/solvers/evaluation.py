"""Policy evaluation."""

import dataclasses
from typing import Literal, Unpack

import jax.numpy as jnp
from jax import Array

from jaxdp.builders.arguments import check_model
from jaxdp.core.checks import Input, on_device
from jaxdp.core.solution import Solution, unused
from jaxdp.fast.in_place import GaussSeidel
from jaxdp.models.rewarded import with_bonus
from jaxdp.solvers import backward_induction, driver
from jaxdp.solvers.arguments import check_policy, check_rule
from jaxdp.solvers.periods import Models
from jaxdp.textbook.algorithms import Algorithm, PolicyIteration, ValueIteration
from jaxdp.unstable.compiling import compiled

_METHODS: dict[str, type[Algorithm]] = {
    "linear": PolicyIteration,
    "jacobi": ValueIteration,
    "gauss_seidel": GaussSeidel,
}
_with_bonus = compiled(with_bonus)


def evaluate_policy(
    mdp: Models,
    policy: Input,
    gamma: Input,
    *,
    method: Literal["linear", "jacobi", "gauss_seidel"] | None = None,
    horizon: int | None = None,
    final_value: Input = None,
    all_periods: bool = True,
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
        horizon: the number of decisions, if it is finite. The policy may then be `[H, S]` or
            `[H, S, A]`, the model may be a function of the period, and `value` is `[H + 1, S]`,
            all as in `backward_induction`. Integers of shape `[H, S]` are always read as actions.
        final_value: with a horizon, as in `backward_induction`.
        all_periods: the same.
        **options: see `Options`. A `temperature` adds that times the policy's entropy to each
            reward. With a horizon it is the only option.

    >>> uniform = jnp.full((16, 4), 0.25)
    >>> round(float(jaxdp.evaluate_policy(jaxdp.envs.gridworld(4, 4), uniform, 0.9).value[0]), 4)
    -9.3609
    """
    temperature = options.pop("temperature", None)
    if horizon is not None:
        for name, given in {"method": method, **options}.items():
            if given is not None:
                raise ValueError(f"a finite horizon is evaluated exactly, and takes no {name}")
        if policy is None:
            raise ValueError("policy must be an array or a dict, found None")
        return backward_induction.run(
            mdp, horizon, gamma, final_value, temperature, all_periods, policy
        )
    if final_value is not None or not all_periods:
        raise ValueError(f"{'final_value' if all_periods else 'all_periods'} needs a horizon")
    if method is None:
        counts_sweeps = options.get("history") or options.get("max_iterations") is not None
        method = "jacobi" if counts_sweeps else "linear"
    if method not in _METHODS:
        known = ", ".join(map(repr, _METHODS))
        raise ValueError(f"method must be one of {known}, found {method!r}")
    checks = check_model(mdp)
    assert not callable(mdp)
    algorithm = _METHODS[method]()
    policy = check_policy(checks, "policy", policy, mdp)
    if temperature is not None:
        mdp.next_state_rule.require_mean("Evaluation with a temperature")
        mdp = _with_bonus(mdp, check_rule(checks, temperature, mdp.dtype), policy)
    solution = driver.run(algorithm, mdp, gamma, checks, options, policy=policy)
    return _with_policy(solution, on_device(policy.T))


def _with_policy(solution: Solution, policy: Array) -> Solution:
    """A chain's solution, with the evaluated policy in place of the chain's only action."""
    history = solution.history
    if history is not None:
        filled = ~jnp.isnan(history.residual).reshape((-1,) + (1,) * policy.ndim)
        rows = jnp.where(filled, policy[None], unused(policy)[None])
        history = dataclasses.replace(history, policy=rows)
    return dataclasses.replace(solution, policy=policy, history=history)
