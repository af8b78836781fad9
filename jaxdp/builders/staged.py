"""A model from a decision and the chance that follows it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.builders.dead_ends import end_functions, mark_ended
from jaxdp.builders.function import TABLE_ENTRIES, check_function_size, from_step
from jaxdp.builders.rows import Given, Padded, Wording, check_rows
from jaxdp.builders.steps import (
    SMALL_ENTRIES,
    Function,
    Functions,
    Names,
    check_results,
    check_space,
    require_passed,
    trace_numbered,
)
from jaxdp.core.cancellation import mean_reward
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
from jaxdp.models.chance import Chance, Exogenous
from jaxdp.models.decision import ComputedMoves, Moves
from jaxdp.models.staged import StagedMDP, read_moves
from jaxdp.models.step import NumberedStep, Space
from jaxdp.textbook.model import MDP
from jaxdp.unstable.compiling import compiled
from jaxdp.unstable.internals import fetch
from jaxdp.unstable.tracing import snapshot, trace

_DECIDE = Names("decide", result="afterstate", space="afterstates", has_events=False)
_CHANCE = Names("chance", source="afterstate", has_actions=False)


def staged_mdp(
    decide: Callable[[Any, Array, Array], tuple[Input, ...]],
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
    dead_ends: bool = False,
    start: Input = None,
    max_states: int = MAX_STATES,
) -> MDP:
    """A model whose step is a decision, followed by chance that does not see the action.

    A backup costs the sum of the stages, where `function_mdp` pays their product. The step is
    discounted once. The functions are traced as in `function_mdp`.

    Args:
        decide: `decide(params, state, action) -> (afterstate, reward)`. A reward of `-inf` marks
            the action unavailable. A third result, `done`, ends the episode after the reward: the
            afterstate is then ignored, and no chance follows.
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
        dead_ends: as in `dense_mdp`.
        start: a distribution, one state's number or its coordinates; by default state 0.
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
    check_staged_size(space.count, num_actions, max_states)
    if (chance is None) != (num_events is None):
        raise ValueError("chance and num_events must be given together")
    if num_events is not None:
        num_events = check_count("num_events", num_events)
        check_function_size(middle.count, 1, num_events, max_states)
    if chance is None and middle != space:
        raise ValueError(
            "without chance the afterstate is the next state, so afterstates must be "
            f"{space.extent}, found {middle.extent}"
        )

    # The functions close over `params`, so that each trace captures only the ones that it reads.
    # A decision that reads no traced one is then concrete, and is computed once, even if the chance
    # changes with every period.
    params = on_device(snapshot(params))
    choosing = _as_step(decide, feasible, terminal, params, middle)
    choosing = end_functions(dead_ends, choosing, (num_actions, 1))
    deciding = trace_numbered(choosing, None, (num_actions, 1), space, middle)
    returns, drawing = [deciding.function.program.outputs[2]], None
    if chance is not None and num_events is not None:
        functions = (lambda _, after, __, event: chance(params, after, event)), None, None
        drawing = trace_numbered(functions, None, (1, num_events), middle, space, "chance")
        returns += drawing.function.program.outputs[:3:2]
    dtype = precision(params, exogenous, otherwise=precision(returns))

    checks = Checks()
    start = checks.start(start, space.extent, dtype)
    last = _check_exogenous(checks, exogenous, space.sizes[-1], dtype)
    decision = _check_decision(checks, ComputedMoves(deciding, dtype), drawing is not None)
    rows = None if drawing is None else _check_chance(checks, drawing, decision.reached, dtype)
    mdp = _assemble(checks, start, decision, rows, last)
    return mark_ended(mdp, terminal, params, space) if dead_ends else mdp


def from_stages(after: Input, rewards: Input, mask: Input, chance: MDP, exogenous: Input) -> MDP:
    """A staged model from tables `[S, A]`, and a one-action model that pays nothing."""
    checks, size = Checks(), chance.num_states
    checks.require(as_array("valid", chance.valid), str)
    rewards = as_array("rewards", rewards, chance.dtype)
    checks.require(abs(rewards) < np.inf, lambda s, a: f"state {s} pays {rewards[s, a]}")
    paid = namespace(rewards).where(mask, rewards, -np.inf)
    moves = Moves(paid.T, np.where(mask, after, size).T.astype(np.int32))
    last = _check_exogenous(checks, exogenous, len(exogenous), chance.dtype)
    return _assemble(checks, chance.start, _Decision(moves, np.zeros(size, bool)), chance, last)


def check_staged_size(num_states: int, num_actions: int, max_states: int = MAX_STATES) -> None:
    """Refuse a model of which not even one table of action values would fit in memory."""
    check_size(num_states, max_states)
    check_memory(
        f"a model of {num_states:,} states and {num_actions:,} actions",
        num_states * num_actions * precision().itemsize,
    )


def _as_step(
    decide: Function,
    feasible: Function | None,
    terminal: Function | None,
    params: Any,
    afterstates: Space,
) -> Functions:
    """The first stage as a step whose only event is certain."""

    def step(_: None, state: Array, action: Array, _event: Array) -> tuple[Input, ...]:
        results = decide(params, state, action)
        check_results("decide", results, {"afterstate": np.shape(afterstates.extent), "reward": ()})
        return 1.0, *results

    def with_params(test: Function | None) -> Function | None:
        return None if test is None else lambda _, *args: test(params, *args)

    return step, with_params(feasible), with_params(terminal)


