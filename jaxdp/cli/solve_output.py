"""`jaxdp solve`: the summary, the JSON and the files."""

import functools
import json
import math
from typing import Any

import jax
import numpy as np

from jaxdp import Solution, Status, choose_method
from jaxdp.cli import runtime
from jaxdp.cli.criterion import Criterion, Request
from jaxdp.cli.display import describe, ends_of, model_facts, say, show_facts, show_solution
from jaxdp.cli.folder import Folder
from jaxdp.cli.sources import Source
from jaxdp.files.labelled import Labelled
from jaxdp.files.writing import write_csv, write_picture, write_text
from jaxdp.models.grid import GridMDP
from jaxdp.report import AT_GAMMA_ONE, Report, start_value

COMPANIONS = ("solution.csv", "solution.png", "report.md")


def summarise(
    source: Source,
    request: Request,
    model: Labelled,
    solution: Solution,
    seconds: float,
    report: Report | None,
) -> None:
    """Print the outcome for a person."""
    mdp, status, solver = model.mdp, Status(int(solution.status)), request.solver
    size, criterion = describe(mdp.num_states, mdp.num_actions), request.criterion
    solution, aim = criterion.first(solution), criterion.describe(f"{criterion.gamma or 0:.16g}")
    method = criterion.method or solver.replace("_", " ")
    if method == "solve":
        method = choose_method(mdp, criterion.gamma).method
    facts = {
        "Model": f"{source.name}: {size}, {len(ends_of(model)):,} terminal, {aim}",
        **model_facts(model, criterion, is_file=source.is_file),
        "Method": method,
        "Status": status.name + ("" if solution.converged else f". {status.message}"),
        "Error bound": f"{solution.error_bound:.1e}",
        "Work": f"{solution.iterations:,} iterations, {solution.sweeps:,} sweeps",
        "Time": f"{seconds:.2f} s with compiling, on {runtime.describe_devices()}",
    }
    has_values = not np.isnan(solution.value).all()
    if has_values:
        label = f"{criterion.symbol}{'*' * bool(solution.converged)}(start)"
        facts[label] = f"{start_value(mdp, solution.value):.10g}"
        if source.is_file and len(starts := np.flatnonzero(mdp.start)) == 1:
            facts[label] += f", from state {model.states[int(starts[0])]!r}"
    show_facts(facts)
    if has_values:
        say()
        show_solution(model, np.asarray(solution.value), np.asarray(solution.policy), criterion)
    if report is not None:
        say(f"\n{report}")


def print_json(
    model: Labelled, criterion: Criterion, solution: Solution, report: Report | None
) -> None:
    """Print one object of strict JSON, in which a number that is not finite is a string."""

    def number(x: float) -> float | str:
        return x if math.isfinite(x) else json.dumps(x)

    result = {
        "states": list(model.states),
        "actions": list(model.actions),
        "terminal": ends_of(model),
        "value": jax.tree.map(number, solution.value.tolist()),
        "policy": jax.tree.map(model.actions.__getitem__, solution.policy.tolist()),
        "start_value": number(start_value(model.mdp, criterion.first(solution).value)),
        "gamma": criterion.gamma,
        "status": Status(int(solution.status)).name,
        "converged": bool(solution.converged),
        "error_bound": number(float(solution.error_bound)),
        "iterations": int(solution.iterations),
        "sweeps": int(solution.sweeps),
    }
    if solution.gains is not None:
        gains = jax.tree.map(number, solution.gains.tolist())
        result |= {"gain": result["start_value"], "gains": gains}
    result |= {} if criterion.horizon is None else {"horizon": criterion.horizon}
    result |= {"guarantee": AT_GAMMA_ONE} if criterion == Criterion(1) else {}
    print(json.dumps(result | ({} if report is None else {"report": report.markdown()})))


def _columns(model: Labelled, criterion: Criterion, solution: Solution) -> dict[str, Any]:
    """A row for each state, and with a horizon, for each period too."""
    actions = np.asarray(model.actions)[solution.policy]
    if criterion.horizon is None:
        gains = {} if solution.gains is None else {"gain": solution.gains}
        return {"state": model.states, **gains, "value": solution.value, "action": actions}
    return {
        "period": np.arange(criterion.horizon).repeat(len(model.states)),
        "state": np.tile(model.states, criterion.horizon),
        "value": solution.value[:-1].ravel(),
        "action": actions.ravel(),
    }


def write(
    folder: Folder,
    request: Request,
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
    criterion = request.criterion
    write_csv(table, _columns(model, criterion, solution))
    solution = criterion.first(solution)
    if isinstance(model.mdp, GridMDP) and not np.isnan(solution.value).all():
        # Only a picture needs matplotlib, which is slow to import.
        from jaxdp import plot  # noqa: PLC0415

        shows_ties = criterion.is_discounted and model.mdp.num_states <= 64**2
        gamma = criterion.gamma if shows_ties else None
        title = f"{request.model}, {criterion.describe()}"
        draw = functools.partial(plot.grid, model.mdp, solution, gamma)
        written.append(write_picture(picture, {title: draw}))
    folder.finish(request._asdict(), arrays | {"states": model.states, "actions": actions}, written)
