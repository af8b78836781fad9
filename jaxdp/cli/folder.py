"""The output folder of a job: its results, and its checkpoints on the way to them."""

import importlib.metadata
import json
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdp.analysis import q_values
from jaxdp.files.writing import write_arrays
from jaxdp.textbook.model import MDP
from jaxdp.unstable.tracing import digest, trace

FORMAT_VERSION = 1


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


class Folder:
    """Every file here carries the job's fingerprint, so no two jobs are ever mixed.

    The results file is written last, and so marks the job as finished.
    """

    def __init__(self, path: Path, results: str, companions: Iterable[str], job: str) -> None:
        self.path, self.job = path, job
        self.results = path / results
        self.companions = [path / name for name in companions]
        self.checkpoints = path / f"{self.results.stem}.checkpoints"

    def claim(self, *, overwrite: bool) -> None:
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

    def _read(self, path: Path) -> dict[str, np.ndarray] | None:
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                return dict(arrays) if arrays["fingerprint"] == self.job else None
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None

    def _write(self, path: Path, arrays: Mapping[str, Any]) -> None:
        write_arrays(path, {"format_version": FORMAT_VERSION, "fingerprint": self.job, **arrays})

    def files(self) -> list[Path]:
        """The results and companions that are there."""
        return [path for path in (self.results, *self.companions) if path.exists()]

    def finished(self) -> dict[str, np.ndarray] | None:
        """This job's results, if an earlier run completed it."""
        return None if self.checkpoints.exists() else self._read(self.results)

    def restore(self, name: object) -> dict[str, np.ndarray] | None:
        """A checkpoint, if it is whole and this job's."""
        return self._read(self.checkpoints / f"{name}.npz")

    def checkpoint(self, name: object, arrays: Mapping[str, Any]) -> None:
        """Write a checkpoint."""
        self._write(self.checkpoints / f"{name}.npz", arrays)

    def finish(self, config: Any, arrays: Mapping[str, Any], written: Iterable[Path]) -> None:
        """Write the results. Checkpoints, and companions left from an overwritten job, go."""
        for stale in set(self.companions) - set(written):
            stale.unlink(missing_ok=True)
        self._write(self.results, {"config": json.dumps(config, default=str), **arrays})
        shutil.rmtree(self.checkpoints, ignore_errors=True)
