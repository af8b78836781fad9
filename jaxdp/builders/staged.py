"""A model from a decision and the chance that follows it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.builders.function import (
    TABLE_ENTRIES,
    check_function_size,
    check_results,
    check_space,
    from_rule,
    shape_of,
    trace_test,
)
from jaxdp.builders.rows import Given, Padded, Wording, check_rows
from jaxdp.builders.survey import SMALL_ENTRIES, describe
from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    as_array,
    check_count,
    check_memory,
    check_shape,
    check_size,
    is_traced,
    namespace,
    on_device,
    precision,
)
from jaxdp.core.reductions import peaks
from jaxdp.models.base import MDP
from jaxdp.models.chance import Chance
from jaxdp.models.decision import ComputedMoves, Moves, Returned
from jaxdp.models.exogenous import Exogenous
from jaxdp.models.rows import mean_reward
from jaxdp.models.rule import Rule, Space, Stage, size_of
from jaxdp.models.staged import StagedMDP, read_moves
from jaxdp.unstable.tracing import snapshot, trace

_INDEX = jax.ShapeDtypeStruct((), np.int32)


def staged_mdp(
    decide: Callable[[Any, Array, Array], tuple[Input, Input]],
    params: Any = None,
    *,
    states: int | Sequence[int],
    num_actions: int,
    chance: Callable[[Any, Array, Array], tuple[Input, ...]] | None = None,
    num_events: int | None = None,
    afterstates: int | Sequence[int] | None = None,
    exogenous: Input = None,
    feasible: Callable[[Any, Array, Array], Input] | None = None,
    terminal: Callable[[Any, Array], Input] | None = None,
    start: Input = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model whose step is a decision, followed by chance that does not see the action.

    A backup costs the sum of the stages, where `function_mdp` pays their product. The step is
    discounted once. The functions are traced as in `function_mdp`.

    Args:
        decide: `decide(params, state, action) -> (afterstate, reward)`. A reward of `-inf` marks
            the action unavailable.
        params: a pytree of numbers. Put here whatever is swept or differentiated.
        states: a count, or a shape: then a state is an integer vector, numbered in C order.
        num_actions: actions run from 0.
        chance: `chance(params, afterstate, event) -> (probability, next_state, reward)`, and
            optionally `done`. Without it, the afterstate is the next state.
        num_events: the events of `chance` run from 0.
        afterstates: a count or a shape; by default `states`. Only `chance` lets them differ.
        exogenous: `[Z, Z]` or `[Z]`. Last of all, the next state's last coordinate z is drawn anew
            from `exogenous[z]`, or from the vector.
        feasible: `feasible(params, state, action)`, whether an action is available.
        terminal: `terminal(params, state)`, whether a state is worth exactly 0.
        start: a distribution `[S]` or one state's number; by default state 0.
        max_states: models with more states, or more afterstates, are refused.

    >>> def save(wage, state, kept):
    ...     eaten = state[0] + wage[state[1]] - kept
    ...     return (kept, state[1]), jnp.where(eaten > 0, jnp.log(eaten), -jnp.inf)
    >>> jobs = [[0.5, 0.5], [0.1, 0.9]]
    >>> jaxdp.staged_mdp(save, jnp.array([1, 4]), states=(10, 2), num_actions=10, exogenous=jobs)
    StagedMDP(20 states, 10 actions, up to 2 successors, float64)
    """
    space = check_space("states", states)
    middle = space if afterstates is None else check_space("afterstates", afterstates)
    num_actions = check_count("num_actions", num_actions)
    check_staged_size(size_of(space), num_actions, max_states)
    if (chance is None) != (num_events is None):
        raise ValueError("chance and num_events must be given together")
    if num_events is not None:
        num_events = check_count("num_events", num_events)
        check_function_size(size_of(middle), 1, num_events, max_states)
    if chance is None and middle != space:
        raise ValueError(
            f"without chance the afterstate is the next state, so afterstates must be {space}, "
            f"found {middle}"
        )

    # Each trace captures only the parameters that it reads. A decision that reads no traced one is
    # then concrete, and is computed once, even if the chance changes with every period.
    params = on_device(snapshot(params))
    decide, feasible, terminal, chance = (  # type: ignore[assignment]
        f and functools.partial(_with, f, params) for f in (decide, feasible, terminal, chance)
    )
    rule = _decision_rule(decide, feasible, terminal, space, middle, num_actions)
    returns, draw = [rule.step.program.outputs[1]], None
    if chance is not None:
        draw = trace(lambda _, y, __, e: chance(_, y, e), None, _like(middle), _INDEX, _INDEX)
        check_results(draw.program.outputs, np.shape(space), "chance")
        returns += draw.program.outputs[:3:2]
    dtype = precision(params, exogenous, otherwise=precision(returns))

    checks = Checks()
    start = checks.start(start, size_of(space), dtype)
    last = _exogenous(checks, exogenous, int(np.ravel(space)[-1]), dtype)
    decided = _decided(checks, ComputedMoves(rule, dtype), draw is not None)
    rows = None
    if draw is not None and num_events is not None:
        stage = Stage("chance", "afterstate", space)
        drawing = Rule(draw, None, None, middle, 1, num_events, stage)
        rows = _drawn(checks, drawing, decided.reached, dtype)
    return _assemble(checks, start, decided, rows, last)


