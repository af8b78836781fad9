"""`jaxdp sweep`: solving every setting, with checkpoints."""

import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.cli import runtime, sweep_output
from jaxdp.cli.config import SweepConfig
from jaxdp.cli.display import say, show_files
from jaxdp.cli.folder import Folder, fingerprint
from jaxdp.cli.sources import Source
from jaxdp.cli.sweep_plan import Plan, Results
from jaxdp.cli.sweep_summary import summarise
from jaxdp.core.reductions import norm
from jaxdp.core.solution import Status
from jaxdp.sweeps.axes import check_axes, settings_shape
from jaxdp.sweeps.program import Program
from jaxdp.sweeps.progress import progress_bar
from jaxdp.sweeps.sweep import prepare

CHECKPOINT_SECONDS = 2.0
MOST_KEPT_VALUES = 2 * 10**8


def run(config: SweepConfig, source: Source, out: Path, overwrite: bool) -> bool:
    """Run or continue the job, and report on it. Returns whether every setting converged."""
    axes = check_axes(config.values)
    plan = Plan(config, source)
    kept = config.size * plan.first.mdp.num_states * len(config.solvers)
    if config.keep_values and kept > MOST_KEPT_VALUES:
        raise ValueError(
            f"the results would hold {kept:,} values, more than {MOST_KEPT_VALUES:,}; set "
            "keep_values = false"
        )
    job = fingerprint(config.model_dump_json(exclude={"show"}), plan.identity())
    folder = Folder(out, "results.npz", sweep_output.COMPANIONS, job)
    parts: list[Results] = []
    earlier: Results = {}

    def look_back() -> int:
        folder.claim(overwrite=overwrite)
        earlier.update(folder.finished() or {})
        done = 0
        while not earlier and (part := folder.restore(done)):
            parts.append(part)
            done += len(part["difference"])
        return config.size + 1 if earlier else done

    done = runtime.leader_decides(look_back)
    if done > config.size:
        return not runtime.is_leader() or _report(plan, folder, earlier, is_new=False)
    if done and runtime.is_leader():
        progress = f"{done:,} of {config.size:,} settings are done"
        say(f"Continuing from a checkpoint: {progress}.", to_stderr=True)

    begin = time.perf_counter()
    program = prepare(
        lambda **setting: _solve_one(plan, setting),
        axes,
        settings_shape(axes, product=True),
        config.chunk_size,
        None,
    )
    assert isinstance(program, Program)
    compiled = time.perf_counter()
    parts += _solve_from(done, program, list(axes.values()), folder)
    facts = {
        "compile_seconds": np.array(compiled - begin),
        "solve_seconds": np.array(time.perf_counter() - compiled),
        "device": np.array(runtime.describe_devices()),
    }

    def conclude() -> int:
        flat = {name: _joined(parts, name) for name in program.outputs}
        results = {name: x.reshape(program.shape + x.shape[1:]) for name, x in flat.items()} | facts
        sweep_output.write(plan, folder, results)
        return _report(plan, folder, results, is_new=True)

    return bool(runtime.leader_decides(conclude))


def _report(plan: Plan, folder: Folder, results: Results, *, is_new: bool) -> bool:
    """Print the outcome. Returns whether every setting converged."""
    if not is_new:
        note = f"{folder.path} already holds these results. Pass --overwrite to solve again.\n"
        say(note, to_stderr=True)
    summarise(plan, results)
    show_files(folder.files())
    statuses = [results[f"{solver}/status"] for solver in plan.config.solvers]
    return bool(np.equal(statuses, Status.CONVERGED).all())


def _solve_one(plan: Plan, setting: dict[str, Any]) -> dict[str, Any]:
    """One setting's results, under the names that they have in the results file."""
    config, mdp = plan.config, plan.model(setting).mdp
    fields = ["status", "error_bound", "iterations"]
    if config.keep_values:
        fields += ["value", "policy"]
    results, values = {}, []
    for solver in config.solvers:
        solution = solver.function(
            mdp,
            plan.gamma(setting),
            tol=config.tol,
            max_iterations=config.max_iterations,
            max_gamma=plan.max_gamma,
        )
        values.append(solution.value)
        at_start = mdp.start * jnp.where(mdp.start > 0, solution.value, 0)
        results[f"{solver}/start_value"] = at_start.sum()
        for field in fields:
            results[f"{solver}/{field}"] = getattr(solution, field)
    highest, lowest = jnp.stack(values).max(0), jnp.stack(values).min(0)
    return results | {"difference": norm(jnp.where(highest == lowest, 0, highest - lowest))}


def _joined(parts: list[Results], name: str) -> np.ndarray:
    return np.concatenate([part[name] for part in parts])


def _solve_from(done: int, program: Program, axes: list[Any], folder: Folder) -> list[Results]:
    """The results from setting `done` on. A checkpoint is named by its first setting."""
    total = int(np.prod(program.shape))
    parts: list[Results] = []
    saved, unsaved_from, saved_at = 0, done, time.monotonic()
    blocks = range(done // program.block_size, program.num_blocks) if done < total else ()
    with progress_bar("settings", total, show=runtime.is_leader(), done=done, delay=1) as bar:
        for block, leaves in program.run(axes, blocks):
            rows = slice(done - block * program.block_size, program.settings_in(block))
            done += rows.stop - rows.start
            bar.update(rows.stop - rows.start)
            if not runtime.is_leader():
                continue
            columns = [np.asarray(leaf)[rows] for leaf in leaves]
            parts.append(jax.tree.unflatten(jax.tree.structure(program.outputs), columns))
            if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                unsaved = {name: _joined(parts[saved:], name) for name in program.outputs}
                folder.checkpoint(unsaved_from, unsaved)
                saved, unsaved_from, saved_at = len(parts), done, time.monotonic()
    return parts
