"""The cells of a table file: its header, and its columns as labels, numbers or flags."""

import glob
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxdp.files.writing import FORMULA

_TRUE, _FALSE = "('1', '1.0', 'true', 't', 'yes', 'y')", "('0', '0.0', 'false', 'f', 'no', 'n')"
_SPACE = " \t\r\n\u00a0\u202f\u200b\ufeff"


class Cells:
    """A file's rows under its header, as trimmed text in DuckDB. Empty rows are dropped."""

    def __init__(
        self, database: Any, path: Path, names: dict[str, tuple[str, ...]], required: int
    ) -> None:
        """`names` gives each column's spellings. The header must have the first `required`."""
        self.sql = database.execute
        pattern = glob.escape(str(path.resolve()))
        self.is_csv = path.suffix.lower() != ".parquet"
        if not self.is_csv:
            source = database.read_parquet(pattern)
            top = [tuple(source.columns)]
        else:
            source = database.read_csv(
                pattern,
                header=False,
                all_varchar=True,
                null_padding=True,
                comment="",
                quotechar='"',
                escapechar='"',
                parallel=False,
            )
            top = source.limit(64).fetchall()
        header, places = _find_header(top, names, required)
        source.create_view("source")
        quoted = ['"' + name.replace('"', '""') + '"' for name in source.columns]
        text = [_trimmed(f"{name}::VARCHAR") for name in quoted]
        unnamed = [text[i] for i in range(len(top[header])) if not any(top[header][i:])]
        selected = [f"{text[i]} AS {name}" for name, i in places.items()]
        selected.append(f"coalesce({', '.join([*unnamed, 'NULL'])}) AS stray")
        skip = header + 1 if self.is_csv else 0
        self.names = list(places)
        self.sql(
            f"CREATE TABLE cells AS FROM (SELECT {', '.join(selected)} FROM source OFFSET {skip}) "
            f"WHERE coalesce({', '.join(self.names)}) IS NOT NULL"
        )
        self.refuse("stray IS NOT NULL", "stray", "lies beyond the header's last column")

    def _one(self, query: str) -> Any:
        return self.sql(query).fetchone()

    def _array(self, expression: str) -> np.ndarray:
        return np.asarray(self.sql(f"SELECT {expression} AS x FROM cells").fetchnumpy()["x"])

    def refuse(self, condition: str, column: str, fault: str) -> None:
        """Raise for the first row that meets a condition, naming it by the file's own labels."""
        found = self._one(
            f"SELECT {column}, {', '.join(self.names[:3])} FROM cells WHERE {condition} LIMIT 1"
        )
        if found:
            row = ", ".join(
                f"{name} {cell or ''!r}" for name, cell in zip(self.names, found[1:], strict=False)
            )
            cell = "" if found[0] is None else f" {found[0]!r}"
            raise ValueError(
                f"{column.replace('stray', 'the cell')}{cell} {fault}, in the row with {row}"
            )

    def distinct(self, column: str, limit: int) -> list[str]:
        """Some of a column's different values."""
        rows = self.sql(f"SELECT DISTINCT {column} FROM cells ORDER BY 1 LIMIT {limit}").fetchall()
        return [value for (value,) in rows]

    def flags(self, column: str) -> np.ndarray:
        """A column of true and false, in which empty is false."""
        is_other = f"lower({column}) NOT IN {_TRUE} AND lower({column}) NOT IN {_FALSE}"
        self.refuse(is_other, column, "is not true or false")
        return self._array(f"coalesce(lower({column}) IN {_TRUE}, false)")

    def numbers(self, *columns: str) -> list[np.ndarray]:
        """Columns of numbers, written as `0.5`, `0,5`, `50%` or `1/2`."""
        for column in columns:
            self.refuse(f"{column} IS NULL", column, "is empty")

        def anywhere(pattern: str) -> bool:
            tests = " OR ".join(f"regexp_matches({column}, '{pattern}')" for column in columns)
            return bool(self._one(f"SELECT 1 FROM cells WHERE {tests} LIMIT 1"))

        if not anywhere("[,%/\u2212]"):
            parsed = {column: f"try_cast({column} AS DOUBLE)" for column in columns}
        else:
            # 1,500 is one and a half only if other cells show that a comma marks decimals.
            has_decimal_commas = anywhere(r"^\D?0?,\d|,\d\d?(\D*$|[eE])|,\d{4}")
            separator = r"\." if has_decimal_commas else ","
            for column in columns:
                self.refuse(
                    rf"regexp_matches({column}, '^\D?[1-9]\d{{0,2}}{separator}\d{{3}}(\D|$)')",
                    column,
                    "may or may not have a thousands separator; write it without one",
                )
            parsed = {column: _number(column) for column in columns}
        for column, number in parsed.items():
            self.refuse(f"{number} IS NULL", column, "is not a number")
        return [self._array(number) for number in parsed.values()]

    def labels(self, *columns: str) -> tuple[list[Any], list[np.ndarray]]:
        """The labels in these columns, in ascending order, and each cell's place among them."""
        for column in columns:
            self.refuse(f"{column} IS NULL", column, "is empty")

        def always(test: str) -> bool:
            every = " AND ".join(test.format(column) for column in columns)
            return not self._one(f"SELECT 1 FROM cells WHERE ({every}) IS NOT TRUE LIMIT 1")

        for kind, test in (
            ("BIGINT", r"regexp_full_match({0}, '[+-]?\d{{1,18}}(\.0*)?')"),
            (
                "DOUBLE",
                r"isfinite(try_cast({0} AS DOUBLE)) AND NOT regexp_matches({0}, '_|^\D?\d{{16}}')",
            ),
        ):
            if always(test):
                values = [self._array(f"{column}::{kind}") for column in columns]
                labels, place = np.unique(np.concatenate(values), return_inverse=True)
                return labels.tolist(), np.split(place, len(columns))

        words = [f"nfc_normalize({column})" for column in columns]
        if self.is_csv:  # Take off the apostrophe that keeps a spreadsheet from running the cell.
            formula = FORMULA.replace("'", "''")
            words = [f"regexp_replace({word}, '^''({formula})', '\\1')" for word in words]
        every = " UNION ".join(f"SELECT DISTINCT {word} AS label FROM cells" for word in words)
        self.sql(f"CREATE OR REPLACE TABLE labels AS FROM ({every}) ORDER BY label")
        join = "SELECT labels.rowid AS x FROM cells JOIN labels ON {} = label ORDER BY cells.rowid"
        places = [np.asarray(self.sql(join.format(word)).fetchnumpy()["x"]) for word in words]
        return self.sql("FROM labels").fetchnumpy()["label"].tolist(), places


