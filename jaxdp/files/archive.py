"""Models as `.npz` files.

Format 1 holds `format_version`, `kind`, `states`, `actions`, and each field of the model's class
under its own name. A field that is None is left out, so adding an optional field keeps the format.
Renaming or reshaping one is a new format, and needs a migration here.

A class that can be written so declares its `kind` as `saved_as`, and lives in a module of
`jaxdp.models`. Any other is written as its transitions. A field that is itself of such a
class is written in the same way, with its name and a dot before each key.
"""

import dataclasses
import importlib
import math
import pkgutil
import zipfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp import models
from jaxdp.builders.transitions import build
from jaxdp.core.checks import check_memory, check_size, on_device
from jaxdp.core.pytrees import STATIC
from jaxdp.files.labelled import Labelled, kind_of, transitions_of
from jaxdp.files.writing import write_arrays
from jaxdp.models import capabilities
from jaxdp.textbook.model import MDP

FORMAT_VERSION = 1


def write_archive(path: Path, labelled: Labelled) -> None:
    """Write a model."""
    mdp: Any = capabilities.stored(labelled.mdp)
    if kind_of(type(mdp)) is None:
        sizes = mdp.num_states, mdp.num_actions
        entries, terminal = transitions_of(mdp), np.asarray(mdp.terminal)
        mdp = build(entries, *sizes, mdp.start, math.prod(sizes), terminal=terminal)
    header = {
        "format_version": FORMAT_VERSION,
        "states": labelled.states,
        "actions": labelled.actions,
    }
    write_arrays(path, header | _flatten(mdp))


def _flatten(part: Any, prefix: str = "") -> dict[str, Any]:
    arrays = {f"{prefix}kind": kind_of(type(part))}
    for name, x in ((f.name, getattr(part, f.name)) for f in dataclasses.fields(part)):
        if kind_of(type(x)) is not None:
            arrays |= _flatten(x, f"{prefix}{name}.")
        elif x is not None:
            arrays[prefix + name] = x
    return arrays


def _unflatten(arrays: Any, prefix: str = "") -> Any:
    cls = _class_of(str(arrays[f"{prefix}kind"]))

    def field(f: dataclasses.Field[Any]) -> Any:
        key = prefix + f.name
        if f"{key}.kind" in arrays:
            return _unflatten(arrays, f"{key}.")
        if key not in arrays and (f.name == "done" or f.default is None):
            return None
        return int(arrays[key]) if f.metadata == STATIC else arrays[key]

    return cls(**{f.name: field(f) for f in dataclasses.fields(cls)})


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
            check_memory("its arrays", sum(member.file_size for member in archive.infolist()))
        with np.load(path, allow_pickle=False) as arrays:
            return _rebuild(arrays)
    except (zipfile.BadZipFile, KeyError, TypeError, IndexError, EOFError) as error:
        raise ValueError(f"it is damaged ({error})") from None


def _rebuild(arrays: Any) -> Labelled:
    if (version := int(arrays["format_version"])) != FORMAT_VERSION:
        raise ValueError(
            f"it has format {version}, and this jaxdp reads format {FORMAT_VERSION}; upgrade jaxdp"
        )
    mdp = on_device(_unflatten(arrays))
    if not isinstance(mdp, MDP):
        raise ValueError("it is damaged: it holds only a part of a model")
    labelled = Labelled(mdp, arrays["states"].tolist(), arrays["actions"].tolist())
    counts = len(labelled.states), len(labelled.actions)
    if counts != (mdp.num_states, mdp.num_actions) or not (_fits(mdp) and _is_sound(mdp)):
        raise ValueError("it is damaged: its arrays are not a valid model")
    return labelled


def _class_of(kind: str) -> Any:
    for module in pkgutil.iter_modules(models.__path__):
        for member in vars(importlib.import_module(f"{models.__name__}.{module.name}")).values():
            if isinstance(member, type) and kind_of(member) == kind:
                return member
    raise ValueError(f"it holds a model of the unknown kind {kind!r}; upgrade jaxdp")


def _fits(mdp: MDP) -> bool:
    """Whether the arrays that only sampling reads have the shapes of the others."""
    try:
        row = jax.eval_shape(lambda mdp: capabilities.outcomes_of(mdp, jnp.int32(0)), mdp)
    except (AttributeError, ValueError):
        return False
    return len({x.shape for x in row}) == 1


@jax.jit
def _is_sound(mdp: MDP) -> jax.Array:
    sound = mdp.valid & (mdp.rewards < jnp.inf).all() & mdp.available.any(0).all()
    for path, array in jax.tree.leaves_with_path(mdp):
        name = path[-1].name
        if name.endswith("payoffs"):
            sound &= jnp.isfinite(array).all()
        elif name.endswith(("successors", "state")):
            sound &= ((array >= 0) & (array < mdp.num_states)).all()
        elif name == "after":
            sound &= ((array >= 0) & (array <= vars(mdp)["num_afterstates"])).all()
        elif name.endswith(("probabilities", "matrix", "start")):
            sound &= (array >= 0).all()
    mass = mdp.expect(jnp.ones_like(mdp.start)) + mdp.ending
    return sound & ((abs(mass - 1) <= mdp.relative_error + 1e-6) | ~mdp.available).all()
