"""Files and folders that appear whole or not at all."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from tapwise_export.errors import ExportError
from tapwise_export.format.archive import MANIFEST
from tapwise_lowering.errors import InputError

Arrays: TypeAlias = dict[str, NDArray[Any]]
_HASH_BYTES = 4 << 20
"""Far more than `hashlib.file_digest` reads at once, since each chunk waits twice for a busy interpreter."""


def folder_name(path: Path) -> str:
    """Also of `.` and `..`. A link keeps its own name."""
    return Path(os.path.abspath(path)).name  # noqa: PTH100


def write_tensors(
    path: Path, tensors: Mapping[str, NDArray[Any]], notes: dict[str, str] | None = None
) -> None:
    safetensors.numpy.save_file({name: np.asarray(a, order="C") for name, a in tensors.items()}, path, notes)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it private, whatever the umask


def read_tensors(path: Path) -> Arrays:
    with safetensors.safe_open(path, framework="np") as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def read_shapes(path: Path) -> dict[str, list[int]]:
    """From the header alone."""
    with safetensors.safe_open(path, framework="np") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def write_json(path: Path, data: Any) -> None:
    path.write_text(json.dumps(data, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def digest(path: Path) -> str:
    hashed = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_HASH_BYTES):
            hashed.update(chunk)
    return hashed.hexdigest()


def digests(folder: Path) -> dict[str, str]:
    return {p.relative_to(folder).as_posix(): digest(p) for p in sorted(folder.rglob("*")) if p.is_file()}


def check_destination(path: Path, force: bool) -> None:
    """Only an empty folder or, with `force`, a bundle is ever replaced."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return
    if not _looks_like_bundle(path):
        raise ExportError(f"{path} exists and is not a bundle, so it is left alone. Choose another path.")
    if not force:
        raise ExportError(f"{path} already holds a bundle. Pass --force (force=True) to replace it.")


def _looks_like_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file() and (path / "graph.json").is_file()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A scratch place beside `path`, on the same file system, that is removed afterwards."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{path.name}.", dir=path.parent))
    try:
        yield scratch / "new"
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def atomic_folder(path: Path, force: bool) -> Iterator[Path]:
    """Yield an empty folder that becomes `path` if the block succeeds."""
    path = path.resolve()
    with staged(path) as new:
        new.mkdir()
        yield new
        for file in filter(Path.is_file, new.rglob("*")):
            sync(file)
        check_destination(path, force)
        old = new.with_name("old")
        try:
            if path.exists():
                path.rename(old)
            new.rename(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)


def private_folder(path: Path) -> Path:
    """The data folder. It holds native code that Tapwise loads, so a new one is for its owner alone."""
    path = path.expanduser().resolve()
    try:
        if not path.is_dir():
            path.mkdir(0o700, parents=True, exist_ok=True)
            (path / ".gitignore").write_text("*\n")
    except OSError as error:
        raise InputError(
            f"cannot use {path} for data: {error.strerror}. Choose another --data-dir."
        ) from None
    return path


def write_bytes(path: Path, data: bytes) -> None:
    with staged(path) as new:
        new.write_bytes(data)
        new.replace(path)
