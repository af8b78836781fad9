"""`jaxdp sweep`: the files."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm

from jaxdp import Status, plot, sweep_table
from jaxdp.cli.folder import Folder
from jaxdp.cli.pictures import write_picture
from jaxdp.cli.settings import spelled
from jaxdp.cli.sweep_changes import PREFIX
from jaxdp.cli.sweep_plan import Plan, Results
from jaxdp.files.writing import write_csv

COMPANIONS = ("results.csv", "start_value.png", "iterations.png")


def write(plan: Plan, folder: Folder, results: Results) -> None:
    """Write the table, the pictures, and last the arrays."""
    config, (table, *pictures) = plan.config, folder.companions
    _write_table(table, plan, results)
    _write_pictures(pictures, plan, results)
    arrays: dict[str, Any] = {"axes": list(config.axes), **results}
    arrays |= {f"axis/{name}": axis for name, axis in plan.settings.labels.items()}
    if config.keep_values or "optimal" in results:
        outlines = {f"/{i}": outline for i, outline in enumerate(plan.outlines)}
        for suffix, outline in (
            {"": plan.outlines[0]} if plan.has_one_labelling else outlines
        ).items():
            arrays |= {f"states{suffix}": outline.states, f"actions{suffix}": outline.actions}
    folder.finish(config.model_dump(mode="json"), arrays, folder.companions)


def _write_table(path: Path, plan: Plan, results: Results) -> None:
    columns = sweep_table({}, plan.settings.labels, product=plan.settings.product)
    names = np.array([status.name for status in Status], object)
    for solver in plan.config.solvers:
        for field in ("start_value", "status", "error_bound", "iterations"):
            column = results[f"{solver}/{field}"].ravel()
            columns[f"{solver}/{field}"] = names[column] if field == "status" else column
    write_csv(path, columns | {k: x.ravel() for k, x in results.items() if k.startswith(PREFIX)})


def _write_pictures(paths: list[Path], plan: Plan, results: Results) -> None:
    """Pictures over the first two axes that vary, at the shown setting of the others."""
    config, settings, axes = plan.config, plan.settings, plan.settings.labels
    drawn = [name for name, axis in axes.items() if (axis != axis[0]).any()][:2] or list(axes)[:1]
    nearest = settings.nearest(plan.shown()) if settings.product else {}
    fixed = {name: place for name, place in nearest.items() if name not in drawn}
    cut = tuple(fixed.get(name, slice(None)) for name in axes)[: len(settings.shape)]
    where = "".join(f", {spelled({name: axes[name].item(i)})}" for name, i in fixed.items())

    def panel(array: np.ndarray, label: str, **style: Any) -> Any:
        ticks = {name: axes[name] for name in drawn}
        style |= {"label": label, "product": settings.product}
        return functools.partial(plot.heatmap, array[cut], ticks, **style)

    def iterations(counts: np.ndarray) -> Any:
        norm = LogNorm() if 0 < 100 * counts.min() < counts.max() else None
        return panel(counts, "iterations", cmap="magma", norm=norm)

    label = f"{plan.highest.symbol}*(start)"
    values = panel(results[f"{config.solvers[0]}/start_value"], label)
    write_picture(paths[0], {plan.source.name + where: values})
    panels = {
        solver.replace("_", " ") + where: iterations(results[f"{solver}/iterations"])
        for solver in config.solvers
    }
    write_picture(paths[1], panels)
