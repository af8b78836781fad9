"""The command's picture files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from jaxdp.files.writing import printable, whole


def write_picture(
    path: Path, panels: Mapping[str, Any], size: tuple[float, float] = (5.6, 4.4)
) -> Path:
    """Write titled panels side by side. Each is drawn by a function that takes `ax`."""
    figure = Figure(figsize=(size[0] * len(panels), size[1]), dpi=130, layout="constrained")
    FigureCanvasAgg(figure)
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    for ax, (title, draw) in zip(row, panels.items(), strict=True):
        draw(ax=ax)
        ax.set_title(printable(title), parse_math=False)
    # Left to `savefig`, the layout would cost a second drawing of everything.
    ConstrainedLayoutEngine().execute(figure)
    figure.set_layout_engine(None)
    with whole(path) as scratch:
        figure.savefig(scratch)
    return path
