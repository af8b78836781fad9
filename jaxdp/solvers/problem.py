"""What the steps of one discounted or episodic call hand to each other."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxdp.core.control import Packed, pack
from jaxdp.core.discount import Discount
from jaxdp.core.solution import Solution
from jaxdp.episodes.analysis import Episodes
from jaxdp.episodes.equation import EpisodicBellman
from jaxdp.fast.choice import Method
from jaxdp.fast.equation import FastBellman
from jaxdp.textbook.algorithms import Algorithm, Iterate
from jaxdp.textbook.bounds import Bounds
from jaxdp.textbook.chain import follow
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import ActionRule


class Problem(NamedTuple):
    """The checked arguments of a call."""

    mdp: MDP
    policy: Array | None
    """The policy to evaluate, or None to optimise."""
    discount: Discount
    rule: ActionRule
    algorithm: Algorithm | Method | None
    """The one that the caller named, if any."""
    start: Iterate
    tol: Array | None
    max_iterations: Array | None
    valid: Array
    near_one: Array | None
    """Whether gamma is near 1, or None if that is known while tracing or does not matter."""
    most_steps: Any
    """See `Bellman`."""
    episodes: Episodes | None = None
    """What is known of the episodes, once a gamma near 1 has called for it."""
    chain: MDP | None = None
    """The chain of the policy, if it has been made once for all steps."""

    @property
    def subject(self) -> MDP:
        """The model to solve. Evaluating a policy is solving a model with one action."""
        if self.chain is not None:
            return self.chain
        return self.mdp if self.policy is None else follow(self.mdp, self.policy)

    @property
    def is_valid(self) -> Array:
        """Whether the traced inputs passed their checks."""
        return self.valid & self.mdp.valid

    @property
    def is_near_one(self) -> Array:
        """Whether this lane is solved as episodes."""
        return self.is_valid & (
            self.episodes is not None if self.near_one is None else self.near_one
        )

    def bellman(self, active: Array | bool = True) -> FastBellman:
        """The equation to solve."""
        active = jnp.asarray(active) & self.is_valid
        if self.episodes is None:
            active &= ~self.is_near_one
            return FastBellman(self.subject, self.discount, self.rule, active, self.most_steps)
        active &= self.episodes.has_end | (self.discount.complement > 0)
        mdp = self.episodes.transform(self.subject, self.near_one)
        return EpisodicBellman(mdp, self.discount, self.rule, active)


class Needs(NamedTuple):
    """What an answer still lacks. Most runs end with none of these."""

    fallback: Any = False
    """The algorithm gave up, and policy iteration is to go on."""
    finer_bound: Any = False
    """The bound is above the target, perhaps only by its allowance for rounding."""
    exact_ties: Any = False
    """Two actions are closer than the bound."""
    quickest_policy: Any = False
    """Sweeps did not find which of the best policies ends soonest."""
    forecast: Any = False
    """The enclosure needs a linear solve for its first guess."""
    enclosure: Any = False
    """The horizon is too long for backups to bound each state."""
    own_bounds: Any = False
    """One bound for all states is too large for some of them."""
    more_iterations: Any = False
    """The limit on iterations ended the run. Nothing is done about that."""


class Progress(NamedTuple):
    """The answer so far, and what later steps need to improve on it."""

    solution: Solution
    iterate: Array
    """The last value, before any extrapolation. Later, the value that ties are judged by."""
    bounds: Bounds
    horizon: Array
    pending: Packed[Needs]

    @property
    def needs(self) -> Needs:
        """What the answer still lacks."""
        return self.pending.unpack()

    def needing(self, **flags: Array) -> "Progress":
        """The same, with these needs set."""
        return self._replace(pending=pack(self.needs._replace(**flags)))

    def with_policy(self, policy: Array) -> "Progress":
        """The same, with another policy in the solution."""
        return self._replace(solution=dataclasses.replace(self.solution, policy=policy))
