"""The progress bar of a long job."""

import contextlib
from typing import Any


class _NoBar(contextlib.AbstractContextManager["_NoBar"]):
    """Even a disabled `tqdm` makes a lock between processes, and takes time to import."""

    def __exit__(self, *_: object) -> None:
        pass

    def update(self, _count: int) -> None:
        pass

    def set_postfix_str(self, _text: str, *, refresh: bool) -> None:
        pass


def progress_bar(
    unit: str, total: int | None, *, show: bool, done: int = 0, delay: float = 0
) -> Any:
    """A `tqdm` bar on standard error, which appears after `delay` seconds."""
    if not show:
        return _NoBar()
    from tqdm import tqdm  # noqa: PLC0415, importing jaxdp loads no display library

    return tqdm(total=total, initial=done, unit=f" {unit}", delay=delay)
