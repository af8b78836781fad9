"""`jaxdp sweep`: the files."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm

from jaxdp import Status, plot, sweep_table
from jaxdp.cli.config import SweepConfig
from jaxdp.cli.folder import Folder
from jaxdp.cli.pictures import write_picture
from jaxdp.cli.sweep_plan import Plan, Results
from jaxdp.files.writing import write_csv

COMPANIONS = ("results.csv", "start_value.png", "iterations.png")


def write(plan: Plan, folder: Folder, results: Results) -> None:
    """Write the table, the pictures, and last the arrays."""
    config, (table, *pictures) = plan.config, folder.companions
    _write_table(table, config, results)
    _write_pictures(pictures, plan, results)
    arrays: dict[str, Any] = {"axes": list(config.axes), **results}
    arrays |= {f"axis/{name}": axis for name, axis in config.values.items()}
    if config.keep_values:
        arrays |= {"states": plan.first.states, "actions": plan.first.actions}
    folder.finish(config.model_dump(mode="json"), arrays, folder.companions)


def _write_table(path: Path, config: SweepConfig, results: Results) -> None:
    columns = sweep_table({}, config.values)
    names = np.array([status.name for status in Status], object)
    for solver in config.solvers:
        for field in ("start_value", "status", "error_bound", "iterations"):
            column = results[f"{solver}/{field}"].ravel()
            columns[f"{solver}/{field}"] = names[column] if field == "status" else column
    write_csv(path, columns)


def _write_pictures(paths: list[Path], plan: Plan, results: Results) -> None:
    """Heatmaps over the first two axes that vary, at the shown setting of the others."""
    config, axes = plan.config, plan.config.values
    drawn = [name for name, axis in axes.items() if len(axis) > 1][:2] or list(axes)[:1]
    fixed = {
        name: int(np.abs(axes[name] - shown).argmin())
        for name, shown in plan.shown().items()
        if name not in drawn
    }
    cut = tuple(fixed.get(name, slice(None)) for name in axes)
    where = "".join(f", {name} = {axes[name][i]:g}" for name, i in fixed.items())

    def panel(array: np.ndarray, label: str, **style: Any) -> Any:
        ticks = {name: axes[name] for name in drawn}
        return functools.partial(plot.heatmap, array[cut], ticks, label=label, **style)

    def iterations(counts: np.ndarray) -> Any:
        norm = LogNorm() if 0 < 100 * counts.min() < counts.max() else None
        return panel(counts, "iterations", cmap="magma", norm=norm)

    values = panel(results[f"{config.solvers[0]}/start_value"], "V*(start)")
    write_picture(paths[0], {plan.source.name + where: values})
    panels = {
        solver.replace("_", " ") + where: iterations(results[f"{solver}/iterations"])
        for solver in config.solvers
    }
    write_picture(paths[1], panels)
