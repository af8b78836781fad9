"""Measuring in a process of its own, so that settings, caches and peak memory are not shared."""

import multiprocessing
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
REPEAT_SECONDS = 2.0
MOST_REPEATS = 20


class Timing(NamedTuple):
    """One contender's result."""

    first: float
    best: float
    values: np.ndarray
    peak_bytes: int


def peak_bytes() -> int:
    """The most host memory that this process has held."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function in a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def repeated(
    solve: Callable[[], tuple[float, Any]], first: tuple[float, Any], at_least: int
) -> Timing:
    """The first call, and the best of as many more as fit in `REPEAT_SECONDS`."""
    times = [solve()[0] for _ in range(at_least)]
    while sum(times or first[:1]) < REPEAT_SECONDS and len(times) < MOST_REPEATS:
        times.append(solve()[0])
    return Timing(first[0], min([first[0], *times]), first[1], peak_bytes())


def _attempt(pipe: Any, prepare: Callable[[Any], Any], workload: Any) -> None:
    solve = prepare(workload)
    pipe.send("prepared")
    first = solve()
    pipe.send("solved")
    pipe.send(repeated(solve, first, at_least=0))


def attempt(prepare: Callable[[Any], Any], workload: Any, patience: float | None) -> Timing | None:
    """Time a peer in a copy of this process. None if it takes over `patience` seconds."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_attempt, args=(theirs, prepare, workload))
    process.start()
    theirs.close()
    try:
        ours.recv()
        if not ours.poll(patience):
            return None
        ours.recv()
        return ours.recv()
    except EOFError:
        raise RuntimeError("a peer's process failed; its error is above") from None
    finally:
        process.kill()
        process.join()
