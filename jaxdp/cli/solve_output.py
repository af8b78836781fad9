"""`jaxdp solve`: the summary, the JSON and the files."""

import functools
import json
import math
from typing import Any

import numpy as np

from jaxdp import Solution, Status, choose_method
from jaxdp.cli import runtime
from jaxdp.cli.display import (
    describe,
    ends_of,
    model_facts,
    say,
    show_facts,
    show_files,
    show_solution,
)
from jaxdp.cli.folder import Folder
from jaxdp.cli.sources import Source
from jaxdp.files.labelled import Labelled
from jaxdp.files.writing import write_csv, write_text
from jaxdp.models.grid import GridMDP
from jaxdp.report import AT_GAMMA_ONE, Report, start_value

COMPANIONS = ("solution.csv", "solution.png", "report.md")


def summarise(
    source: Source,
    request: dict[str, Any],
    model: Labelled,
    solution: Solution,
    seconds: float,
    report: Report | None,
    folder: Folder | None,
) -> None:
    """Print the outcome for a person."""
    mdp, status, solver = model.mdp, Status(int(solution.status)), request["solver"]
    size, gamma = describe(mdp.num_states, mdp.num_actions), request["gamma"]
    facts = {
        "Model": f"{source.name}: {size}, {len(ends_of(model)):,} terminal, gamma {gamma:.16g}",
        **model_facts(model, gamma, is_file=source.is_file),
        "Method": choose_method(mdp).method if solver == "solve" else solver.replace("_", " "),
        "Status": status.name + ("" if solution.converged else f". {status.message}"),
        "Error bound": f"{solution.error_bound:.1e}",
        "Work": f"{solution.iterations:,} iterations, {solution.sweeps:,} sweeps",
        "Time": f"{seconds:.2f} s with compiling, on {runtime.describe_devices()}",
    }
    has_values = not np.isnan(solution.value).all()
    if has_values:
        label = "V*(start)" if solution.converged else "V(start)"
        facts[label] = f"{start_value(mdp, solution.value):.10g}"
    show_facts(facts)
    if has_values:
        say()
        show_solution(model, np.asarray(solution.value), np.asarray(solution.policy))
    if report is not None:
        say(f"\n{report}")
    if folder is not None:
        show_files(folder.files())


def print_json(model: Labelled, gamma: float, solution: Solution, report: Report | None) -> None:
    """Print one object of strict JSON, in which a number that is not finite is a string."""

    def number(x: float) -> float | str:
        return x if math.isfinite(x) else json.dumps(x)

    result = {
        "states": list(model.states),
        "actions": list(model.actions),
        "terminal": ends_of(model),
        "value": list(map(number, solution.value.tolist())),
        "policy": [model.actions[action] for action in solution.policy.tolist()],
        "start_value": number(start_value(model.mdp, solution.value)),
        "gamma": gamma,
        "status": Status(int(solution.status)).name,
        "converged": bool(solution.converged),
        "error_bound": number(float(solution.error_bound)),
        "iterations": int(solution.iterations),
        "sweeps": int(solution.sweeps),
    }
    result |= {"guarantee": AT_GAMMA_ONE} if gamma == 1 else {}
    print(json.dumps(result | ({} if report is None else {"report": report.markdown()})))


def write(
    folder: Folder,
    request: dict[str, Any],
    model: Labelled,
    solution: Solution,
    report: Report | None,
    arrays: dict[str, Any],
) -> None:
    """Write the files. Those that an earlier run of the same job finished are left alone."""
    table, picture, markdown = folder.companions
    if report is not None:
        write_text(markdown, report.markdown())
    if not folder.checkpoints.exists():
        return
    written = [table, *[markdown] * (report is not None)]
    actions = np.asarray(model.actions)
    write_csv(
        table, {"state": model.states, "value": solution.value, "action": actions[solution.policy]}
    )
    if isinstance(model.mdp, GridMDP) and not np.isnan(solution.value).all():
        # Only a picture needs matplotlib, which is slow to import.
        from jaxdp import plot  # noqa: PLC0415
        from jaxdp.cli.pictures import write_picture  # noqa: PLC0415

        gamma = request["gamma"] if model.mdp.num_states <= 64**2 else None
        title = f"{request['model']}, gamma = {request['gamma']:g}"
        draw = functools.partial(plot.grid, model.mdp, solution, gamma)
        written.append(write_picture(picture, {title: draw}))
    folder.finish(request, arrays | {"states": model.states, "actions": actions}, written)
