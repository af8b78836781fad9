"""The output folder of a job, and how either job resumes from it and concludes."""

import importlib.metadata
import json
import shutil
import zipfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxdp.analysis import q_values
from jaxdp.cli import runtime
from jaxdp.cli.display import say
from jaxdp.files.writing import write_arrays
from jaxdp.textbook.model import MDP
from jaxdp.unstable.tracing import digest, trace

FORMAT_VERSION = 1
_FINISHED = -1
"""The leader sends the other processes one number: the work done, or this if all is done."""

Arrays = dict[str, np.ndarray]


def fingerprint(*parts: Any) -> str:
    """A digest of everything that decides a job's results: settings, programs and arrays."""
    return digest((importlib.metadata.version("jaxdp-solver"), parts))


def probe(mdp: MDP) -> Any:
    """A model with all that defines it. The trace of this shows an edit to a subclass's methods."""
    backup = q_values(mdp, jnp.zeros(mdp.num_states, mdp.dtype), 0.5)  # Any gamma but 0 would do.
    return mdp, backup, mdp.ending, mdp.start, mdp.terminal


def model_digest(mdp: MDP) -> str:
    """A digest of a concrete model's arrays and operations."""
    return digest(trace(lambda: probe(mdp)))


class Earlier(NamedTuple):
    """What earlier runs of a job left. Only the leading process has the arrays."""

    is_finished: bool
    done: int
    """The settings or sweeps of an unfinished job that need not be done again."""
    parts: list[Arrays]
    """The checkpoints in order, or the results alone if the job is finished."""


class Folder:
    """Every file here carries the job's fingerprint, so no two jobs are ever mixed.

    The results file is written last, and so marks the job as finished.
    """

    def __init__(self, path: Path, results: str, companions: Iterable[str], job: str) -> None:
        self.path, self.job = path, job
        self.results = path / results
        self.companions = [path / name for name in companions]
        self.checkpoints = path / f"{self.results.stem}.checkpoints"

    def resume(self, describe: Callable[[int], str], *, overwrite: bool) -> Earlier:
        """Claim the folder, and say what it holds. `describe` puts the work done into words."""
        parts: list[Arrays] = []

        def look() -> int:
            self._claim(overwrite=overwrite)
            if not self.checkpoints.exists() and (results := self._read(self.results)):
                parts.append(results)
                note = f"{self.path} already holds these results. Pass --overwrite to solve again."
                say(note + "\n", to_stderr=True)
                return _FINISHED
            done = 0
            while part := self._read(self.checkpoints / f"{done}.npz"):
                done = int(part.pop("done"))
                parts.append(part)
            if done:
                say(f"Continuing from a checkpoint: {describe(done)}.", to_stderr=True)
            return done

        done = runtime.leader_decides(look)
        return Earlier(done == _FINISHED, max(done, 0), parts)

    def _claim(self, *, overwrite: bool) -> None:
        """Make the folder ready, unless that would replace another job's work."""
        marker = self.checkpoints / "job.npz"
        evidence = [path for path in (marker, self.results) if path.exists()][:1]
        is_ours = bool(evidence) and self._read(evidence[0]) is not None
        taken = evidence or [path for path in self.companions if path.exists()]
        if taken and not is_ours and not overwrite:
            what = "an unfinished run" if taken[0] == marker else "results"
            raise ValueError(
                f"{self.path} holds {what} of a different config, model or version of jaxdp; "
                "choose another --out, or pass --overwrite. A model that holds Python code which "
                "is not traced, such as a callback, always counts as different"
            )
        if overwrite:
            shutil.rmtree(self.checkpoints, ignore_errors=True)
        if overwrite or not self.results.exists():
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            self._write(marker, {})

    def _read(self, path: Path) -> Arrays | None:
        """A file's arrays, if it is whole and this job's."""
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                if arrays["fingerprint"] != self.job:
                    return None
                return {
                    k: x for k, x in arrays.items() if k not in ("format_version", "fingerprint")
                }
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None

    def _write(self, path: Path, arrays: Mapping[str, Any]) -> None:
        write_arrays(path, {"format_version": FORMAT_VERSION, "fingerprint": self.job, **arrays})

    def checkpoint(self, begin: int, end: int, arrays: Mapping[str, Any]) -> None:
        """Save the work from `begin` to `end`. Each checkpoint thus names the one that follows."""
        if end > begin and runtime.is_leader():
            self._write(self.checkpoints / f"{begin}.npz", {"done": end, **arrays})

    def finish(self, config: Any, arrays: Mapping[str, Any], written: Iterable[Path]) -> None:
        """Write the results. Checkpoints, and companions left from an overwritten job, go."""
        for stale in set(self.companions) - set(written):
            stale.unlink(missing_ok=True)
        self._write(self.results, {"config": json.dumps(config, default=str), **arrays})
        shutil.rmtree(self.checkpoints, ignore_errors=True)


def conclude(sum_up: Callable[[], bool], folder: Folder | None) -> bool:
    """Let the leading process write and print, and list the folder's files.

    Every process gets the answer of `sum_up`, which is whether the job succeeded.
    """

    def in_leader() -> int:
        succeeded = sum_up()
        if folder is not None:
            files = [str(path) for path in (folder.results, *folder.companions) if path.exists()]
            say("\nFiles: " + ", ".join(files))
        return succeeded

    return bool(runtime.leader_decides(in_leader))
