"""Models whose transitions are split by state over several devices.

Each device reads the whole value vector and computes the rows of its own states. Solvers need not
know: JAX's partitioner carries that split through the rest of a sweep.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdp.core.checks import is_traced
from jaxdp.models.base import MDP, STATIC, model
from jaxdp.models.function import FunctionMDP
from jaxdp.models.ragged import RaggedMDP
from jaxdp.models.sparse import SparseMDP

_AXIS = "states"
_LISTS = P(None, None, _AXIS)


def _split(mesh: Mesh, rows: Callable[..., Array], *in_specs: P) -> Callable[..., Array]:
    return jax.shard_map(
        rows, mesh=mesh, in_specs=in_specs, out_specs=P(None, _AXIS), check_vma=False
    )


@model
class ShardedSparseMDP(SparseMDP):
    """The lists are padded with empty states, so that every device has as many."""

    mesh: Mesh = dataclasses.field(metadata=STATIC)

    def _padded(self, per_state: Array) -> Array:
        return jnp.pad(per_state, (0, self.successors.shape[-1] - self.num_states))

    def _over_lists(self, rows: Callable[..., Array], value: Array) -> Array:
        split = _split(self.mesh, rows, _LISTS, _LISTS, P(), P(_AXIS))
        table = split(self.successors, self.probabilities, value, self._padded(value))
        return table[:, : self.num_states]

    def _lists_of(self, lists: Array, action: Array) -> Array:
        return super()._lists_of(lists, self._padded(action))


@model
class ShardedRaggedMDP(RaggedMDP, ShardedSparseMDP):
    """Only the lists are split. Every device has the pieces of the long rows."""


@model
class ShardedFunctionMDP(FunctionMDP):
    """Nothing is stored, so it is the computing that is split."""

    mesh: Mesh = dataclasses.field(metadata=STATIC)

    def _over_states(self, rows: Callable[[Any, Array, Array], Array], value: Array) -> Array:
        count = -(-self.num_states // self.mesh.size)

        def share(mdp: FunctionMDP, value: Array) -> Array:
            first = lax.axis_index(_AXIS) * count
            return mdp.rule.in_blocks(
                lambda numbers: rows(mdp, value, numbers), mdp.num_actions, first, count
            )

        return _split(self.mesh, share, P(), P())(self, value)[:, : self.num_states]


_SHARDED: dict[type, Any] = {
    SparseMDP: ShardedSparseMDP,
    RaggedMDP: ShardedRaggedMDP,
    FunctionMDP: ShardedFunctionMDP,
}


def shard(mdp: MDP, devices: Mesh | Sequence[Any] | None = None) -> MDP:
    """The same model with its states split over devices. Solver calls stay as they are.

    Each device holds its share of the transitions, and a copy of the expected rewards. With several
    processes, each builds the same model and calls this.

    Args:
        mdp: a concrete sparse or function model.
        devices: a mesh or a list; by default all of `jax.devices()`.
    """
    if type(mdp) not in _SHARDED or is_traced(mdp):
        raise ValueError(
            f"mdp must be a concrete sparse or function model, not yet split; found {mdp!r}"
        )
    if devices is None:
        devices = jax.devices()
    mesh = Mesh(np.ravel(devices.devices if isinstance(devices, Mesh) else devices), (_AXIS,))
    count = -(-mdp.num_states // mesh.size)

    def copied(leaf: Any) -> Array:
        whole = NamedSharding(mesh, P())
        return jax.make_array_from_callback(np.shape(leaf), whole, lambda _: np.asarray(leaf))

    def split(lists: Array) -> Array:
        def part(index: Any) -> np.ndarray:
            own = np.asarray(lists)[index]
            return np.pad(own, ((0, 0), (0, 0), (0, count - own.shape[-1])))

        shape = (*lists.shape[:2], count * mesh.size)
        return jax.make_array_from_callback(shape, NamedSharding(mesh, _LISTS), part)

    def placed(field: dataclasses.Field[Any]) -> Any:
        content = getattr(mdp, field.name)
        if field.name in ("successors", "probabilities"):
            return split(content)
        return content if field.metadata.get("static") else jax.tree.map(copied, content)

    fields = dataclasses.fields(mdp)  # type: ignore[arg-type]
    return _SHARDED[type(mdp)](**{field.name: placed(field) for field in fields}, mesh=mesh)
