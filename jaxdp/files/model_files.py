"""`load` and `save`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdp.core.checks import MAX_STATES, is_traced
from jaxdp.files.archive import read_archive, write_archive
from jaxdp.files.labelled import Labelled
from jaxdp.files.table import read_table, write_table
from jaxdp.textbook.model import MDP


def load(
    path: str | os.PathLike[str],
    *,
    rewards: str | os.PathLike[str] | None = None,
    pay_terminal: bool | None = None,
    max_states: int = MAX_STATES,
) -> Labelled:
    """Read a model from a table (CSV or Parquet) or from an `.npz` that `save` wrote.

    A table has one row for each transition, in the columns `state, action, next_state, probability,
    reward`, and optionally `done` and `start`. Labels may be any numbers or words.

    Args:
        path: the file. A CSV file may be compressed, as `.gz`, `.bz2` or `.xz`.
        rewards: a second table, in place of the `reward` column. Its columns are `state, reward`,
            `state, action, reward` or `state, action, next_state, reward`.
        pay_terminal: with rewards by state, whether a terminal state pays its reward in one last
            step, or is worth 0.
        max_states: larger models are refused.

    Returns:
        `.mdp`, with `.states` and `.actions`: the file's labels in ascending order, so that
        `value[i]` belongs to `states[i]`.
    """
    path = _find_file(path)
    other = None if rewards is None else _find_file(rewards)
    try:
        if path.suffix.lower() != ".npz":
            return read_table(path, max_states, other, pay_terminal)
        if other is not None:
            raise ValueError("it holds its own rewards; a table of rewards goes with a table")
        return read_archive(path, max_states)
    except ValueError as error:
        raise ValueError(f"{path.name}: {error}") from None


def _as_path(name: str | os.PathLike[str]) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise ValueError(f"expected the path of a file, found {type(name).__name__}")
    return Path(name).expanduser()


def _find_file(name: str | os.PathLike[str]) -> Path:
    if not (path := _as_path(name)).is_file():
        raise FileNotFoundError(f"there is no file {str(path)!r}")
    return path


def save(
    path: str | os.PathLike[str],
    mdp: MDP | Labelled,
    *,
    states: Sequence[Any] | None = None,
    actions: Sequence[Any] | None = None,
) -> None:
    """Write a model as `.npz`, `.csv` or `.parquet`, whole or not at all.

    An `.npz` gives back exactly the same arrays. A table lists each transition with its reward,
    and gives back the same values up to rounding.

    Args:
        path: the file. Its suffix picks the format.
        mdp: a model, or what `load` returned.
        states: labels for the states; by default their numbers.
        actions: labels for the actions.
    """
    path = _as_path(path)
    if isinstance(mdp, Labelled):
        states = mdp.states if states is None else states
        actions = mdp.actions if actions is None else actions
        mdp = mdp.mdp
    if not isinstance(mdp, MDP) or is_traced(mdp) or mdp.start.ndim != 1 or not mdp.valid:
        raise ValueError("mdp must be one valid, concrete jaxdp model")
    if hasattr(mdp, "mesh"):
        raise ValueError("mdp is split over devices; save the model that was passed to shard")
    states = _check_labels("states", states, mdp.num_states)
    actions = _check_labels("actions", actions, mdp.num_actions)
    writers = {".npz": write_archive, ".csv": write_table, ".parquet": write_table}
    if path.suffix.lower() not in writers:
        raise ValueError(f"path must end in {', '.join(writers)}, found {path.name!r}")
    writers[path.suffix.lower()](path, Labelled(mdp, states, actions))


def _check_labels(name: str, labels: Sequence[Any] | None, count: int) -> Sequence[Any]:
    if labels is None:
        return range(count)
    array = np.asarray(labels)
    if array.shape != (count,) or array.dtype.kind not in "iufU" or len(np.unique(array)) != count:
        raise ValueError(f"{name} must be {count} different numbers or words")
    return array.tolist()
