"""Models as tables with one row for each transition, in CSV or Parquet."""

import contextlib
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxdp.builders.transitions import build, check_pairs
from jaxdp.core.checks import check_size, sum_tolerance
from jaxdp.files.cells import Cells, open_cells
from jaxdp.files.labelled import Labelled, transitions_of
from jaxdp.files.labels import Names, read_labels
from jaxdp.files.reward_table import RewardTable, add_rewards
from jaxdp.files.writing import atomic_write, write_csv
from jaxdp.models.transitions import Transitions

_COLUMNS = {
    "state": ("state", "statefrom", "fromstate", "idstatefrom", "idstate"),
    "action": ("action", "idaction"),
    "next_state": ("nextstate", "stateto", "tostate", "idstateto"),
    "probability": ("probability", "prob"),
    "reward": ("reward",),
    "done": ("done", "isdone", "episodedone", "terminated", "terminal", "isterminal"),
    "start": ("start",),
    "state_is_terminal": ("stateisterminal",),
    "idoutcome": ("idoutcome",),
}
_REWARD_COLUMNS = _COLUMNS | {"value": ("value",)}
"""In a table of rewards, `value` stands in for a missing `reward`."""
_MOST_ROUNDING = 1e-3
"""How far from 1 a row of probabilities with few printed digits may sum."""
_TERMINAL_COLOUR = re.compile("\x1b\\[[0-9;]*m")
_KEYS = ("state", "action", "next_state")
_LIKE_DONE = re.compile(
    r"done|termina|absorb|final|finish|game.?over|(^|[\W_]|is|episode)end", re.I
)


def read_table(
    path: Path, max_states: int, rewards: Path | None = None, pay_terminal: bool | None = None
) -> Labelled:
    """Read CSV or Parquet, with the rewards in a column or in a second table."""
    required = [*_KEYS, "probability", *["reward"] * (rewards is None)]
    with contextlib.ExitStack() as stack:
        cells = stack.enter_context(open_cells(path, _COLUMNS, required))
        _check_columns(cells)
        if rewards is None:
            return _build_model(cells, max_states)
        if "reward" in cells.names:
            raise ValueError(
                "it has a reward column, and a table of rewards is given too; keep one"
            )
        with _naming(rewards):
            other = stack.enter_context(open_cells(rewards, _REWARD_COLUMNS, ["state"]))
            column = "value" if "value" in other.names and "reward" not in other.names else "reward"
            other.header.places(_REWARD_COLUMNS, ["state", column])
            if "next_state" in other.names and "action" not in other.names:
                raise ValueError("it has a column next_state, and so needs a column action")
            for key in set(_KEYS) & set(other.names):
                other.require(key)
            (paid,) = other.numbers(column)
        return _build_model(cells, max_states, RewardTable(other, paid, pay_terminal))


@contextlib.contextmanager
def _naming(rewards: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"its table of rewards, {rewards.name}: {error}") from None


def _check_columns(cells: Cells) -> None:
    if not cells.distinct("state", 1):
        raise ValueError("it has a header but no transitions")
    if "idoutcome" in cells.names and len(outcomes := cells.distinct("idoutcome", 4)) > 1:
        raise ValueError(
            f"it stacks several models: idoutcome takes the values {outcomes}. Keep the rows of one"
        )
    for place, name in enumerate(cells.header.cells):
        is_unknown = "done" not in cells.names and place not in cells.places.values()
        if is_unknown and _LIKE_DONE.search(name) and cells.marks_rows(place):
            raise ValueError(
                f"its column {name!r} may mark the transitions that end an episode. If it does, "
                "name it done; if not, remove it or add a column done"
            )


