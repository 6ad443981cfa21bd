"""Shows the stage in hand on a terminal, and nothing when piped. Keeps the time of each."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stages:
    """Call it with the name of each stage as that starts."""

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


@contextmanager
def transfer(what: str) -> Iterator[Callable[[int, int], None]]:
    """A bar of bytes."""
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

    console = Console(file=sys.stderr)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        DownloadColumn(),
        TransferSpeedColumn(),
    )
    with Progress(*columns, console=console, disable=not console.is_terminal, transient=True) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
