"""The files of a dataset that count. A client imports this, so it imports nothing heavy."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from tapwise_export.media import cases, formats
from tapwise_lowering.errors import InputError


def in_folder(folder: Path) -> list[str]:
    """Every file that is not hidden, by its relative name."""
    found = []

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}")

    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(root)
        above = {path.resolve() for path in (here, *here.parents)}  # a link to one would never end
        folders[:] = [name for name in folders if name[0] != "." and (here / name).resolve() not in above]
        found += [(here / name).relative_to(folder).as_posix() for name in names]
    return sorted(name for name in found if not formats.is_hidden(name))


def reader(folder: Path) -> Callable[[str, int], bytes]:
    def read(name: str, most: int) -> bytes:
        if (path := folder / name).exists() and not path.is_file():  # a pipe would never end
            return b""
        try:
            with path.open("rb") as file:
                return file.read(min(most, path.stat().st_size))
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}") from None

    return read


def pictures(names: Collection[str], read: Callable[[str, int], bytes]) -> list[str]:
    """Pictures and volumes. DICOM files may have no suffix."""
    others = [name for name in names if not formats.is_picture(name)]
    scans, _ = cases.group(others, cases.PICTURES, lambda name: read(name, cases.HEAD_BYTES))
    return sorted([*filter(formats.is_picture, names), *(scan.name for scan in scans)])
