"""A training job's file, and the local datasets that it names."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tapwise.remote import Remote, RemoteError, route
from tapwise_export import archive, documents
from tapwise_export.media import formats
from tapwise_lowering.errors import InputError

_ID = re.compile(r"[0-9a-f]{64}")
_SHARE = re.compile(r"\s*0?\.\d+\s*")


def read(path: Path) -> dict[str, Any]:
    job = documents.read(path)
    if not isinstance(job, dict):
        raise InputError(f"{path}: expected a job's fields, such as `model: unet`, got {repr(job)[:60]}")
    if job.setdefault("kind", "train") != "train":
        raise InputError(f"{path}: expected the kind train, got {job['kind']!r}")
    for name in ("model", "dataset", "label", "input"):  # YAML takes a folder named 2024 for a number
        if type(job.get(name)) is int:
            job[name] = str(job[name])
    plain: dict[str, Any] = _as_json(job, "")
    return plain


def _as_json(value: Any, place: str) -> Any:
    if isinstance(value, dict):
        if flags := [key for key in value if isinstance(key, bool)]:
            raise InputError(f"{place or 'the job'}: YAML reads a key as {flags[0]}; put it in quotes")
        return {str(key): _as_json(inner, f"{place}.{key}".removeprefix(".")) for key, inner in value.items()}
    if isinstance(value, list):
        return [_as_json(inner, place) for inner in value]
    is_plain = (
        value is None or isinstance(value, str | int) or (isinstance(value, float) and value - value == 0)
    )
    return value if is_plain else str(value)  # a date, or a NaN for the server to refuse


def with_datasets(
    job: Mapping[str, Any], folder: Path, remote: Remote, progress: Callable[[str], None]
) -> dict[str, Any]:
    """The job with an id for each path, which counts from `folder`."""
    named = {name: job[name] for name in ("dataset", "validation") if isinstance(job.get(name), str)}
    paths = {}
    for name, text in named.items():
        path = folder / Path(text.strip()).expanduser()
        if text.strip() and path.exists():
            paths[name] = path
        elif not (_ID.fullmatch(text) or (name == "validation" and _SHARE.fullmatch(text))):
            raise InputError(f"{name}: there is no file or folder {path}, and {text!r} is no dataset's id")
    return {**job, **{name: upload(path, remote, progress)["id"] for name, path in paths.items()}}


def upload(path: Path, remote: Remote, progress: Callable[[str], None]) -> Any:
    """Unless the server has it already."""
    names = _files(path) if path.is_dir() else []

    def chunks() -> Iterator[bytes]:
        if not path.is_dir():
            return archive.chunks_of(path)
        return archive.zipped((name, archive.chunks_of(path / name)) for name in names)

    progress(f"Reading {path}")
    digest, size = hashlib.sha256(), 0
    for chunk in chunks():
        digest.update(chunk)
        size += len(chunk)
    try:
        return remote.call("GET", route("datasets", digest.hexdigest()))
    except RemoteError as error:
        if error.status != 404:
            raise

    def counted() -> Iterator[bytes]:
        sent = 0
        for chunk in chunks():
            progress(f"Uploading {path}: {(sent := sent + len(chunk)) / size:.0%}")
            yield chunk

    return remote.call("POST", route("datasets"), content=counted(), headers={"Content-Length": str(size)})


def _files(folder: Path) -> list[str]:
    """Only pictures and volumes, so that nothing else that lies there leaves this machine."""
    found = []

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}")

    for root, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(root)
        above = {path.resolve() for path in (here, *here.parents)}  # a link to one would never end
        folders[:] = [name for name in folders if name[0] != "." and (here / name).resolve() not in above]
        found += [(here / name).relative_to(folder).as_posix() for name in names if formats.is_picture(name)]
    if not found:
        raise InputError(f"{folder} holds no {formats.READABLE} file")
    return sorted(found)
