"""Writing files whole or not at all, and keeping users' text as text."""

import contextlib
import csv
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

FORMULA = r"'*[=+\-@\t\r]"
"""How a cell begins if a spreadsheet would run it, or if it has been guarded against that."""


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """A scratch path beside `path`, which replaces it only if the block ends well."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {str(path.parent)!r} to write {path.name} in")
    # The path is absolute because DuckDB would expand a leading ~ in a relative one.
    scratch = path.absolute().with_name(f".{uuid.uuid4().hex}.part{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """Write an `.npz` that holds no pickles."""
    with atomic_write(path) as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text."""
    with atomic_write(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_csv(path: Path, columns: Mapping[str, Any]) -> None:
    """Write columns of one length. Text that looks like a formula gets a leading apostrophe."""
    arrays = [np.asarray(column) for column in columns.values()]
    with atomic_write(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, columns))
        for begin in range(0, len(arrays[0]), 2**16):
            block = (_cells(array[begin : begin + 2**16]) for array in arrays)
            writer.writerows(zip(*block, strict=True))


def _cells(array: np.ndarray) -> Iterable[Any]:
    return map(_as_text, array.tolist()) if array.dtype.kind in "UO" else array.tolist()


def _as_text(cell: Any) -> Any:
    return "'" + cell if isinstance(cell, str) and re.match(FORMULA, cell) else cell


def write_picture(
    path: Path, panels: Mapping[str, Any], size: tuple[float, float] = (5.6, 4.4)
) -> Path:
    """Write titled panels side by side. Each is drawn by a function that takes `ax`."""
    # Importing jaxdp loads no plotting library.
    from matplotlib.backends.backend_agg import FigureCanvasAgg  # noqa: PLC0415
    from matplotlib.figure import Figure  # noqa: PLC0415
    from matplotlib.layout_engine import ConstrainedLayoutEngine  # noqa: PLC0415

    figure = Figure(figsize=(size[0] * len(panels), size[1]), dpi=130, layout="constrained")
    FigureCanvasAgg(figure)
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for ax, (title, draw) in zip(row, panels.items(), strict=True):
        draw(ax=ax)
        ax.set_title(printable(title), parse_math=False)
    # Left to `savefig`, the layout would cost a second drawing of everything.
    ConstrainedLayoutEngine().execute(figure)
    figure.set_layout_engine(None)
    with atomic_write(path) as scratch:
        figure.savefig(scratch)
    return path


def printable(text: Any) -> str:
    """Text with its control characters spelled out, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))
