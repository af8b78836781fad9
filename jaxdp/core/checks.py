"""Input checks that raise on concrete values and flag the lane on traced ones.

Concrete inputs are handled by NumPy, which compiles nothing and stays concrete even under `jit`.
The same lines run on `jax.numpy` when an input is traced.
"""

import contextlib
import functools
import math
import operator
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.core.reductions import anywhere

MAX_STATES = 10**7

_MEMORY_VARIABLE = "JAXDP_MAX_BYTES"
_UNKNOWN_MEMORY = 2**40
"""The limit where the system does not tell its memory: more than a workstation has."""

Input = Any
"""An array as a caller gives it: NumPy, JAX, a tracer, a number or nested lists."""


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*arrays: Input) -> Any:
    """`jax.numpy` if any of these arrays is traced, else `numpy`."""
    return jnp if is_traced(arrays) else np


def precision(*inputs: Input, otherwise: Any = np.float64) -> np.dtype:
    """The float type of a model of these inputs. Integers and Python numbers have no say."""
    widths = [
        leaf.dtype.itemsize
        for leaf in jax.tree.leaves(inputs)
        if jnp.issubdtype(getattr(leaf, "dtype", int), jnp.floating)
        and not getattr(leaf, "weak_type", False)
    ]
    width = max(widths, default=np.dtype(otherwise).itemsize)
    return jax.dtypes.canonicalize_dtype(np.float64 if width >= 8 else np.float32)


def as_array(name: str, x: Input, dtype: Any = None) -> Input:
    """`x` as a NumPy array, or a JAX one if it is traced."""
    try:
        array = jnp.asarray(x) if is_traced(x) else np.asarray(x)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a rectangular array of numbers: {error}") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        found = repr(x) if array.ndim == 0 else f"entries of type {array.dtype}"
        if array.ndim and array.size and array.dtype.kind == "U":
            found = f"text such as {array.item(0)!r}; `load` reads a table that has labels"
        raise ValueError(f"{name} must hold real numbers, found {found}")
    if dtype is None or array.dtype == dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype)
    if isinstance(cast, np.ndarray) and (lost := np.isinf(cast) & np.isfinite(array)).any():
        raise ValueError(f"{name} holds {array[lost][0]}, which overflows {np.dtype(dtype)}")
    return cast


def on_device(tree: Any) -> Any:
    """Move NumPy leaves to JAX. They stay concrete under `jit`."""
    with jax.ensure_compile_time_eval():
        return jax.tree.map(lambda x: x if is_traced(x) else jax.device_put(x), tree)


def check_shape(name: str, array: Input, allowed: dict[str, tuple[int | None, ...]]) -> None:
    """Require one of the `allowed` shapes, which are keyed by how the docs write them."""
    for shape in allowed.values():
        try:
            chex.assert_shape(array, shape)
        except AssertionError:
            continue
        return
    options = " or ".join(
        label if None in shape or not shape else f"{label} = {shape}"
        for label, shape in allowed.items()
    )
    raise ValueError(f"{name} must have shape {options}, found {array.shape}")


def check_count(name: str, count: Any, least: int = 1) -> int:
    """Require a concrete whole number, such as a size."""
    if is_traced(count):
        raise ValueError(f"{name} sets the size of an array, so it cannot be traced or swept")
    whole = isinstance(count, float) and count.is_integer()
    try:
        number = int(count) if whole else operator.index(count)
    except TypeError:
        number = None
    if number is None or isinstance(count, bool) or number < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, found {count!r}")
    return number


def check_size(num_states: int, max_states: int = MAX_STATES) -> None:
    """Refuse a model that is too large, before anything is allocated for it."""
    if num_states > max_states:
        raise ValueError(
            f"the model has {num_states:,} states, more than the limit of {int(max_states):,}; "
            "pass a higher max_states to build it anyway"
        )
    if num_states >= 2**31 - 1:
        raise ValueError(f"the model has {num_states:,} states, too many for 32-bit state numbers")


def check_memory(what: str, num_bytes: int) -> None:
    """Refuse a call that needs more memory than the limit, before anything is allocated for it.

    The limit is `JAXDP_MAX_BYTES`, or else the memory of the host or of its accelerators together,
    whichever is larger.
    """
    if setting := os.environ.get(_MEMORY_VARIABLE):
        try:
            limit = float(setting)
        except ValueError:
            limit = math.nan
        if not limit > 0:
            raise ValueError(
                f"{_MEMORY_VARIABLE} must be a positive number, such as 8e9, found {setting!r}"
            )
    elif num_bytes > (limit := _host_memory()):
        stats = [device.memory_stats() or {} for device in jax.local_devices()]
        limit = max(limit, sum(each.get("bytes_limit", 0) for each in stats))
    if num_bytes > limit:
        raise ValueError(
            f"{what} would need {_in_units(num_bytes)} of memory, more than the limit of "
            f"{_in_units(int(limit))}; set the environment variable {_MEMORY_VARIABLE} to a higher "
            "number of bytes to try anyway"
        )


@functools.cache
def _host_memory() -> float:
    """The bytes of physical memory, or this process's share of them."""
    try:
        limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    except (AttributeError, ValueError, OSError):
        return _UNKNOWN_MEMORY
    return min([*limits, *control_group_limits(Path("/"))])


def control_group_limits(root: Path) -> Iterator[int]:
    """Linux's limits on this process's memory: its control group's, and those of the groups above.

    A container sets one on the topmost group that it can see. Slurm sets one on the job, which lies
    a few groups above the process.
    """
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # Version 2 has one hierarchy for everything.
            top, name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            top, name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # The file is missing, or says "max".
                yield int((top / folder / name).read_text())


