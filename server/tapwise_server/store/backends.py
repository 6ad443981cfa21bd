"""Where files lie: a folder, or an S3 bucket."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote, urlsplit

from tapwise_export.format import archive, storage
from tapwise_lowering.errors import InputError
from tapwise_server.store.scratch import Scratch


class Backend(Protocol):
    """Reading a file that is not there raises FileNotFoundError."""

    def location(self, name: str) -> str: ...

    def put(self, name: str, source: Path) -> None:
        """The file appears whole or not at all. The source is not to be changed afterwards."""

    def chunks(self, name: str) -> Iterator[bytes]: ...

    def fetch(self, name: str, destination: Path) -> None:
        """The destination is for reading only."""

    def delete(self, name: str) -> int | None:
        """Gives its size, or None if it was not there."""

    def names(self, prefix: str) -> Iterator[str]:
        """Of the files under a folder, counted from that folder."""


class Folder:
    def __init__(self, root: Path) -> None:
        self._root = root.resolve()
        self._root.mkdir(parents=True, exist_ok=True)
        self._scratch = Scratch(self._root / "incoming")
        self._scratch.sweep()

    def location(self, name: str) -> str:
        return str(self._root / name)

    def put(self, name: str, source: Path) -> None:
        path = self._root / name
        with self._scratch.folder(f"the file {name}") as scratch:
            path.parent.mkdir(exist_ok=True)
            _link_or_copy(source, scratch / "new")
            storage.sync(scratch / "new")
            (scratch / "new").replace(path)
        storage.sync(path.parent)

    def chunks(self, name: str) -> Iterator[bytes]:
        return archive.chunks_of(self._root / name)

    def fetch(self, name: str, destination: Path) -> None:
        _link_or_copy(self._root / name, destination)

    def delete(self, name: str) -> int | None:
        try:
            size = (self._root / name).stat().st_size
            (self._root / name).unlink()
        except FileNotFoundError:
            return None
        return size

    def names(self, prefix: str) -> Iterator[str]:
        """Only the first folder may be a link. Any other could lead to what no admin has allowed."""
        first, *rest = prefix.split("/")
        if (top := (self._root / first).resolve().joinpath(*rest)).resolve() != top:
            return
        for folder, _, names in os.walk(top):
            paths = (Path(folder, name) for name in names)
            yield from (p.relative_to(top).as_posix() for p in paths if p.is_file() and not p.is_symlink())


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, destination)


def open_backend(url: str | None, data_dir: Path) -> Backend:
    if not url:
        return Folder(data_dir / "store")
    parts = urlsplit(url := url.strip())
    if parts.scheme == "s3" and parts.netloc and "@" not in parts.netloc:
        from tapwise_server.store.bucket import Bucket  # a store in a folder needs no S3 client

        return Bucket(url)
    if not parts.scheme:
        return Folder(Path(url).expanduser())
    if parts.scheme == "file" and not parts.netloc:
        return Folder(Path(unquote(parts.path)))
    raise InputError(
        f"TAPWISE_STORE_URL: expected a folder, file:///FOLDER or s3://BUCKET/PREFIX, got {parts.scheme}://…"
    )
