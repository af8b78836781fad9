"""Each workload against the fastest method of each peer."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments.benchmark import contenders
from experiments.benchmark.isolation import Timing, attempt, isolated, repeated
from experiments.benchmark.workloads import WORKLOADS, Inventory


class Row(NamedTuple):
    """One of our calls on one workload."""

    name: str
    ours: Timing
    peers: dict[str, Timing]
    difference: float

    @property
    def ratio(self) -> float:
        """The fastest peer's time over ours."""
        return min((peer.best for peer in self.peers.values()), default=np.nan) / self.ours.best


def _time_ours(name: str, index: int) -> Timing:
    solve = contenders.ours(WORKLOADS[name])[index].prepare(WORKLOADS[name])
    return repeated(solve, solve(), at_least=2)


def _time_peer(name: str, library: str, to_beat: float | None) -> tuple[str, Timing] | None:
    """A library's fastest method. One that is far behind the best so far is stopped."""
    workload, fastest = WORKLOADS[name], None
    contenders.build_once(library, workload)
    for peer in contenders.peers(workload):
        if peer.library == library:
            patience = to_beat and min(3 * to_beat, 1.1 * to_beat + 1) + 0.1
            timing = attempt(peer.prepare, workload, patience)
            if timing and (fastest is None or timing.best < fastest[1].best):
                fastest = f"{library} {peer.method}", timing
                to_beat = min(timing.best, to_beat or np.inf)
    return fastest


def measure(name: str, notes: list[str]) -> list[Row]:
    """Our calls on a workload, beside the peers. What was left out goes into `notes`."""
    workload, peers = WORKLOADS[name], dict[str, Timing]()
    libraries = {peer.library: peer.is_installed for peer in contenders.peers(workload)}
    for library, is_installed in libraries.items():
        to_beat = min((peer.best for peer in peers.values()), default=None)
        if not is_installed:
            notes.append(f"{name}: {library} is not installed, and was left out.")
        elif fastest := isolated(_time_peer, name, library, to_beat):
            peers[fastest[0]] = fastest[1]
        else:
            notes.append(
                f"{name}: every method of {library} was stopped, being slower than the peer shown."
            )
    rows = []
    for index, contender in enumerate(contenders.ours(workload)):
        ours = isolated(_time_ours, name, index)
        gaps = [peer.values - ours.values for peer in peers.values()]
        # mdpax leaves out the constant that its stopping rule implies.
        sizes = [
            np.ptp(gap) / 2 if isinstance(workload, Inventory) else np.abs(gap).max()
            for gap in gaps
        ]
        label = f"{name}, {contender.method}" if index else name
        rows.append(Row(label, ours, peers, max(sizes, default=np.nan)))
    return rows


def seconds(time: float) -> str:
    """A time to three digits."""
    return f"{time * 1e3:.3g} ms" if time < 0.9995 else f"{time:.3g} s"


HEADER = [
    "workload",
    "warm",
    "first call",
    "peers",
    "ratio",
    "first call's",
    "difference",
    "peak memory",
]


def cells(row: Row) -> list[str]:
    """A line of the table."""
    peers = "; ".join(f"{name} {seconds(peer.best)}" for name, peer in row.peers.items())
    ratios = (f"{row.ratio * share:.3g}x" for share in (1, row.ours.best / row.ours.first))
    compared = [peers, *ratios, f"{row.difference:.0e}"] if peers else ["none", "", "", ""]
    return [
        row.name,
        seconds(row.ours.best),
        seconds(row.ours.first),
        *compared,
        f"{row.ours.peak_bytes / 1e9:.2f} GB",
    ]


def write_chart(path: Path, rows: list[Row]) -> None:
    """Our warm time beside the fastest peer's."""
    from jaxdp.files.writing import write_picture  # noqa: PLC0415, a peer's process must not load JAX

    write_picture(
        path,
        {"Time to a true error of 1e-6, float64": functools.partial(_draw, rows)},
        size=(8, 1.5 + 0.5 * len(rows)),
    )


def _draw(rows: list[Row], ax: Any) -> None:
    places = np.arange(len(rows))
    ours = ax.barh(places - 0.2, [row.ours.best for row in rows], 0.4, label="jaxdp, warm")
    ax.barh(
        places + 0.2,
        [row.ratio * row.ours.best for row in rows],
        0.4,
        label="fastest peer",
        color="0.7",
    )
    ax.bar_label(ours, [f"{row.ratio:.3g}x" if row.peers else "" for row in rows], padding=3)
    ax.set(xscale="log", xlabel="seconds", yticks=places, yticklabels=[row.name for row in rows])
    ax.invert_yaxis()
    ax.legend()
