"""The cells of a table file: its columns as text, numbers or flags."""

import bz2
import codecs
import contextlib
import csv
import glob
import gzip
import itertools
import lzma
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxdp.files.header import MOST_TOP_LINES, Header, Spellings, describe_other_text, find_header
from jaxdp.files.writing import FORMULA

_TRUE, _FALSE = "('1', '1.0', 'true', 't', 'yes', 'y')", "('0', '0.0', 'false', 'f', 'no', 'n')"
_SPACE = " \t\r\n\u00a0\u202f\u200b\ufeff"
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_SPARE_COLUMNS = 8
"""Columns read beyond the header's, so that a stray cell can be quoted."""
_OTHER_FORMAT = (
    "it is not in a format that jaxdp reads: a CSV table, which may be compressed (.gz, .bz2, "
    ".xz), a .parquet table, or an .npz from jaxdp.save"
)


@contextlib.contextmanager
def open_cells(path: Path, spellings: Spellings, required: Sequence[str]) -> Iterator["Cells"]:
    """The cells of a CSV or Parquet file, whose header must name the `required` columns."""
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
            if path.suffix.lower() == ".parquet":
                source = database.read_parquet(glob.escape(str(path.resolve())))
                header = Header(source.columns)
            else:
                header = _copy_rows(path, rows := Path(folder, "rows.csv"), spellings, required)
                source = _read_rows(database, rows, header)
            yield Cells(database, source, header, header.places(spellings, required))
    except UnicodeDecodeError as error:
        is_text = error.object.startswith(codecs.BOM_UTF16) or b"\0" not in error.object
        is_text &= not {".csv", ".tsv", ".txt"}.isdisjoint(map(str.lower, path.suffixes))
        raise ValueError(
            "it is not UTF-8 text; save it as CSV UTF-8" if is_text else _OTHER_FORMAT
        ) from None
    except (duckdb.Error, csv.Error, gzip.BadGzipFile, lzma.LZMAError, zlib.error, EOFError) as e:
        reason = " ".join(re.split("Possible|The search space", str(e))[0].split())
        raise ValueError(f"it cannot be read as a table ({reason[:300]})") from None


def _copy_rows(path: Path, copy: Path, spellings: Spellings, required: Sequence[str]) -> Header:
    """Copy the lines below the header, with the one kind of line ending that DuckDB needs."""
    opener = _OPENERS.get(path.suffix.lower(), open)
    with (
        opener(path, "rt", encoding="utf-8-sig") as file,
        copy.open("w", encoding="utf-8", newline="\n") as rows,
    ):
        top = [file.readline() for _ in range(MOST_TOP_LINES)]
        if any("\0" in line for line in top):
            raise ValueError(_OTHER_FORMAT)
        header = find_header(top, spellings)
        if len(header.matches(spellings)) < 2 and (cause := describe_other_text(top)):
            raise ValueError(f"{cause} {', '.join(required)}")
        rows.write("\n" * header.lines)  # DuckDB's messages then give the file's own line numbers.
        rows.writelines(top[header.lines :])
        shutil.copyfileobj(file, rows)
    return header


def _read_rows(database: Any, path: Path, header: Header) -> Any:
    return database.read_csv(
        glob.escape(str(path)),
        auto_detect=False,
        header=False,
        sep=header.separator,
        columns={f"c{i}": "VARCHAR" for i in range(len(header.cells) + _SPARE_COLUMNS)},
        null_padding=True,
        quotechar='"',
        escapechar='"',
        parallel=False,
    )


