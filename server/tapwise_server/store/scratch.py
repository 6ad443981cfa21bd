"""Folders for work in hand. Those that a killed process left behind are found by their free lock."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tapwise_server.store.writing import writing


class Scratch:
    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(exist_ok=True)

    @contextmanager
    def folder(self, what: str = "scratch files") -> Iterator[Path]:
        """`what` is for the message of a write that fails."""
        path = self._root / uuid.uuid4().hex
        # The lock comes before the folder, so that no sweep takes it.
        with writing(what, self._root), self._lock(path):
            try:
                path.mkdir()
                yield path
            finally:
                self._remove(path)

    def sweep(self) -> None:
        for path in filter(Path.is_dir, self._root.iterdir()):
            with suppress(Timeout), self._lock(path).acquire(blocking=False):
                self._remove(path)

    def _lock(self, path: Path) -> FileLock:
        return FileLock(path.with_suffix(".lock"), thread_local=False)

    def _remove(self, path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)
        path.with_suffix(".lock").unlink(missing_ok=True)
