"""Splitting a model's transitions by state over several devices.

Each device reads the whole value vector and computes the rows of its own states. Solvers need not
know: JAX's partitioner carries that split through the rest of a sweep.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdp.core.checks import is_traced
from jaxdp.core.pytrees import STATIC
from jaxdp.models import capabilities
from jaxdp.textbook.model import MDP

AXIS = "states"
LISTS = P(None, None, AXIS)


def shard(mdp: MDP, devices: Mesh | Sequence[Any] | None = None) -> MDP:
    """The same model with its states split over devices. Solver calls stay as they are.

    Each device holds its share of the transitions, and a copy of the expected rewards. With several
    processes, each builds the same model and calls this.

    Args:
        mdp: a concrete sparse, function or staged model.
        devices: a mesh or a list; by default all of `jax.devices()`.
    """
    if devices is None:
        devices = jax.devices()
    mesh = Mesh(np.ravel(devices.devices if isinstance(devices, Mesh) else devices), (AXIS,))
    if (
        not isinstance(mdp, MDP)
        or is_traced(mdp)
        or (split := capabilities.split(mdp, mesh)) is None
    ):
        raise ValueError(
            f"mdp must be a concrete sparse or function model, not yet split; found {mdp!r}"
        )
    return split


def in_parts(mesh: Mesh, rows: Callable[..., Array], *in_specs: P) -> Callable[..., Array]:
    """`rows` run on every device, each of which gives its own states' part of a table `[A, S]`."""
    return jax.shard_map(
        rows, mesh=mesh, in_specs=in_specs, out_specs=P(None, AXIS), check_vma=False
    )


def distribute(mdp: Any, sharded: type[Any], mesh: Mesh, lists: Sequence[str] = ()) -> MDP | None:
    """`mdp` as its subclass `sharded`, with the fields `lists` split and the others copied.

    None for a model of any other class, whose own behaviour `sharded` would lose.
    """
    if type(mdp) not in sharded.__bases__[:1]:
        return None
    count = -(-mdp.num_states // mesh.size)

    def copied(leaf: Any) -> Array:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):  # NumPy cannot hold a key.
            impl = jax.random.key_impl(leaf)
            return jax.random.wrap_key_data(copied(jax.random.key_data(leaf)), impl=impl)
        whole = NamedSharding(mesh, P())
        return jax.make_array_from_callback(np.shape(leaf), whole, lambda _: np.asarray(leaf))

    def split(table: Array) -> Array:
        def part(index: Any) -> np.ndarray:
            own = np.asarray(table)[index]
            return np.pad(own, ((0, 0), (0, 0), (0, count - own.shape[-1])))

        shape = (*table.shape[:2], count * mesh.size)
        return jax.make_array_from_callback(shape, NamedSharding(mesh, LISTS), part)

    def place(field: dataclasses.Field[Any]) -> Any:
        content = getattr(mdp, field.name)
        if field.metadata == STATIC:
            return content
        return jax.tree.map(split if field.name in lists else copied, content)

    return sharded(**{field.name: place(field) for field in dataclasses.fields(mdp)}, mesh=mesh)
