"""Bundles that are named on the command line, on their way into the registry."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tapwise_export.bundle import Bundle
from tapwise_export.compiler import keys, shapes
from tapwise_export.format import storage
from tapwise_export.format.archive import MANIFEST
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.signature import check_names
from tapwise_server.jobs.compile_requests import spec_for
from tapwise_server.jobs.queue import fingerprint
from tapwise_server.jobs.services import Services
from tapwise_server.store.versions import Version, check_name


class Folder(NamedTuple):
    name: str
    bundle: Bundle
    shapes: list[dict[str, int]]


def open_folders(paths: Sequence[Path], declared: Sequence[str]) -> list[Folder]:
    """A shape is for every model, or with `NAME:` before it for one."""
    named: dict[str, Path] = {}
    for path in paths:
        name = storage.folder_name(path)
        if name in named:
            raise InputError(f"{named[name]} and {path} would both be served as {name!r}")
        named[name] = path
    if declared and not named:
        raise InputError("--shape needs a bundle to serve. For a pushed model, give it to `tapwise push`.")
    scoped = [re.fullmatch(r"(?:([^=:]+):)?(.*)", text, re.DOTALL) for text in declared]
    check_names("model", [m[1] for m in scoped if m and m[1]], named, complete=False)
    folders = []
    for name, path in named.items():
        bundle = Bundle(path)
        check_name(name)
        own = [m[2] for m in scoped if m and m[1] in (None, name)]
        try:
            folders.append(Folder(name, bundle, shapes.resolve(bundle.graph, bundle.sample_sizes, own)))
        except InputError as error:
            hint = " Write --shape NAME:SHAPE for one model alone." * (len(named) > 1)
            raise InputError(f"{name}: {error}{hint}") from None
    return folders


def _published(folder: Folder, services: Services) -> Version:
    # A copy, since the user may change the folder later.
    with services.store.scratch.folder(f"a copy of {folder.bundle.path}") as copy:
        for path in (MANIFEST, *folder.bundle.manifest.files):
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder.bundle.path / path, copy / path)
        return services.bundles.publish(folder.name, copy, folder.shapes, reuse=True)


def register(folder: Folder, services: Services) -> tuple[Version, bool]:
    """What the folder's name means now, and whether that is the folder's own content.

    Only a folder that has changed since the last start changes it.
    """
    registry, digest = services.store.registry, storage.digest(folder.bundle.path / MANIFEST)
    before = registry.folder(folder.name)
    is_deleted = before and before.digest == digest and not registry.with_digest(folder.name, digest)
    if not (is_deleted and registry.numbers(folder.name)):
        own = registry.with_digest(folder.name, digest) or _published(folder, services)
        registry.note_folder(own, folder.shapes)
        if folder.bundle.manifest.is_compiled:  # the same compiles make no new job
            target, precision = services.target, services.settings.precision
            spec = spec_for(own, target, folder.shapes, precision, served=True, to_serve=True)
            identity = fingerprint({**spec.request, **keys.toolchain(target.platform)})
            services.job_queue.submit(spec, f"serve {identity}")
    meant = registry.get(folder.name)
    return meant, meant.digest == digest


def mend(folder: Folder, services: Services) -> None:
    """If the folder is a version whose stored files are damaged, it replaces them."""
    is_version = services.store.registry.with_digest(
        folder.name, storage.digest(folder.bundle.path / MANIFEST)
    )
    if is_version and not services.bundles.whole(folder.name, folder.bundle):
        _published(folder, services)


def shapes_for(folder: Folder, version: Version) -> list[dict[str, int]]:
    """The folder's shapes also suit a later version of the same graph, such as a trained one."""
    return folder.shapes if version.graph == keys.graph_key(folder.bundle.graph) else version.shapes
