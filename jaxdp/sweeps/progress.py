"""The progress bar of a long job."""

from typing import Any


def progress_bar(
    unit: str, total: int | None, *, show: bool, done: int = 0, delay: float = 0
) -> Any:
    """A `tqdm` bar on standard error, which appears after `delay` seconds."""
    from tqdm import tqdm  # noqa: PLC0415, importing jaxdp loads no display library

    return tqdm(total=total, initial=done, unit=f" {unit}", disable=not show, delay=delay)
