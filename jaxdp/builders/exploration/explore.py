"""A model of the states that a JAX step function can reach."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxdp.builders.dead_ends import end_functions, mark_ended
from jaxdp.builders.exploration.identity import check_identity
from jaxdp.builders.exploration.numbering import ABSENT, Packing, describe_state, look_up
from jaxdp.builders.exploration.search import Found, Limits, Simulator, search
from jaxdp.builders.exploration.simulator import (
    INDEX,
    JaxSimulator,
    PackedStep,
    describe_random,
    pack_states,
    trace_step,
)
from jaxdp.builders.function import StepFunction, check_function_size, from_step, precision_of
from jaxdp.builders.sparse import sparse_mdp
from jaxdp.builders.steps import (
    Function,
    Functions,
    Names,
    check_results,
    trace_functions,
    trace_numbered,
)
from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    as_array,
    check_count,
    check_shape,
    is_traced,
    on_device,
)
from jaxdp.core.progress import progress_bar
from jaxdp.core.pytrees import STATIC, model
from jaxdp.models.step import Results, Space, Step
from jaxdp.textbook.model import MDP
from jaxdp.unstable.draws import draws, draws_without_last_argument, is_key
from jaxdp.unstable.internals import eagerly
from jaxdp.unstable.tracing import Traced, digest, trace

_QUIET_SECONDS = 2
"""A search shows its progress only if it takes longer."""
_MOST_WORDS = 2**24
"""With no `max_states`, the states may fill this many 32-bit words. The search then stays under a
gigabyte."""

# Besides ABSENT, these stand for next states that make a rebuilt model invalid.
_RANDOM, _TOO_SOON = -2, -3


@model
class Exploration:
    """What `explore` found: a pytree, with the methods `index(state)` and `rebuild(params)`.

    Printing it tells whether the model is an estimate, and whether it stops at a horizon.

    Attributes:
        mdp: the model of the reachable states.
        states: those states, stacked along a first axis of length S. Of the states that `identify`
            counts as one, this is the first that was found.
        notes: a sentence for each way in which the model is not the whole simulator, exactly.
    """

    mdp: MDP
    states: Any
    keys: Input
    slots: Input
    depths: Input
    packed: PackedStep
    ends: Traced | None
    """With `dead_ends`, the user's `terminal`, since that of `packed` includes the dead ends."""
    functions: Functions = dataclasses.field(metadata=STATIC)
    """Kept for a `rebuild` with parameters of other types than the traces take."""
    horizon: int | None = dataclasses.field(metadata=STATIC)
    notes: tuple[str, ...] = dataclasses.field(metadata=STATIC)

    def index(self, state: Any) -> Array:
        """The number of one state, or -1 if it was not reached. `vmap` it for many."""
        packing = self.packed.packing
        state = packing.structure.unflatten(packing.leaves(state, "state"))
        return _index(self.packed, self.slots, self.keys, state)

    def rebuild(self, params: Any) -> MDP:
        """The model of the same states under other `params`, which may be traced.

        It is invalid if they lead to a state that the search did not find, or make a random draw
        matter. `identify` is checked again, but only if they are concrete.
        """
        packed, params = self._step_for(params)
        step, space = packed.step, Space(self.mdp.num_states)

        def by_number(function: Function | None) -> Any:
            def call(params: Any, number: Array, *indices: Array) -> Any:
                state = jax.tree.map(lambda x: x[number], self.states)
                return function(params, state, *map(jnp.int32, indices))  # type: ignore[misc]

            return None if function is None else call

        def transition(params: Any, number: Array, action: Array, event: Array) -> tuple[Any, ...]:
            results = by_number(step.result)(params, number, action, event)
            results = results._replace(next_state=self.index(results.next_state))
            if packed.checks_draws:
                is_random = by_number(packed.is_random)(params, number, action, event)
                results = _lead_to(_RANDOM, is_random, results)
            if self.horizon is not None:
                results = self._stop_at_horizon(number, results)
            return results[: 3 if results.done is None else 4]

        def feasible(params: Any, number: Array, action: Array) -> Array:
            allowed = jnp.asarray(by_number(step.feasible)(params, number, action), bool)
            return (
                allowed if self.horizon is None else allowed | (self.depths[number] == self.horizon)
            )

        functions = transition, step.feasible and feasible, by_number(step.terminal)
        sizes = step.num_actions, step.num_events
        check_function_size(space.count, *sizes, space.count)
        traced = trace_numbered(functions, params, sizes, space, space)
        checks = Checks()
        start = checks.start(self.mdp.start, space.count, precision_of(step, params))
        mdp = from_step(checks, traced, params, start, _RebuiltNames(found=self))
        if packed.identify is not None and not is_traced(self, packed, params):
            count = np.count_nonzero(np.asarray(self.depths) == 0)
            starts = jax.tree.map(lambda x: np.asarray(x)[:count], (self.states, start))
            limits = Limits(self.horizon, space.count)
            _search_from(packed, params, starts, limits, merges=True, progress=False)
        return mdp if self.ends is None else mark_ended(mdp, self.ends, params, self.states)

    def _stop_at_horizon(self, number: Array, results: Results) -> Results:
        """End the episode at the horizon, as the search did, and allow no shorter way there."""
        depth, (probability, successor, reward, done) = self.depths[number], results
        is_too_soon = (successor >= 0) & (self.depths[successor] > depth + 1)
        at_end = depth == self.horizon
        return Results(
            jnp.where(at_end, 1 / self.packed.step.num_events, probability),
            jnp.where(is_too_soon, _TOO_SOON, successor),
            jnp.where(at_end, jnp.zeros_like(reward), reward),
            at_end if done is None else at_end | done,
        )

    def _step_for(self, params: Any) -> tuple[PackedStep, Any]:
        """A trace of the step that takes these parameters, and the parameters in its types."""
        packed = self.packed
        like = packed.step.function.program.arguments[0]
        structure: Any = jax.tree.structure(like)
        if structure != jax.tree.structure(params):
            raise ValueError(f"params must be like those given to explore, {like}")

        def cast(x: Input, old: Any) -> Array:
            dtype = old.dtype if jnp.issubdtype(old.dtype, jnp.floating) else None
            with jax.ensure_compile_time_eval():  # Concrete parameters stay so under `jit`.
                return jnp.asarray(x, dtype)

        params = jax.tree.map(cast, params, like)
        pairs = zip(jax.tree.leaves(params), jax.tree.leaves(like), strict=True)
        if all((new.shape, new.dtype) == (old.shape, old.dtype) for new, old in pairs):
            return packed, params

        if self.ends is not None:
            raise ValueError(
                f"with dead_ends=True, params must keep the types of explore's, {like}"
            )
        # A price of 2 was traced as an integer, so 2.75 needs a new trace of the same functions.
        sizes = packed.step.num_actions, packed.step.num_events
        again = trace_step(self.functions, like, packed.packing, sizes)[0]
        describe: Any = jax.tree.structure if is_traced(again, packed) else digest
        if describe(again) != describe(packed.step):
            raise ValueError(
                f"params have other types than those given to explore, {like}, so step must be "
                "traced again, but what it reads has changed since. Explore again"
            )
        traces = trace_functions(self.functions, params, packed.packing.like, INDEX)
        return dataclasses.replace(packed, step=Step(*traces, *sizes)), params

    def __repr__(self) -> str:
        return "\n".join([f"Exploration({self.mdp!r})", *self.notes])