class Cells:
    """A file's rows under its header, as trimmed text in DuckDB. Empty rows are dropped."""

    def __init__(self, database: Any, source: Any, header: Header, places: dict[str, int]) -> None:
        self.sql, self.header, self.names = database.execute, header, list(places)
        self.places = places
        source.create_view("source")
        quoted = ['"' + name.replace('"', '""') + '"' for name in source.columns]
        self._text = text = [_trim(f"{name}::VARCHAR") for name in quoted]
        unnamed = [x for i, x in enumerate(text) if not "".join(header.cells[i:]).strip()]
        selected = [f"{text[i]} AS {name}" for name, i in places.items()]
        selected.append(f"coalesce({', '.join([*unnamed, 'NULL'])}) AS stray")
        self.sql(
            f"CREATE TABLE cells AS FROM (SELECT {', '.join(selected)} FROM source) "
            f"WHERE coalesce({', '.join(self.names)}) IS NOT NULL"
        )
        self.refuse("stray IS NOT NULL", "stray", "lies beyond the header's last column")

    def anywhere(self, condition: str) -> bool:
        """Whether any row meets a condition."""
        return bool(self.sql(f"SELECT 1 FROM cells WHERE {condition} LIMIT 1").fetchone())

    def array(self, expression: str) -> np.ndarray:
        """An expression's value in each row."""
        return np.asarray(self.sql(f"SELECT {expression} AS x FROM cells").fetchnumpy()["x"])

    def refuse(self, condition: str, column: str, fault: str) -> None:
        """Raise for the first row that meets a condition, naming it by the file's own labels."""
        found = self.sql(
            f"SELECT {column}, {', '.join(self.names[:3])} FROM cells WHERE {condition} LIMIT 1"
        ).fetchone()
        if found:
            row = ", ".join(
                f"{name} {cell or ''!r}" for name, cell in zip(self.names, found[1:], strict=False)
            )
            cell = "" if found[0] is None else f" {found[0]!r}"
            raise ValueError(
                f"{column.replace('stray', 'the cell')}{cell} {fault}, in the row with {row}"
            )

    def require(self, column: str) -> None:
        """Refuse an empty cell."""
        self.refuse(f"{column} IS NULL", column, "is empty")

    def distinct(self, column: str, limit: int) -> list[str]:
        """Some of a column's different values."""
        rows = self.sql(f"SELECT DISTINCT {column} FROM cells ORDER BY 1 LIMIT {limit}").fetchall()
        return [value for (value,) in rows]

    def flags(self, column: str) -> np.ndarray:
        """A column of true and false, in which empty is false."""
        self.refuse(_is_no_flag(column), column, "is not true or false")
        return self.array(f"coalesce(lower({column}) IN {_TRUE}, false)")

    def marks_rows(self, place: int) -> bool:
        """Whether the file's column at this place holds only flags, of which some are true."""
        cell = self._text[place]
        query = (
            f"SELECT bool_or(lower({cell}) IN {_TRUE}), bool_or({_is_no_flag(cell)}) FROM source"
        )
        return self.sql(query).fetchone() == (True, False)

    def numbers(self, *columns: str) -> list[np.ndarray]:
        """Columns of numbers, written as `0.5`, `0,5`, `50%` or `1/2`."""
        for column in columns:
            self.require(column)
        is_plain = not self._matches(f"[,%/\u2212{_SPACE}]", *columns)
        if not is_plain:
            self._ungroup(columns)
        if not is_plain or self.header.separator not in (",", None):
            self._refuse_thousands(columns)
        parsed = {x: f"try_cast({x} AS DOUBLE)" if is_plain else _parse_number(x) for x in columns}
        for column, number in parsed.items():
            self.refuse(f"{number} IS NULL", column, "is not a number")
        return [self.array(number) for number in parsed.values()]

    def printed_digits(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Each number's decimals and significant digits. A fraction has endless decimals."""
        written = rf"length(regexp_extract({column}, '[.,](\d*)', 1))"
        exponent = rf"coalesce(try_cast(regexp_extract({column}, '[eE](.+)', 1) AS INTEGER), 0)"
        decimals = f"{written} - {exponent} + 2 * ends_with({column}, '%')::INTEGER"
        digits = rf"length(ltrim(regexp_replace({column}, '[eE].*|\D', '', 'g'), '0'))"
        exact = f"CASE WHEN contains({column}, '/') THEN 'inf'::DOUBLE ELSE {decimals} END"
        return self.array(exact), self.array(digits)

    def _matches(self, pattern: str, *columns: str) -> bool:
        return self.anywhere(" OR ".join(f"regexp_matches({x}, '{pattern}')" for x in columns))

    def _ungroup(self, columns: Sequence[str]) -> None:
        """Take out thousands separators that can be nothing else: `1 500`, `1,500.5`, `1.500,5`."""
        forms = {f"[{_SPACE}]": r"([.,]\d+)?", ",": r"\.\d+", r"\.": r",\d+"}
        for column, (mark, decimals) in itertools.product(columns, forms.items()):
            self.sql(
                f"UPDATE cells SET {column} = regexp_replace({column}, '{mark}', '', 'g') WHERE "
                rf"regexp_full_match({column}, '\D?[1-9]\d{{0,2}}({mark}\d{{3}})+{decimals}')"
            )

    def _refuse_thousands(self, columns: Sequence[str]) -> None:
        """`1,500` or `1.500` is one and a half only if other cells show what marks decimals."""

        def shows(mark: str, *columns: str) -> bool:
            return self._matches(rf"^\D?0?{mark}\d|{mark}\d\d?(\D*$|[eE])|{mark}\d{{4}}", *columns)

        has_commas, has_points = shows(",", *columns), shows(r"\.", *columns)
        # No probability is a thousand, so there 1.000 shows a decimal point.
        has_points |= "probability" in columns and self._matches(r"^1\.000$", "probability")
        for column in columns:
            groups = [r"\.\d{3}" if has_commas else r",\d{3}"]
            if self.header.separator == ";" and not has_points:
                groups.append(r"\.\d{3}")  # Semicolons are usual where a point groups thousands.
            elif not shows(r"\.", column) and self._matches(r"^\D?[1-9]\d*$", column):
                # A writer that gives 900 no decimals would not pad 1.5 to 1.500.
                groups += [r"\.\d\d0"] * (column in ("reward", "value"))
            self.refuse(
                rf"regexp_matches({column}, '^\D?[1-9]\d{{0,2}}({'|'.join(groups)})(\D|$)')",
                column,
                "may or may not have a thousands separator; write it without one, or with another "
                "number of decimals",
            )

    def has_plain_integers(self, column: str) -> bool:
        """Whether every cell is a 64-bit integer, spelled in the shortest way."""
        return not self.anywhere(rf"NOT regexp_full_match({column}, '0|-?[1-9]\d{{0,17}}')")

    def spellings(self, column: str) -> tuple[list[str], np.ndarray]:
        """A column's different texts, and each cell's place among them."""
        # Rounding a small negative number gives -0.0, which is no other label than 0.0.
        word = rf"regexp_replace(nfc_normalize({column}), '^-(0\.0+)$', '\1')"
        if self.header.separator:
            # In a CSV file, an apostrophe keeps a spreadsheet from running a label as a formula.
            formula = FORMULA.replace("'", "''")
            word = f"regexp_replace({word}, '^''({formula})', '\\1')"
        self.sql(f"CREATE OR REPLACE TABLE words AS SELECT DISTINCT {word} AS word FROM cells")
        join = (
            f"SELECT words.rowid AS x FROM cells JOIN words ON {word} = word ORDER BY cells.rowid"
        )
        places = np.asarray(self.sql(join).fetchnumpy()["x"])
        return self.sql("FROM words ORDER BY rowid").fetchnumpy()["word"].tolist(), places


def _is_no_flag(text: str) -> str:
    return f"lower({text}) NOT IN {_TRUE} AND lower({text}) NOT IN {_FALSE}"


def _trim(text: str) -> str:
    """SQL for a cell without spaces around it. `trim` is slow, so it runs only where needed."""
    has_space = f"regexp_matches({text}, '[{_SPACE}]')"
    return f"nullif(CASE WHEN {has_space} THEN trim({text}, '{_SPACE}') ELSE {text} END, '')"


def _parse_number(column: str) -> str:
    text = f"replace(replace({column}, ',', '.'), '\u2212', '-')"
    top, bottom = (f"try_cast(split_part({text}, '/', {i}) AS DOUBLE)" for i in (1, 2))
    return (
        f"CASE WHEN {text} LIKE '%/%/%' THEN NULL "
        f"WHEN contains({text}, '/') THEN {top} / nullif({bottom}, 0) "
        f"WHEN ends_with({text}, '%') THEN try_cast({text}[:-2] AS DOUBLE) / 100 "
        f"ELSE try_cast({text} AS DOUBLE) END"
    )
