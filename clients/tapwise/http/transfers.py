"""Bundles and datasets on their way to a server, and bundles on their way back. All are streamed."""

import hashlib
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tapwise.errors import NotFoundError
from tapwise.http.remote import Remote
from tapwise.http.routes import route, version_route
from tapwise_export.errors import BundleError
from tapwise_export.format import archive, storage
from tapwise_export.media import formats, provenance
from tapwise_lowering.errors import InputError
from tapwise_server.datasets import listing, texts

Progress = Callable[[int, int], None]
"""Takes the bytes done, and their total."""


def _unseen(done: int, total: int) -> None:
    pass


def _counted(chunks: Callable[[], Iterator[bytes]], total: int, progress: Progress) -> Iterator[bytes]:
    done = 0
    for chunk in chunks():
        yield chunk
        progress(min(done := done + len(chunk), total), total)


def _zipped(folder: Path, names: list[str]) -> Iterator[bytes]:
    return archive.zipped((name, archive.chunks_of(folder / name)) for name in names)


class Push(NamedTuple):
    """A push's options, under the names that its query gives them."""

    shape: Sequence[str] | None
    target: Sequence[str] | None
    parent: int | str | None
    input: Sequence[str] | None
    engine: str | None
    widen: bool
    processing: Mapping[str, Any] | None
    candidate: bool = False

    def query(self) -> dict[str, Any]:
        given = self._asdict() | {"processing": self.processing and json.dumps(self.processing, default=str)}
        return {option: value for option, value in given.items() if value}


def push(
    remote: Remote, path: Path, name: str | None, params: Mapping[str, Any], progress: Progress = _unseen
) -> Any:
    """`path` is a bundle's folder, a zip file of one, or an ONNX file."""
    if path.is_file():
        chunks, files = partial(archive.chunks_of, path), [path]
    else:
        archive.check_is_bundle(path)
        names = archive.listed_files((path / archive.MANIFEST).read_bytes(), str(path / archive.MANIFEST))
        chunks, files = partial(_zipped, path, names), [path / each for each in names]
    if missing := [file for file in files if not file.is_file()]:
        raise BundleError(f"{missing[0]} is missing. Copy or export the bundle again.")
    return remote.call(
        "POST",
        route("models", name or (path.stem if path.is_file() else storage.folder_name(path)), "versions"),
        params=params,
        content=partial(_counted, chunks, sum(file.stat().st_size for file in files), progress),
        headers={"Content-Type": "application/octet-stream"},
    )


def exported(remote: Remote, result: Mapping[str, Any]) -> Any:
    """What pushing a bundle answers, from the result of an ONNX file's export job."""
    version = remote.call("GET", route("models", result["model"], "versions", result["version"]))
    return {**version, "jobs": result["jobs"]}


def download(remote: Remote, reference: str, path: Path, force: bool, progress: Progress = _unseen) -> Any:
    from tapwise_export.bundle import Bundle

    storage.check_destination(path, force)
    version = remote.call("GET", version_route(reference))
    pinned = version_route(f"{version['name']}@{version['version']}", "bundle")
    with storage.atomic_folder(path, force) as folder:
        zipped = folder.with_name("download")
        with remote.stream("GET", pinned) as response, zipped.open("wb") as file:
            file.writelines(_counted(response.iter_bytes, version["size_bytes"], progress))
        archive.unzip(zipped, folder, version["size_bytes"])
        Bundle(folder)  # checks every hash
    return version


def download_output(remote: Remote, job: str, folder: Path, progress: Progress = _unseen) -> list[Any]:
    """A predict job's results, each whole or not at all, and their lines of the folder's manifest."""
    with storage.staged(folder / "output") as zipped:
        with remote.stream("GET", route("jobs", job, "output")) as response, zipped.open("wb") as file:
            file.writelines(response.iter_bytes())
        with zipfile.ZipFile(zipped) as output:
            names = [name for name in output.namelist() if name != provenance.NAME]
            if outside := [name for name in names if name.startswith("/") or ".." in name.split("/")]:
                raise InputError(f"the output names {outside[0]!r}, which is outside {folder}")
            results, lines = provenance.Results(folder, {}), output.read(provenance.NAME)
            results.forget(folder / name for name in names)
            for done, name in enumerate(names, 1):
                storage.write_bytes(folder / name, output.read(name))
                progress(done, len(names))
            results.append(lines)
    return list(provenance.entries(lines.splitlines()))


def upload_dataset(
    remote: Remote,
    path: Path,
    progress: Progress = _unseen,
    without: Path | None = None,
    with_texts: bool = True,
) -> Any:
    """Unless the server has a whole copy already. `without` is a folder of results that may lie inside."""
    chunks = partial(archive.chunks_of, path)
    if path.is_dir():
        names = _dataset_files(path, with_texts)
        if without and path.resolve() in without.resolve().parents:
            inside = without.resolve().relative_to(path.resolve()).as_posix()
            names = [name for name in names if not name.startswith(f"{inside}/")]
        chunks = partial(_zipped, path, names)
    digest, size = hashlib.sha256(), 0
    for chunk in chunks():
        digest.update(chunk)
        size += len(chunk)
    try:
        return remote.call("GET", route("datasets", digest.hexdigest()), params={"verify": True})
    except NotFoundError:
        content, headers = partial(_counted, chunks, size, progress), {"Content-Length": str(size)}
    return remote.call("POST", route("datasets"), content=content, headers=headers, repeatable=True)


def _dataset_files(folder: Path, with_texts: bool) -> list[str]:
    """Only pictures, volumes and the texts that describe them, so that nothing else leaves this machine."""
    names, read = listing.in_folder(folder), listing.reader(folder)
    if not (found := listing.pictures(names, read)):
        raise InputError(f"{folder} holds no {formats.READABLE} file")
    if with_texts:
        found += texts.kept(names, found, read)
    if odd := next((name for name in found if name.encode(errors="ignore").decode() != name), None):
        raise InputError(f"the name of {os.fsencode(odd)!r} in {folder} is not UTF-8. Rename it.")
    return sorted(found)
