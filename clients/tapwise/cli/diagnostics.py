"""What an installation has and lacks. Looking opens no device, and creates nothing."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tapwise.errors import RemoteError
from tapwise.http.remote import Remote
from tapwise.http.routes import route
from tapwise_export.errors import summary
from tapwise_export.hardware import machine
from tapwise_lowering.errors import TapwiseError

_PACKAGES = {
    "torch": ("PyTorch models", None),
    "onnxruntime": ("ONNX files", None),
    "transformers": ("hf: sources", "hf"),
    "jax2onnx": ("ONNX from JAX", "jax2onnx"),
}


class Diagnostic(NamedTuple):
    name: str
    found: bool
    detail: str


def installed() -> Iterator[Diagnostic]:
    for package, (purpose, extra) in _PACKAGES.items():
        version = machine.version_of(package)
        yield Diagnostic(
            purpose, bool(version), f"{package} {version}" if version else machine.how_to_install(extra)
        )
    yield Diagnostic("cpu compiler", True, machine.require_compiler("cpu"))
    yield Diagnostic("cpu device", True, f"{os.cpu_count()} cores, {machine.cpu_id()}")
    for platform, extra in machine.EXTRAS.items():
        compiler, devices = machine.compiler(platform), machine.all_attached(platform)
        yield Diagnostic(f"{platform} compiler", bool(compiler), compiler or machine.how_to_install(extra))
        detail = ", ".join(device.target.name for device in devices) or "Compiling for one needs none."
        has_cudnn = any(machine.version_of(f"nvidia-cudnn-cu{release}") for release in (12, 13))
        if devices and platform == "cuda" and not has_cudnn:
            detail += (
                f". It needs CUDA's libraries, unless the system has them. {machine.how_to_install('cuda')}"
            )
        yield Diagnostic(f"{platform} device", bool(devices), detail)


def storage(data_dir: Path) -> Iterator[Diagnostic]:
    """What `serve` and `worker` would use."""
    import sqlalchemy as sa

    from tapwise_server.settings import Settings
    from tapwise_server.store.backends import open_backend
    from tapwise_server.store.database import Database, Outage

    settings, later = Settings.read(data_dir=data_dir), "`tapwise serve` creates it."
    try:
        database = Database(settings.database_url, settings.data_dir.expanduser())
        if database.is_sqlite and not Path(str(database.url.database)).exists():
            yield Diagnostic("database", False, f"{database.url.database}: {later}")
        else:
            database.rows(sa.select(1))
            database.engine.dispose()
            yield Diagnostic("database", True, str(database))
    except (TapwiseError, *Outage) as error:
        yield Diagnostic("database", False, f"{summary(error, lines=1)}. Check TAPWISE_DATABASE_URL.")
    if "://" not in (settings.store_url or ""):
        folder = Path(settings.store_url or settings.data_dir / "store").expanduser()
        yield Diagnostic("store", folder.is_dir(), str(folder) if folder.is_dir() else f"{folder}: {later}")
        return
    try:
        with suppress(FileNotFoundError):
            next(open_backend(settings.store_url, settings.data_dir).chunks("doctor"), None)
        yield Diagnostic("store", True, str(settings.store_url))
    except TapwiseError as error:
        yield Diagnostic("store", False, str(error))


def server(remote: Remote) -> Iterator[Diagnostic]:
    name = "server"
    try:
        about = remote.call("GET", "/v2")
        yield Diagnostic(name, True, f"{about.get('name')} {about.get('version')} at {remote.url}")
        name = "workers"
        workers = list(remote.items(route("workers")))
        targets = ", ".join(sorted({target for worker in workers for target in worker["targets"]}))
        yield Diagnostic(
            name, bool(workers), f"{len(workers)}, for {targets}" if workers else "Run `tapwise worker`."
        )
    except RemoteError as error:
        yield Diagnostic(name, False, str(error))
