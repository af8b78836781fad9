"""`jaxdp solve`: one model, a stretch at a time if it is large, to be watched and resumed."""

import dataclasses
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxdp
from jaxdp import Solution, Status
from jaxdp.cli import runtime, solve_output
from jaxdp.cli.criterion import Request
from jaxdp.cli.folder import Earlier, Folder, conclude, fingerprint, model_digest
from jaxdp.cli.names import Solver
from jaxdp.cli.sources import find_source
from jaxdp.core.checks import Checks
from jaxdp.core.progress import progress_bar
from jaxdp.models import capabilities

CHECKPOINT_WORK = 2**33
"""Multiply-adds between checkpoints. Counting work, not time, makes a run repeatable."""
_MOST_WATCHED_SWEEPS = 10**7
"""After this many, one last stretch runs to the solver's own limit."""
_LONGEST_STRETCH = 2**16
"""If more sweeps than this fit between checkpoints, the model is small enough to need none."""
_SWEEPS_PER_ITERATION = {
    Solver.value_iteration: 1,
    Solver.gauss_seidel: 4,
    Solver.modified_policy_iteration: 8,
    Solver.policy_iteration: 128,
    Solver.solve: 128,
}
"""About how many plain sweeps take as long as one iteration."""


class _Progress(NamedTuple):
    """A run so far."""

    solution: Solution
    length: int
    """The iterations of its next stretch, or 0 if it is over."""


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

    folder, earlier = None, Earlier(False, 0, [])
    if out is not None:
        labels = repr((model.states, model.actions))
        job = fingerprint(repr(request._replace(model="")), model_digest(model.mdp), labels)
        folder = Folder(out, "solution.npz", solve_output.COMPANIONS, job)
        earlier = folder.resume(lambda n: f"the state after {n:,} sweeps", overwrite=overwrite)
    begin, solved = time.perf_counter(), None
    if criterion.is_discounted and not earlier.is_finished:
        solved = _solve_in_stretches(request, mdp, _restore(earlier, mdp), folder)
    elif not earlier.is_finished:
        solved = runtime.to_host(criterion.solve(request.solver, mdp, **limits))
    seconds = time.perf_counter() - begin

    def sum_up() -> bool:
        solution = _as_solution(earlier.parts[0]) if solved is None else solved
        text = None
        if report and request.gamma is not None:
            text = jaxdp.solver_report(
                model, request.gamma, solution, solver=request.solver.function, tol=request.tol
            )
        if folder is not None:
            solve_output.write(folder, request, model, solution, text, _as_arrays(solution))
        if as_json:
            solve_output.print_json(model, criterion, solution, text)
        else:
            solve_output.summarise(source, request, model, solution, seconds, text)
        return bool(solution.converged)

    return conclude(sum_up, None if as_json else folder)


def _as_arrays(solution: Solution) -> dict[str, Any]:
    return {name: array for name, array in vars(solution).items() if array is not None}


def _as_solution(arrays: dict[str, Any]) -> Solution:
    fields = {field.name for field in dataclasses.fields(Solution)}
    return Solution(**{name: array for name, array in arrays.items() if name in fields})


def _restore(earlier: Earlier, mdp: jaxdp.MDP) -> _Progress | None:
    """The state that an earlier run reached, in every process."""
    if not earlier.done:
        return None
    # The other processes offer arrays of the right shapes and types, for the leader to fill.
    real, whole = np.zeros((), mdp.dtype), np.zeros((), np.int32)
    blank = dict.fromkeys(("status", "iterations", "sweeps", "length"), whole)
    blank |= {"converged": whole > 0, "error_bound": real, "residual": real}
    blank |= {"value": np.tile(real, mdp.num_states), "policy": np.tile(whole, mdp.num_states)}
    found = earlier.parts[-1] if earlier.parts else blank
    arrays = runtime.from_leader({name: found[name] for name in blank})
    return _Progress(_as_solution(arrays), int(arrays["length"]))


def _first_length(request: Request, mdp: jaxdp.MDP) -> int | None:
    """Iterations in the first stretch, or None if one stretch is to be the whole run."""
    sweeps = CHECKPOINT_WORK // capabilities.work(mdp)
    if sweeps > _LONGEST_STRETCH:
        return None
    return max(4, sweeps // _SWEEPS_PER_ITERATION[request.solver])


def _solve_in_stretches(
    request: Request, mdp: jaxdp.MDP, earlier: _Progress | None, folder: Folder | None
) -> Solution:
    """Call the solver again and again, each time from where it stopped."""
    last, length = earlier or (None, _first_length(request, mdp))
    limit, done = request.max_iterations, 0 if last is None else int(last.sweeps)
    show = runtime.is_leader() and bool(length)
    with progress_bar("sweeps", None, show=show, done=done, delay=1) as bar:
        while last is None or length:
            left = None if limit is None else limit - (0 if last is None else int(last.iterations))
            is_last = (
                length is None
                or (left is not None and left <= length)
                or (last is not None and last.sweeps >= _MOST_WATCHED_SWEEPS)
            )
            count = left if is_last else length
            new = request.solver.function(
                mdp, request.gamma, tol=request.tol, init=last, max_iterations=count
            )
            new = runtime.to_host(new)
            bar.set_postfix_str(f"error bound {new.error_bound:.2e}", refresh=False)
            bar.update(int(new.sweeps))
            if is_last or new.status != Status.MAX_ITERATIONS:
                length = 0
            elif length and last is not None and not new.error_bound < last.error_bound:
                length *= 2  # The stretch may have been too short for the solver to see a stall.
            last = new if last is None else _add_work(last, new)
            if length and folder is not None:
                state = _as_arrays(last) | {"length": np.int32(length)}
                folder.checkpoint(0, int(last.sweeps), state)
    return last


def _add_work(last: Solution, new: Solution) -> Solution:
    """The new solution, with the work that came before it in its counts."""
    iterations, sweeps = last.iterations + new.iterations, last.sweeps + new.sweeps
    return dataclasses.replace(new, iterations=iterations, sweeps=sweeps)
