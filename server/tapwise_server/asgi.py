"""The application with all that it needs: its device, its store, its worker and its models.

`tapwise serve` starts it with `running`. Any other ASGI server calls `create_app`.
"""

import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import NamedTuple

from fastapi.concurrency import contextmanager_in_threadpool
from starlette.routing import Router
from starlette.types import ASGIApp, Receive, Scope, Send

from tapwise_export.hardware import leases
from tapwise_export.hardware.targets import Target
from tapwise_lowering.errors import InputError
from tapwise_server import console, logs, tracing
from tapwise_server.api.app import build_app
from tapwise_server.api.gateway import Gateway
from tapwise_server.jobs import cards, retention
from tapwise_server.jobs.embedded_worker import embedded_worker
from tapwise_server.jobs.services import Services
from tapwise_server.serving import folders
from tapwise_server.serving.model_cache import ModelCache
from tapwise_server.settings import Settings
from tapwise_server.store.versions import Version


class Running(NamedTuple):
    app: Gateway
    models: ModelCache
    versions: list[Version]
    """What the names of the folders that it was started with mean."""


@contextmanager
def running(settings: Settings, bundles: Sequence[Path], shapes: Sequence[str]) -> Iterator[Running]:
    """The block starts once the bundles are loaded. Whatever can be refused at once comes first."""
    Target(settings.device).check_precision(settings.precision)
    _check_share(settings)
    given = folders.open_folders(bundles, shapes)
    environment = dict(os.environ)  # opening a card hides the others from this process
    with ExitStack() as held:
        device = held.enter_context(cards.for_server(settings))
        device.target.check_precision(settings.precision)
        services = Services(settings, device)
        held.callback(services.store.database.engine.dispose)
        if settings.worker:
            held.enter_context(embedded_worker(settings, environment))
        held.enter_context(retention.applied(services))
        held.callback(tracing.start(settings, "tapwise-server"))
        models = ModelCache(services)
        held.callback(models.close)
        versions = _load(given, services, models)
        del given  # this frame lasts as long as the server, and must keep no bundle or model in memory
        yield Running(build_app(services, models, console.routes()), models, versions)


def _load(given: Sequence[folders.Folder], services: Services, models: ModelCache) -> list[Version]:
    registered = [folders.register(folder, services) for folder in given]
    loads = [
        models.load(version, folders.shapes_for(folder, version))
        for (version, _), folder in zip(registered, given, strict=True)
    ]
    for (_, is_own), load in zip(registered, loads, strict=True):
        # A pushed version that cannot load is logged, and must not keep away the server that could delete it.
        if (error := load.exception()) and is_own:
            raise error
    return [version for version, _ in registered]


def create_app(
    settings: Settings | None = None, bundles: Sequence[Path] = (), shapes: Sequence[str] = ()
) -> ASGIApp:
    """Plain ASGI, which its lifespan starts and stops. By default, the settings are the environment's."""
    settings = settings or Settings.read()
    logs.to_stderr(settings.log_format, with_uvicorn=False)

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[dict[str, ASGIApp]]:
        async with contextmanager_in_threadpool(running(settings, bundles, shapes)) as started:
            yield {"tapwise": started.app}

    router = Router(lifespan=lifespan)  # with no routes, it also refuses every WebSocket

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await router(scope, receive, send)
            return
        if (started := scope.get("state", {}).get("tapwise")) is None:
            raise RuntimeError("Tapwise has not started: the ASGI server must run its lifespan")
        # The rules of access and the routes must see the same path, and only the routes know of a root path.
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        await started({**scope, "path": path, "root_path": ""}, receive, send)

    return app


def _check_share(settings: Settings) -> None:
    if settings.device_memory is None:
        return
    if settings.device == "tpu":
        raise InputError("--device-memory is for a GPU. A TPU has one owner, who gets all of its memory.")
    if settings.worker and settings.device_memory > (most := 1 - leases.FOR_COMPILES):
        raise InputError(
            f"--device-memory {settings.device_memory:g} leaves the server's worker no memory to compile in. "
            f"Give at most {most:g}, or use --no-worker and a worker on another card of the same model."
        )
