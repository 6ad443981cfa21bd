"""Files by their relative names: those of a zip file, of a folder, or under a prefix of the store."""

import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tapwise_export.errors import TooLargeError, naming
from tapwise_export.format.archive import DAMAGE
from tapwise_lowering.errors import InputError
from tapwise_server.datasets import archives, listing

if TYPE_CHECKING:
    from tapwise_server.store.backends import Backend

MAX_FILE_BYTES = 4 << 30


class Source(NamedTuple):
    names: Callable[[], Iterable[str]]
    read: Callable[[str, int], bytes]
    """Up to that many of a file's bytes. Any thread may call it."""

    def whole(self, name: str) -> bytes:
        with naming(name):
            if len(data := self.read(name, MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
                raise TooLargeError(f"it is over the limit of {MAX_FILE_BYTES} bytes")
        return data


def opened(path: Path) -> AbstractContextManager[Source]:
    """A zip file or a folder."""
    return nullcontext(of_folder(path)) if path.is_dir() else of_zip(path)


def of_folder(path: Path) -> Source:
    return Source(lambda: listing.in_folder(path), listing.reader(path))


@contextmanager
def of_zip(path: Path) -> Iterator[Source]:
    with archives.opened(path) as (archive, members):
        yield of_archive(archive, members)


def of_archive(archive: zipfile.ZipFile, members: Mapping[str, zipfile.ZipInfo]) -> Source:
    def read(name: str, most: int) -> bytes:
        try:
            with archive.open(members[name]) as file:
                return file.read(min(most, members[name].file_size + 1))
        except DAMAGE as error:
            raise InputError(f"it is damaged in the dataset's zip file: {error}") from None

    return Source(members.keys, read)


def of_prefix(backend: "Backend", prefix: str, max_files: int) -> Source:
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
