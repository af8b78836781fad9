"""The terminal. Everything is printed as plain text, so a label can never act as markup."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxdp.cli.criterion import Criterion
from jaxdp.files.labelled import Labelled
from jaxdp.files.writing import printable
from jaxdp.models.grid import GridMDP
from jaxdp.report import AT_GAMMA_ONE

ARROWS = "↑↓←→"
MOST_ROWS = 30
MOST_COLUMNS = 12


def _console(to_stderr: bool = False) -> Console:
    return Console(stderr=to_stderr, markup=False, emoji=False, highlight=False)


def say(text: str = "", *, to_stderr: bool = False) -> None:
    """Print lines as they are."""
    _console(to_stderr).print("\n".join(map(printable, text.split("\n"))), soft_wrap=True)


def show_facts(facts: Mapping[str, str]) -> None:
    """Print names and values, aligned."""
    width = max(map(len, facts))
    for name, fact in facts.items():
        line = Text.assemble((f"{name:<{width}}  ", "bold"), printable(fact))
        _console().print(line, soft_wrap=True)


def show_table(header: list[str], rows: Iterable[Iterable[Any]]) -> None:
    """Print a table whose first column is a name, and whose others are figures."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for i, name in enumerate(header):
        table.add_column(name, justify="right" if i else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    _console().print(table)


def describe(num_states: int, num_actions: int) -> str:
    """A model's size, in words."""
    return f"{num_states:,} states, {num_actions:,} actions"


def ends_of(model: Labelled) -> list[Any]:
    """The labels of the terminal states. A grid's walls are worth 0 too, but end nothing."""
    is_end = np.asarray(model.mdp.terminal) & ~np.asarray(getattr(model.mdp, "walls", False))
    return [model.states[s] for s in np.flatnonzero(is_end).tolist()]


def model_facts(model: Labelled, criterion: Criterion, *, is_file: bool) -> dict[str, str]:
    """What a reader must know to trust the answer: the ends of a file, and gamma 1's guarantee."""
    facts = {}
    if is_file and (ends := ends_of(model)):
        more = f", and {len(ends) - MOST_ROWS:,} more" * (len(ends) > MOST_ROWS)
        names = ", ".join(map(repr, ends[:MOST_ROWS]))
        facts["Ends"] = f"{names}{more} (terminal and worth 0, as is any state with no rows)"
    return facts | ({"Guarantee": AT_GAMMA_ONE} if criterion == Criterion(1) else {})


def show_solution(
    model: Labelled, value: np.ndarray, policy: np.ndarray, criterion: Criterion
) -> None:
    """Print values and actions: as a grid if the model is a small one, and else as a list."""
    mdp = model.mdp
    if isinstance(mdp, GridMDP) and mdp.rows <= MOST_ROWS and mdp.cols <= MOST_COLUMNS:
        _show_grid(mdp, value, policy)
        return
    rows = [
        (model.states[s], f"{value[s]:.8g}", "(terminal)" if ends else model.actions[policy[s]])
        for s, ends in enumerate(np.asarray(mdp.terminal)[:MOST_ROWS])
    ]
    show_table(["state", "gain" if criterion.is_average else "value", "action"], rows)
    if mdp.num_states > MOST_ROWS:
        say(f"... and {mdp.num_states - MOST_ROWS:,} more states; --out or --json gives them all")


def _show_grid(mdp: GridMDP, value: np.ndarray, policy: np.ndarray) -> None:
    arrows = ARROWS if _console().encoding.startswith("utf") else "^v<>"
    digits = 3 if mdp.cols <= 8 else 1
    moves = [f"{v:.{digits}f} {arrows[action]}" for v, action in zip(value, policy, strict=True)]
    cells = np.where(mdp.walls, "#", np.where(mdp.terminal, "end", moves))
    width = max(map(len, cells)) + 2
    for row in cells.reshape(mdp.rows, mdp.cols):
        say("".join(cell.rjust(width) for cell in row))


def show_models(models: Mapping[str, Callable[..., Any]]) -> None:
    """Print each model with its summary and its parameters."""
    table = Table(box=None, show_header=False, pad_edge=False, padding=(0, 2, 1, 0))
    for name, make in models.items():
        defaults = ", ".join(
            p.name if p.default is None else f"{p.name}={p.default!r}"
            for p in inspect.signature(make).parameters.values()
        )
        summary = (make.__doc__ or "").partition("\n")[0]
        table.add_row(Text(name, "bold"), Text.assemble(summary, "\n", (defaults, "dim")))
    _console().print(table)
