"""A model from a table with one row for each transition."""

import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxdp.core.checks import check_size
from jaxdp.files.cells import Cells
from jaxdp.files.labelled import Labelled
from jaxdp.models.transitions import Transitions, build

_COLUMNS = {
    "state": ("state", "idstatefrom"),
    "action": ("action", "idaction"),
    "next_state": ("nextstate", "idstateto"),
    "probability": ("probability", "prob"),
    "reward": ("reward",),
    "done": ("done", "isdone", "terminated", "terminal"),
    "start": ("start",),
    "idoutcome": ("idoutcome",),
}
"""Each column's spellings, in lower case and without punctuation. The first five are required."""


def read_table(path: Path, max_states: int) -> Labelled:
    """Read CSV or Parquet."""
    import duckdb  # noqa: PLC0415, importing jaxdp loads no table library

    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ValueError("it is a spreadsheet; export it as CSV")
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            duckdb.connect(
                config={"autoinstall_known_extensions": False, "temp_directory": folder}
            ) as database,
        ):
            database.execute("SET enable_progress_bar = false")
            if path.suffix.lower() != ".parquet":  # DuckDB takes only one kind of line ending.
                text, path = path.read_text(encoding="utf-8-sig"), Path(folder, "table.csv")
                path.write_text(text, encoding="utf-8", newline="\n")
                del text
            return _model(Cells(database, path, _COLUMNS, required=5), max_states)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as CSV UTF-8") from None
    except duckdb.Error as error:
        reason = " ".join(re.split("Possible|The search space", str(error))[0].split())
        raise ValueError(f"it cannot be read as a table ({reason[:300]})") from None


def _model(cells: Cells, max_states: int) -> Labelled:
    if not cells.distinct("state", 1):
        raise ValueError("it has a header but no transitions")
    if "idoutcome" in cells.names and len(outcomes := cells.distinct("idoutcome", 4)) > 1:
        raise ValueError(
            f"it stacks several models: idoutcome takes the values {outcomes}. Keep the rows of one"
        )
    states, (state, next_state) = cells.labels("state", "next_state")
    check_size(len(states), max_states)
    actions, (action,) = cells.labels("action")
    _check_spelling(states, state)
    has_start = "start" in cells.names
    probability, reward, *starts = cells.numbers("probability", "reward", *["start"] * has_start)
    done = cells.flags("done") if "done" in cells.names else None

    start = None
    if has_start:
        start = np.zeros(len(states))
        start[state] = starts[0]
        for row in np.flatnonzero(start[state] != starts[0])[:1]:
            raise ValueError(
                "start must be one probability for each state, but differs for "
                f"{states[state[row]]!r}"
            )

    def describe(s: int, a: int | None = None) -> str:
        return f"state {states[s]!r}" + ("" if a is None else f", action {actions[a]!r}")

    entries = Transitions(state, action, next_state, probability, reward, done)
    mdp = build(entries, len(states), len(actions), start, max_states, describe)
    return Labelled(mdp, states, actions)


def _check_spelling(states: list[Any], state: np.ndarray) -> None:
    """A next state typed in another case would silently become a new, terminal state."""
    has_rows = np.bincount(state, minlength=len(states)) > 0
    if not isinstance(states[0], str) or has_rows.all():
        return

    def seen(label: str) -> str:
        return "".join(filter(str.isprintable, label)).casefold()

    known = {seen(states[s]): states[s] for s in np.flatnonzero(has_rows)}
    for s in np.flatnonzero(~has_rows):
        if twin := known.get(seen(states[s])):
            raise ValueError(
                f"next_state {states[s]!r} has no rows of its own, and differs from state {twin!r} "
                "only in letter case or invisible characters; spell both one way"
            )
