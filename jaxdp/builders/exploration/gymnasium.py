"""The model of a deterministic Gymnasium environment, found by copying and stepping it.

Gymnasium itself is never imported.
"""

import copy
import dataclasses
import functools
import io
import itertools
import math
import pickle
import random
import reprlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxdp.builders.exploration.explore import check_limits, describe_horizon, find_model
from jaxdp.builders.exploration.growth import Parts, name_parts
from jaxdp.builders.exploration.numbering import ABSENT
from jaxdp.builders.exploration.search import Expansion, Found
from jaxdp.builders.rows import Given
from jaxdp.core.checks import precision
from jaxdp.textbook.model import MDP

MAX_COPIES = 10**5
"""The default limit on states. Each holds a copy of the environment, of typically 10 kB."""
_BLOCK_STATES = 32
"""States are numbered so many at a time, which spreads the cost of calling NumPy."""
_REPEATS = 2**7
"""The k-th step that draws random numbers is repeated `_REPEATS / k` times with other seeds. This
tests a small model well, and adds little to the search of a large one."""
_WATCHED_ENTRIES = 8
"""So many entries of an observation of floats are kept, to tell whether states are continuous."""


@dataclasses.dataclass(frozen=True, repr=False)
class GymnasiumExploration:
    """What `explore_gymnasium` found, with the method `index(env)`.

    Attributes:
        mdp: the model of the reachable states.
        states: what `identify` returned for each.
        notes: as in `Exploration`.
    """

    mdp: MDP
    states: list[Hashable]
    notes: tuple[str, ...]
    identify: Callable[[Any], Hashable]
    numbers: dict[Hashable, int]

    def index(self, env: Any) -> int:
        """The number of the state that an environment is in, or -1 if it was not reached."""
        return self.numbers.get(self.identify(env), ABSENT)

    def __repr__(self) -> str:
        return "\n".join([f"GymnasiumExploration({self.mdp!r})", *self.notes])


def explore_gymnasium(
    env: Any,
    identify: Callable[[Any], Hashable],
    *,
    seed: int = 0,
    horizon: int | None = None,
    max_states: int | None = None,
    progress: bool = True,
) -> GymnasiumExploration:
    """The model of a deterministic Gymnasium environment that can be copied.

    The search takes every action in a copy of every state, and leaves `env` itself alone. An
    environment whose steps prove random is refused. If `identify` keeps the step counter, episodes
    end where they are truncated. Otherwise plan for the time limit with `backward_induction`.

    Args:
        env: the environment, with discrete actions. Its wrappers are part of the model.
        identify: `identify(env)` is a hashable value, and equal values count as one state. It is
            checked as in `explore`.
        seed: the first state is that after `reset(seed=seed)`.
        horizon: as in `explore`.
        max_states: the search stops with an error once it has found more. By default it stops at
            10^5 states, or as soon as they look continuous.
        progress: as in `explore`.

    >>> import gymnasium
    >>> pole = gymnasium.make("CartPole-v1")
    >>> jaxdp.explore_gymnasium(pole, lambda env: tuple(env.unwrapped.state), horizon=4)
    GymnasiumExploration(SparseMDP(31 states, 2 actions, up to 1 successors, float64))
    It is exact only for plans of up to 4 decisions from a start.
    """
    if not all(hasattr(env, name) for name in ("reset", "step", "action_space")):
        raise ValueError(f"env must be what gymnasium.make returns, found {reprlib.repr(env)}")
    if not hasattr(env.action_space, "n") or env.action_space.shape:
        raise ValueError(
            f"the actions are {env.action_space}, but an exact model needs a Discrete space. If "
            "they are continuous, choose finitely many with an ActionWrapper"
        )
    if getattr(env.action_space, "start", 0) != 0:
        raise ValueError(f"actions must be numbered from 0, found {env.action_space}")
    limits = check_limits(horizon, max_states, otherwise=MAX_COPIES)
    simulator = _Copier(identify, int(env.action_space.n))
    first = _Snapshot(env).restore()[0]
    key = simulator.key(first, first.reset(seed=seed)[0])
    start = np.array([[_State(_Snapshot(first), None, key)]], object)
    found = Found(start, np.array([[key]], np.uint32), limits.horizon)
    mdp = find_model(simulator, found, [1.0], limits, merges=False, progress=progress)
    states = [simulator.identities[key] for key in found.numbering.words[: found.count, 0]]
    numbers = {state: number for number, state in enumerate(states)}
    return GymnasiumExploration(mdp, states, describe_horizon(limits.horizon), identify, numbers)


