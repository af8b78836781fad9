"""Models as `.npz` files.

Format 1 holds `format_version`, `kind`, `states`, `actions`, and each field of the model's class
under its own name. A field that is None is left out. Renaming or reshaping a field is therefore a
new format, and needs a migration here.
"""

import dataclasses
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.core.checks import check_size, on_device
from jaxdp.files.labelled import Labelled
from jaxdp.files.writing import write_arrays
from jaxdp.models.base import MDP
from jaxdp.models.dense import DenseMDP
from jaxdp.models.function import FunctionMDP
from jaxdp.models.grid import GridMDP
from jaxdp.models.ragged import RaggedMDP
from jaxdp.models.sparse import SparseMDP

FORMAT_VERSION = 1
_KINDS: dict[str, Any] = {
    "dense": DenseMDP,
    "sparse": SparseMDP,
    "ragged": RaggedMDP,
    "grid": GridMDP,
}


def write_archive(path: Path, labelled: Labelled) -> None:
    """Write a model. A function cannot be stored, so a function model is written as its lists."""
    mdp: Any = labelled.mdp.tabulated() if isinstance(labelled.mdp, FunctionMDP) else labelled.mdp
    kind = next(name for name, cls in _KINDS.items() if type(mdp) is cls)
    fields = {f.name: x for f in dataclasses.fields(mdp) if (x := getattr(mdp, f.name)) is not None}
    header = {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "states": labelled.states,
        "actions": labelled.actions,
    }
    write_arrays(path, header | fields)


def read_archive(path: Path, max_states: int) -> Labelled:
    """Read a model, and check that it is one."""
    try:
        with zipfile.ZipFile(path) as archive:
            if not {"format_version.npy", "kind.npy"} <= set(archive.namelist()):
                raise ValueError(
                    "it is not a model written by jaxdp.save; for arrays of your own, use "
                    "np.load and jaxdp.dense_mdp or jaxdp.sparse_mdp"
                )
            with archive.open("start.npy") as member:
                np.lib.format.read_magic(member)
                check_size(int(np.prod(np.lib.format.read_array_header_1_0(member)[0])), max_states)
        with np.load(path, allow_pickle=False) as arrays:
            return _rebuild(arrays)
    except (zipfile.BadZipFile, KeyError, TypeError, IndexError, EOFError) as error:
        raise ValueError(f"it is damaged ({error})") from None


def _rebuild(arrays: Any) -> Labelled:
    if (version := int(arrays["format_version"])) != FORMAT_VERSION:
        raise ValueError(
            f"it has format {version}, and this jaxdp reads format {FORMAT_VERSION}; upgrade jaxdp"
        )
    cls = _KINDS[str(arrays["kind"])]

    def field(f: dataclasses.Field[Any]) -> Any:
        if f.name == "done" and f.name not in arrays:
            return None
        return int(arrays[f.name]) if f.metadata.get("static") else arrays[f.name]

    mdp = on_device(cls(**{f.name: field(f) for f in dataclasses.fields(cls)}))
    labelled = Labelled(mdp, arrays["states"].tolist(), arrays["actions"].tolist())
    counts = len(labelled.states), len(labelled.actions)
    if counts != (mdp.num_states, mdp.num_actions) or not _is_sound(mdp):
        raise ValueError("it is damaged: its arrays are not a valid model")
    return labelled


@jax.jit
def _is_sound(mdp: MDP) -> jax.Array:
    sound = mdp.valid & (mdp.rewards < jnp.inf).all() & mdp.available.any(0).all()
    for name, array in vars(mdp).items():
        if name.endswith(("successors", "state")):
            sound &= ((array >= 0) & (array < mdp.num_states)).all()
        elif name.endswith(("probabilities", "matrix", "start")):
            sound &= (array >= 0).all()
    mass = mdp.expect(jnp.ones_like(mdp.start)) + mdp.ending
    return sound & ((abs(mass - 1) <= mdp.relative_error + 1e-6) | ~mdp.available).all()
