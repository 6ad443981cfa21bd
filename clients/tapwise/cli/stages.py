"""Shows the stage in hand on a terminal, and nothing when piped."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stages(first: str) -> Iterator[Callable[[str], None]]:
    from rich.console import Console
    from rich.text import Text

    with Console(file=sys.stderr).status(first) as status:
        yield lambda stage: status.update(Text(stage))