def _trimmed(text: str) -> str:
    """Testing first pays: DuckDB's `trim` costs ten times as much as the test."""
    has_space = f"regexp_matches({text}, '[{_SPACE}]')"
    return f"nullif(CASE WHEN {has_space} THEN trim({text}, '{_SPACE}') ELSE {text} END, '')"


def _number(column: str) -> str:
    text = f"replace(replace({column}, ',', '.'), '\u2212', '-')"
    top, bottom = (f"try_cast(split_part({text}, '/', {i}) AS DOUBLE)" for i in (1, 2))
    return (
        f"CASE WHEN {text} LIKE '%/%/%' THEN NULL "
        f"WHEN contains({text}, '/') THEN {top} / nullif({bottom}, 0) "
        f"WHEN ends_with({text}, '%') THEN try_cast({text}[:-2] AS DOUBLE) / 100 "
        f"ELSE try_cast({text} AS DOUBLE) END"
    )


def _find_header(
    rows: list[tuple[Any, ...]], names: dict[str, tuple[str, ...]], required: int
) -> tuple[int, dict[str, int]]:
    """The header's row, and where each known column is. Case and punctuation do not count."""

    def places(row: tuple[Any, ...]) -> dict[str, list[int]]:
        cells = [re.sub(r"[\W_]", "", str(cell or "")).lower() for cell in row]
        found = {
            name: [i for i, cell in enumerate(cells) if cell in spellings]
            for name, spellings in names.items()
        }
        return {name: where for name, where in found.items() if where}

    if not rows:
        raise ValueError("it is empty")
    header = max(range(len(rows)), key=lambda i: len(places(rows[i])))
    found, needed = places(rows[header]), list(names)[:required]
    if missing := [name for name in needed if name not in found]:
        shown = [str(cell)[:60] for cell in rows[header] if cell is not None][:10]
        raise ValueError(
            f"it has no column {', '.join(missing)}; the header must name {', '.join(needed)}, "
            f"separated by commas, semicolons or tabs, but has {shown}"
        )
    for name, where in found.items():
        if len(where) > 1:
            raise ValueError(
                f"it has {len(where)} columns for {name}: {[rows[header][i] for i in where]}"
            )
    return header, {name: where[0] for name, where in found.items()}
