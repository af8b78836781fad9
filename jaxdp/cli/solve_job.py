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
from jaxdp.cli.criterion import Criterion
from jaxdp.cli.display import say
from jaxdp.cli.folder import Folder, fingerprint, model_digest
from jaxdp.cli.names import Solver
from jaxdp.cli.sources import find_source
from jaxdp.core.checks import Checks
from jaxdp.core.progress import progress_bar

STAGE_WORK = 2**33
"""Multiply-adds between checkpoints. Counting work, not time, makes a run repeatable."""
MOST_STAGED_SWEEPS = 10**7
"""After this many, the last stage runs to the solver's own limit."""


class Request(NamedTuple):
    """What to solve, and how."""

    model: str
    parameters: dict[str, Any]
    gamma: float | None
    horizon: int | None
    solver: Solver
    tol: float | None
    max_iterations: int | None

    @property
    def criterion(self) -> Criterion:
        """What to maximise."""
        return Criterion(self.gamma, self.horizon)


class _Progress(NamedTuple):
    """A run so far."""

    solution: Solution
    length: int
    """The iterations of its next stage, or 0 if it is over."""


def run(
    request: Request, out: Path | None, *, overwrite: bool, shard: bool, report: bool, as_json: bool
) -> bool:
    """Solve, print and write. Returns whether the run converged."""
    criterion, limits = request.criterion, {"tol": request.tol}
    limits["max_iterations"] = request.max_iterations
    criterion.refuse([request.solver], **limits, report=report or None)
    if request.gamma is not None:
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
        job = fingerprint(repr(request._replace(model="")), model_digest(model.mdp), labels)
        folder = Folder(out, "solution.npz", solve_output.COMPANIONS, job)
        last = _look_back(folder, mdp, overwrite, resumes=criterion.is_discounted)
    begin = time.perf_counter()
    if criterion.is_discounted:
        solution = _solve(request, mdp, last, folder)
    else:
        solution = runtime.to_host(criterion.solve(request.solver, mdp, **limits))
    seconds = time.perf_counter() - begin
    if runtime.is_leader():
        text = None
        if report and request.gamma is not None:
            text = jaxdp.solver_report(
                model, request.gamma, solution, solver=request.solver.function, tol=request.tol
            )
        if folder is not None:
            solve_output.write(folder, request._asdict(), model, solution, text, _arrays(solution))
        if as_json:
            solve_output.print_json(model, criterion, solution, text)
        else:
            solve_output.summarise(
                source, request._asdict(), model, solution, seconds, text, folder
            )
    return bool(solution.converged)


def _arrays(solution: Solution) -> dict[str, Any]:
    return {name: array for name, array in vars(solution).items() if array is not None}


def _look_back(
    folder: Folder, mdp: jaxdp.MDP, overwrite: bool, *, resumes: bool
) -> _Progress | None:
    """The last state that an earlier run of this job reached."""
    found: dict[str, Any] = {}

    def look() -> int:
        folder.claim(overwrite=overwrite)
        if resumes:
            found.update(folder.finished() or folder.restore("latest") or {})
        if found:
            say(f"Continuing from {folder.path}, after {found['sweeps']:,} sweeps.", to_stderr=True)
        return bool(found)

    if not runtime.leader_decides(look):
        return None
    # The other processes offer arrays of the right shapes and types, for the leader to fill.
    real, whole = np.zeros((), mdp.dtype), np.zeros((), np.int32)
    blank = dict.fromkeys(("status", "iterations", "sweeps", "length"), whole)
    blank |= {"converged": whole > 0, "error_bound": real, "residual": real}
    blank |= {"value": np.tile(real, mdp.num_states), "policy": np.tile(whole, mdp.num_states)}
    arrays = runtime.from_leader({name: found.get(name, x) for name, x in blank.items()})
    length = int(arrays.pop("length"))
    return _Progress(Solution(**arrays), length)


def _first_length(request: Request, mdp: jaxdp.MDP) -> int | None:
    """Iterations in the first stage, or None for a model so small that one stage is the run."""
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
    request: Request, mdp: jaxdp.MDP, earlier: _Progress | None, folder: Folder | None
) -> Solution:
    last, length = earlier or (None, _first_length(request, mdp))
    limit, done = request.max_iterations, 0 if last is None else int(last.sweeps)
    show = runtime.is_leader() and bool(length)
    with progress_bar("sweeps", None, show=show, done=done, delay=1) as bar:
        while last is None or length:
            left = None if limit is None else limit - (0 if last is None else int(last.iterations))
            is_last = (
                length is None
                or (left is not None and left <= length)
                or (last is not None and last.sweeps >= MOST_STAGED_SWEEPS)
            )
            count = left if is_last else length
            stage = request.solver.function(
                mdp, request.gamma, tol=request.tol, init=last, max_iterations=count
            )
            stage = runtime.to_host(stage)
            bar.set_postfix_str(f"error bound {stage.error_bound:.2e}", refresh=False)
            bar.update(int(stage.sweeps))
            if is_last or stage.status != Status.MAX_ITERATIONS:
                length = 0
            elif length and last is not None and not stage.error_bound < last.error_bound:
                length *= 2  # The stage may have been too short for the solver to see a stall.
            last = stage if last is None else _continued(last, stage)
            if length and folder is not None and runtime.is_leader():
                folder.checkpoint("latest", _arrays(last) | {"length": np.int32(length)})
    return last


def _continued(last: Solution, stage: Solution) -> Solution:
    """A stage, with the work that came before it."""
    iterations, sweeps = last.iterations + stage.iterations, last.sweeps + stage.sweeps
    return dataclasses.replace(stage, iterations=iterations, sweeps=sweeps)
