"""The files that a predict job reads, by relative names: a dataset's, or those under a prefix."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tapwise_export.errors import TooLargeError
from tapwise_export.format.archive import DAMAGE
from tapwise_lowering.errors import InputError
from tapwise_server.datasets import archives
from tapwise_server.store.backends import Backend


class Source(NamedTuple):
    names: Callable[[], Iterable[str]]
    read: Callable[[str, int], bytes]
    """Up to that many of a file's bytes. Any thread may call it."""


@contextmanager
def of_zip(path: Path) -> Iterator[Source]:
    with archives.opened(path) as (archive, members):

        def read(name: str, most: int) -> bytes:
            try:
                with archive.open(members[name]) as file:
                    return file.read(most)
            except DAMAGE as error:
                raise InputError(f"it is damaged in the dataset's zip file: {error}") from None

        yield Source(members.keys, read)


def of_prefix(backend: Backend, prefix: str, max_files: int) -> Source:
    def names() -> list[str]:
        if len(found := list(islice(backend.names(prefix), max_files + 1))) > max_files:
            raise TooLargeError(f"{prefix}/ has more than {max_files:,} files; --max-dataset-files sets it")
        return found

    def read(name: str, most: int) -> bytes:
        data = bytearray()
        try:
            for chunk in backend.chunks(f"{prefix}/{name}"):
                data += chunk
                if len(data) >= most:
                    break
        except (FileNotFoundError, PermissionError):
            raise InputError("it is no longer in the store, or may not be read") from None
        return bytes(data[:most])

    return Source(names, read)