def _build_model(cells: Cells, max_states: int, rewards: RewardTable | None = None) -> Labelled:
    tables = [cells] if rewards is None else [cells, rewards.cells]

    def labels(*names: str) -> tuple[list[Any], dict[tuple[Cells, str], np.ndarray]]:
        columns = [(table, name) for table in tables for name in names if name in table.names]
        found, places = read_labels(*columns)
        return found, dict(zip(columns, places, strict=True))

    states, places = labels("state", "next_state")
    check_size(len(states), max_states)
    actions, action_places = labels("action")
    places |= action_places
    names = Names(states, actions)
    state, action, next_state = (places[cells, name] for name in _KEYS)
    check_pairs(len(states), len(actions), len(state), max_states)
    has_rows = np.bincount(state, minlength=len(states)) > 0
    _check_ends(cells, states, has_rows)
    numeric = [name for name in ("probability", "reward", "start") if name in cells.names]
    numbers = dict(zip(numeric, cells.numbers(*numeric), strict=True))
    done = cells.flags("done") if "done" in cells.names else None
    start = _read_start(names, state, numbers["start"]) if "start" in numbers else None
    chances = _undo_rounding(cells, state * len(actions) + action, numbers["probability"])
    entries = Transitions(state, action, next_state, chances, numbers.get("reward"), done)
    if rewards is not None:
        listed = [places[rewards.cells, name] for name in _KEYS if name in rewards.cells.names]
        entries = add_rewards(entries, listed, rewards, names)
    terminal = _read_terminal(cells, entries, names) if "state_is_terminal" in cells.names else None
    mdp = build(entries, len(states), len(actions), start, max_states, names.describe, terminal)
    return Labelled(mdp, states, actions)


def _undo_rounding(cells: Cells, pair: np.ndarray, chances: np.ndarray) -> np.ndarray:
    """Scale each pair's probabilities to sum to 1, if their printed digits explain the gap."""
    totals, counts = np.bincount(pair, chances), np.bincount(pair)
    slack = counts * np.finfo(float).eps  # Reading and adding the numbers rounds them too.
    gaps = abs(totals - 1) - slack
    is_near = (gaps > sum_tolerance(counts)) & (gaps <= _MOST_ROUNDING)
    if not is_near.any():
        return chances
    decimals, digits = cells.printed_digits("probability")
    # Writers drop final zeros, so 0.5 beside 0.1667 stands for 0.5000 and not for 0.45 to 0.55.
    most_digits = np.zeros(len(totals))
    np.maximum.at(most_digits, pair, digits)
    decimals = np.where(10.0**-decimals > _MOST_ROUNDING, most_digits[pair], decimals)
    is_rounded = is_near & (gaps <= np.bincount(pair, 10.0**-decimals / 2))
    return chances / np.where(is_rounded, totals, 1)[pair]


def _read_terminal(cells: Cells, entries: Transitions, names: Names) -> np.ndarray:
    """The states without rows, and those whose rows all say that they are terminal."""
    marked = cells.flags("state_is_terminal")
    is_marked = np.zeros(len(entries.state), bool)
    is_marked[: len(marked)] = marked  # A table of rewards may have added last steps.
    terminal = np.bincount(entries.state[~is_marked], minlength=len(names.states)) == 0
    pays = (entries.reward != 0) & (entries.reward != -np.inf)
    for row in np.flatnonzero(is_marked & (pays | ~terminal[entries.state]))[:1]:
        raise ValueError(
            f"state_is_terminal marks {names.describe(entries.state[row])}, so all rows of that "
            "state must be marked and must pay 0"
        )
    return terminal


def _read_start(names: Names, state: np.ndarray, chances: np.ndarray) -> np.ndarray:
    start = np.zeros(len(names.states))
    start[state] = chances
    for row in np.flatnonzero(start[state] != chances)[:1]:
        raise ValueError(
            "start must be one probability for each state, but differs for "
            f"{names.states[state[row]]!r}"
        )
    return start


def _check_ends(cells: Cells, states: list[Any], has_rows: np.ndarray) -> None:
    """A mistyped next state would silently become a new, terminal state."""
    if isinstance(states[0], float) and cells.has_plain_integers("state"):
        for s in np.flatnonzero(np.array(states) % 1)[:1]:
            raise ValueError(
                f"next_state {states[s]} is not a whole number, as every state is, and has no rows "
                "of its own. If it is meant as an end, give it a row that is done and pays 0"
            )
    if not isinstance(states[0], str) or has_rows.all():
        return

    def fold(label: str) -> str:
        plain = unicodedata.normalize("NFKC", _TERMINAL_COLOUR.sub("", label))
        return "".join(filter(str.isprintable, plain)).casefold().removesuffix(".")

    known = {fold(states[s]): states[s] for s in np.flatnonzero(has_rows)}
    for s in np.flatnonzero(~has_rows):
        if twin := known.get(fold(states[s])):
            raise ValueError(
                f"next_state {states[s]!r} has no rows of its own, and differs from state {twin!r} "
                "only in letter case, a full stop or characters that look alike; spell both one way"
            )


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

    with atomic_write(path) as scratch, duckdb.connect() as database:
        plain = {k: x.astype(object) if x.dtype.kind == "U" else x for k, x in columns.items()}
        database.register("model", plain)
        database.table("model").write_parquet(str(scratch))
