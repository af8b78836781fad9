"""Compiling for an H100 on a machine that has none, and counting what the program would do there.

XLA's GPU compiler runs without a GPU if it is told what card to compile for. That needs JAX's CUDA
plugin and NVIDIA's compiler, as in `.ci/run`. The compiled text lists every kernel, but not how
often each loop turns. That comes from running the same program on the CPU.
"""

import collections
import contextlib
import inspect
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax import lax
from jax.experimental import topologies

_H100 = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
}
_TARGET = (
    f"gpu_device_info {{ {' '.join(f'{key}: {x}' for key, x in _H100.items())} }} "
    'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
    "dnn_version_info { major: 9 minor: 12 } runtime_version { major: 13 minor: 0 patch: 0 }"
)
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][\w\-]*)\((.*)$", re.M)
_KERNELS = "fusion", "custom-call", "copy"

Trips = collections.Counter[str]
"""How often each loop's body and each branch has run, by its label."""


def card() -> Any:
    """A device that can be compiled for, and cannot run anything."""
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    found = topologies.get_topology_desc("", "cuda", target_config=_TARGET, topology="1x1x1")
    return found.devices[0]


def lower(function: Callable[..., Any], *arguments: Any) -> jax.stages.Lowered:
    """The jitted function, ready to be compiled for the card."""
    on_card = jax.sharding.SingleDeviceSharding(card())
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), x.dtype, sharding=on_card), arguments
    )
    return jax.jit(function).lower(*shapes)


def _label() -> str:
    """A name for the place that is being traced, made from the calls that led to it."""
    frame, places = inspect.currentframe(), []
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("jaxdp.") or module.endswith(".textbook"):
            # A sweep is compiled by other calls than it is run by.
            places += [] if module.startswith("jaxdp.sweeps") else [(module, frame.f_lineno)]
        frame = frame.f_back
    return f"place{zlib.crc32(repr(places).encode())}"


@contextlib.contextmanager
def labelled(trips: Trips | None = None) -> Iterator[None]:
    """Label the loops and branches that are traced inside. With `trips`, they count their runs."""

    def counting(label: str, body: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            if trips is not None:
                jax.debug.callback(lambda: trips.update([label]))
            return body(*arguments)

        return run

    def labelling(name: str, *bodies: int) -> Any:
        original = getattr(lax, name)

        def call(*arguments: Any, **keywords: Any) -> Any:
            label, given = _label(), list(arguments)
            for number, at in enumerate(bodies):
                given[at] = counting(f"{label}.{number}", given[at])
            with jax.named_scope(label):
                return original(*given, **keywords)

        return mock.patch.object(lax, name, call)

    jax.clear_caches()
    with labelling("while_loop", 1), labelling("fori_loop", 2), labelling("cond", 2, 1):
        yield
        jax.effects_barrier()


class Count(NamedTuple):
    """What a whole run costs."""

    launches: int
    waits: int
    """A branch waits for the host, and so does each test of a loop whose length is not fixed."""
    bytes_read: int


class _Instruction(NamedTuple):
    kind: str
    size: int
    operands: list[str]
    text: str

    def called(self, role: str) -> list[str]:
        """The computations that it runs in this role."""
        return re.findall(r"%([\w.\-]+)", re.findall(role + r"=(\{.*?\}|\S+)", self.text)[0])

    @property
    def branches(self) -> list[str]:
        """Those of a conditional, the one for False first."""
        if "true_computation" in self.text:
            return self.called("false_computation") + self.called("true_computation")
        return self.called("branch_computations")

    @property
    def label(self) -> str:
        """That of the loop or the branch from which it was compiled."""
        return re.findall(r"place\d+", self.text)[-1]


def _bytes(shape: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", axes))) for bits, axes in arrays
    )


class Program:
    """The computations in a compiled program's text."""

    def __init__(self, text: str) -> None:
        bodies = re.findall(r"^(?:ENTRY )?%([\w.\-]+) [^\n]*\{\n(.*?)^\}", text, re.M | re.S)
        self.entry = re.findall(r"^ENTRY %([\w.\-]+)", text, re.M)[0]
        self.fused_kernels = text.count(" fusion(")
        self.computations = {
            computation: {
                name: _Instruction(
                    kind, _bytes(shape), re.findall(r"%([\w.\-]+)", rest.split(")")[0]), rest
                )
                for name, shape, kind, rest in _INSTRUCTION.findall(body)
            }
            for computation, body in bodies
        }

    def _bytes_read(self, kernel: _Instruction, beside: dict[str, _Instruction]) -> int:
        """Each input counts once. Of one that is only sliced or gathered, only those parts do."""
        if kernel.kind != "fusion":
            return sum(beside[name].size for name in kernel.operands)
        inside = self.computations[kernel.called("calls")[0]]

        def read_of(name: str) -> int:
            whole, total = inside[name].size, 0
            for user, by in inside.items():
                if by.operands[:1] == [name] and by.kind in ("gather", "slice", "dynamic-slice"):
                    total += by.size
                elif name in by.operands:
                    total += read_of(user) if by.kind == "bitcast" else whole
            return min(whole, total)

        return sum(read_of(name) for name, each in inside.items() if each.kind == "parameter")

    def count(self, trips: Trips, calls: int = 1) -> Count:
        """The cost of so many calls, in which the loops and branches ran that often in all."""
        left = trips.copy()  # A function that is used in two places has one label for both.

        def cost(name: str, runs: int) -> np.ndarray:
            total, computation = np.zeros(3, np.int64), self.computations[name]
            for each in computation.values() if runs else ():
                if each.kind in _KERNELS:
                    total += runs * np.array([1, 0, self._bytes_read(each, computation)])
                elif each.kind == "call":
                    total += cost(each.called("to_apply")[0], runs)
                elif each.kind == "conditional":
                    total[1] += runs
                    for number, branch in enumerate(each.branches):
                        total += cost(branch, left.pop(f"{each.label}.{number}", 0))
                elif fixed := re.findall(r'known_trip_count":\{"n":"(\d+)', each.text):
                    total += cost(each.called("body")[0], runs * int(fixed[0]))
                elif each.kind == "while":
                    turns = left.pop(f"{each.label}.0", 0)
                    total[1] += runs + turns
                    total += cost(each.called("condition")[0], runs + turns)
                    total += cost(each.called("body")[0], turns)
            return total

        found = Count(*map(int, cost(self.entry, calls)))
        if trips and left == trips:
            raise AssertionError("no loop of the compiled program is among those that were run")
        return found
