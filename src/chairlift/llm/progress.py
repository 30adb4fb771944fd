"""A bar for a call that takes many prompts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(shown: bool, total: int | None, unit: str) -> Iterator[Callable[[], object]]:
    """Yields what to call as each is done. It is plain text, so a notebook needs no widgets."""
    if not shown:
        yield lambda: None
        return
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # or a thread would outlive the call

    with Bar(total=total, unit=unit, miniters=1) as bar:
        yield bar.update
