"""Setting JAX up for the command: float64, a compilation cache, and any cluster."""

import glob
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import platformdirs
from jax.experimental import multihost_utils

from jaxdp.core.solution import ConvergenceWarning

_DAMAGED_ENTRY = r"Error reading persistent compilation cache entry for '(?P<program>\w+)'"
"""How JAX's warning begins."""


def start(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Call this before anything is computed."""
    jax.config.update("jax_enable_x64", True)
    # JAX's preemption service catches SIGTERM and expects the program to ask it when to stop. This
    # command should simply stop, since it can continue from its checkpoints.
    jax.config.update("jax_enable_preemption_service", False)
    warnings.simplefilter("ignore", ConvergenceWarning)  # The command reports the status itself.
    use_compilation_cache()
    given = [x is not None for x in (coordinator, num_processes, process_id)]
    if coordinator and num_processes and process_id is not None:
        if process_id >= num_processes:
            raise ValueError(f"--process-id must be below --num-processes, found {process_id}")
        is_local = coordinator.startswith(("localhost:", "127.0.0.1:"))
        jax.distributed.initialize(
            coordinator,
            num_processes,
            process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=coordinator if is_local else None,
        )
    elif int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        jax.distributed.initialize(coordinator)
    elif any(given):
        raise ValueError("a cluster needs all of --coordinator, --num-processes and --process-id")


def use_compilation_cache() -> None:
    """Keep compiled programs from one run to the next."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jaxdp"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("always", _DAMAGED_ENTRY)
    show = warnings.showwarning

    def repair_or_show(message: Any, *details: Any, **more: Any) -> None:
        damaged = re.match(_DAMAGED_ENTRY, str(message))
        if not damaged or not _remove_from_cache(damaged["program"]):
            show(message, *details, **more)

    warnings.showwarning = repair_or_show


def _remove_from_cache(program: str) -> bool:
    """Remove the entries for programs of this name. Returns whether there were any that could go.

    JAX compiles a program again if its entry is damaged, but never replaces a file that exists.
    """
    folder = Path(jax.config.values["jax_compilation_cache_dir"])
    entries = list(folder.glob(f"{glob.escape(program)}-*-cache"))
    try:
        for entry in entries:
            entry.unlink(missing_ok=True)
    except OSError:
        return False
    return bool(entries)


def is_leader() -> bool:
    """Whether this is the one process that prints and writes."""
    return jax.process_index() == 0


def describe_devices() -> str:
    """The devices, in words."""
    text = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    return text + f" in {jax.process_count()} processes" * (jax.process_count() > 1)


def leader_decides(decide: Callable[[], int]) -> int:
    """Run `decide` in the leader, and give its answer, or its failure, to every process."""
    if jax.process_count() == 1:
        return decide()
    outcome = np.array([0, 0], np.int64)  # Whether there is an answer, and the answer.
    try:
        outcome[:] = 1, decide() if is_leader() else 0
    finally:
        has_answer, answer = multihost_utils.broadcast_one_to_all(outcome).tolist()
    if not has_answer:
        raise ValueError("process 0 failed; see its message")
    return answer


def from_leader(tree: Any) -> Any:
    """The leader's arrays, in every process."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


def to_host(tree: Any) -> Any:
    """Whole NumPy arrays in every process."""

    def fetch(x: Any) -> np.ndarray:
        if not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated:
            return np.asarray(x)
        return np.asarray(multihost_utils.process_allgather(x, tiled=True))

    return jax.tree.map(fetch, tree)