class _Snapshot:
    """An environment at one moment, from which copies can be made."""

    def __init__(self, env: Any) -> None:
        try:  # A pickle is smaller and several times faster, but cannot hold a lambda.
            self.pickled, self.env = pickle.dumps(env, pickle.HIGHEST_PROTOCOL), None
        except (pickle.PicklingError, AttributeError, TypeError):
            self.pickled, self.env = b"", env

    def restore(self) -> tuple[Any, list[Any]]:
        """A copy of the environment, and the random number generators in that copy."""
        objects: dict[int, Any] = {}
        if self.env is None:
            reader = pickle.Unpickler(io.BytesIO(self.pickled))
            env, objects = reader.load(), reader.memo.copy()
        else:
            try:
                env = copy.deepcopy(self.env, objects)
            except (pickle.PicklingError, TypeError, copy.Error) as error:
                raise ValueError(f"env cannot be copied, which the search needs: {error}") from None
        return env, [x for x in objects.values() if _is_generator(x.__class__)]


@functools.lru_cache
def _is_generator(kind: Any) -> bool:
    return issubclass(kind, np.random.BitGenerator | random.Random)


@dataclasses.dataclass(eq=False, slots=True)
class _State:
    """A state, kept as the snapshot before it and the action taken, so that siblings share one."""

    before: _Snapshot
    action: int | None
    key: int


class _Outcome(NamedTuple):
    """What a step did. The key is 0 if the episode is over."""

    key: int
    reward: float
    terminated: bool
    truncated: bool


