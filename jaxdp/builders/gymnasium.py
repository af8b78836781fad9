"""Models from Gymnasium's transition tables. Gymnasium itself is never imported."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdp.builders.transitions import build
from jaxdp.core.checks import MAX_STATES, Input, check_size
from jaxdp.models.transitions import Transitions
from jaxdp.textbook.model import MDP

_NEUTRAL_WRAPPERS = {
    "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo",
    "RenderCollection", "HumanRendering", "Autoreset",
}  # fmt: skip
"""Wrappers with their own `step` that leave rewards and transitions alone."""


def from_gymnasium(env_or_table: Any, *, start: Input = None, max_states: int = MAX_STATES) -> MDP:
    """A model from an environment, or from its table `P`.

    `P[s][a]` is a list of `(probability, next_state, reward, done)`, and `P` may be made of dicts
    or lists. A time limit is not part of the model: use `backward_induction` for one. States keep
    the numbers of the unwrapped environment. An environment is refused if it has no table, or if
    the table may not describe it: under a wrapper that changes rewards or actions, or in a subclass
    that overrides `step`. One that overrides `reset` needs `start`.

    Args:
        env_or_table: the environment, wrapped or not, or its table.
        start: by default the environment's `initial_state_distrib`, or else state 0.
        max_states: larger models are refused.

    >>> import gymnasium
    >>> lake = jaxdp.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    >>> round(float(lake.start @ jaxdp.solve(lake, 0.99).value), 6)
    0.542026
    """
    table = env_or_table
    if not isinstance(table, Mapping | Sequence):
        env = _described_by_table(env_or_table)
        table = env.P
        if start is None:
            _check_reset(env_or_table, env)
            start = getattr(env, "initial_state_distrib", None)
    if isinstance(table, str):
        raise ValueError(f"env_or_table is a string; pass gymnasium.make({table!r})")
    check_size(len(table), max_states)
    rows = [
        _entry(state, action, outcome)
        for state, actions in _items(table, "P")
        for action, outcomes in _items(actions, f"P[{state}]")
        for _, outcome in _items(outcomes, f"P[{state}][{action}]")
    ]
    if not rows:
        raise ValueError("env_or_table holds no transitions")
    state, action, probability, next_state, reward, done = map(np.asarray, zip(*rows, strict=True))
    if state.dtype.kind not in "iu" or action.dtype.kind not in "iu":
        raise ValueError("env_or_table must number its states and actions from 0")
    num_states = max(table) + 1 if isinstance(table, Mapping) else len(table)
    entries = Transitions(
        state, action, next_state, probability.astype(float), reward.astype(float), done
    )
    return build(entries, num_states, None, start, max_states)


def _items(container: Any, name: str) -> Iterable[tuple[Any, Any]]:
    if isinstance(container, Mapping):
        return container.items()
    if not isinstance(container, Iterable):
        raise ValueError(f"{name} must be a dict or a list, found {container!r}")
    return enumerate(container)


def _entry(state: int, action: int, outcome: Any) -> tuple[Any, ...]:
    if not isinstance(outcome, Sequence | np.ndarray) or len(outcome) != 4:
        raise ValueError(
            f"P[{state}][{action}] must list (probability, next_state, reward, done), "
            f"found {outcome!r}"
        )
    return (state, action, *outcome)


def _described_by_table(env: Any) -> Any:
    """The unwrapped environment. It is refused if its steps may differ from its table."""
    core = getattr(env, "unwrapped", env)
    name = getattr(getattr(core, "spec", None), "id", type(core).__name__)
    if not isinstance(getattr(core, "P", None), Mapping | Sequence):
        raise ValueError(
            f"{name} has no transition table (env.unwrapped.P); if its steps are deterministic, "
            "use explore_gymnasium, and otherwise write it as a function_mdp"
        )
    if getattr(core, "fickle_passenger", False):
        raise ValueError(
            f"{name} with fickle_passenger=True changes the destination in step(), which its table "
            "does not describe"
        )
    if owner := _overrider(core, "step"):
        raise ValueError(
            f"{owner} overrides step(), so its table may not describe it; if it does, pass "
            "env.unwrapped.P and start. If its steps are deterministic, explore_gymnasium follows "
            "step() itself"
        )
    for wrapper in _wrappers(env, core):
        if not _is_neutral(wrapper, "step"):
            raise ValueError(
                f"the wrapper {type(wrapper).__name__} may change rewards or actions, which the "
                f"table of {name} does not describe; pass env.unwrapped to solve it without the "
                "wrapper, or if its steps are deterministic, use explore_gymnasium to include it"
            )
    return core


def _check_reset(env: Any, core: Any) -> None:
    """Refuse an environment whose episodes may not begin where `initial_state_distrib` says."""
    owners = [type(x).__name__ for x in _wrappers(env, core) if not _is_neutral(x, "reset")]
    for owner in filter(None, [*owners, _overrider(core, "reset")]):
        raise ValueError(
            f"{owner} overrides reset(), which may move the start; pass start, as one state or a "
            "distribution such as env.unwrapped.initial_state_distrib"
        )


def _wrappers(env: Any, core: Any) -> Iterator[Any]:
    while env is not core:
        yield env
        env = env.env


def _owners(env: Any, method: str) -> list[Any]:
    """Whatever defines a method, beginning with the one that runs: the object, or its classes."""
    return [x for x in (env, *type(env).__mro__) if method in getattr(x, "__dict__", ())]


def _is_gymnasiums(owner: Any, names: Collection[str] | None = None) -> bool:
    """Whether this is one of Gymnasium's own classes, with one of these names."""
    return (
        isinstance(owner, type)
        and owner.__module__.partition(".")[0] in ("gymnasium", "gym")
        and (names is None or owner.__name__ in names)
    )


def _is_neutral(wrapper: Any, method: str) -> bool:
    """Whether a wrapper's method does no more than pass on or relabel observations."""
    # Any of Gymnasium's own wrappers may define `reset`. Only the one for Atari moves the start,
    # and that is refused for its `step` anyway.
    names = {*_NEUTRAL_WRAPPERS, "Wrapper", "ObservationWrapper"} if method == "step" else None
    return all(_is_gymnasiums(owner, names) for owner in _owners(wrapper, method)[:1])


def _overrider(core: Any, method: str) -> str | None:
    """The name of a subclass that overrides this method, if a base class also implements it.

    The table was written to describe the base class, and may not describe the subclass.
    """
    owners = [
        owner
        for owner in _owners(core, method)
        if not _is_gymnasiums(owner, {"Env"})
        and not getattr(getattr(owner, method), "__isabstractmethod__", False)
    ]
    return getattr(owners[0], "__name__", type(core).__name__) if len(owners) > 1 else None
