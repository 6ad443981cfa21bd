"""Folders for work in hand. Those that a killed process left behind are found by their free lock."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout


class Scratch:
    def __init__(self, root: Path) -> None:
        self._root = root
        root.mkdir(exist_ok=True)

    @contextmanager
    def folder(self) -> Iterator[Path]:
        path = self._root / uuid.uuid4().hex
        with self._lock(path):  # before the folder exists, so that no sweep takes it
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
