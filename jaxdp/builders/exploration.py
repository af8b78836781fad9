"""A model from a simulator: the states that its step function can reach, found breadth first."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxdp.builders import randomness
from jaxdp.builders.function import StepFunction as Step
from jaxdp.builders.function import function_mdp
from jaxdp.builders.numbering import ABSENT, Numbering, Packing, look_up
from jaxdp.builders.rows import Given, Padded, Wording, check_rows
from jaxdp.builders.sparse import check_lists_size, sparse_mdp
from jaxdp.builders.steps import check_results, trace_functions
from jaxdp.core.checks import (
    MAX_STATES,
    Checks,
    Input,
    as_array,
    check_count,
    check_shape,
    is_traced,
    on_device,
    precision,
    sum_tolerance,
)
from jaxdp.core.progress import progress_bar
from jaxdp.models.base import MDP, STATIC, model
from jaxdp.models.step import Results
from jaxdp.unstable.internals import eagerly
from jaxdp.unstable.tracing import Traced, trace

_BLOCK_WORDS = 2**11, 2**15, 2**19
"""A frontier is expanded in blocks whose successors take about this many words. Each size is one
compilation, and is used once the frontier would fill a quarter of it."""
_QUIET_SECONDS = 2
_SHOWN_ENTRIES = 8
"""A message gives only the shape of a longer array."""


@model
class Simulator:
    """The traces of a user's functions, on states that are packed into words."""

    step: Traced
    feasible: Traced | None
    terminal: Traced | None
    packing: Packing = dataclasses.field(metadata=STATIC)
    num_actions: int = dataclasses.field(metadata=STATIC)
    num_events: int = dataclasses.field(metadata=STATIC)

    def rows(self, params: Any, state: Any, step: Any) -> tuple[Results, Array]:
        """One state's results `[A, E]` by this step, and whether each successor can be packed."""

        def one(action: Array, event: Array) -> tuple[Results, Array]:
            probability, next_state, *rest = step(params, state, action, event)
            words, is_exact = self.packing.pack(self.packing.leaves(next_state, "next_state"))
            return Results(
                probability, words, rest[0], jnp.asarray((*rest, False)[1], bool)
            ), is_exact

        over_both = jax.vmap(jax.vmap(one, (None, 0)), (0, None))
        return over_both(
            *(jnp.arange(n, dtype=jnp.int32) for n in (self.num_actions, self.num_events))
        )

    def choices(self, params: Any, state: Any) -> tuple[Array, Array]:
        """Whether a state is terminal, and which of its actions are feasible."""
        terminal, mask = jnp.bool_(False), jnp.ones(self.num_actions, bool)
        if self.terminal is not None:
            terminal = self.terminal(params, state)
        if self.feasible is not None:
            actions = jnp.arange(self.num_actions, dtype=jnp.int32)
            mask = jax.vmap(functools.partial(self.feasible, params, state))(actions)
        return terminal != 0, mask != 0


@model
class Exploration:
    """What `explore` found: a pytree, with the methods `index(state)` and `rebuild(params)`.

    Attributes:
        mdp: the model of the reachable states.
        states: those states, stacked along a first axis of length S.
    """

    mdp: MDP
    states: Any
    words: Input
    slots: Input
    simulator: Simulator

    def index(self, state: Any) -> Array:
        """The number of one state, or -1 if it was not reached. `vmap` it for many."""
        packing = self.simulator.packing
        return _index(self.slots, self.words, packing, packing.leaves(state, "state"))

    def rebuild(self, params: Any) -> MDP:
        """The model of the same states under other `params`, which may be traced.

        It is invalid if they make a state reachable that the search did not find.
        """
        simulator = self.simulator

        def by_number(function: Any) -> Any:
            def call(params: Any, number: Array, *rest: Array) -> Any:
                return function(
                    params, simulator.packing.unpack(self.words[number]), *map(jnp.int32, rest)
                )

            return function and call

        def step(*args: Any) -> tuple[Any, ...]:
            probability, next_state, *rest = by_number(simulator.step)(*args)
            return probability, self.index(next_state), *rest

        like = simulator.step.program.arguments[0]
        structure: Any = jax.tree.structure(like)
        if structure != jax.tree.structure(params):
            raise ValueError(f"params must be like those given to explore, {like}")
        return function_mdp(
            step,
            jax.tree.map(lambda x, old: jnp.asarray(x, old.dtype), params, like),
            states=self.mdp.num_states,
            num_actions=simulator.num_actions,
            num_events=simulator.num_events,
            feasible=by_number(simulator.feasible),
            terminal=by_number(simulator.terminal),
            start=self.mdp.start,
            max_states=self.mdp.num_states,
        )

    def __repr__(self) -> str:
        return f"Exploration({self.mdp!r})"


