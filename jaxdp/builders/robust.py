"""Models with another rule over next states than the mean: the worst of a set, or risk."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.builders.arguments import check_model, check_switch
from jaxdp.builders.sparse import sparse_mdp, states_to_list
from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    as_array,
    check_shape,
    is_traced,
    namespace,
    on_device,
    precision,
    sum_tolerance,
)
from jaxdp.core.reductions import norm
from jaxdp.models.capabilities import outcomes_of_states, refuse_dead_ends
from jaxdp.models.dense import DenseMDP
from jaxdp.models.discounted import refuse_discounts
from jaxdp.models.risk import RiskSensitiveMDP
from jaxdp.models.robust import BallMDP, IntervalMDP, RobustMDP
from jaxdp.models.sparse import SparseMDP
from jaxdp.models.transitions import Outcomes
from jaxdp.textbook.model import MDP
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.internals import fetch


def robust_mdp(
    mdp: MDP, radius: Input, *, optimistic: bool = False, keep_support: bool = True
) -> MDP:
    """A model in which each row of transitions may move by `radius` in the L1 norm, for the worst.

    Outcomes rank by their reward plus their discounted value, and one that is done by its reward.
    The discounted solvers, `evaluate_policy`, `backward_induction` and `average_reward` take the
    result, and `worst_case` reads its transitions off a value.

    Args:
        mdp: the nominal model.
        radius: one number or `[S, A]`. Half of it is the mass that may move, so 2 allows anything.
        optimistic: whether the rows move for the best.
        keep_support: whether mass may move only to outcomes that can already happen. False opens
            every state, and needs rewards that do not differ within a row.

    >>> coin = jaxdp.dense_mdp([[[0.5, 0.5]], [[0.5, 0.5]]], [0.0, 1.0])
    >>> print(jaxdp.solve(jaxdp.robust_mdp(coin, 0.2), 0.5).value.round(6))
    [0.4 1.4]
    """
    checks = _check_nominal(mdp, "robust_mdp")
    opens = not check_switch("keep_support", keep_support)
    size = mdp.num_states, mdp.num_actions
    radius = as_array("radius", radius, mdp.dtype)
    check_shape("radius", radius, {"[]": (), "[S, A]": size})
    checks.require(
        radius >= 0,
        lambda *at: (
            f"radius must be at least 0, found {radius[at]}" + (f" at {list(at)}" if at else "")
        ),
    )
    lists = _list_outcomes(checks, mdp, opens)
    xp = namespace(radius, lists.used)
    movable = xp.where(lists.used, xp.where(radius < 2, radius / 2, 1).T, 0).astype(mdp.dtype)
    sets = {"probabilities": lists.chances, "movable": movable, "opens": opens}
    return _assemble(BallMDP, mdp, checks, optimistic, lists, **sets)


def risk_sensitive_mdp(mdp: MDP, aversion: Input) -> MDP:
    """A model in which an action is worth `-log E[exp(-aversion (r + gamma v(s')))] / aversion`.

    Each outcome counts with its own reward, and one that is done with nothing more. The result is
    taken wherever a `robust_mdp` is. No aversion is too large, and derivatives hold at 0 too.

    Args:
        mdp: the model.
        aversion: one number. A negative one seeks risk, and 0 gives the plain expectation.

    >>> bet = jaxdp.sparse_mdp([[[0, 0]]], [[[0.5, 0.5]]], [[[-1.0, 1.0]]])
    >>> print(jaxdp.solve(jaxdp.risk_sensitive_mdp(bet, 1.0), 0.0).value.round(6))
    [-0.433781]
    """
    checks = _check_nominal(mdp, "risk_sensitive_mdp")
    aversion = checks.scalar("aversion", aversion, mdp.dtype, lambda x: abs(x) < np.inf, "finite")
    lists = _list_outcomes(checks, mdp, opens=False)
    sets = {"probabilities": lists.chances, "aversion": aversion.copy()}
    return _assemble(RiskSensitiveMDP, mdp, checks, False, lists, **sets)


def _check_nominal(mdp: MDP, what: str) -> Checks:
    checks = check_model(mdp)
    mdp.next_state_rule.require_mean(what)
    refuse_dead_ends(mdp, what)
    refuse_discounts(mdp, what, "Outcomes are weighed under one discount")
    return checks


class _Lists(NamedTuple):
    """A model's outcomes. `rewards` and `used` are `[A, S]`, and the others `[K, A, S]`."""

    rewards: Input
    successors: Input
    payoffs: Input
    chances: Input
    """Positive for the outcomes that can happen."""
    used: Input
    """The available actions of the states that are not terminal."""


