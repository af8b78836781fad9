"""Checking the arguments that solvers share, and reporting the outcome of a concrete call."""

from collections.abc import Mapping
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdp.builders.arguments import check_model, choices  # noqa: F401, solvers import it from here
from jaxdp.core.checks import (
    Checks,
    Input,
    as_array,
    check_count,
    check_shape,
    is_traced,
    keep_possible,
    namespace,
    sum_tolerance,
)
from jaxdp.core.reductions import first, pick, top, total
from jaxdp.core.solution import Solution
from jaxdp.textbook.algorithms import MOST_ITERATIONS
from jaxdp.textbook.model import MDP
from jaxdp.textbook.rules import ActionRule, LogSumExp, Maximum, Mean, NextStateRule
from jaxdp.unstable.fusion import once


class Sized(Protocol):
    """A model, or the models of several periods."""

    @property
    def num_states(self) -> int: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def next_state_rule(self) -> NextStateRule: ...


def check_values(
    checks: Checks, name: str, values: Input, mdp: Sized, *, may_be_plan: bool = False
) -> Input:
    """A value for each state, `[S]`, or a plan's for each period too. It may be `-inf`."""
    values, shapes = as_array(name, values, mdp.dtype), {"[S]": (mdp.num_states,)}
    plans: Any = {"[H + 1, S]": (None, mdp.num_states)} if may_be_plan else {}
    check_shape(name, values, shapes | plans)
    checks.require(
        values < np.inf, lambda *at: f"{name} must be finite, found {values[at]} at state {at[-1]}"
    )
    if not isinstance(mdp.next_state_rule, Mean):  # Whether a state can be avoided is not fixed.
        checks.require(
            values != -np.inf,
            lambda *at: (
                f"risk-sensitive, robust and interval models take no -inf, but {name} holds it at "
                f"state {at[-1]}"
            ),
        )
    return values


def check_init(checks: Checks, init: Input | Solution, mdp: MDP) -> Input:
    """A finite first guess. An earlier solution that failed gives a cold start."""
    if isinstance(init, Solution):
        check_shape("init.value", init.value, {"[S]": (mdp.num_states,)})
        return init.value
    return None if init is None else check_values(checks, "init", init, mdp)


def check_start(checks: Checks, start: Input, mdp: MDP) -> Input:
    """The distribution of the first state, `[S]`: the caller's, or else the model's."""
    return mdp.start if start is None else checks.start(start, mdp.num_states, mdp.dtype)


def check_limit(checks: Checks, name: str, count: Input, least: int) -> Input:
    """A whole number of iterations, which may be traced."""
    if not is_traced(count):
        number = count.item() if getattr(count, "shape", None) == () else count
        return np.int32(min(check_count(name, number, least), MOST_ITERATIONS))
    whole = checks.scalar(name, count, count.dtype, lambda n: (n >= least) & (n % 1 == 0), "whole")
    return jnp.minimum(whole, MOST_ITERATIONS).astype(jnp.int32)


def _check_tol(checks: Checks, tol: Input, dtype: np.dtype) -> Input:
    """`tol` in the model's precision, rounded down so that `converged` keeps its promise."""
    if is_traced(tol):
        return checks.positive("tol", tol, dtype)
    given = checks.positive("tol", tol, np.float64)
    rounded = np.minimum(given, np.finfo(dtype).max).astype(dtype)
    return np.nextafter(rounded, dtype.type(0)) if rounded > given else rounded


def check_stop(
    checks: Checks, tol: Input, max_iterations: Input, dtype: np.dtype
) -> tuple[Input, Input]:
    """The caller's tolerance and iteration limit, each of which may be None."""
    if tol is not None:
        tol = _check_tol(checks, tol, dtype)
    if max_iterations is not None:
        max_iterations = check_limit(checks, "max_iterations", max_iterations, least=0)
    return tol, max_iterations


def check_rule(checks: Checks, temperature: Input, dtype: np.dtype) -> ActionRule:
    """The maximum, or its smooth form if there is a temperature."""
    if temperature is None:
        return Maximum()
    return LogSumExp(checks.positive("temperature", temperature, dtype))


def check_policy(checks: Checks, name: str, policy: Input, mdp: MDP, spare: Input = None) -> Input:
    """A policy as actions `[S]` or probabilities `[A, S]`. See `check_choices` for `spare`."""
    if isinstance(policy, Mapping):
        policy = _from_dict(name, policy, choices(mdp)[0], mdp)
    policy = as_array(name, policy)
    size = mdp.num_states, mdp.num_actions
    check_shape(name, policy, {"[S]": size[:1], "[S, A]": size})
    return check_choices(checks, name, policy, mdp, policy.ndim == 2, spare).T


