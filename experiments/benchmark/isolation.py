"""Measuring in a process of its own, so that settings, caches and peak memory are not shared."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Timing(NamedTuple):
    """One contender's result."""

    first: float
    best: float
    values: np.ndarray
    peak_bytes: int


def peak_bytes() -> int:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _child(pipe: Any, prepare: Callable[..., Any], workload: Any, budget: float) -> None:
    solve = prepare(workload)
    pipe.send("prepared")
    first, values = solve()
    pipe.send("solved")
    warm = [solve()[0]]
    while sum(warm) < budget and len(warm) < 20:
        warm.append(solve()[0])
    pipe.send(Timing(first, min(first, *warm), values, peak_bytes()))


def measure(prepare: Callable[..., Any], workload: Any, patience: float | None = None) -> Timing | None:
    """The first call, and the best of up to 20 more. None if the first takes over `patience` seconds."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_child, args=(theirs, prepare, workload, 1.5))
    process.start()
    theirs.close()
    try:
        ours.recv()
        if not ours.poll(patience):
            return None
        ours.recv()
        return ours.recv()
    except EOFError:
        raise RuntimeError("the measuring process failed; its error is above") from None
    finally:
        process.kill()
        process.join()