def _list_outcomes(checks: Checks, mdp: MDP, opens: bool) -> _Lists:
    """The outcomes as a `RobustMDP` holds them. If the support `opens`, the last is a spare one."""
    states = states_to_list(mdp)
    rows, rewards, terminal = fetch(
        lambda x: (outcomes_of_states(x, states), x.rewards, x.terminal), mdp
    )
    rows = Outcomes(*(x.T for x in rows))
    xp = namespace(rows, rewards, terminal)
    used = (rewards > -np.inf) & ~terminal[None]
    chances = xp.where(used[None], rows.probability, 0)
    differs = ((chances > 0) & (rows.reward != _first_paid(chances, rows.reward))).any(0)
    if opens:
        checks.require(
            ~differs.T,
            lambda s, a: (
                f"keep_support=False needs one reward for each state and action, but those at "
                f"state {s}, action {a} differ by outcome, so a new outcome would have none. "
                "Average them with jaxdp.with_rewards"
            ),
        )
    stores_none = isinstance(mdp, SparseMDP | DenseMDP) and mdp.payoffs is None
    # Rewards by outcome are kept only if they may differ within a row.
    is_level = opens or (stores_none and getattr(mdp, "source", None) is None)
    is_level = is_level or not (is_traced(differs) or differs.any())
    payoffs = None if is_level else xp.where(used[None] & xp.isfinite(rows.reward), rows.reward, 0)
    successors = xp.where(rows.done, mdp.num_states, rows.next_state).astype(np.int32)
    if isinstance(mdp, DenseMDP):  # Then one sort of the states serves every row.
        successors = np.arange(mdp.num_states + 1, dtype=np.int32)[:, None, None]
    if not is_traced(chances) and not chances[-1].any():  # The last is the chance of ending.
        successors, chances, payoffs = jax.tree.map(
            lambda x: x[:-1], (successors, chances, payoffs)
        )
    if opens:
        successors, chances = (
            namespace(x).pad(x, ((0, 1), (0, 0), (0, 0))) for x in (successors, chances)
        )
    return _Lists(rewards, successors, payoffs, chances, used)


def _first_paid(chances: Input, payoffs: Input) -> Input:
    return namespace(chances, payoffs).take_along_axis(payoffs, (chances > 0).argmax(0)[None], 0)


