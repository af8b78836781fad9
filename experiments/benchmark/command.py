"""The benchmark's command. See docs/performance.md."""

import contextlib
import importlib
import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from experiments.benchmark import versus
from experiments.benchmark.isolation import isolated
from experiments.benchmark.workloads import WORKLOADS

Suite = Literal["peers", "costs", "scale", "methods", "chains", "device"]
_SUITES = "experiments.benchmark.suites"


def _runs(suite: Suite) -> list[Any]:
    """Imported late: a peer's process imports this module too, and must not load JAX."""
    return [] if suite == "peers" else importlib.import_module(f"{_SUITES}.{suite}").RUNS


def _device() -> str:
    return importlib.import_module("jaxdp.cli.runtime").describe_devices()


def _environment() -> str:
    versions = []
    for package in ("jaxdp-solver", "jax", "quantecon", "mdpsolver", "mdpax"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    machine = f"{isolated(_device)}; {cpu}, {os.cpu_count()} cores"
    return f"{machine}; Python {platform.python_version()}, {', '.join(versions)}"


def main(
    suite: Annotated[
        Suite, typer.Argument(help="What to measure. `device` also runs `peers`.")
    ] = "peers",
    only: Annotated[
        list[str] | None, typer.Option(help=f"Run only these of {', '.join(WORKLOADS)}.")
    ] = None,
    out: Path = Path("results", "benchmark"),
) -> None:
    """Measure jaxdp on whichever device JAX has, and write a table in Markdown."""
    if unknown := set(only or []) - set(WORKLOADS):
        raise typer.BadParameter(f"there is no workload {min(unknown)}")
    out.mkdir(parents=True, exist_ok=True)
    text: list[str] = []

    def emit(*lines: str | list[str]) -> None:
        text.extend(line if isinstance(line, str) else f"| {' | '.join(line)} |" for line in lines)
        print(*text[-len(lines) :], sep="\n", flush=True)
        (out / f"{suite}.md").write_text("\n".join(text) + "\n", encoding="utf-8")

    emit(_environment(), "")
    if runs := _runs(suite):
        emit(["run", "result"], ["---"] * 2)
        for run in runs:
            emit(*map(list, isolated(run).items()))
        emit("")
    if suite in ("peers", "device"):
        emit(versus.HEADER, ["---"] * len(versus.HEADER))
        rows, notes = [], [""]
        for name in only or WORKLOADS:
            measured = versus.measure(name, notes)
            emit(*map(versus.cells, measured))
            rows += measured
        emit(*notes)
        versus.write_chart(out / f"{suite}.png", rows)
