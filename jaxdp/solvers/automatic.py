"""`solve`, and its choice of algorithm."""

import dataclasses
from typing import NamedTuple, Unpack

import numpy as np

from jaxdp.algorithms.adaptive import Adaptive
from jaxdp.algorithms.base import Algorithm, Machine
from jaxdp.algorithms.in_order import InOrder
from jaxdp.algorithms.in_place import InPlace
from jaxdp.algorithms.policy_iteration import PolicyIteration
from jaxdp.bellman.equation import Bellman
from jaxdp.certificate.statewise import SHORT_HORIZON
from jaxdp.core.checks import Checks, Input, is_traced
from jaxdp.core.discount import Discount
from jaxdp.core.solution import Solution
from jaxdp.core.sweeping import FIXED_SWEEPS
from jaxdp.episodes.analysis import is_near_one
from jaxdp.models.base import MDP, model
from jaxdp.models.episode_length import Finite, as_finite
from jaxdp.models.ordered import Ordered, with_order
from jaxdp.solvers import driver
from jaxdp.solvers.arguments import check_model
from jaxdp.solvers.undiscounted import MOST_RACED

SMALL_STATES = 64
"""Up to this many states, a direct solve costs no more than a few dozen sweeps."""
_FEWEST_ORDERED_STATES, _FEWEST_DISCOUNTED_STATES = 2**10, 2**12
"""Smaller models are swept in less time than it takes to load the library that orders them."""
_MOST_ORDERED_WORK = 2**21
"""Ordering costs about as much as thirty sweeps. Beyond this, only a long horizon is worth it."""
GREEDY_START = "the policy that takes each state's best immediate reward"


@model
class _ExactIfAlone(PolicyIteration):
    """Alone, a small model's solve is all overhead. Many at once meet a `tol` sooner by sweeps."""

    def suited(self, bellman: Bellman, machine: Machine) -> Algorithm:
        if machine.lanes is None:
            return self
        return InPlace(None if machine.is_cpu else FIXED_SWEEPS)


class Choice(NamedTuple):
    """The method that `solve` uses on a model, and why."""

    method: str
    reason: str
    start: str
    """Where it begins below gamma 1, if no `init` is given."""


def choose_method(mdp: MDP) -> Choice:
    """What `solve` will do with this model. It depends on sizes only, since gamma may be traced.

    >>> jaxdp.choose_method(jaxdp.envs.gridworld(4, 4)).method
    'policy iteration'
    """
    check_model(mdp)
    size = f"|S| = {mdp.num_states:,} and |A| = {mdp.num_actions:,}"
    if mdp.num_states <= SMALL_STATES:
        return Choice(
            "policy iteration",
            f"With {size}, solving for a policy's value directly is cheap, and the number of "
            "improvements hardly grows with gamma.",
            GREEDY_START,
        )
    return Choice(
        "adaptive policy iteration",
        f"With {size}, an exact evaluation of every policy would cost too much. Each gets only "
        "as many sweeps as pay, and a linear solve takes over if gamma makes them slow. A large "
        "model that is mostly acyclic is first solved component by component.",
        "a constant that is surely below V*" if mdp.relaxes_in_place else "V = 0",
    )


def _ordered(mdp: MDP, discount: Discount) -> Ordered | None:
    """The model with its order, unless finding that could cost more than it saves."""
    if mdp.num_states < _FEWEST_ORDERED_STATES:
        return None
    is_long = not is_traced(discount) and discount.complement * SHORT_HORIZON < 1
    is_cheap = mdp.num_states >= _FEWEST_DISCOUNTED_STATES and mdp.work <= _MOST_ORDERED_WORK
    return with_order(mdp) if is_long or is_cheap else None


def _finite(mdp: MDP, discount: Discount) -> Finite | None:
    """A large model whose episodes are so short that it needs no analysis near gamma 1.

    A smaller one needs that anyway, to choose the quickest of its tied policies.
    """
    if mdp.num_states <= MOST_RACED or is_traced(discount) or not is_near_one(discount):
        return None
    if (finite := as_finite(mdp)) is None:
        return None
    return None if is_near_one(discount._replace(complement=1 / finite.most_steps)) else finite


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
    checks = check_model(mdp)
    if mdp.num_states <= SMALL_STATES:
        exact = PolicyIteration() if options.get("tol") is None else _ExactIfAlone()
        return driver.run(exact, mdp, gamma, checks, **options)
    discount, most_steps = Discount.of(Checks(), gamma, mdp.dtype), None
    ordered = _ordered(mdp, discount)
    if options.get("temperature") is None and (finite := _finite(mdp, discount)) is not None:
        mdp, most_steps = finite.mdp, np.asarray(finite.most_steps, mdp.dtype)
        ordered = ordered and dataclasses.replace(ordered, mdp=finite.mdp.for_solvers())
    algorithm = Adaptive() if ordered is None else InOrder()
    return driver.run(algorithm, ordered or mdp, gamma, checks, most_steps=most_steps, **options)