def _lead_to(successor: int, where: Array, results: Results) -> Results:
    """The results, with this next state and no end wherever the condition holds."""
    done = None if results.done is None else results.done & ~where
    return results._replace(next_state=jnp.where(where, successor, results.next_state), done=done)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RebuiltNames(Names):
    """Names the faults of a rebuilt model by the states that the user knows."""

    found: Exploration

    def state(self, space: Space, number: int) -> str:
        state = jax.tree.map(lambda x: np.asarray(x)[number], self.found.states)
        return f"state {describe_state(state)}"

    def missing(self, space: Space, next_state: np.ndarray, where: str) -> str:
        if next_state == _RANDOM:
            return f"with these params, {describe_random(where)}"
        cause = "did not find" if next_state == ABSENT else "found only after more steps"
        return (
            f"with these params, step leads from {where} to a state that the search {cause}. "
            "Explore again, with params under which every such transition can happen"
        )


@jax.jit
def _index(packed: PackedStep, slots: Array, keys: Array, state: Any) -> Array:
    _, key, is_exact = packed.words(state, "state")
    return jnp.where(is_exact, look_up(slots, keys, key), ABSENT)


def explore(
    step: StepFunction,
    params: Any = None,
    *,
    start: Any = None,
    starts: tuple[Any, Input] | None = None,
    num_actions: int,
    num_events: int = 1,
    feasible: Callable[[Any, Any, Array], Input] | None = None,
    terminal: Callable[[Any, Any], Input] | None = None,
    dead_ends: bool = False,
    identify: Callable[[Any], Any] | None = None,
    horizon: int | None = None,
    samples: int | None = None,
    seed: int = 0,
    max_states: int | None = MAX_STATES,
    check_keys: bool = True,
    progress: bool = True,
) -> Exploration:
    """The model of the states that a simulator can reach, with the map between the two.

    The search runs on the host, so it cannot be traced. `Exploration.rebuild` can.

    Args:
        step: as in `function_mdp`, but a state is any pytree of arrays, with the types of the
            start, and actions and events are int32. The successor of a transition that is done, or
            has probability 0, is not expanded.
        params: a pytree that is passed to the functions.
        start: the first state. It gets the number 0.
        starts: in place of `start`, a pair: N states stacked along a first axis, and their N
            chances.
        num_actions: actions run from 0.
        num_events: events run from 0. All chance must come from them.
        feasible: `feasible(params, state, action)`, whether an action is available.
        terminal: `terminal(params, state)`, whether a state is worth exactly 0.
        dead_ends: as in `dense_mdp`.
        identify: states with equal `identify(state)`, a pytree of arrays, count as one. The true
            step is then run on other states than the first of each kind, and in rollouts of up to
            1,000 steps. If it behaves differently there, the model is refused.
        horizon: find only the states within so many steps of a start. Plans of up to so many
            decisions from a start are exact. In the farthest states, every action ends the episode.
        samples: estimate the model from so many PRNG keys of equal weight. The step gets a key as
            its event, and returns a probability of 1. Equal outcomes are merged.
        seed: from which those keys are made.
        max_states: the search stops with an error once it has found more. With None it stops at
            64 MB of states, or as soon as they look continuous.
        check_keys: if `step` draws from a key of its own, whether to repeat every transition with
            other draws, and to refuse the simulator if any of them changes the outcome.
        progress: whether to count the states on standard error after two seconds, and to name a
            part of the state that keeps growing.

    >>> def double(_, state, action, event):
    ...     return 1.0, {"n": 2 * state["n"] + action}, state["n"] == 5, state["n"] >= 4
    >>> found = jaxdp.explore(double, start={"n": 1}, num_actions=2)
    >>> found.states["n"].tolist(), int(found.index({"n": 5})), int(found.index({"n": 8}))
    ([1, 2, 3, 4, 5, 6, 7], 4, -1)
    """
    functions: Functions = step, feasible, terminal
    starts = check_starts(start, starts)
    packing = Packing.of_stacked(starts[0])
    sizes = check_count("num_actions", num_actions), check_count("num_events", num_events)
    limits = check_limits(horizon, max_states, otherwise=_MOST_WORDS // packing.width)
    notes = describe_horizon(limits.horizon)
    if samples is not None:
        if sizes[1] != 1:
            raise ValueError("samples takes the place of num_events, so pass only one of them")
        sizes = sizes[0], check_count("samples", samples)
        functions = _with_keys(step, sizes[1], check_count("seed", seed, 0)), feasible, terminal
        notes = f"The model is an estimate from {sizes[1]:,} samples of each step.", *notes
    check_function_size(1, *sizes)
    functions = end_functions(dead_ends, functions, sizes, INDEX.dtype)
    traced, packing = trace_step(functions, params, packing, sizes)
    if check_keys and samples is not None and draws_without_last_argument(traced.function):
        raise ValueError(
            "step draws from a key that does not come from its event, so every sample would get "
            "the same numbers. Draw from the event, or pass check_keys=False if that is meant"
        )
    checks_draws = check_keys and samples is None and draws(traced.function)
    identity = None if identify is None else trace(identify, packing.like)
    packed = PackedStep(traced, identity, packing, checks_draws)
    if is_traced(packed, params, starts):
        raise ValueError(
            "explore searches on the host, so its inputs cannot be traced. Explore once outside "
            "jit, vmap and grad, and call the result's rebuild(params) inside"
        )
    mdp, found = _search_from(packed, params, starts, limits, samples is not None, progress)
    states, table = packing.unpack(found.states[: found.count]), found.numbering
    arrays = states, table.words[: found.count], table.slots, found.depths[: found.count]
    ends = trace(terminal or (lambda *_: False), params, packing.like) if dead_ends else None
    mdp = mdp if ends is None else mark_ended(mdp, ends, params, states)
    return on_device(Exploration(mdp, *arrays, packed, ends, functions, limits.horizon, notes))


def _search_from(
    packed: PackedStep,
    params: Any,
    starts: tuple[Any, Input],
    limits: Limits,
    merges: bool,
    progress: bool,
) -> tuple[MDP, Found]:
    """The checked model of a traced step, and its states."""
    with eagerly():
        words, keys, is_exact = jax.device_get(pack_states(packed, starts[0]))
        if not is_exact.all():
            raise ValueError("start holds NaN")
        found = Found(words, None if packed.identify is None else keys, limits.horizon)
        simulator = JaxSimulator(packed, on_device(params))
        return find_model(simulator, found, starts[1], limits, merges, progress), found


def find_model(
    simulator: Simulator, found: Found, chances: Input, limits: Limits, merges: bool, progress: bool
) -> MDP:
    """Search from the starts in `found`, which have these chances, and check the result."""
    with progress_bar("states", None, show=progress, delay=_QUIET_SECONDS) as bar:
        given = search(simulator, found, limits, merges, bar)
        bar.set_postfix_str("all found, now checking", refresh=False)
        bar.update(0)
        simulator.finish_checks()
        check_identity(simulator, found, given)
        simulator.finish_checks()
    return sparse_mdp(
        given.next_states,
        given.probabilities,
        given.rewards,
        done=given.done if given.done.any() else None,
        terminal=given.terminal,
        action_mask=given.mask,
        start=np.bincount(found.starts, chances, minlength=found.count),
        max_states=limits.max_states,
    )


def check_limits(horizon: Any, max_states: Any, otherwise: int) -> Limits:
    """With no `max_states`, the limit is `otherwise`, and continuous states need a horizon."""
    horizon = None if horizon is None else check_count("horizon", horizon)
    if max_states is None:
        return Limits(horizon, otherwise, refuses_continuous=horizon is None)
    return Limits(horizon, check_count("max_states", max_states))


def describe_horizon(horizon: int | None) -> tuple[str, ...]:
    """The note for a model that stops at a horizon, if it does."""
    note = f"It is exact only for plans of up to {horizon} decisions from a start."
    return () if horizon is None else (note,)


def check_starts(start: Any, starts: tuple[Any, Input] | None) -> tuple[Any, Input]:
    """The first states, stacked, and their chances."""
    if (start is None) == (starts is None):
        raise ValueError("pass either start, one state, or starts=(stacked states, their chances)")
    if starts is not None and not (isinstance(starts, tuple | list) and len(starts) == 2):
        raise ValueError("starts must be a pair: the stacked states, and their chances")
    states, chances = (start, [1.0]) if starts is None else starts
    if any(map(is_key, jax.tree.leaves(states))):
        raise ValueError(
            "start holds a PRNG key, which would make every state a new one. Leave the key out of "
            "the state, and either pass samples or list each random outcome as an event"
        )
    states = jax.tree.map(lambda x: as_array("start", x)[None if starts is None else ...], states)
    chances = as_array("the chances in starts", chances, np.float64)
    check_shape("the chances in starts", chances, {"[N]": (None,)})
    if {x.shape[:1] for x in jax.tree.leaves(states)} != {chances.shape}:
        raise ValueError(
            f"every array in starts needs a first axis of {len(chances)}, one a chance"
        )
    return states, Checks().start(chances, len(chances), np.float64)


def _with_keys(step: Function, samples: int, seed: int) -> Function:
    """A step with numbered events, from one whose event is a PRNG key."""

    def numbered(params: Any, state: Any, action: Array, event: Array) -> tuple[Any, ...]:
        results = step(params, state, action, jax.random.fold_in(jax.random.key(seed), event))
        check_results("step", results, {"probability": (), "next_state": None, "reward": ()})
        return results[0] / samples, *results[1:]

    return numbered
