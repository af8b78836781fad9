"""`jaxdp sweep`: the files, and the summary with its check against the NumPy reference."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm

from jaxdp import Status, independent, plot, reference, sweep_table
from jaxdp.cli.config import Setting
from jaxdp.cli.display import describe, model_facts, say, show_facts, show_solution, show_table
from jaxdp.cli.folder import Folder
from jaxdp.cli.names import Solver, spell_setting
from jaxdp.cli.sweep_changes import PREFIX, describe_changes
from jaxdp.cli.sweep_plan import Plan, Results
from jaxdp.files.writing import write_csv, write_picture
from jaxdp.report import start_value
from jaxdp.textbook.model import MDP

COMPANIONS = ("results.csv", "start_value.png", "iterations.png")
_SETTINGS_CHECKED = 16
_MOST_ENTRIES_CHECKED = 2 * 10**7
"""Entries of the dense model, times the passes that the reference makes over them."""
_MOST_ENTRIES_SHOWN = 10**6
"""Up to this size of dense model, the reference is done long before a solver has compiled."""


def write(plan: Plan, folder: Folder, results: Results) -> None:
    """Write the table, the pictures, and last the arrays."""
    config, (table, *pictures) = plan.config, folder.companions
    _write_table(table, plan, results)
    _write_pictures(pictures, plan, results)
    arrays: dict[str, Any] = {"axes": list(config.axes), **results}
    arrays |= {f"axis/{name}": axis for name, axis in plan.settings.labels.items()}
    if config.keep_values or "optimal" in results:
        for i, outline in enumerate(plan.outlines[: 1 if plan.has_one_labelling else None]):
            suffix = "" if plan.has_one_labelling else f"/{i}"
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
    where = "".join(f", {spell_setting({name: axes[name].item(i)})}" for name, i in fixed.items())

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


def summarise(plan: Plan, results: Results) -> bool:
    """Print what was solved, how well, and one solution.

    Returns whether every setting converged, and the reference agrees.
    """
    config = plan.config
    compiling, solving = results["compile_seconds"], results["solve_seconds"]
    size = describe(*plan.largest)
    facts = {"Model": f"{plan.source.name}: {'up to ' * (not plan.has_one_labelling)}{size}"}
    facts |= model_facts(plan.first, plan.highest, is_file=plan.source.is_file)
    facts["Settings"] = _describe_settings(plan)
    facts["Device"] = f"{results['device']}, {plan.first.mdp.dtype}"
    facts["Time"] = f"{compiling:.2f} s to compile, {solving:.3f} s to solve"
    show_facts(facts)
    say()
    header = ["solver", "converged", "worst error bound", "iterations"]
    show_table(header, (_row(solver, results) for solver in config.solvers))
    say()
    for solver in config.solvers:
        _explain_failures(plan, solver, results[f"{solver}/status"].ravel())
    if len(config.solvers) > 1:
        say(f"Largest difference between the solvers: {results['difference'].max():.1e}")
    agrees, verdict = _check(plan, results)
    say(verdict)
    if agrees:
        if changes := list(describe_changes(plan, results)):
            say("\n" + "\n".join(changes))
        _show_one(plan, results)
    statuses = [results[f"{solver}/status"] for solver in config.solvers]
    return agrees and bool(np.equal(statuses, Status.CONVERGED).all())


def _describe_settings(plan: Plan) -> str:
    settings, seed = plan.settings, plan.config.seed
    axes = " x ".join(f"{len(axis):,} {name}" for name, axis in settings.axes.items())
    if not settings.product:
        how = "side by side" if plan.config.samples is None else f"at random from seed {seed}"
        axes = f"{', '.join(settings.axes)}, {how}"
    groups = f", in {len(plan.groups):,} groups by {', '.join(plan.static_axes)}"
    return f"{settings.size:,} ({axes})" + groups * (len(plan.groups) > 1)


def _row(solver: Solver, results: Results) -> list[str]:
    status, counts = results[f"{solver}/status"], results[f"{solver}/iterations"]
    return [
        solver,
        f"{(status == Status.CONVERGED).sum():,} of {status.size:,}",
        f"{results[f'{solver}/error_bound'].max():.1e}",
        f"{counts.min():,} to {counts.max():,}",
    ]


def _explain_failures(plan: Plan, solver: Solver, codes: np.ndarray) -> None:
    for status in map(Status, np.unique(codes[codes != Status.CONVERGED])):
        numbers = np.flatnonzero(codes == status)
        setting, reason = plan.settings[int(numbers[0])], status.message
        if status == Status.INVALID_INPUT:  # The same call, not traced, names the fault.
            try:
                plan.solve(solver, plan.model(setting).mdp, setting)
            except ValueError as error:
                reason = str(error)
        say(
            f"{solver}: {len(numbers):,} x {status.name}, "
            f"first at {spell_setting(setting)}. {reason}"
        )


def _check(plan: Plan, results: Results) -> tuple[bool, str]:
    """Solve some converged settings again. Returns whether they agree, and what to say."""
    config, settings = plan.config, plan.settings
    is_small = np.zeros(settings.size, bool)
    for group, outline in zip(plan.groups, plan.outlines, strict=True):
        criterion = plan.criterion(settings[int(group.numbers[0])])
        passes = reference.SQUARINGS if criterion.is_average else criterion.horizon or 1
        entries = len(outline.states) ** 2 * len(outline.actions)
        is_small[group.numbers] = passes * entries <= _MOST_ENTRIES_CHECKED
    if not is_small.any():
        return True, "The model is too large to check against the dense NumPy reference."
    statuses = np.stack([results[f"{solver}/status"].ravel() for solver in config.solvers])
    gammas = sweep_table({}, settings.labels, product=settings.product).get("gamma", config.gammas)
    # At gamma 1 the reference would need every policy that it meets to end.
    is_known = (gammas < 1) | (not plan.highest.is_discounted)
    eligible = np.flatnonzero((statuses == Status.CONVERGED).all(0) & is_known & is_small)
    if not len(eligible):
        return True, "No setting could be checked against the NumPy reference."
    sample = np.random.default_rng(0).choice(
        eligible, min(_SETTINGS_CHECKED, len(eligible)), replace=False
    )
    worst = 0.0
    for number in sorted(sample.tolist()):
        try:
            differences = _differences(plan, results, number)
        except independent.NotCheckable:
            return True, "The model has no fixed transitions, so the results are not checked."
        for solver, (difference, allowed) in differences.items():
            if not difference <= allowed:
                return False, (
                    f"FAILED: at {spell_setting(settings[number])}, {solver} differs from the "
                    f"NumPy reference by {difference:.1e}, but the error bounds allow "
                    f"{allowed:.1e}. Do not use these results. The model must depend only on its "
                    "parameters, and be the same whether or not they are traced. Pass --overwrite "
                    "to solve again."
                )
            worst = max(worst, difference)
    verdict = f"Largest difference from the NumPy reference on {len(sample)} settings: {worst:.1e}"
    return True, verdict


def _differences(plan: Plan, results: Results, number: int) -> dict[str, tuple[float, float]]:
    """For each solver, its difference from the reference and the most that the bounds allow."""
    config, setting = plan.config, plan.settings[number]
    mdp, place = plan.model(setting).mdp, np.unravel_index(number, plan.settings.shape)
    first = None
    if config.keep_values and not plan.is_soft:  # From a right policy, one linear solve is enough.
        first = results[f"{config.solvers[0]}/policy"][place][: mdp.num_states]
    exact = independent.solve(mdp, *plan.criterion(setting), plan.temperature(setting), first)
    field, expected, error = "value", exact.value, exact.error_bound
    if not config.keep_values:
        field, expected = "start_value", np.array([start_value(mdp, exact.value)])
        error += mdp.num_states * np.finfo(mdp.dtype).eps * np.abs(exact.value).max()
    return {
        solver: (
            np.abs(np.ravel(results[f"{solver}/{field}"][place])[: len(expected)] - expected).max(),
            results[f"{solver}/error_bound"][place] + error,
        )
        for solver in config.solvers
    }


def _show_one(plan: Plan, results: Results) -> None:
    setting = plan.shown()
    try:
        model = plan.model(setting)
        value, policy, converged = _solution_at(plan, results, setting, model.mdp)
    except ValueError as error:
        say(f"\nThere is no solution to show at {spell_setting(setting)}: {error}")
        return
    criterion = plan.criterion(setting)
    best = "The best gains" if criterion.is_average else "V*"
    title = f"{best} and the policy" if converged else "The unconverged values and policy"
    if plan.is_soft:
        title, policy = f"{title}'s likeliest action", policy.argmax(1)
    say(f"\n{title} at {spell_setting(setting)}:")
    show_solution(model, value, policy, criterion)


def _solution_at(
    plan: Plan, results: Results, setting: Setting, mdp: MDP
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The values, the policy and whether they converged, with nothing compiled if possible."""
    solver, criterion = plan.config.solvers[0], plan.criterion(setting)
    temperature = plan.temperature(setting)
    converged = results[f"{solver}/status"] == Status.CONVERGED
    if plan.config.keep_values and (number := plan.settings.number_of(setting)) is not None:
        place = np.unravel_index(number, plan.settings.shape)
        value, policy = (results[f"{solver}/{field}"][place] for field in ("value", "policy"))
        sizes = (mdp.num_states, mdp.num_actions)[: policy.ndim]
        return value[: sizes[0]], policy[*map(slice, sizes)], bool(converged[place])
    is_small = mdp.num_states**2 * mdp.num_actions <= _MOST_ENTRIES_SHOWN
    is_contraction = criterion.is_discounted and 0 <= criterion.gamma < 1
    if is_small and converged.all() and is_contraction and (temperature is None or temperature > 0):
        with contextlib.suppress(independent.NotCheckable):
            exact = independent.solve(mdp, *criterion, temperature)
            # Very near gamma 1 the reference cannot vouch for the eight digits that are printed.
            if exact.error_bound <= 1e-8 * np.abs(exact.value).max():
                return exact.value, exact.policy, True
    solution = criterion.first(plan.solve(solver, mdp, setting))
    return np.asarray(solution.value), np.asarray(solution.policy), bool(solution.converged)