def interval_mdp(
    next_states: Input,
    lower: Input,
    upper: Input,
    rewards: Input,
    *,
    optimistic: bool = False,
    done: Input = None,
    terminal: Input = None,
    pay_terminal: bool | None = None,
    action_mask: Input = None,
    dead_ends: bool = False,
    start: Input = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model in which each probability lies between two bounds, and is chosen for the worst.

    It is solved as a `robust_mdp` is. The other arguments are those of `sparse_mdp`.

    Args:
        next_states: integers `[S, A, K]`.
        lower: `[S, A, K]`. A row's lower bounds sum to at most 1.
        upper: `[S, A, K]`. A row's upper bounds sum to at least 1.
        rewards: `[S]`, `[S, A]` or `[S, A, K]`.
        optimistic: whether the probabilities are chosen for the best.
        dead_ends: True is refused.

    >>> bounds = np.full((2, 1, 2), 0.4), np.full((2, 1, 2), 0.7)
    >>> coin = jaxdp.interval_mdp([[[0, 1]], [[0, 1]]], *bounds, [0.0, 1.0], optimistic=True)
    >>> print(jaxdp.solve(coin, 0.5).value.round(6))
    [0.6 1.6]
    """
    if check_switch("dead_ends", dead_ends):
        raise ValueError(
            "interval_mdp does not take dead_ends=True, since whether a state can be avoided is "
            "nature's choice. Give such a state one action with a very low reward"
        )
    dtype, checks = precision(lower, upper, rewards), Checks()
    shape = (next_states := as_array("next_states", next_states)).shape
    check_shape("next_states", next_states, {"[S, A, K]": (None,) * 3})
    lower, upper = as_array("lower", lower, dtype), as_array("upper", upper, dtype)
    for name, bound in (("lower", lower), ("upper", upper)):
        check_shape(name, bound, {"[S, A, K]": shape})
    is_last = checks.flags("terminal", terminal, "[S]", shape[:1], default=False)
    used = checks.flags("action_mask", action_mask, "[S, A]", shape[:2], default=True)
    paid = as_array("rewards", rewards)
    if paid.shape in (shape[:2], shape):  # `sparse_mdp` checks the shape.
        barred = (paid == -np.inf).reshape(*shape[:2], -1)
        used = used & ~(barred.all(-1) | (barred & (upper > 0)).any(-1))
    used = used & ~is_last[:, None]
    lower, widths, budget = _check_intervals(checks, lower, upper, used)

    xp = namespace(lower, widths, budget, done)
    room = widths.sum(-1, keepdims=True)
    middle = lower + widths * budget[..., None] / xp.where(room > 0, room, 1)
    shared = {"terminal": terminal, "pay_terminal": pay_terminal, "action_mask": action_mask}
    nominal: Any = sparse_mdp(
        next_states, middle, rewards, done=done, start=start, max_states=max_states, **shared
    )
    ends = checks.flags("done", done, "[S, A, K]", shape, default=False)
    if pay_terminal:  # Its last step is surely done.
        is_sure = is_last[:, None, None] & (np.arange(shape[2]) == 0)[None, None]
        ends, lower = ends | is_sure, lower + is_sure
    successors = as_array("next_states", nominal.successors)
    successors = namespace(ends, successors).where(ends.T, shape[0], successors).astype(np.int32)
    sets = {"lower": lower.T, "widths": widths.T, "budget": budget.T}
    lists = _Lists(nominal.rewards, successors, nominal.payoffs, (lower + widths).T, used.T)
    return _assemble(IntervalMDP, nominal, checks, optimistic, lists, **sets)


@np.errstate(invalid="ignore")  # Rows that are ignored may hold anything.
def _check_intervals(
    checks: Checks, lower: Input, upper: Input, used: Input
) -> tuple[Input, Input, Input]:
    """The lower bounds, the widths and what is left of 1, all 0 in the rows that are not used."""
    xp = namespace(lower, upper, used)
    lower, upper = (xp.where(used[..., None], x, 0) for x in (lower, upper))
    checks.require(
        (lower >= 0) & (lower <= upper) & (upper < np.inf),
        lambda s, a, k: (
            f"lower and upper must be finite with 0 <= lower <= upper, found {lower[s, a, k]} and "
            f"{upper[s, a, k]} at state {s}, action {a}, successor {k}"
        ),
    )
    least, most, slack = lower.sum(-1), upper.sum(-1), sum_tolerance(lower.shape[-1])
    checks.require(
        ~used | ((least <= 1 + slack) & (most >= 1 - slack)),
        lambda s, a: (
            f"no probabilities fit at state {s}, action {a}: lower sums to {least[s, a]:.7g} and "
            f"upper to {most[s, a]:.7g}"
        ),
    )
    # Bounds that miss 1 by their rounding are scaled, as a row of probabilities is. Mending a
    # rounding must not change a derivative, so these corrections count as constants.
    divisor = xp.where(least > 1, least, xp.where(used & (most < 1), most, 1))[..., None]
    lower, upper = lower / _freeze(divisor), upper / _freeze(divisor)
    widths, budget = upper - lower, 1 - lower.sum(-1)
    fitting = xp.clip(_freeze(budget), 0, _freeze(widths).sum(-1))
    return lower, widths, xp.where(used, fitting + (budget - _freeze(budget)), 0)


def _freeze(x: Input) -> Input:
    return jax.lax.stop_gradient(x) if is_traced(x) else x


def _assemble(
    kind: type[RobustMDP], nominal: MDP, checks: Checks, optimistic: bool, lists: _Lists, **own: Any
) -> MDP:
    """A model of this kind. `own` are the fields that say what nature may choose."""
    rewards, successors, payoffs, support, _ = lists
    may_end = ((successors == nominal.num_states) & (support > 0)).any(0)
    has_end = is_traced(successors) or (successors == nominal.num_states).any()
    robust = kind(
        start=nominal.start,
        terminal=nominal.terminal,
        rewards=rewards,
        reward_error=nominal.reward_error,
        valid=checks.valid & as_array("valid", nominal.valid),
        done=may_end.astype(nominal.dtype) if has_end else None,
        successors=successors,
        payoffs=payoffs,
        other_rewards=rewards,
        most_possible=(support > 0).sum(0, dtype=np.int32).max() + 1,  # One may be a spare.
        optimistic=check_switch("optimistic", optimistic),
        **own,
    )
    robust = on_device(robust)
    return robust if payoffs is None else dataclasses.replace(robust, **_bound_rewards(robust))


@compiled
def _bound_rewards(mdp: RobustMDP) -> dict[str, Array]:
    """The fields that follow from nature's power over the rewards."""
    payoffs: Any = mdp.payoffs
    signs = jnp.array([-1, 1] if mdp.optimistic else [1, -1], mdp.dtype)
    means = jax.lax.map(lambda sign: sign * mdp.lowest_mean(sign * payoffs), signs)
    own, other = jnp.where(mdp.available[None], means, -jnp.inf)
    error = mdp.relative_error * norm(jax.lax.stop_gradient(jnp.where(mdp.possible, payoffs, 0)))
    return {"rewards": own, "other_rewards": other, "reward_error": error}
