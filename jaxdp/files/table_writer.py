"""Models as tables with one row for each transition."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.files.labelled import Labelled
from jaxdp.files.writing import whole, write_csv
from jaxdp.models.base import MDP
from jaxdp.models.ragged import RaggedMDP
from jaxdp.models.sparse import SparseMDP


def write_table(path: Path, labelled: Labelled) -> None:
    """Write CSV or Parquet."""
    mdp = labelled.mdp
    state, action, next_state, probability = _moves(mdp)
    start, rewards = np.asarray(mdp.start), np.asarray(mdp.rewards)
    # A terminal state needs a row only if nothing else would name it, or to carry its start.
    is_named = np.bincount(next_state, minlength=mdp.num_states) > 0
    is_silent = np.asarray(mdp.terminal) & is_named & (start == 0)
    ending = np.where(np.asarray(mdp.available) & ~is_silent[None], mdp.ending, 0)
    ended_action, ended_state = np.nonzero(ending)
    done = np.arange(len(state) + len(ended_state)) >= len(state)
    state, next_state = np.r_[state, ended_state], np.r_[next_state, ended_state]
    action = np.r_[action, ended_action]
    probability = np.r_[probability, ending[ended_action, ended_state]]

    states, actions = np.asarray(labelled.states), np.asarray(labelled.actions)
    columns = {
        "state": states[state],
        "action": actions[action],
        "next_state": states[next_state],
        "probability": probability,
        "reward": rewards[action, state],
    }
    if done.any():
        columns["done"] = done
    if start[0] != 1 or (states != np.sort(states)).any():
        columns["start"] = start[state]
    order = np.lexsort((action, state))
    columns = {name: column[order] for name, column in columns.items()}
    if path.suffix.lower() == ".csv":
        write_csv(path, columns)
        return
    import duckdb  # noqa: PLC0415, importing jaxdp loads no table library

    with whole(path) as scratch, duckdb.connect() as database:
        plain = {k: x.astype(object) if x.dtype.kind == "U" else x for k, x in columns.items()}
        database.register("model", plain)
        database.table("model").write_parquet(str(scratch))


def _moves(mdp: MDP) -> list[np.ndarray]:
    """The state, action, next state and probability of every way to continue."""
    kind = SparseMDP if isinstance(mdp, SparseMDP) else type(mdp)  # Pieces are listed below.
    rows_of = jax.jit(jax.vmap(kind.successors_of, (None, 0)))
    blocks = min(mdp.num_states, 1 + mdp.work // 2**22)
    parts: list[tuple[Any, ...]] = []
    for states in np.array_split(np.arange(mdp.num_states, dtype=np.int32), blocks):
        successors, chances = map(np.asarray, rows_of(mdp, jnp.asarray(states)))
        s, a, k = np.nonzero(chances)
        parts.append((states[s], a, successors[s, a, k], chances[s, a, k]))
    if isinstance(mdp, RaggedMDP):
        pieces = jax.device_get(mdp)
        b, w = np.nonzero(pieces.piece_probabilities)
        rows = pieces.piece_state[b], pieces.piece_action[b]
        parts.append((*rows, pieces.piece_successors[b, w], pieces.piece_probabilities[b, w]))
    return [np.concatenate(column) for column in zip(*parts, strict=True)]
