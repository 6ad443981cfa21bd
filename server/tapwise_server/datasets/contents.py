"""What a dataset holds, found once at its upload, so that a job is checked without opening it."""

import zipfile
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tapwise_export.errors import TooLargeError
from tapwise_export.format.archive import DAMAGE
from tapwise_export.media import cases, formats
from tapwise_lowering.errors import InputError, TapwiseError
from tapwise_server.datasets import archives, columns, label_files

_PEEKS, _PEEKS_A_FOLDER, _PEEK_BYTES, _PEEK_PIXELS = 32, 4, 1 << 20, 1 << 24
_SHOWN_FOLDERS = 100


@dataclass(frozen=True)
class Contents:
    format: str
    """`safetensors`, `npz` or `files`."""
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each one's dtype and shape."""
    files: list[str] = field(default_factory=list)
    black_and_white: list[str] = field(default_factory=list)
    """Of the first few files of each folder, those that hold only 0 and 255."""

    def summary(self) -> dict[str, Any]:
        folders = Counter(name.rpartition("/")[0] for name in self.files)
        shown = dict(sorted(folders.items())[:_SHOWN_FOLDERS])
        return {"format": self.format, "columns": self.columns, "files": len(self.files), "folders": shown}


def of(path: Path, max_files: int, max_bytes: int) -> Contents:
    with path.open("rb") as file:
        head = file.read(512)
    if head.startswith(b"{", 8):
        return _of_columns("safetensors", columns.in_safetensors(path))
    if not head.startswith(b"PK"):
        found = formats.sniff(head) or ("of an unknown format" if head else "empty")
        found = "gzip" if found == "nii.gz" else found
        raise InputError(f"the dataset is {found}; expected a safetensors, npz or zip file as the body")
    with archives.opened(path, max_files) as (archive, members):
        if sum(member.file_size for member in members.values()) > max_bytes:
            raise TooLargeError(
                f"the unpacked dataset is over {max_bytes} bytes; --max-upload-mb sets the limit"
            )
        pictures = sorted(name for name in members if formats.is_picture(name))
        if not pictures:  # DICOM files may have no suffix
            scans, _ = cases.group(members, cases.PICTURES, lambda name: _head(archive, members[name]))
            pictures = [scan.name for scan in scans]
        if not pictures:
            raise InputError(f"the dataset holds no {formats.READABLE} file")
        in_one_folder = len({name.rpartition("/")[0] for name in pictures}) == 1
        is_few = len(pictures) <= columns.MAX_COLUMNS  # more arrays than that are a predict job's inputs
        if in_one_folder and is_few and all(name.lower().endswith(".npy") for name in pictures):
            return _of_columns("npz", columns.in_npz(archive, {name: members[name] for name in pictures}))
        return Contents("files", files=pictures, black_and_white=_peek(archive, members, pictures))


def _head(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with suppress(*DAMAGE), archive.open(member) as file:
        return file.read(cases.HEAD_BYTES)
    return b""


def _check_count(count: int) -> None:
    if not 0 < count <= columns.MAX_COLUMNS:
        raise InputError(f"the dataset has {count} columns; expected 1 to {columns.MAX_COLUMNS}")


def _of_columns(kind: str, found: Mapping[str, columns.Column]) -> Contents:
    _check_count(len(found))
    return Contents(
        kind, {name: {"dtype": c.dtype.name, "shape": list(c.shape)} for name, c in found.items()}
    )


def _peek(archive: zipfile.ZipFile, members: Mapping[str, zipfile.ZipInfo], names: list[str]) -> list[str]:
    seen: Counter[str] = Counter()
    found = []
    for name in names:
        folder, member = name.rpartition("/")[0], members[name]
        lossless = formats.split(name)[1] in ("png", "tiff")
        if not lossless or member.file_size > _PEEK_BYTES or seen[folder] == _PEEKS_A_FOLDER:
            continue
        seen[folder] += 1
        with suppress(TapwiseError, *DAMAGE):  # a job that uses the file says what is wrong with it
            values = label_files.read(archive.read(member), None, None, _PEEK_PIXELS).values
            if values.max() == 255 and np.isin(values, (0, 255)).all():
                found.append(name)
        if seen.total() == _PEEKS:
            break
    return found