def _in_units(num_bytes: int) -> str:
    for unit, size in (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if num_bytes >= size:
            whole, tenths = divmod(10 * int(num_bytes) // size, 10)
            return f"{whole:,}.{tenths} {unit}"
    return f"{num_bytes} bytes"


def sum_tolerance(length: Input, given: Any = np.float32) -> Input:
    """How far from 1 rounding can put a sum of `length` probabilities that came in this type.

    That is six printed decimals for each, and a few last places more for a 16-bit float.
    """
    is_coarse = jnp.issubdtype(given, jnp.floating) and np.dtype(given).itemsize < 4
    coarse = 2 * float(jnp.finfo(given).eps) if is_coarse else 0
    tolerance = namespace(length).minimum(1e-3, 1e-6 * (length + 1)) + coarse
    return tolerance if tolerance.ndim else float(tolerance)


def keep_possible(given: Input, scaled: Input) -> Input:
    """Scaled probabilities, in which none that was given as positive is too small for XLA.

    XLA reads a subnormal number as 0. At gamma 1 the mere possibility of a trap decides a value, so
    such a chance is raised to the smallest normal number. The error bounds allow for that.
    """
    tiny = jnp.finfo(scaled.dtype).tiny
    if not is_traced(given, scaled):
        is_lost = (given > 0) & (scaled < tiny)
        return np.where(is_lost, tiny, scaled) if is_lost.any() else scaled
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(given), f"int{8 * given.itemsize}")
    return scaled + jnp.where((bits > 0) & (scaled < tiny), tiny, np.zeros_like(tiny))


class Checks:
    """Collects the checks of one call."""

    def __init__(self) -> None:
        self._traced: dict[tuple[int, ...], Input] = {}

    @property
    def valid(self) -> Input:
        """Whether all traced checks so far hold. Those of one shape share a pass."""
        passed = (~anywhere(~ok) if ok.ndim else ok for ok in self._traced.values())
        return functools.reduce(operator.and_, passed, np.True_)

    def require(self, ok: Input, fault: Callable[..., str]) -> None:
        """Require `ok` everywhere. `fault(*index)` describes the first entry where it fails."""
        if is_traced(ok):
            self._traced[ok.shape] = ok & self._traced.get(ok.shape, True)
        elif not np.all(ok):
            raise ValueError(fault(*map(int, np.unravel_index(np.argmin(ok), np.shape(ok)))))

    def scalar(
        self, name: str, x: Input, dtype: Any, ok: Callable[[Input], Input], rule: str
    ) -> Input:
        """One number for which `ok` holds."""
        given = as_array(name, x)
        if given.ndim:
            raise ValueError(
                f"{name} must be one number, found shape {given.shape}; "
                "use jaxdp.sweep or jax.vmap for several"
            )
        number = as_array(name, given, dtype)
        self.require(ok(given) & ok(number), lambda: f"{name} must be {rule}, found {given}")
        return number

    def fraction(self, name: str, x: Input, dtype: Any) -> Input:
        """One number in [0, 1]."""
        return self.scalar(name, x, dtype, lambda p: (p >= 0) & (p <= 1), "in [0, 1]")

    def positive(self, name: str, x: Input, dtype: Any) -> Input:
        """One finite number above 0."""
        return self.scalar(name, x, dtype, lambda p: (p > 0) & (p < np.inf), "positive and finite")

    def flags(
        self, name: str, x: Input, label: str, shape: tuple[int, ...], default: bool
    ) -> Input:
        """A boolean array of the given shape, all `default` if `x` is None."""
        if x is None:
            return np.broadcast_to(default, shape)
        array = as_array(name, x)
        check_shape(name, array, {label: shape})
        if array.dtype == bool:
            return array
        self.require(
            (array == 0) | (array == 1),
            lambda *at: f"{name} must be true or false, found {array[at]} at {list(at)}",
        )
        return array != 0

    def start(self, start: Input, states: int | tuple[int, ...], dtype: Any) -> Input:
        """A distribution `[S]`, from probabilities, one state, or None for state 0.

        If `states` is a shape, the state may be its coordinates, and probabilities may have it.
        """
        given, num_states = as_array("start", 0 if start is None else start), int(np.prod(states))
        is_whole = jnp.issubdtype(given.dtype, jnp.integer)
        shapes: dict[str, Any] = {"[S]": (num_states,)}
        if isinstance(states, tuple):
            shapes = {"[*states]": states, **shapes, "coordinates, as integers": (len(states),)}
            if is_whole and given.shape == (len(states),) != (num_states,):
                self.require(
                    (given >= 0)
                    & (given < np.array(states, given.dtype if is_traced(given) else int)),
                    lambda _: f"start has the coordinates {given}, outside the states {states}",
                )
                strides = num_states // np.cumprod(states)
                given = (given.astype(np.int32) * strides.astype(np.int32)).sum()
            elif given.shape == states:
                given = given.ravel()
        if given.ndim == 0 and is_whole:
            self.require(
                (given >= 0) & (given < num_states),
                lambda: f"start must be a state from 0 to {num_states - 1}, found {given}",
            )
            return (np.arange(num_states, dtype=np.int32) == given.astype(np.int32)).astype(dtype)
        check_shape("start", given, shapes)
        if given.size != num_states:
            raise ValueError(f"start's coordinates must be integers, found {given.dtype}")
        chance = given.astype(dtype)
        self.require(chance >= 0, lambda s: f"start gives state {s} probability {chance[s]}")
        mass = chance.sum()
        self.require(
            abs(mass - 1) <= sum_tolerance(num_states, given.dtype),
            lambda: f"start sums to {mass:.7g}, not 1",
        )
        return chance / mass
