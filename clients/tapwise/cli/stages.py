"""Progress on a terminal: the stage in hand, or a bar. When piped, only a count has a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import ProgressColumn

Advance = Callable[[float, int], None]
"""Takes how much is done, and the total."""
LINE_SECONDS = 10
_FIRST_LINE_SECONDS = 2


class Stages:
    """Keeps the time of each stage. Call it with the name of each as that starts."""

    def __init__(self, first: str, show: Callable[[str], None] = lambda stage: None) -> None:
        self.seconds: dict[str, float] = {}
        self._show, self._stage, self._since = show, first, time.perf_counter()

    def __call__(self, stage: str) -> None:
        self.stop()
        self._stage = stage
        self._show(stage)

    def stop(self) -> None:
        now = time.perf_counter()
        self.seconds[self._stage] = self.seconds.get(self._stage, 0) + now - self._since
        self._since = now


@contextmanager
def stages(first: str) -> Iterator[Stages]:
    from rich.console import Console
    from rich.text import Text

    with Console(file=sys.stderr).status(first) as status:
        clock = Stages(first, lambda stage: status.update(Text(stage)))
        yield clock
        clock.stop()


def transfer(what: str) -> AbstractContextManager[Advance]:
    """A bar of bytes."""
    from rich.progress import BarColumn, DownloadColumn, TextColumn, TransferSpeedColumn

    title = TextColumn("{task.description}", markup=False)
    return _bar(what, title, BarColumn(), DownloadColumn(), TransferSpeedColumn())


@contextmanager
def counter(what: str) -> Iterator[Advance]:
    """A bar of items."""
    from rich.progress import MofNCompleteColumn, Progress

    due, is_piped = time.monotonic() + _FIRST_LINE_SECONDS, not sys.stderr.isatty()

    def advance(done: float, total: int) -> None:
        nonlocal due
        bar(done, total)
        if is_piped and total > 1 and time.monotonic() > due:
            due = time.monotonic() + LINE_SECONDS
            print(f"{what}: {int(done)}/{total}", file=sys.stderr, flush=True)

    with _bar(what, *Progress.get_default_columns(), MofNCompleteColumn()) as bar:
        yield advance


@contextmanager
def _bar(what: str, *columns: "ProgressColumn") -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(file=sys.stderr)
    with Progress(*columns, console=console, disable=not console.is_terminal, transient=True) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
