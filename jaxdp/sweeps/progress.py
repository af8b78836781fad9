"""The progress bar of a long sweep."""

import contextlib
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def settings_bar(total: int, *, show: bool, done: int = 0) -> Iterator[Callable[[int], object]]:
    """Yields a function that counts more settings as done."""
    if not show:
        yield lambda _: None
        return
    from tqdm import tqdm  # noqa: PLC0415, importing jaxdp loads no display library

    with tqdm(total=total, initial=done, unit=" settings", desc="sweep") as bar:
        yield bar.update
