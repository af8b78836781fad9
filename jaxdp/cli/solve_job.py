"""`jaxdp solve`: one model, in stages if it is large, so that it can be watched and resumed."""

import dataclasses
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxdp
from jaxdp import Solution, Status
from jaxdp.cli import runtime, solve_output
from jaxdp.cli.config import Solver
from jaxdp.cli.display import say
from jaxdp.cli.folder import Folder, fingerprint
from jaxdp.cli.sources import find_source
from jaxdp.core.checks import Checks
from jaxdp.sweeps.progress import progress_bar

STAGE_WORK = 2**33
"""Multiply-adds between checkpoints. Counting work, not time, makes a run repeatable."""
MOST_STAGED_SWEEPS = 10**7

_FIELDS = [field.name for field in dataclasses.fields(Solution) if field.default is not None]


class Request(NamedTuple):
    """What to solve, and how."""

    model: str
    parameters: dict[str, Any]
    gamma: float
    solver: Solver
    tol: float | None
    max_iterations: int | None


def run(
    request: Request, out: Path | None, *, overwrite: bool, shard: bool, report: bool, as_json: bool
) -> bool:
    """Solve, print and write. Returns whether the run converged."""
    Checks().fraction("gamma", request.gamma, None)
    if request.tol is not None:
        Checks().positive("tol", request.tol, None)
    source = find_source(request.model, Path())
    # A model that is to be split may not fit any one accelerator.
    host = jax.local_devices(backend="cpu")[0] if shard else None
    with jax.default_device(host):
        model = source.build(request.parameters)
    mdp = jaxdp.shard(model.mdp) if shard else model.mdp

    folder, last = None, None
    if out is not None:
        labels = repr((model.states, model.actions))
        job = fingerprint(request._replace(model=""), model.mdp, labels)
        folder = Folder(out, "solution.npz", solve_output.COMPANIONS, job)
        last = _look_back(folder, mdp, overwrite)
    begin = time.perf_counter()
    solution = _solve(request, mdp, last, folder)
    seconds = time.perf_counter() - begin
    if runtime.is_leader():
        text = None
        if report:
            text = jaxdp.solver_report(
                model, request.gamma, solution, solver=request.solver.function, tol=request.tol
            )
        if folder is not None:
            solve_output.write(folder, request._asdict(), model, solution, text, _arrays(solution))
        if as_json:
            solve_output.print_json(model, request.gamma, solution, text)
        else:
            solve_output.summarise(
                source.name, request._asdict(), model, solution, seconds, text, folder
            )
    return bool(solution.converged)


def _arrays(solution: Solution) -> dict[str, Any]:
    return {name: getattr(solution, name) for name in _FIELDS}


def _look_back(folder: Folder, mdp: jaxdp.MDP, overwrite: bool) -> Solution | None:
    """The last state that an earlier run of this job reached."""
    found: dict[str, Any] = {}

    def look() -> int:
        folder.claim(overwrite=overwrite)
        found.update(folder.finished() or folder.restore("latest") or {})
        if found:
            say(f"Continuing from {folder.path}, after {found['sweeps']:,} sweeps.", to_stderr=True)
        return bool(found)

    if not runtime.leader_decides(look):
        return None
    # The other processes offer arrays of the right shapes and types, for the leader to fill.
    real, whole = np.zeros((), mdp.dtype), np.zeros((), np.int32)
    blank = dict.fromkeys(("status", "iterations", "sweeps"), whole) | {"converged": whole > 0}
    blank |= {"error_bound": real, "residual": real}
    blank |= {"value": np.tile(real, mdp.num_states), "policy": np.tile(whole, mdp.num_states)}
    return Solution(**runtime.from_leader({name: (found or blank)[name] for name in _FIELDS}))


def _stage_length(request: Request, mdp: jaxdp.MDP) -> int | None:
    """Iterations in one stage, or None for a model so small that one stage is the whole run."""
    sweeps = STAGE_WORK // mdp.work
    if sweeps > 2**16:
        return None
    sweeps_each = {
        Solver.value_iteration: 1,
        Solver.gauss_seidel: 4,
        Solver.modified_policy_iteration: 8,
    }
    return max(4, sweeps // sweeps_each.get(request.solver, 128))


def _solve(
    request: Request, mdp: jaxdp.MDP, last: Solution | None, folder: Folder | None
) -> Solution:
    length, limit = _stage_length(request, mdp), request.max_iterations

    def is_over(solution: Solution) -> bool:
        if solution.status != Status.MAX_ITERATIONS or length is None:
            return True
        if limit is None:
            return bool(solution.sweeps >= MOST_STAGED_SWEEPS)
        return bool(solution.iterations >= limit)

    done = 0 if last is None else int(last.sweeps)
    show = runtime.is_leader() and length is not None
    with progress_bar("sweeps", None, show=show, done=done, delay=1) as bar:
        while last is None or not is_over(last):
            left = None if limit is None else limit - (0 if last is None else int(last.iterations))
            count = min((n for n in (length, left) if n is not None), default=None)
            stage = request.solver.function(
                mdp, request.gamma, tol=request.tol, init=last, max_iterations=count
            )
            stage = runtime.to_host(stage)
            bar.set_postfix_str(f"error bound {stage.error_bound:.2e}", refresh=False)
            bar.update(int(stage.sweeps))
            last = stage if last is None else _joined(last, stage)
            if folder is not None and runtime.is_leader() and not is_over(last):
                folder.checkpoint("latest", _arrays(last))
    return last


def _joined(last: Solution, stage: Solution) -> Solution:
    """Two stages as one run. A stage can be too short for the solver to see that it has stalled."""
    is_stalled = last.error_bound <= stage.error_bound <= 1e-6 * np.abs(stage.value).max() < np.inf
    is_stalled &= stage.status == Status.MAX_ITERATIONS
    return dataclasses.replace(
        stage,
        status=runtime.to_host(np.int32(Status.PRECISION_LIMIT)) if is_stalled else stage.status,
        iterations=last.iterations + stage.iterations,
        sweeps=last.sweeps + stage.sweeps,
    )