class _Decision(NamedTuple):
    """A checked decision. Only a model with chance needs the last three fields."""

    moves: Moves | ComputedMoves
    terminal: Input
    least: Input = 0.0
    """Its smallest reward."""
    most: Input = 0.0
    """Its largest reward."""
    reached: Input = None
    """`[Y]`, the afterstates that some action leads to."""


def _check_decision(checks: Checks, computed: ComputedMoves, has_chance: bool) -> _Decision:
    """Check every state and action, and store their moves if those fit."""
    step = computed.step
    if step.num_transitions <= SMALL_ENTRIES and not is_traced(step):  # NumPy compiles nothing.
        moves, terminal = fetch(_compute_tables, computed)
        least, most = _reward_range(moves)
        reached = np.zeros(step.targets.count + 1, bool)
        reached[moves.after] = True
        decision = _Decision(moves, terminal, least.min(), most.max(), reached[:-1])
        passed = np.isfinite(most)
    else:
        decision, passed = _check_in_blocks(computed, has_chance=has_chance)
    require_passed(checks, passed, step, None, computed.dtype, _DECIDE)
    return decision


def _reward_range(moves: Moves) -> tuple[Input, Input]:
    """Each state's least and greatest reward. The greatest is finite only if the state is valid."""
    xp, paid = namespace(moves), moves.paid
    is_valid = (paid < np.inf) & (moves.after >= 0)
    return xp.where(paid > -np.inf, paid, np.inf).min(0), xp.where(is_valid, paid, np.inf).max(0)


def _terminal_states(step: NumberedStep) -> Array:
    states = step.states.state(jnp.arange(step.num_states, dtype=jnp.int32))
    return step.choices(None, states, jnp.zeros(1, jnp.int32)).terminal


@compiled
def _compute_tables(computed: ComputedMoves) -> tuple[Moves, Array]:
    return computed.moves(), _terminal_states(computed.step)


@compiled
def _check_in_blocks(computed: ComputedMoves, *, has_chance: bool) -> tuple[_Decision, Array]:
    """The decision, and whether each state is valid."""
    step = computed.step
    moves = computed.moves() if step.num_transitions <= TABLE_ENTRIES else computed
    least, most = read_moves(_reward_range, lax.stop_gradient(moves), (), 0, step.num_states)
    decision = _Decision(moves, _terminal_states(step))
    if has_chance:

        def mark(action: Array, reached: Array) -> Array:
            return reached.at[moves.restrict(jnp.full(len(most), action)).after].set(True)

        reached = lax.fori_loop(0, step.num_actions, mark, jnp.zeros(step.targets.count + 1, bool))
        decision = decision._replace(least=least.min(), most=most.max(), reached=reached[:-1])
    return decision, jnp.isfinite(most)


def _check_chance(checks: Checks, step: NumberedStep, reached: Input, dtype: np.dtype) -> MDP:
    """The chance as a model with one action for each afterstate.

    It may return anything at an afterstate that no decision leads to, so those are made terminal.
    """
    if is_traced(reached) or not np.all(reached):
        unreached = ~as_array("reached", reached).reshape(step.states.sizes)

        def is_unreached(_: None, afterstate: Array) -> Array:
            return jnp.asarray(unreached)[tuple(jnp.atleast_1d(afterstate))]

        afterstate = step.function.program.arguments[1]
        step = dataclasses.replace(step, terminal=trace(is_unreached, None, afterstate))
    return from_step(checks, step, None, np.zeros(step.num_states, dtype), _CHANCE)


def _check_exogenous(checks: Checks, given: Input, size: int, dtype: np.dtype) -> Exogenous | None:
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


def _assemble(
    checks: Checks, start: Input, decision: _Decision, rows: Any, exogenous: Exogenous | None
) -> MDP:
    """A model from its checked stages. `rows` is the chance, as one action for each afterstate."""
    error: Input = np.zeros((), start.dtype)
    if rows is not None:
        numbers = decision.least, decision.most, rows.rewards, rows.reward_error
        error = (_traced_error if is_traced(numbers) else _reward_error)(*numbers)
    chance = None if rows is None else Chance(rows)
    count = len(start) if rows is None else rows.num_states
    fields: Any = start, decision.terminal, checks.valid, error, decision.moves, count
    return on_device(StagedMDP(*fields, chance=chance, exogenous=exogenous))


def _reward_error(least: Input, most: Input, later: Input, own: Input) -> Input:
    """Bound the rounding in the sum of a decision's reward and the `later` reward of chance.

    Chance's reward has its `own` rounding. More arises where one stage gains and the other loses,
    and what cancels there is at most the smaller of the two.
    """
    xp = namespace(least, most, later, own)
    later = xp.asarray(later)
    fall, rise = (-later.min(), later.max()) if xp is np else peaks(-later, later)
    both = xp.maximum(xp.minimum(most, fall), xp.minimum(-least, rise))
    both = xp.maximum(both, 0).astype(later.dtype)
    return xp.asarray(own) + mean_reward(0 * both, 2 * both)[1]


@compiled  # A model that is built again in each period then traces this only once.
def _traced_error(*numbers: Any) -> Array:
    return _reward_error(*lax.stop_gradient(numbers))
