"""`jaxdp sweep`: the summary and the files."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm

from jaxdp import Status, plot, reference, sweep_table
from jaxdp.cli.display import describe, say, show_facts, show_solution, show_table
from jaxdp.cli.folder import Folder
from jaxdp.cli.pictures import write_picture
from jaxdp.cli.sweep_plan import Plan
from jaxdp.files.writing import write_csv
from jaxdp.models.dense import to_dense
from jaxdp.models.grid import GridMDP
from jaxdp.report import start_value

COMPANIONS = ("results.csv", "start_value.png", "iterations.png")
SAMPLE = 16
MOST_REFERENCE_ENTRIES = 2 * 10**7

Results = dict[str, np.ndarray]


def conclude(plan: Plan, folder: Folder, results: Results, *, is_new: bool) -> bool:
    """Write and summarise the results. Returns whether every setting converged."""
    config = plan.config
    written = _write_companions(plan, folder, results, is_new)
    if is_new:
        axes = {
            "axes": list(config.axes),
            **{f"axis/{name}": x for name, x in config.values.items()},
        }
        labels = (
            {"states": plan.first.states, "actions": plan.first.actions}
            if config.keep_values
            else {}
        )
        folder.finish(config.model_dump(mode="json"), results | axes | labels, written)
    _summarise(plan, results)
    say("\nFiles: " + ", ".join(map(str, [folder.results, *written])))
    return all((results[f"{solver}/status"] == Status.CONVERGED).all() for solver in config.solvers)


def _write_companions(plan: Plan, folder: Folder, results: Results, is_new: bool) -> list[Path]:
    config, (table, value_picture, iterations_picture) = plan.config, folder.companions
    if not is_new:
        return [path for path in folder.companions if path.exists()]
    names = np.array([status.name for status in Status], object)
    columns = {
        f"{solver}/{field}": results[f"{solver}/{field}"]
        for solver in config.solvers
        for field in ("start_value", "status", "error_bound", "iterations")
    }
    rows = sweep_table(columns, config.values)
    write_csv(
        table,
        {
            name: names[rows[name]] if name in columns and name.endswith("/status") else rows[name]
            for name in [*config.axes, *columns]
        },
    )

    # Beyond two axes, the pictures are a slice through the setting that is shown.
    drawn = sorted(config.axes, key=lambda name: len(config.values[name]) == 1)[:2]
    drawn = [
        name for name in config.axes if name in drawn and len(config.values[name]) > 1
    ] or drawn[:1]
    fixed = {
        name: int(np.abs(config.values[name] - x).argmin())
        for name, x in plan.shown().items()
        if name not in drawn
    }
    cut = tuple(fixed.get(name, slice(None)) for name in config.axes)
    where = "".join(f", {name} = {config.values[name][i]:g}" for name, i in fixed.items())

    def panel(name: str, label: str, **style: Any) -> Any:
        return functools.partial(
            plot.heatmap,
            results[name][cut],
            {n: config.values[n] for n in drawn},
            label=label,
            **style,
        )

    def scale(counts: np.ndarray) -> Any:
        return LogNorm() if counts.min() > 0 and counts.max() > 100 * counts.min() else None

    write_picture(
        value_picture,
        {plan.source.name + where: panel(f"{config.solvers[0]}/start_value", "V*(start)")},
    )
    panels = {
        solver.replace("_", " ") + where: panel(
            name := f"{solver}/iterations", "iterations", cmap="magma", norm=scale(results[name])
        )
        for solver in config.solvers
    }
    write_picture(iterations_picture, panels)
    return folder.companions


def _summarise(plan: Plan, results: Results) -> None:
    config = plan.config
    axes = " x ".join(f"{len(axis):,} {name}" for name, axis in config.values.items())
    show_facts(
        {
            "Model": f"{plan.source.name}: {describe(plan.first.mdp)}",
            "Settings": f"{config.size:,} ({axes})",
            "Device": f"{results['device']}, float64",
            "Time": f"{results['compile_seconds']:.2f} s to compile, "
            f"{results['solve_seconds']:.3f} s to solve",
        }
    )
    say()
    rows = []
    for solver in config.solvers:
        status, bound, count = (
            results[f"{solver}/{field}"] for field in ("status", "error_bound", "iterations")
        )
        converged = f"{(status == Status.CONVERGED).sum():,} of {config.size:,}"
        rows.append(
            [solver, converged, f"{bound.max():.1e}", f"{count.min():,} to {count.max():,}"]
        )
    show_table(["solver", "converged", "worst error bound", "iterations"], rows)
    say()
    _explain_failures(plan, results)
    if len(config.solvers) > 1:
        say(f"Largest difference between the solvers: {results['difference'].max():.1e}")
    say(_against_reference(plan, results))

    setting = plan.shown()
    try:
        model = plan.model(setting)
        solution = config.solvers[0].function(
            model.mdp, plan.gamma(setting), tol=config.tol, max_iterations=config.max_iterations
        )
    except ValueError as error:
        say(f"\nThere is no solution to show at {_spelled(setting)}: {error}")
        return
    title = "V* and the policy" if solution.converged else "The unconverged values and policy"
    say(f"\n{title} at {_spelled(setting)}:")
    show_solution(model, np.asarray(solution.value), np.asarray(solution.policy))


def _spelled(setting: dict[str, float]) -> str:
    return ", ".join(f"{name} = {x:g}" for name, x in setting.items())


def _explain_failures(plan: Plan, results: Results) -> None:
    for solver in plan.config.solvers:
        codes = results[f"{solver}/status"].ravel()
        for status in map(Status, np.unique(codes[codes != Status.CONVERGED])):
            setting, reason = plan.config.setting(int(np.argmax(codes == status))), status.message
            if status == Status.INVALID_INPUT:  # The same call, not traced, names the fault.
                try:
                    solver.function(plan.model(setting).mdp, plan.gamma(setting))
                except ValueError as error:
                    reason = str(error)
            say(
                f"{solver}: {(codes == status).sum():,} x {status.name}, first at "
                f"{_spelled(setting)}. {reason}"
            )


def _against_reference(plan: Plan, results: Results) -> str:
    """Solve a sample of the converged settings again in plain NumPy, which needs gamma below 1."""
    config, size = plan.config, plan.first.mdp
    if size.num_states**2 * size.num_actions > MOST_REFERENCE_ENTRIES:
        return "The model is too large to check against the dense NumPy reference."
    converged = np.all(
        [results[f"{solver}/status"].ravel() == Status.CONVERGED for solver in config.solvers],
        axis=0,
    )
    gammas = sweep_table({}, config.values).get("gamma", config.gammas)
    eligible = np.flatnonzero(converged & (gammas < 1))
    if not len(eligible):
        return "No setting could be checked against the NumPy reference."
    sample = np.random.default_rng(0).choice(eligible, min(SAMPLE, len(eligible)), replace=False)
    worst: Any = 0.0
    for number in sample:
        setting = config.setting(int(number))
        mdp = plan.model(setting).mdp
        exact, _ = reference.policy_iteration(*_reference_arrays(mdp), plan.gamma(setting))
        for solver in config.solvers:
            worst = max(
                worst, abs(results[f"{solver}/start_value"].flat[number] - start_value(mdp, exact))
            )
            if config.keep_values:
                worst = max(
                    worst,
                    np.abs(
                        results[f"{solver}/value"].reshape(config.size, -1)[number] - exact
                    ).max(),
                )
    return f"Largest difference from the NumPy reference on {len(sample)} settings: {worst:.1e}"


def _reference_arrays(mdp: Any) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(mdp, GridMDP):
        return to_dense(mdp)
    maps = (
        np.asarray(x).reshape(mdp.rows, mdp.cols)
        for x in (mdp.walls, mdp.terminal, mdp.cell_rewards)
    )
    return reference.gridworld(mdp.rows, mdp.cols, float(mdp.slip), *maps)