def check_choices(
    checks: Checks, name: str, policy: Input, mdp: MDP, has_chances: bool, spare: Input = None
) -> Input:
    """Actions `[S]` or probabilities `[S, A]`, perhaps with a leading axis of periods.

    Terminal states may hold anything. They take `spare[S]`, or their first available action.
    """
    terminal, available = choices(mdp)
    num_actions, xp = mdp.num_actions, namespace(policy, terminal, available)
    each = (None,) * (policy.ndim - 1 - has_chances)
    if spare is None:  # Traced checks may run in every period, where XLA's argmax would show.
        spare = np.argmax(available, axis=0) if xp is np else once(first(available))
    spare, terminal = spare[each], terminal[each]
    by_action, available = available, available.T[each]

    def place(*at: int) -> str:
        return f"at state {at[-1]}" + (f" in period {at[0]}" if each else "")

    if not has_chances:
        exists = (policy >= 0) & (policy < num_actions) & (policy == xp.round(policy))
        checks.require(
            exists | terminal,
            lambda *at: (
                f"{name} must hold actions from 0 to {num_actions - 1}, found {policy[at]} "
                + place(*at)
            ),
        )
        action = xp.where(exists & ~terminal, policy, 0).astype(np.int32)
        action = once(xp.where(terminal | ~exists, spare.astype(np.int32), action))
        checks.require(
            by_action[action, np.arange(mdp.num_states)] if xp is np else pick(by_action, action),
            lambda *at: f"{name} takes action {action[at]} {place(*at)}, where it is unavailable",
        )
        return action

    # Actions come first from here on, as in the solvers, where that runs fastest.
    def by_action_first(table: Input) -> Input:
        return xp.moveaxis(table, -1, 0)

    # The rows are scaled before the available actions come in. Where only those change from
    # period to period, XLA then scales them once.
    given, available = by_action_first(policy).astype(mdp.dtype), by_action_first(available)
    chance = xp.where(terminal[None], 1 / num_actions, given)
    if is_traced(chance):  # An unavailable action's probability has no derivative.
        chance = xp.where(available, chance, lax.stop_gradient(chance))
    is_fine = (chance >= 0) & (available | (chance == 0)) | terminal[None]

    def fault(*at: int) -> str:
        a = np.argmin(is_fine[:, *at])
        cause = ", where it is unavailable" if chance[a, *at] > 0 else ""
        return f"{name} gives probability {chance[a, *at]} to action {a} {place(*at)}{cause}"

    checks.require(is_fine.all(0) if xp is np else ~top(~is_fine), fault)
    mass = chance.sum(0) if xp is np else total(chance)
    checks.require(
        abs(mass - 1) <= sum_tolerance(num_actions, policy.dtype),
        lambda *at: f"{name} {place(*at)} sums to {mass[at]:.7g}, not 1",
    )
    actions = np.arange(num_actions, dtype=spare.dtype).reshape(-1, *(1,) * spare.ndim)
    chance, is_spare = keep_possible(chance, chance / mass[None]), actions == spare[None]
    return xp.moveaxis(once(xp.where(terminal[None], is_spare.astype(mdp.dtype), chance)), 0, -1)


def _from_dict(name: str, policy: Mapping[Any, Any], terminal: Input, mdp: MDP) -> Input:
    num_states, num_actions = mdp.num_states, mdp.num_actions

    def index(key: Any, kind: str, count: int, where: str = "") -> int:
        if not isinstance(key, int | np.integer) or not 0 <= key < count:
            raise ValueError(
                f"{name} names {kind} {key!r}{where}; {kind}s run from 0 to {count - 1}"
            )
        return int(key)

    given = {index(state, "state", num_states): choice for state, choice in policy.items()}
    if not is_traced(terminal):
        for state in np.flatnonzero(~terminal).tolist():
            if state not in given:
                raise ValueError(f"{name} has no entry for state {state}, which is not terminal")
    if not any(isinstance(choice, Mapping) for choice in given.values()):
        return [given.get(state, -1) for state in range(num_states)]
    rows: list[list[Any]] = [[0.0] * num_actions for _ in range(num_states)]
    for state, choice in given.items():
        chances = choice if isinstance(choice, Mapping) else {int(choice): 1.0}
        for action, chance in chances.items():
            rows[state][index(action, "action", num_actions, f" at state {state}")] = chance
    return rows
