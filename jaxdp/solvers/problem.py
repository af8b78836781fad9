"""What the stages of one solver call hand to each other."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.bellman.equation import Bellman
from jaxdp.bellman.rules import Rule
from jaxdp.certificate.bounds import Bounds
from jaxdp.core.checks import is_traced
from jaxdp.core.discount import Discount
from jaxdp.core.solution import Solution
from jaxdp.episodes.analysis import Episodes
from jaxdp.episodes.equation import EpisodicBellman
from jaxdp.models.base import MDP
from jaxdp.models.chain import follow


class Problem(NamedTuple):
    """The arguments of a call."""

    mdp: MDP
    policy: Array | None
    """The policy to evaluate, or None to optimise."""
    discount: Discount
    rule: Rule
    tol: Array | None
    max_iterations: Array | None
    valid: Array
    near_one: Array | None
    """Whether gamma is near 1, or None if that is known while tracing or does not matter."""
    most_steps: Array | None
    """See `Bellman`."""
    episodes: Episodes | None = None
    """What is known of the episodes, once a gamma near 1 has called for it."""

    @property
    def subject(self) -> MDP:
        """The model to solve. Evaluating a policy is solving a model with one action."""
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

    def bellman(self, active: Array | bool = True) -> Bellman:
        """The equation to solve."""
        active = jnp.asarray(active) & self.is_valid
        if self.episodes is None:
            active &= ~self.is_near_one
            return Bellman(self.subject, self.discount, self.rule, active, self.most_steps)
        active &= self.episodes.has_end | (self.discount.complement > 0)
        mdp = self.episodes.transform(self.subject, self.near_one)
        return EpisodicBellman(mdp, self.discount, self.rule, active)


SUCCEED, SHARPEN, SETTLE, RACE, FORECAST, ENCLOSE, TIGHTEN = (1 << bit for bit in range(7))
"""The rare stages, in their order. See `driver.Plan`."""
CUT_SHORT = 1 << 7
"""No stage: the run ended before rounding made it."""


def flags(bits: dict[int, Array | bool]) -> Array:
    """The set of the stages whose conditions hold."""
    chosen = (jnp.where(flag, np.int32(bit), np.int32(0)) for bit, flag in bits.items())
    return functools.reduce(jnp.bitwise_or, chosen)


class Progress(NamedTuple):
    """The answer so far, and what later stages need to improve on it."""

    solution: Solution
    iterate: Array
    """The last value, before any extrapolation. Later, the value that ties are judged by."""
    bounds: Bounds
    horizon: Array
    pending: Array
    """The stages that the answer needs. One number is one kernel, and one wait for the device."""

    def needs(self, stage: int) -> Any:
        """Whether any of these stages is pending."""
        return (self.pending if is_traced(self.pending) else int(self.pending)) & stage != 0
