"""`jaxdp sweep`: the summary in the terminal."""

import numpy as np

from jaxdp import Status
from jaxdp.cli.config import Solver
from jaxdp.cli.display import describe, say, show_facts, show_solution, show_table
from jaxdp.cli.sweep_check import against_reference
from jaxdp.cli.sweep_plan import Plan, Results


def summarise(plan: Plan, results: Results) -> None:
    """Print what was solved, how well, and one setting's solution."""
    config = plan.config
    axes = " x ".join(f"{len(axis):,} {name}" for name, axis in config.values.items())
    compiling, solving = results["compile_seconds"], results["solve_seconds"]
    show_facts(
        {
            "Model": f"{plan.source.name}: {describe(plan.first.mdp)}",
            "Settings": f"{config.size:,} ({axes})",
            "Device": f"{results['device']}, float64",
            "Time": f"{compiling:.2f} s to compile, {solving:.3f} s to solve",
        }
    )
    say()
    header = ["solver", "converged", "worst error bound", "iterations"]
    show_table(header, (_row(solver, results) for solver in config.solvers))
    say()
    for solver in config.solvers:
        _explain_failures(plan, solver, results[f"{solver}/status"].ravel())
    if len(config.solvers) > 1:
        say(f"Largest difference between the solvers: {results['difference'].max():.1e}")
    say(against_reference(plan, results))
    _show_one(plan)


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
        setting, reason = plan.config.setting(int(numbers[0])), status.message
        if status == Status.INVALID_INPUT:  # The same call, not traced, names the fault.
            try:
                solver.function(plan.model(setting).mdp, plan.gamma(setting))
            except ValueError as error:
                reason = str(error)
        say(f"{solver}: {len(numbers):,} x {status.name}, first at {_spelled(setting)}. {reason}")


def _show_one(plan: Plan) -> None:
    config, setting = plan.config, plan.shown()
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
