"""The header of a table: its row, its separator, and where each known column is."""

import csv
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

SEPARATORS = ",;\t|"
MOST_TOP_LINES = 64
"""The header is among this many lines at the top of a file."""
NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]{1,3})?"
_MODEL_CHECKER = re.compile(
    r"\A\d+( \d+){1,2}\n\d+( \S+){2,4}$"  # The counts, and then the first transition.
    r"|^(mdp|dtmc|ctmc|@type:.*|module \w+)$",
    re.MULTILINE | re.IGNORECASE,
)

Spellings = Mapping[str, tuple[str, ...]]
"""Each column's accepted names, in lower case and without punctuation."""


class Header(NamedTuple):
    """A row of column names."""

    cells: Sequence[str]
    separator: str | None = None
    """None in a file whose columns are not separated by a character."""
    lines: int = 0
    """The lines of the file up to the header's end."""

    def matches(self, spellings: Spellings) -> dict[str, list[int]]:
        """The places of the known columns. Case and punctuation do not count."""
        plain = [re.sub(r"[\W_]", "", cell).lower() for cell in self.cells]
        found = {
            name: [i for i, cell in enumerate(plain) if cell in accepted]
            for name, accepted in spellings.items()
        }
        return {name: where for name, where in found.items() if where}

    def places(self, spellings: Spellings, required: Sequence[str]) -> dict[str, int]:
        """The one place of each known column."""
        found = self.matches(spellings)
        if missing := [name for name in required if name not in found]:
            shown = [cell[:60] for cell in self.cells if cell][:10]
            hint = "; a second table of rewards can be given as rewards" * (
                missing == ["reward"] and "probability" in found
            )
            raise ValueError(
                f"it has no column {', '.join(missing)}; the header must name "
                f"{', '.join(required)}, separated by commas, semicolons or tabs, but has "
                f"{shown}{hint}"
            )
        for name, where in found.items():
            if len(where) > 1:
                raise ValueError(
                    f"it has {len(where)} columns for {name}: {[self.cells[i] for i in where]}"
                )
        return {name: where[0] for name, where in found.items()}


def find_header(top: Sequence[str], spellings: Spellings) -> Header:
    """The row, and the separator, that name the most known columns.

    Only the header can tell the separator: labels such as `(0,0,1)` may hold more commas than a row
    has tabs. Each row is read by itself, so a stray quote in a title cannot swallow the header.
    """

    def candidates() -> Iterator[Header]:
        for first, separator in itertools.product(range(len(top)), SEPARATORS):
            reader = csv.reader(top[first:], delimiter=separator, skipinitialspace=True)
            if any(cells := next(reader)):
                yield Header(cells, separator, first + reader.line_num)

    header = max(candidates(), key=lambda row: len(row.matches(spellings)), default=None)
    if header is None:
        raise ValueError("it is empty")
    return header


def describe_other_text(top: Sequence[str]) -> str | None:
    """What a file without a header seems to be, and the remedy up to the names of the columns."""
    lines = [line.strip() for line in top if line.strip() and not line.startswith(("#", "//"))]
    if _MODEL_CHECKER.search("\n".join(lines)):
        return (
            "it is a model checker's text file, as PRISM and Storm write, which jaxdp does not "
            "read. Convert it to a CSV table with the columns"
        )
    rows = [numbers for line in lines if (numbers := _numbers_in(line))]
    if _is_matrix(rows):
        return (
            "it holds a square matrix, and not a row for each transition. Read it with np.loadtxt "
            "and pass it to jaxdp.dense_mdp, or write a table with the columns"
        )
    if lines and len(rows) == len(lines):
        return "it has no header, since even its first line holds numbers. Add a line that names"
    return None


def _numbers_in(line: str) -> list[float]:
    cells = line.replace(",", ".").split(";") if ";" in line else re.split(r"[,|\s]+", line)
    return [float(text) for cell in cells if re.fullmatch(NUMBER, text := cell.strip(' "'))]


def _is_matrix(rows: list[list[float]]) -> bool:
    """Whether these may be the top rows of a matrix of probabilities, with or without labels."""
    for header, labels in itertools.product((0, 1), (0, 1)):
        matrix = [row[labels:] for row in rows[header:]]
        if len(matrix) > 1 and all(abs(sum(row) - 1) < 0.05 for row in matrix):
            width = len(matrix[0])
            if len(matrix) % width == 0 or len(rows) >= MOST_TOP_LINES - 1:  # One for each action.
                return True
    return False