def from_stages(after: Input, rewards: Input, mask: Input, chance: MDP, exogenous: Input) -> MDP:
    """A staged model from tables `[S, A]`, and a one-action model that pays nothing."""
    checks, size = Checks(), chance.num_states
    checks.require(as_array("valid", chance.valid), str)
    rewards = as_array("rewards", rewards, chance.dtype)
    checks.require(abs(rewards) < np.inf, lambda s, a: f"state {s} pays {rewards[s, a]}")
    paid = namespace(rewards).where(mask, rewards, -np.inf)
    moves = Moves(paid.T, np.where(mask, after, size).T.astype(np.int32))
    last = _exogenous(checks, exogenous, len(exogenous), chance.dtype)
    return _assemble(checks, chance.start, _Decided(moves, np.zeros(size, bool)), chance, last)


def check_staged_size(num_states: int, num_actions: int, max_states: int = MAX_STATES) -> None:
    """Refuse a model of which not even one table of action values would fit in memory."""
    check_size(num_states, max_states)
    check_memory(
        f"a model of {num_states:,} states and {num_actions:,} actions",
        num_states * num_actions * precision().itemsize,
    )


def _with(function: Callable[..., Any], params: Any, _: None, *args: Any) -> Any:
    return function(params, *args)


def _like(space: Space) -> jax.ShapeDtypeStruct:
    return _INDEX.update(shape=np.shape(space))


def _decision_rule(
    decide: Any, feasible: Any, terminal: Any, space: Space, middle: Space, num_actions: int
) -> Rule:
    """Trace the functions of the first stage, and check the shapes of their results."""
    state, shapes = _like(space), (np.shape(middle), ())

    def checked(*args: Any) -> tuple[Array, Array]:
        results = decide(*args)
        if not isinstance(results, Sequence) or len(results) != len(shapes):
            raise ValueError("decide must return (afterstate, reward)")
        afterstate, reward = jax.tree.map(jnp.asarray, tuple(results))
        if (found := (shape_of(afterstate), shape_of(reward))) != shapes:
            raise ValueError(
                f"decide must return (afterstate, reward) of shapes {shapes}, found {found}"
            )
        return jnp.asarray(afterstate), reward

    tests = trace_test(feasible, None, state, _INDEX), trace_test(terminal, None, state)
    traced = trace(checked, None, state, _INDEX)
    return Rule(traced, *tests, space, num_actions, 1, Stage("decide", "state", middle))


def _exogenous(checks: Checks, given: Input, size: int, dtype: np.dtype) -> Exogenous | None:
    """The last stage, for a coordinate with so many values."""
    if given is None:
        return None
    given = as_array("exogenous", given, dtype)
    check_shape("exogenous", given, {"[Z, Z]": (size, size), "[Z]": (size,)})
    rows = given.reshape(-1, 1, size)
    nothing = np.zeros(rows.shape[:2], dtype)
    wording = Wording("exogenous probabilities", mask=None, describe=lambda z, *_: f"row {z}")
    table = Given(rows, nothing, nothing[:, 0] != 0, nothing == 0)
    checked = check_rows(checks, Padded(size), table, wording, num_states=size)
    return Exogenous(checked.probabilities[:, 0])


class _Decided(NamedTuple):
    """A checked decision."""

    decision: Moves | ComputedMoves
    terminal: Input
    least: Input = 0.0
    most: Input = 0.0
    """The range of its rewards. Only a model whose chance pays too needs it."""
    reached: Input = None
    """`[Y]`, the afterstates that some action leads to."""


def _assemble(
    checks: Checks, start: Input, decided: _Decided, rows: Any, exogenous: Exogenous | None
) -> MDP:
    """A model from its checked stages. `rows` is the chance, as one action for each afterstate."""
    error = np.zeros((), start.dtype)
    if rows is not None:
        numbers = decided.least, decided.most, rows.rewards, rows.reward_error, rows.row_length
        error = (_traced_error if is_traced(numbers) else _reward_error)(*numbers)
    chance = None if rows is None else Chance(rows)
    count = len(start) if rows is None else rows.num_states
    fields: Any = start, decided.terminal, checks.valid, error, decided.decision, count
    return on_device(StagedMDP(*fields, chance=chance, exogenous=exogenous))


def _reward_error(least: Input, most: Input, later: Input, own: Input, length: int) -> Input:
    """Chance's `own`, and that of the most that can cancel: the lesser of a gain and a loss."""
    xp = namespace(least, most, later, own)
    later = xp.asarray(later)
    fall, rise = (-later.min(), later.max()) if xp is np else peaks(-later, later)
    both = xp.maximum(xp.minimum(most, fall), xp.minimum(-least, rise))
    both = xp.maximum(both, 0).astype(later.dtype)
    return xp.asarray(own) + mean_reward(0 * both, 2 * both, length + 1)[1]


