"""The command's picture files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from jaxdp.files.writing import printable, whole


def write_picture(
    path: Path, panels: Mapping[str, Any], size: tuple[float, float] = (5.6, 4.4)
) -> Path:
    """Write titled panels side by side. Each is drawn by a function that takes `ax`."""
    figure = Figure(figsize=(size[0] * len(panels), size[1]), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for ax, (title, draw) in zip(row, panels.items(), strict=True):
        draw(ax=ax)
        ax.set_title(printable(title), parse_math=False)
    with whole(path) as scratch:
        figure.savefig(scratch, dpi=130)
    return path
