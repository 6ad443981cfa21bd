"""What a dataset holds, found once at its upload, so that a job is checked without opening it."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from tapwise_export.errors import TooLargeError
from tapwise_export.media import formats
from tapwise_lowering.errors import InputError
from tapwise_server.datasets import archives, columns, listing, samples, sources, splits, texts
from tapwise_server.datasets.samples import Sample
from tapwise_server.datasets.sources import Source

_SHOWN_FOLDERS = 100


@dataclass(frozen=True)
class Contents:
    format: str
    """`safetensors`, `npz` or `files`."""
    columns: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each one's dtype and shape."""
    files: list[str] = field(default_factory=list)
    black_and_white: list[str] = field(default_factory=list)
    """Earlier releases stored this in place of `samples`. It is not read."""
    texts: dict[str, str] = field(default_factory=dict)
    """Its lists, tables and legends."""
    samples: dict[str, dict[str, Any]] = field(default_factory=dict)
    """A `Sample` of the first few files of each kind."""

    @cached_property
    def sampled(self) -> dict[str, Sample]:
        return {name: Sample(**fields) for name, fields in self.samples.items()}

    def summary(self) -> dict[str, Any]:
        folders = Counter(name.rpartition("/")[0] for name in self.files)
        shown = dict(sorted(folders.items())[:_SHOWN_FOLDERS])
        return {"format": self.format, "columns": self.columns, "files": len(self.files), "folders": shown}


def of(path: Path, max_files: int = 1 << 32, max_bytes: int = 1 << 62) -> Contents:
    """Of a file or a folder. Only an upload needs the limits."""
    if path.is_dir():
        source = sources.of_folder(path)
        return _of_files(source, _pictures(source))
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
        pictures = _pictures(source := sources.of_archive(archive, members))
        in_one_folder = len({name.rpartition("/")[0] for name in pictures}) == 1
        is_few = len(pictures) <= columns.MAX_COLUMNS  # more arrays than that are a predict job's inputs
        if in_one_folder and is_few and all(name.lower().endswith(".npy") for name in pictures):
            return _of_columns("npz", columns.in_npz(archive, {name: members[name] for name in pictures}))
        return _of_files(source, pictures)


def _pictures(source: Source) -> list[str]:
    def head(name: str, most: int) -> bytes:
        with suppress(InputError):
            return source.read(name, most)
        return b""

    if not (found := listing.pictures(list(source.names()), head)):
        raise InputError(f"the dataset holds no {formats.READABLE} file")
    return found


def _of_files(source: Source, pictures: list[str]) -> Contents:
    taken = samples.take(splits.by_folders(pictures).values(), source.read)
    kept = texts.kept(source.names(), pictures, source.read)
    return Contents("files", files=pictures, texts=kept, samples={n: asdict(s) for n, s in taken.items()})


def _check_count(count: int) -> None:
    if not 0 < count <= columns.MAX_COLUMNS:
        raise InputError(f"the dataset has {count} columns; expected 1 to {columns.MAX_COLUMNS}")


def _of_columns(kind: str, found: Mapping[str, columns.Column]) -> Contents:
    _check_count(len(found))
    return Contents(
        kind, {name: {"dtype": c.dtype.name, "shape": list(c.shape)} for name, c in found.items()}
    )
