"""Choosing how to solve a model, from its sizes, gamma, the lanes of a `vmap` and the device.

Every threshold of that choice is here. They were measured on two CPU cores and an H100, and they
affect only the time: each method is held to the same bound.
"""

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxdp.core.checks import is_traced
from jaxdp.core.device import is_cpu
from jaxdp.core.discount import Discount
from jaxdp.core.pytrees import STATIC, model
from jaxdp.fast.adaptive import Adaptive, LookAhead
from jaxdp.fast.extrapolation import Extrapolation
from jaxdp.fast.in_place import ByComponents, Relaxation
from jaxdp.linear import elimination
from jaxdp.linear.iterative import solve_by_rounds
from jaxdp.linear.system import LinearSolver
from jaxdp.models import capabilities
from jaxdp.models.episode_length import as_finite
from jaxdp.models.ordered import Ordered, with_order
from jaxdp.textbook.algorithms import Algorithm, PolicyIteration
from jaxdp.textbook.chain import System
from jaxdp.textbook.loop import Schedule
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import ActionRule, Maximum

SMALL_STATES = 64
"""Up to this many states, a direct solve costs no more than a few dozen sweeps."""
DIRECT_STATES = 128
"""Up to this many, inverting a chain's matrix costs no more than iterating would."""
RESCUE_STATES = 1024
"""Up to this many, inverting it takes about a second, which is better than failing."""
LARGE_STATES = 2**12
"""Beyond this many, a solve takes long enough to repay a search of the graph on the host, or more
code to compile."""
SHORT_HORIZON = 1000
"""Up to this horizon, some ten thousand backups bring any error down to rounding."""
BRIEF_HORIZON = 256
"""Up to this one, a few thousand do, which is about what giving up and solving would cost. And
LAPACK's LU is then accurate enough even in float32."""
FACTORED_STATES = 256
"""Up to this many states, that LU costs no more than iterating would."""
ACCELERATOR_SWEEPS = 32
"""Between two tests on an accelerator. A test waits for the host as long as ten small sweeps."""
_LAUNCH_WORK = 2**21
"""An accelerator backs up this many entries in the time that it takes to launch any sweep."""
_MOST_ORDERED_WORK = 2**21
"""Ordering costs about as much as thirty sweeps. Beyond this, only a long horizon is worth it."""
_FEW_ACTIONS = 4
"""With so few actions and no chance, a backup is as quick as picking and sweeping a policy.
Backups then finish within a brief horizon, or in S steps if episodes end. Otherwise the policy's
sweeps are better, as they soon tell when to give up."""
_LONG_ROWS = 16
"""With this many successors a model mixes in a few sweeps, and a test costs little beside them."""


class Brief(Discount):
    """A discount whose horizon is known, while compiling, to be at most `BRIEF_HORIZON`."""


def has_brief_horizon(discount: Discount) -> bool:
    """Whether this discount may be taken as `Brief`."""
    return not is_traced(discount) and bool(discount.complement * BRIEF_HORIZON >= 1)


@model
class Method:
    """How one call is solved."""

    algorithm: Algorithm
    schedule: Schedule = dataclasses.field(metadata=STATIC)
    fallback: PolicyIteration | None = None
    """What takes over if the algorithm gives up."""
    name: str = dataclasses.field(default="", metadata=STATIC)
    reason: str = dataclasses.field(default="", metadata=STATIC)