@functools.partial(jax.jit, static_argnames="packing")
def _index(slots: Array, known: Array, packing: Packing, leaves: list[Array]) -> Array:
    words, is_exact = packing.pack(leaves)
    return jnp.where(is_exact, look_up(slots, known, words), ABSENT)


def explore(
    step: Step,
    params: Any = None,
    *,
    start: Any = None,
    starts: tuple[Any, Input] | None = None,
    num_actions: int,
    num_events: int = 1,
    feasible: Callable[[Any, Any, Array], Input] | None = None,
    terminal: Callable[[Any, Any], Input] | None = None,
    max_states: int = MAX_STATES,
    check_keys: bool = True,
    progress: bool = True,
) -> Exploration:
    """The model of the states that a simulator can reach, with the map between the two.

    The search runs on the host, so it cannot be traced. `Exploration.rebuild` can.

    Args:
        step: as in `function_mdp`, but a state is any pytree of arrays. The successor of a
            transition that is done, or has probability 0, is not expanded.
        params: a pytree that is passed to the functions.
        start: the first state. It gets the number 0.
        starts: in place of `start`, a pair: N states stacked along a first axis, and their N
            chances.
        num_actions: actions run from 0.
        num_events: events run from 0. All chance must come from them.
        feasible: `feasible(params, state, action)`, whether an action is available.
        terminal: `terminal(params, state)`, whether a state is worth exactly 0.
        max_states: the search stops with an error once it has found more.
        check_keys: if `step` calls `jax.random`, whether to repeat every transition with 32 other
            draws, and to refuse the simulator if any of them changes the outcome.
        progress: whether to count the states on standard error, after two seconds.

    >>> def double(_, state, action, event):
    ...     return 1.0, {"n": 2 * state["n"] + action}, state["n"] == 5, state["n"] >= 4
    >>> found = jaxdp.explore(double, start={"n": 1}, num_actions=2)
    >>> found.states["n"].tolist(), int(found.index({"n": 5})), int(found.index({"n": 8}))
    ([1, 2, 3, 4, 5, 6, 7], 4, -1)
    """
    stacked, chances = _starts(start, starts)
    sizes = check_count("num_actions", num_actions), check_count("num_events", num_events)
    max_states = check_count("max_states", max_states)
    traced, packing = _trace(step, params, stacked)
    index = jax.ShapeDtypeStruct((), np.int32)
    tests = trace_functions(step, feasible, terminal, params, packing.like, index)[1:]
    simulator = Simulator(traced, *tests, packing, *sizes)
    if is_traced(simulator, params, stacked, chances):
        raise ValueError(
            "explore searches on the host, so its inputs cannot be traced. Explore once outside "
            "jit, vmap and grad, and call the result's rebuild(params) inside"
        )
    with eagerly():  # Now, even under the caller's jit.
        first, is_exact = jax.device_get(_pack_all(packing, jax.tree.leaves(stacked)))
        if not is_exact.all():
            raise ValueError("start holds NaN")
        numbering = Numbering(first.shape[1])
        numbers = numbering.add(first)
        tries = check_keys and randomness.draws(traced.program.jaxpr)
        given = _search(simulator, on_device(params), numbering, max_states, tries, progress)
    mdp = sparse_mdp(
        given.next_states,
        given.probabilities,
        given.rewards,
        done=given.done if given.done.any() else None,
        terminal=given.terminal,
        action_mask=given.mask,
        start=np.bincount(numbers, chances, minlength=numbering.count),
        max_states=max_states,
    )
    words = numbering.words[: numbering.count]
    return on_device(Exploration(mdp, packing.unpack(words), words, numbering.slots, simulator))


