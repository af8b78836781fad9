"""How the answer moves with the model, without differentiating the iterations that found it.

The optimal value is the value of the optimal policy, so it solves `v = r + gamma P v`. A small
change in the model leaves that policy optimal, unless two actions tie. Differentiating both sides,

    dv = (I - gamma P)^-1 d(r + gamma P v),

where the derivative on the right holds v fixed. That is one more linear solve, however many
iterations found v. `solvers.harness` gives JAX this rule. The v in it is the solver's own result,
which has this same rule, so differentiating again gives the right higher derivatives.

A soft policy does change with the model. But it is a maximum, and at a maximum a small change in
the policy has no first-order effect on the value, so the same formula holds.
"""

from collections.abc import Callable
from typing import TypeVar

import chex
import jax
from jax import Array

from jaxdp.textbook.bellman import Bellman
from jaxdp.textbook.chain import System

Inputs = TypeVar("Inputs")


def differentiate_value(
    equation: Callable[[Inputs], Bellman],
    inputs: Inputs,
    direction: Inputs,
    value: Array,
    policy: Array,
    solve: Callable[[System], Array],
) -> Array:
    """How fast the optimal value changes as the inputs move in this direction, `[S]`.

    Args:
        equation: builds the Bellman equation from inputs, such as rewards, probabilities and gamma.
        inputs: those for which the equation was solved.
        direction: how fast each of them moves.
        value: the answer, `[S]`.
        policy: the policy that earns it.
        solve: solves a linear system, in a way that JAX can differentiate and transpose.
    """
    chex.assert_shape(value, policy.shape[-1:])

    def system_at(inputs: Inputs) -> System:
        return equation(inputs).linearise(value).system(policy)

    # The residual is `r + gamma P v - v`. With v fixed, its derivative is the right side above.
    _, push = jax.jvp(lambda inputs: system_at(inputs).residual(value), (inputs,), (direction,))
    return solve(system_at(inputs)._replace(rewards=push))