def choose(
    mdp: MDP,
    rule: ActionRule,
    asked: Algorithm | Method | None = None,
    *,
    is_brief: bool = False,
    is_episodic: bool = False,
    has_tol: bool = False,
    lanes: Any = None,
) -> Method:
    """The method for a model that has been through `study`. It reads nothing but shapes.

    Args:
        mdp: the model.
        rule: the rule over actions.
        asked: the algorithm, or the whole method, if the caller has named one.
        is_brief: whether the discount is `Brief`, so that nothing need take over from sweeps.
        is_episodic: whether gamma is known to be at or near 1.
        has_tol: whether the caller has given a `tol`.
        lanes: under `vmap`, the model with True for each array that the lanes do not share.
    """
    if isinstance(asked, Method):
        return asked
    states, work, is_hard = mdp.num_states, capabilities.work(mdp), isinstance(rule, Maximum)
    fixed = None if is_cpu() else Schedule(*[ACCELERATOR_SWEEPS] * 3)
    if asked is not None:
        # Values cross a small model in a few dozen sweeps, so there the first tests come sooner.
        fewest = 8 if states <= 256 else 16
        is_heavy = work > 2 * _LONG_ROWS * states
        return Method(
            asked, fixed or (Schedule(1, 1, 32) if is_heavy else Schedule(fewest, fewest, 64))
        )

    # Alone, a small model's solve is all overhead. Many at once meet a `tol` sooner by sweeps.
    if states <= SMALL_STATES and not (has_tol and lanes is not None):
        reason = (
            "solving for a policy's value directly is cheap, and the number of improvements hardly "
            "grows with gamma."
        )
        return Method(PolicyIteration(), Schedule(), None, "policy iteration", reason)

    # Sixty-four backups cost about as much as one sparse elimination.
    fallback: Any = LookAhead(backups=64 if is_hard and states >= LARGE_STATES else 0)
    if isinstance(mdp, Ordered):
        reason = (
            "most states lie on no cycle, so one pass over the strongly connected components, from "
            "the last to the first, finishes them. Policy iteration takes over slow cycles."
        )
        name = "value iteration by components"
        return Method(ByComponents(patience=256), Schedule(), fallback, name, reason)

    side = math.isqrt(states)  # Values take this many sweeps to cross a grid.
    patience, fallback = (None, None) if is_brief else (sweeps_worth_a_solve(mdp), fallback)
    is_soon_done = is_brief or (is_episodic and states <= LARGE_STATES)
    is_lean = mdp.num_actions <= (_FEW_ACTIONS if is_soon_done and mdp.row_length == 1 else 1)
    skips_work = is_hard and not is_lean and capabilities.stores_policies(mdp)
    shares_work = lanes is not None and capabilities.backs_up_in_lanes(mdp, lanes)
    if (
        states > SMALL_STATES
        and skips_work
        and not shares_work
        and (is_cpu() or work > _LAUNCH_WORK)
    ):
        reason = (
            "an exact evaluation of every policy would cost too much. Each gets only as many "
            "sweeps as pay, and a linear solve takes over if gamma makes them slow."
        )
        # A model that mixes well is done in four turns of four sweeps. On an accelerator a test
        # waits for the host, so the turns are longer, unless long rows make that a waste.
        turn = 8 if mdp.row_length >= _LONG_ROWS else 12
        schedule = Schedule(4, 4, 20) if is_cpu() else Schedule(turn, turn, turn)
        return Method(Adaptive(patience), schedule, fallback, "adaptive policy iteration", reason)

    reason = (
        "a sweep under one policy would be no faster than a backup of all actions. Policy "
        "iteration takes over if gamma makes the backups slow."
    )
    if mdp.row_length >= _LONG_ROWS and not skips_work:
        # The first turn lets the quick parts of the error fade, and a jump needs two changes.
        schedule, name = Schedule(4, 3, 256), "extrapolated value iteration"
        return Method(Extrapolation(patience), fixed or schedule, fallback, name, reason)
    first = min(max(side, 16), 64)
    schedule = Schedule(5, 5, 256) if mdp.row_length >= _LONG_ROWS else Schedule(first, 16, 256)
    name = (
        "in-place value iteration"
        if is_hard and capabilities.relaxes_in_place(mdp)
        else "value iteration"
    )
    return Method(Relaxation(patience), fixed or schedule, fallback, name, reason)


def choose_linear_solver(system: System) -> LinearSolver:
    """Elimination for a small chain. A large one is iterated, and eliminated if that is slow."""
    chain, is_brief = system.chain, isinstance(system.discount, Brief)
    if is_brief and chain.num_states <= FACTORED_STATES:
        return elimination.factorise
    if chain.num_states <= DIRECT_STATES:
        return elimination.invert_small
    rescue: Any = elimination.invert_if_worth_it if chain.num_states <= RESCUE_STATES else None
    if capabilities.has_entries(chain):
        otherwise = rescue or elimination.decline
        rescue = functools.partial(elimination.factorise_on_host, otherwise=otherwise)
    return functools.partial(solve_by_rounds, eliminate=rescue)


def sweeps_worth_a_solve(mdp: MDP) -> int:
    """Sweeps that cost about as much as policy iteration would: several crossings of a grid."""
    return 1024 + 16 * math.isqrt(mdp.num_states)


def sweeps_worth_a_search(found: Array) -> Array:
    """The sweeps that a search of a large graph may take, once it has found these states.

    A search on the host costs a few hundred sweeps. One that spreads over a plane finds n^2 / 2
    states in n sweeps, and is left to finish. One that creeps along a chain is not.
    """
    return 256 + 4 * jnp.sqrt(found.sum(dtype=jnp.float32))


def study(mdp: MDP, discount: Discount, rule: ActionRule) -> tuple[MDP, float | None]:
    """What the host can learn of a concrete model's graph, where that is likely to pay.

    Gives the model with the order of its components, and a bound on the length of an episode if
    that makes gamma 1 no harder than a discount.
    """
    states, is_known, most_steps = mdp.num_states, not is_traced(discount), None
    is_long = is_known and discount.complement * SHORT_HORIZON < 1
    is_cheap = states >= LARGE_STATES and capabilities.work(mdp) <= _MOST_ORDERED_WORK
    # An accelerator would wait for the host after each block of the order, for as long as it takes
    # to sweep the whole model several times.
    orders = is_cpu() and (is_cheap or (is_long and states >= LARGE_STATES // 4))
    ordered = with_order(mdp) if orders else None
    # A smaller model has its episodes analysed anyway, to choose the quickest of its tied policies.
    if states > LARGE_STATES and is_known and discount.is_near_one and isinstance(rule, Maximum):
        finite = as_finite(mdp)
        if finite and not discount._replace(complement=1 / finite.most_steps).is_near_one:
            mdp, most_steps = finite
    if ordered is None:
        return mdp, most_steps
    return dataclasses.replace(ordered, mdp=capabilities.for_solvers(mdp)), most_steps
