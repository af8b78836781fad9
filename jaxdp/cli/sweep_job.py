"""`jaxdp sweep`: solving every setting, with checkpoints."""

import functools
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.cli import runtime, sweep_output
from jaxdp.cli.config import Setting, SweepConfig
from jaxdp.cli.folder import Folder, conclude, fingerprint
from jaxdp.cli.sources import Source
from jaxdp.cli.sweep_changes import count_changes
from jaxdp.cli.sweep_plan import Group, Plan, Results
from jaxdp.core.progress import progress_bar
from jaxdp.core.reductions import norm
from jaxdp.sweeps.axes import check_axes
from jaxdp.sweeps.program import Program
from jaxdp.sweeps.sweep import prepare

CHECKPOINT_SECONDS = 2.0
MOST_KEPT_VALUES = 2 * 10**8
_PADDING = {"f": np.nan, "i": -1, "b": False}
"""By kind of type, what stands for the states and actions that a smaller model lacks."""


def run(config: SweepConfig, source: Source, out: Path, overwrite: bool) -> bool:
    """Run or continue the job, and report on it. Returns whether all converged and checked out."""
    plan = Plan(config, source)
    total, (states, actions) = plan.settings.size, plan.largest
    kept = total * states * len(config.solvers) * (actions if plan.is_soft else 1)
    if config.keep_values and kept > MOST_KEPT_VALUES:
        raise ValueError(
            f"the results would hold {kept:,} values, more than {MOST_KEPT_VALUES:,}; set "
            "keep_values = false"
        )
    settings = config.model_dump_json(exclude={"show"}), plan.settings.labels
    job = fingerprint(settings, repr(plan.outlines))
    folder = Folder(out, "results.npz", sweep_output.COMPANIONS, job)
    earlier = folder.resume(lambda n: f"{n:,} of {total:,} settings are done", overwrite=overwrite)
    if earlier.is_finished:
        return conclude(lambda: sweep_output.summarise(plan, earlier.parts[0]), folder)
    facts = {"compile_seconds": np.array(0.0), "device": np.array(runtime.describe_devices())}
    begin = time.perf_counter()
    blocks = _solve_from(earlier.done, plan, facts["compile_seconds"])
    parts = earlier.parts + _collect(blocks, earlier.done, total, folder)
    facts["solve_seconds"] = time.perf_counter() - begin - facts["compile_seconds"]

    def sum_up() -> bool:
        results = _assemble(plan, parts) | facts
        results |= count_changes(plan, results)
        sweep_output.write(plan, folder, results)
        return sweep_output.summarise(plan, results)

    return conclude(sum_up, folder)


def _solve_one(plan: Plan, fixed: Setting, /, **traced: Any) -> dict[str, Any]:
    """One setting's results, under the names that they have in the results file."""
    config, setting = plan.config, fixed | traced
    mdp, criterion = plan.model(setting).mdp, plan.criterion(setting)
    fields = ["status", "error_bound", "iterations", *["value", "policy"] * config.keep_values]
    wholes = {solver: plan.solve(solver, mdp, setting) for solver in config.solvers}
    solutions = {solver: criterion.first(whole) for solver, whole in wholes.items()}
    results = {}
    for solver, solution in solutions.items():
        at_start = mdp.start * jnp.where(mdp.start > 0, solution.value, 0)
        results[f"{solver}/start_value"] = at_start.sum()
        results |= {f"{solver}/{field}": getattr(solution, field) for field in fields}
        if criterion.is_average and config.keep_values:
            results[f"{solver}/bias"] = wholes[solver].value
    if not plan.is_soft and plan.settings.size * np.prod(plan.largest) <= MOST_KEPT_VALUES:
        results["optimal"] = criterion.optimal_actions(mdp, wholes[config.solvers[0]])
    return results | {"difference": _spread([solution.value for solution in solutions.values()])}


@jax.jit
def _spread(values: list[jax.Array]) -> jax.Array:
    """The largest gap between these values in any state."""
    highest, lowest = (functools.reduce(pick, values) for pick in (jnp.maximum, jnp.minimum))
    return norm(jnp.where(highest == lowest, 0, highest - lowest))


def _compile(plan: Plan, group: Group) -> tuple[Program, list[Any]]:
    axes = check_axes(group.traced.axes or {"": np.zeros(1)})
    if set(plan.model_axes) <= set(plan.static_axes):
        # A model that is built before tracing enters the program as data, so that all models of
        # its shape share one compiled program.
        plan.model(group.fixed)
    solve_one = functools.partial(_solve_one, plan, group.fixed)
    program = prepare(solve_one, axes, group.traced.shape, plan.config.chunk_size, None)
    assert isinstance(program, Program)
    return program, list(axes.values())


def _solve_from(done: int, plan: Plan, compile_seconds: np.ndarray) -> Iterator[Results]:
    """The results of all settings but the first `done`, group by group and block by block."""
    for group in plan.groups:
        skip, done = done, max(0, done - len(group.numbers))
        if skip >= len(group.numbers):
            continue
        begin = time.perf_counter()
        program, axes = _compile(plan, group)
        compile_seconds += time.perf_counter() - begin
        blocks = range(skip // program.block_size, program.num_blocks)
        for block, leaves in program.run(axes, blocks):
            rows = slice(max(0, skip - block * program.block_size), program.settings_in(block))
            columns = [np.asarray(leaf)[rows] for leaf in leaves]
            yield jax.tree.unflatten(jax.tree.structure(program.outputs), columns)


def _collect(blocks: Iterator[Results], done: int, total: int, folder: Folder) -> list[Results]:
    """Run through these blocks, with a progress bar and checkpoints. Only the leader keeps them."""
    parts: list[Results] = []
    saved, unsaved_from, saved_at = 0, done, time.monotonic()
    first = list(itertools.islice(blocks, 1))  # Compile before the bar starts its clock.
    with progress_bar("settings", total, show=runtime.is_leader(), done=done, delay=1) as bar:
        for part in itertools.chain(first, blocks):
            done += len(part["difference"])
            bar.update(len(part["difference"]))
            if not runtime.is_leader():
                continue
            parts.append(part)
            if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                folder.checkpoint(unsaved_from, done, {x: _join(parts[saved:], x) for x in part})
                saved, unsaved_from, saved_at = len(parts), done, time.monotonic()
    return parts


def _join(parts: list[Results], name: str) -> np.ndarray:
    """One result of all these parts, padded to the largest model."""
    arrays = [part[name] for part in parts]
    sizes = [max(lengths) for lengths in zip(*(x.shape[1:] for x in arrays), strict=True)]
    shape, dtype = (sum(map(len, arrays)), *sizes), np.result_type(*{x.dtype for x in arrays})
    whole, begin = np.full(shape, _PADDING[dtype.kind], dtype), 0
    for array in arrays:
        whole[slice(begin, begin := begin + len(array)), *map(slice, array.shape[1:])] = array
    return whole


def _assemble(plan: Plan, parts: list[Results]) -> Results:
    """The results with the axes in front."""
    numbers = [group.numbers for group in plan.groups]
    order = np.argsort(np.concatenate(numbers)) if len(numbers) > 1 else slice(None)
    flat = {name: _join(parts, name)[order] for name in parts[0]}
    if not plan.has_one_labelling:
        flat["group"] = np.repeat(np.arange(len(numbers)), list(map(len, numbers)))[order]
    return {name: x.reshape(plan.settings.shape + x.shape[1:]) for name, x in flat.items()}
