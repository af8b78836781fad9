"""The header of a table: its row, its separator, and where each known column is."""

import csv
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

SEPARATORS = ",;\t|"
MOST_TOP_LINES = 64
"""The header is among this many lines at the top of a file."""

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