def _starts(start: Any, starts: tuple[Any, Input] | None) -> tuple[Any, Input]:
    """The first states, stacked, and their chances."""
    if (start is None) == (starts is None):
        raise ValueError("pass either start, one state, or starts=(stacked states, their chances)")
    if starts is not None and not (isinstance(starts, tuple | list) and len(starts) == 2):
        raise ValueError("starts must be a pair: the stacked states, and their chances")
    states, chances = (start, [1.0]) if starts is None else starts
    if any(map(randomness.is_key, jax.tree.leaves(states))):
        raise ValueError(
            "start holds a PRNG key, which would make every state a new one. Leave the key out of "
            "the state, and list each random outcome as an event with its probability"
        )
    states = jax.tree.map(lambda x: as_array("start", x)[None if starts is None else ...], states)
    chances = as_array("the chances in starts", chances, np.float64)
    check_shape("the chances in starts", chances, {"[N]": (None,)})
    if {x.shape[:1] for x in jax.tree.leaves(states)} != {chances.shape}:
        raise ValueError(
            f"every array in starts needs a first axis of {len(chances)}, one a chance"
        )
    return states, Checks().start(chances, len(chances), np.float64)


def _trace(step: Step, params: Any, stacked: Any) -> tuple[Traced, Packing]:
    """Trace the step, with types for the state that hold its successors too."""
    leaves, structure = jax.tree.flatten(stacked)
    dtypes = tuple(jax.dtypes.canonicalize_dtype(x.dtype) for x in leaves)
    packing = Packing(structure, tuple(x.shape[1:] for x in leaves), dtypes)
    index = jax.ShapeDtypeStruct((), np.int32)
    while True:
        traced = trace(step, params, packing.like, index, index)
        check_results(
            "step", traced.program.outputs, {"probability": (), "next_state": None, "reward": ()}
        )
        checked = functools.partial(packing.leaves, name="next_state")
        found = jax.eval_shape(checked, traced.program.outputs[1])
        dtypes = tuple(map(jnp.result_type, packing.dtypes, found))
        if dtypes == packing.dtypes:
            return traced, packing
        packing = packing._replace(dtypes=dtypes)


@functools.partial(jax.jit, static_argnames="packing")
def _pack_all(packing: Packing, leaves: list[Array]) -> tuple[Array, Array]:
    cast = [x.astype(dtype) for x, dtype in zip(leaves, packing.dtypes, strict=True)]
    return jax.vmap(packing.pack)(cast)


@functools.partial(jax.jit, static_argnames="tries")
def _expand(simulator: Simulator, params: Any, block: Array, tries: bool) -> Any:
    """For each state of a block: its results, its choices, and its transitions that misbehave."""

    def expand(words: Array) -> Any:
        state = simulator.packing.unpack(words)
        results, is_exact = simulator.rows(params, state, simulator.step)

        def redrawn(trial: Array) -> Results:
            step = functools.partial(randomness.redrawn, simulator.step, trial)
            return simulator.rows(params, state, step)[0]

        def compare(trial: Array, carry: tuple[Results, Array]) -> tuple[Results, Array]:
            # Trials are compared with each other, since one piece of code rounds them all alike.
            (old, varies), new = carry, redrawn(trial)
            moves = (new.next_state != old.next_state).any(-1) & ~new.done
            changes = moves | (new.reward != old.reward) | (new.done != old.done)
            changes = (changes & (new.probability > 0)) | (new.probability != old.probability)
            return new, varies | (changes & (trial > 0))

        varies = jnp.zeros_like(is_exact)
        if tries:
            varies = lax.fori_loop(0, randomness.TRIALS, compare, (results, varies))[1]
        return results, simulator.choices(params, state), is_exact, varies

    return jax.vmap(expand)(block)


