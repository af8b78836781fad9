"""Immutable classes that JAX can pass through its transformations."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, dataclass_transform

import jax

M = TypeVar("M")

STATIC = {"static": True}
"""The metadata of a field that holds no arrays, such as a size."""


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def model(cls: type[M]) -> type[M]:
    """Make a class an immutable dataclass and a pytree. Use it on a new kind of model.

    Its fields are arrays, or pytrees of them. One that is not, such as a size, is declared with
    `dataclasses.field(metadata={"static": True})`.

    >>> @jaxdp.model
    ... class Ring(jaxdp.MDP):
    ...     rewards: jax.Array  # [A, S], with one action
    ...     ending = property(lambda self: jnp.zeros_like(self.rewards))
    ...
    ...     def expect(self, value):
    ...         return jnp.roll(value, -1)[None]
    >>> jaxdp.solve(Ring(jnp.array([[3.0, 0.0]])), 0.5).value.round(6).tolist()
    [4.0, 2.0]
    """
    # `register_dataclass` will not do. It gives two classes with like fields equal tree structures,
    # so on a collision of their hashes `jit` runs the code of one for the other.
    frozen: Any = dataclasses.dataclass(frozen=True, repr=False, eq=False)(cls)
    static = [field.name for field in dataclasses.fields(frozen) if field.metadata == STATIC]
    leaves = [field.name for field in dataclasses.fields(frozen) if field.name not in static]
    keys = [jax.tree_util.GetAttrKey(name) for name in leaves]

    def flatten(self: M) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(self, n) for n in leaves], tuple(getattr(self, n) for n in static)

    def flatten_with_keys(self: M) -> tuple[list[Any], tuple[Any, ...]]:
        children, constants = flatten(self)
        return list(zip(keys, children, strict=True)), constants

    def unflatten(constants: tuple[Any, ...], children: Iterable[Any]) -> M:
        return frozen(**dict(zip(static + leaves, (*constants, *children), strict=True)))

    jax.tree_util.register_pytree_with_keys(frozen, flatten_with_keys, unflatten, flatten)
    return frozen


class default:
    """A computed attribute that a subclass may replace by a field, which a property forbids."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:  # Or a dataclass would take this for the field's default value.
            raise AttributeError(self.compute.__name__)
        return self.compute(instance)
