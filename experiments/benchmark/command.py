"""The benchmark's command. See docs/performance.md."""

import argparse
import contextlib
import importlib
import importlib.metadata
import os
import pkgutil
import platform
from pathlib import Path
from typing import Any

from experiments.benchmark import versus
from experiments.benchmark.isolation import isolated
from experiments.benchmark.workloads import WORKLOADS

_SUITES = [found.name for found in pkgutil.iter_modules([str(Path(__file__).with_name("suites"))])]


def _runs(suite: str, folder: Path | None) -> list[Any]:
    """Imported late: a peer's process imports this module too, and must not load JAX."""
    module = importlib.import_module(f"{__package__}.suites.{suite}")
    return module.RUNS if hasattr(module, "RUNS") else module.runs(folder)


def _device() -> str:
    jax = importlib.import_module("jax")
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


def _environment() -> str:
    versions = []
    for package in ("jaxdp-solver", "jax", "quantecon", "mdpsolver", "mdpax", "stormpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    cpu = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    machine = f"{isolated(_device)}; {cpu}, {os.cpu_count()} cores"
    return f"{machine}; Python {platform.python_version()}, {', '.join(versions)}"


def main() -> None:
    """Measure jaxdp on whichever device JAX has, and write a table in Markdown."""
    parser = argparse.ArgumentParser("python -m experiments.benchmark", description=main.__doc__)
    parser.add_argument("suite", nargs="?", default="peers", choices=["peers", *_SUITES])
    parser.add_argument("folder", nargs="?", type=Path, help="for protocols, the QVBS files")
    parser.add_argument("--only", action="append", choices=list(WORKLOADS), help="for peers")
    parser.add_argument("--out", type=Path, default=Path("results", "benchmark"))
    suite, folder, only, out = vars(parser.parse_args()).values()
    out.mkdir(parents=True, exist_ok=True)
    text: list[str] = []

    def emit(*lines: str | list[str]) -> None:
        text.extend(line if isinstance(line, str) else f"| {' | '.join(line)} |" for line in lines)
        print(*text[-len(lines) :], sep="\n", flush=True)
        (out / f"{suite}.md").write_text("\n".join(text) + "\n", encoding="utf-8")

    emit(_environment(), "")
    if suite != "peers":
        emit(["run", "result"], ["---"] * 2)
        for run in _runs(suite, folder):
            emit(*map(list, isolated(run).items()))
        emit("")
    else:
        emit(versus.HEADER, ["---"] * len(versus.HEADER))
        rows, notes = [], [""]
        for name in only or WORKLOADS:
            measured = versus.measure(name, notes)
            emit(*map(versus.cells, measured))
            rows += measured
        emit(*notes)
        versus.write_chart(out / f"{suite}.png", rows)