def _search(
    simulator: Simulator, params: Any, numbering: Numbering, limit: int, tries: bool, show: bool
) -> Given:
    """Expand the states in the order of their numbers, until none is left."""
    shape = simulator.num_actions, simulator.num_events
    sizes = [max(1, n // (shape[0] * shape[1] * numbering.words.shape[1])) for n in _BLOCK_WORDS]
    chance, _, reward, *_ = simulator.step.program.outputs
    dtype = precision(params, otherwise=precision(chance, reward))
    parts, begin = [], 0
    with progress_bar("states", None, show=show, delay=_QUIET_SECONDS) as bar:
        while waiting := numbering.count - begin:
            size = max(n for n in sizes if n <= 4 * waiting or n == sizes[0])
            count = min(size, waiting)
            block = numbering.words[begin : begin + count].take(np.arange(size), 0, mode="clip")
            found = _expand(simulator, params, block, tries)
            found = jax.tree.map(lambda x, count=count: np.asarray(x)[:count], found)
            parts.append(_numbered(simulator.packing, block, found, numbering, dtype))
            begin += count
            bar.update(count)
            if numbering.count > limit:
                newest = _described(simulator.packing, numbering.words[numbering.count - 1])
                raise ValueError(
                    f"explore has found more than max_states = {limit:,} states, the newest being "
                    f"{newest}. Take any counter, running total or key out of the state, or pass "
                    "a higher max_states"
                )
            check_lists_size((numbering.count, *shape), dtype)
    return Given(*map(np.concatenate, zip(*parts, strict=True)))


def _numbered(
    packing: Packing, block: np.ndarray, found: Any, numbering: Numbering, dtype: np.dtype
) -> Given:
    """Check the rows of a block, and number the successors that can be reached."""
    (chances, words, rewards, done), (terminal, mask), is_exact, varies = found

    def describe(state: int, action: int | None = None) -> str:
        row = "" if action is None else f", action {action}"
        return f"state {_described(packing, block[state])}{row}"

    has_odd_rewards = not np.isfinite(rewards).all()
    used = mask & ~terminal[:, None]
    if has_odd_rewards:
        used &= ~((rewards == -np.inf) & (chances > 0)).any(-1)
        # An impossible event may well compute nonsense.
        rewards = np.where((chances == 0) & ~np.isfinite(rewards), 0, rewards)
    checks, length = Checks(), chances.shape[-1]
    given = Given(chances.astype(dtype), rewards.astype(dtype), terminal, mask, None, done)
    # `sparse_mdp` checks all rows in the end. A block that looks wrong is checked now, to name
    # the state as the user knows it.
    is_off = ~(abs(np.einsum("sae->sa", given.probabilities) - 1) <= sum_tolerance(length)) & used
    if has_odd_rewards or is_off.any() or (chances < 0).any() or not mask.any(1).all():
        names = "step's probabilities", "step's rewards"
        advice = f". Events run from 0 to num_events - 1, and num_events is {length}"
        wording = Wording(*names, mask="feasible", describe=describe, if_short=advice)
        check_rows(checks, Padded(length), given, wording, num_states=0)
    used = used[..., None]
    goes_on = used & (chances > 0) & ~done
    checks.require(is_exact | ~goes_on, lambda s, a, _: f"next_state holds NaN at {describe(s, a)}")
    checks.require(
        ~(varies & used),
        lambda s, a, _: (
            f"step depends on random numbers at {describe(s, a)}, so one key would show only one "
            "of the outcomes. List each as an event with its probability, return the mean of a "
            "noisy reward, and keep keys out of the state"
        ),
    )
    successors = np.zeros(chances.shape, np.int32)
    successors[goes_on] = numbering.add(
        words.reshape(goes_on.size, -1).compress(goes_on.ravel(), 0)
    )
    return given._replace(next_states=successors)


def _described(packing: Packing, words: np.ndarray) -> str:
    def brief(x: np.ndarray) -> Any:
        return x.tolist() if x.size <= _SHOWN_ENTRIES else f"{x.dtype}{list(x.shape)}"

    return repr(jax.tree.map(brief, packing.unpack(words)))
