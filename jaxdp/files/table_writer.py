"""Models as tables with one row for each transition."""

from pathlib import Path

import numpy as np

from jaxdp.files.labelled import Labelled
from jaxdp.files.listing import transitions_of
from jaxdp.files.writing import whole, write_csv


def write_table(path: Path, labelled: Labelled) -> None:
    """Write CSV or Parquet."""
    mdp = labelled.mdp
    entries, start = transitions_of(mdp), np.asarray(mdp.start)
    # A terminal state needs a row only if nothing else would name it, or to carry its start.
    is_named = np.bincount(entries.next_state[~entries.done], minlength=mdp.num_states) > 0
    is_silent = np.asarray(mdp.terminal) & is_named & (start == 0)
    keep = ~is_silent[entries.state]
    state, action, next_state, probability, reward, done = (x[keep] for x in entries)

    states, actions = np.asarray(labelled.states), np.asarray(labelled.actions)
    columns = {
        "state": states[state],
        "action": actions[action],
        "next_state": states[next_state],
        "probability": probability,
        "reward": reward,
    }
    if done.any():
        columns["done"] = done
    if (is_terminal := np.asarray(mdp.terminal)[state]).any():
        columns["state_is_terminal"] = is_terminal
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