@functools.partial(jax.jit, static_argnums=4)  # So that a model for each period is traced quickly.
def _traced_error(*numbers: Any) -> Array:
    least, most, later, own = lax.stop_gradient(numbers[:4])
    return _reward_error(least, most, later, own, numbers[4])


def _decided(checks: Checks, computed: ComputedMoves, has_chance: bool) -> _Decided:
    """Check every pair, by NumPy if they are few and concrete, and store them if they fit."""
    rule = computed.rule
    if rule.num_transitions <= SMALL_ENTRIES and not is_traced(rule):
        returned = _on_host(computed, 0, rule.num_states)
        moves = returned.moves(rule)
        paid, after = moves.paid, moves.after
        reached = np.bincount(after.ravel(), minlength=size_of(rule.targets) + 1)[:-1] > 0
        return _Decided(moves, returned.terminal, paid[paid > -np.inf].min(), paid.max(), reached)
    decided, passed = _survey(computed, has_chance)
    if is_traced(passed):
        checks.require(passed, str)
    elif not (passed := np.asarray(passed)).all():
        state, computed = int(passed.argmin()), lax.stop_gradient(computed)
        if not is_traced(computed):
            _on_host(computed, state, 1)
        raise ValueError(f"decide is invalid at {describe(rule, state)}")
    return decided


_returned = jax.jit(ComputedMoves.returned, static_argnums=2)


@np.errstate(invalid="ignore")  # Pairs that are not used may compute anything.
def _on_host(computed: ComputedMoves, begin: int, size: int) -> Returned:
    """The results for a run of states of a concrete decision. Raises their first fault."""
    with jax.core.eval_context():  # Now, even under the caller's jit.
        returned = jax.device_get(_returned(computed, np.int32(begin), size))
    rule, require = computed.rule, Checks().require
    moves = returned.moves(rule)
    paid, after = moves.paid, moves.after

    def at(s: int, a: int) -> str:
        return f"at {describe(rule, begin + s)}, action {a}"

    require(
        np.inf > paid.T,
        lambda s, a: f"decide must return a finite reward or -inf, found {paid[a, s]} {at(s, a)}",
    )
    require(
        after.T >= 0,
        lambda s, a: (
            f"decide returns afterstate {returned.afterstate[a, s]} {at(s, a)}, which is outside "
            f"afterstates={rule.targets}"
        ),
    )
    require(
        (paid > -np.inf).any(0),
        lambda s: (
            f"{describe(rule, begin + s)} has no available action: feasible, or rewards of -inf "
            "from decide, rule out all of them. Allow one, or mark the state terminal"
        ),
    )
    return returned


@functools.partial(jax.jit, static_argnums=1)
def _survey(computed: ComputedMoves, has_chance: bool) -> tuple[_Decided, Array]:
    """The decision, and for each state whether it passed the checks of `_on_host`."""
    rule, count = computed.rule, size_of(computed.rule.targets)
    decision = computed.moves() if rule.num_transitions <= TABLE_ENTRIES else computed

    def extremes(moves: Moves) -> tuple[Array, Array]:
        paid = lax.stop_gradient(moves.paid)
        most = jnp.where((paid < jnp.inf) & (moves.after >= 0), paid, jnp.inf).max(0)
        return jnp.where(paid > -jnp.inf, paid, jnp.inf).min(0), most

    least, most = read_moves(extremes, lax.stop_gradient(decision), (), 0, rule.num_states)
    first = jnp.zeros((1, 1), jnp.int32)
    terminal = computed.returned(0, rule.num_states, first).terminal
    decided = _Decided(decision, terminal)
    if has_chance:

        def mark(action: Array, reached: Array) -> Array:
            return reached.at[decision.restrict(jnp.full(len(most), action)).after].set(True)

        reached = lax.fori_loop(0, rule.num_actions, mark, jnp.zeros(count + 1, bool))
        decided = _Decided(decision, terminal, least.min(), most.max(), reached[:-1])
    return decided, jnp.isfinite(most)


def _drawn(checks: Checks, rule: Rule, reached: Input, dtype: np.dtype) -> MDP:
    """The checked chance. It may return anything at an afterstate that no decision leads to."""
    if is_traced(reached) or not np.all(reached):
        unreached = ~as_array("reached", reached).reshape(rule.states)

        def is_unreached(_: None, afterstate: Array) -> Array:
            return jnp.asarray(unreached)[tuple(jnp.atleast_1d(afterstate))]

        test = trace(is_unreached, None, _like(rule.states))
        rule = dataclasses.replace(rule, terminal=test)
    return from_rule(checks, rule, None, np.zeros(rule.num_states, dtype), None)
