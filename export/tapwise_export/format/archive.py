"""A bundle as a zip file, the form in which it travels. Both ways go in bounded memory."""

import io
import json
import shutil
import stat
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from tapwise_export.errors import BundleError, TooLargeError

CHUNK = 1 << 20
MANIFEST = "manifest.json"
MAX_MEMBERS = 1000
MAX_NAME = 255
MAX_JSON = 32 << 20
"""For the manifest and each graph, which are parsed in memory."""
_MAX_DIRECTORY = 4 << 20
_READ_AHEAD = 64 << 10
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, UnicodeError, NotImplementedError)
"""What zipfile raises for a file that is not whole."""


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk


def is_inside(name: str) -> bool:
    """Whether a file's name stays within its folder, on any system."""
    parts = name.replace("\\", "/").split("/")
    return not any(part in ("", ".", "..") or ":" in part or "\0" in part for part in parts)


def check_is_bundle(folder: Path) -> None:
    if not (folder / MANIFEST).is_file():
        found = f"has no {MANIFEST}" if folder.exists() else "does not exist"
        raise BundleError(f"{folder} is not a bundle: it {found}. `tapwise export` makes one.")


def listed_files(manifest: bytes, where: str) -> list[str]:
    """The manifest's own name and those that it lists. This reads no more of it, so any format will do."""
    try:
        names = [MANIFEST, *(name for name in json.loads(manifest)["files"] if name != MANIFEST)]
        outside = [name for name in names if not is_inside(name)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BundleError(f"{where} cannot be read: {type(error).__name__}: {error}") from None
    if outside:
        raise BundleError(f"{where} names {outside[0]!r}, which is outside the bundle")
    return names


class _Pipe(io.RawIOBase):
    def __init__(self) -> None:
        self.pending = bytearray()

    def write(self, data: Any) -> int:
        self.pending += data
        return len(data)

    def take(self) -> bytes:
        data, self.pending = bytes(self.pending), bytearray()
        return data


def zipped(files: Iterable[tuple[str, Iterable[bytes]]]) -> Iterator[bytes]:
    """Uncompressed, since weights hardly shrink."""
    pipe = _Pipe()
    with zipfile.ZipFile(pipe, "w") as archive:
        for name, chunks in files:
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | 0o644) << 16
            with archive.open(entry, "w", force_zip64=True) as member:
                for chunk in chunks:
                    member.write(chunk)
                    yield pipe.take()
    yield pipe.take()


class BoundedReads(io.BufferedReader):
    """zipfile reads the whole list of members at once, however long it claims to be."""

    def __init__(self, path: Path, limit: int = _MAX_DIRECTORY) -> None:
        super().__init__(io.FileIO(path), _READ_AHEAD)
        self.limit: int | None = limit

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and self.limit is not None and size > self.limit:
            raise TooLargeError(f"the zip file's list of members is over the limit of {self.limit} bytes")
        return super().read(size)


def is_readable(member: zipfile.ZipInfo) -> bool:
    """Not encrypted, and stored or deflated: zipfile inflates the other methods with no bound on memory."""
    return not member.flag_bits & 1 and member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def unzip(path: Path, folder: Path, limit: int, max_members: int = MAX_MEMBERS) -> None:
    """Unpack the files that the manifest lists, and no others. They may lie in a folder of the archive."""
    try:
        with BoundedReads(path) as file, zipfile.ZipFile(file) as archive:
            members = _members(archive, max_members)
            _check_sizes({MANIFEST: members[MANIFEST]}, limit)
            with archive.open(members[MANIFEST]) as manifest:
                names = listed_files(b"".join(iter(lambda: manifest.read(CHUNK), b"")), MANIFEST)
            wanted = {name: members[name] for name in names if name in members}
            _check_sizes(wanted, limit)
            for name, member in wanted.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, (folder / name).open("wb") as destination:
                    shutil.copyfileobj(source, destination, CHUNK)
    except DAMAGE as error:
        raise BundleError(
            f"the upload is not a whole zip file ({error}). Expected a bundle's folder, zipped; "
            "it may have been cut short."
        ) from None
    except (FileExistsError, NotADirectoryError, IsADirectoryError):
        raise BundleError("the zip file has a file and a folder of one name") from None


def _members(archive: zipfile.ZipFile, limit: int) -> dict[str, zipfile.ZipInfo]:
    """The archive's files, by their names from the manifest's folder."""
    if len(archive.infolist()) > limit:
        raise TooLargeError(f"the zip file has more than {limit} members; --max-bundle-files sets it")
    files = {}
    for member in archive.infolist():
        name = member.filename.replace("\\", "/").removeprefix("./")
        if name and not is_inside(name.removesuffix("/")):
            raise BundleError(f"the zip file names {member.filename!r}, which is outside the bundle")
        if len(name.encode()) > MAX_NAME:
            raise TooLargeError(
                f"a name in the zip file is over the limit of {MAX_NAME} bytes: {name[:60]!r}"
            )
        if stat.S_ISLNK(member.external_attr >> 16):
            raise BundleError(f"{name!r} in the zip file is a link, which could lead outside the bundle")
        if name and not name.endswith("/"):
            files[name] = member
    roots = [name.removesuffix(MANIFEST) for name in files if PurePosixPath(name).name == MANIFEST]
    if len(roots) != 1:
        raise BundleError(f"expected one bundle in the zip file, but it has {len(roots)} {MANIFEST} files")
    return {
        name.removeprefix(roots[0]): member for name, member in files.items() if name.startswith(roots[0])
    }


def _check_sizes(members: dict[str, zipfile.ZipInfo], limit: int) -> None:
    for name, member in members.items():
        if not is_readable(member):
            raise BundleError(f"{name} in the zip file is encrypted, or compressed other than by deflate")
        if name.endswith(".json") and member.file_size > MAX_JSON:
            raise TooLargeError(f"{name} is over the limit of {MAX_JSON} bytes")
    # zipfile never inflates a member past its stated size.
    if sum(member.file_size for member in members.values()) > limit:
        raise TooLargeError(
            f"the unpacked bundle is over the limit of {limit} bytes; --max-upload-mb sets it"
        )