class _Copier:
    """A `Simulator` whose states are `_State`s, and whose keys number what `identify` returns."""

    def __init__(self, identify: Callable[[Any], Hashable], num_actions: int) -> None:
        self.identify, self.num_actions = identify, num_actions
        self.keys: dict[Hashable, int] = {}
        self.identities: list[Hashable] = []
        self.observations: list[Any] = []
        self.steps_that_drew: set[tuple[int, int]] = set()
        self.seeds = itertools.count()

    def key(self, env: Any, observation: Any = None) -> int:
        """The number of the environment's identity, which may be new."""
        identity = self.identify(env)
        try:
            key = self.keys.setdefault(identity, len(self.keys))
        except TypeError as error:
            raise ValueError(
                f"identify must return a hashable value, such as a tuple of numbers: {error}"
            ) from None
        if key == len(self.identities):
            is_real = isinstance(observation, np.ndarray) and observation.dtype.kind == "f"
            self.identities.append(identity)
            self.observations.append(observation.flat[:_WATCHED_ENTRIES] if is_real else None)
        return key

    def block_size(self, waiting: int) -> int:
        return min(waiting, _BLOCK_STATES)

    def finish_checks(self) -> None:
        """Nothing is left to do, since `expand` checks each step as it takes it."""

    def terminal(self, states: np.ndarray) -> np.ndarray:
        return np.zeros(len(states), bool)

    def expand(self, states: np.ndarray) -> Expansion:
        pairs = [pair for state in states[:, 0] for pair in self._try_all(state)]
        successors, outcomes = zip(*pairs, strict=True)
        shape = len(states), self.num_actions, 1
        keys, rewards, terminated, truncated = (
            np.reshape(field, shape) for field in zip(*outcomes, strict=True)
        )
        given = Given(
            probabilities=np.ones(shape, precision()),
            rewards=rewards.astype(precision()),
            terminal=self.terminal(states),
            mask=np.ones(shape[:2], bool),
            next_states=np.array(successors, object).reshape(*shape, 1),
            done=terminated | truncated,
        )
        return Expansion(given, keys[..., None].astype(np.uint32), truncated & ~terminated)

    def _try_all(self, state: _State) -> Iterator[tuple[_State, _Outcome]]:
        """Take each action in a copy of its own."""
        env = state.before.restore()[0]
        if state.action is not None:
            env.step(state.action)
        snapshot, shared = _Snapshot(env), _global_generator_states()
        for action in range(self.num_actions):
            env, generators = snapshot.restore()
            if action == 0:
                self._check_copy(env, state.key)
            before = _generator_states(generators), shared
            outcome, shared = self._step(env, action), _global_generator_states()
            if not math.isfinite(outcome.reward):
                where = f"in the state {self.describe_key(state.key)}, action {action}"
                raise ValueError(f"rewards must be finite, found {outcome.reward} {where}")
            if (_generator_states(generators), shared) != before:
                self._check_draws(snapshot, state.key, action, outcome)
            yield _State(snapshot, action, outcome.key), outcome

    def _step(self, env: Any, action: int) -> _Outcome:
        observation, reward, terminated, truncated, _ = env.step(action)
        key = 0 if terminated or truncated else self.key(env, observation)
        return _Outcome(key, float(reward), bool(terminated), bool(truncated))

    def _check_copy(self, env: Any, key: int) -> None:
        """Refuse an environment whose copy is not in the state that it should be in."""
        try:
            if (other := self.key(env)) == key:
                return
            found = self.describe_key(other)
        except (AttributeError, TypeError) as error:  # A copy that was made anew has no state yet.
            found = f"an error ({error})"
        raise ValueError(
            f"a copy of env in the state {self.describe_key(key)} gives {found}. Either env cannot "
            "be copied, as with Box2D and MuJoCo, or its steps are random, or identify returns "
            "something that a copy does not share, such as an object"
        )

    def _check_draws(self, snapshot: _Snapshot, key: int, action: int, outcome: _Outcome) -> None:
        """Require that a step which draws random numbers does the same with other numbers."""
        if (key, action) in self.steps_that_drew:
            return
        self.steps_that_drew.add((key, action))
        for trial in range(2 + _REPEATS // len(self.steps_that_drew)):
            env, generators = snapshot.restore()
            for generator in generators:
                _reseed(generator, trial, next(self.seeds))
            if (other := self._step(env, action)) != outcome:
                raise ValueError(
                    f"the steps of env are random: in the state {self.describe_key(key)}, action "
                    f"{action} {self._describe_outcome(outcome)} in one copy, and "
                    f"{self._describe_outcome(other)} in another. Use from_gymnasium if env has a "
                    "table of transitions, or else write its step in JAX for explore"
                )

    def _describe_outcome(self, outcome: _Outcome) -> str:
        ends = outcome.terminated or outcome.truncated
        then = "ends the episode" if ends else f"leads to {self.describe_key(outcome.key)}"
        return f"pays {outcome.reward:.7g} and {then}"

    def describe_key(self, key: int) -> str:
        """What `identify` returned."""
        return repr(self.identities[key])[:200]

    def describe(self, state: np.ndarray) -> str:
        return self.describe_key(state[0].key)

    def parts(self, keys: np.ndarray) -> Parts:
        states = [
            name_parts("identify(env)", self.identities[key])
            | name_parts("observation", self.observations[key])
            for key in keys[:, 0]
        ]
        parts = {name: [x.get(name) for x in states] for name in states[0]}
        kinds = int, float, np.number, np.ndarray
        return {
            name: np.array(x) for name, x in parts.items() if all(isinstance(y, kinds) for y in x)
        }


def _generator_states(generators: list[Any]) -> bytes:
    """The states of random number generators, which change with every draw."""
    return pickle.dumps(
        [x.getstate() if isinstance(x, random.Random) else x.state for x in generators]
    )


def _global_generator_states() -> tuple[Any, ...]:
    """Those of Python's and NumPy's global generators, which no copy takes along."""
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _reseed(generator: Any, trial: int, seed: int) -> None:
    """Give a generator other numbers. In trials 0 and 1 its first is the lowest and the highest."""
    if isinstance(generator, random.Random):
        generator.seed(seed)
        return
    generator.state = state = type(generator)(seed).state
    if trial < 2 and type(generator) is np.random.PCG64:  # Gymnasium's own generator.
        # It advances its 128 bits of state, and returns a rotation of one half XOR the other. Equal
        # halves so give all zeros, and opposite halves all ones.
        half = state["state"]["state"] >> 64
        state["state"]["state"] = half << 64 | half ^ (trial * (2**64 - 1))
        generator.state = state
        generator.advance(2**128 - 1)  # Its period is 2^128, so this is one step back.
