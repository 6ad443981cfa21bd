"""The application with all that it needs: its device, its store, its worker and its models.

`tapwise serve` starts it with `running`. Any other ASGI server calls `create_app`.
"""

import os
import threading
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send

from tapwise_export.hardware import leases
from tapwise_export.hardware.targets import Target
from tapwise_export.runtime.loaded_model import Pending
from tapwise_lowering.errors import InputError
from tapwise_server import logs, tracing
from tapwise_server.errors import DamagedError
from tapwise_server.jobs import cards, retention
from tapwise_server.jobs.embedded_worker import embedded_worker
from tapwise_server.jobs.services import Services
from tapwise_server.serving import folders
from tapwise_server.serving.model_cache import ModelCache
from tapwise_server.settings import Settings
from tapwise_server.store.database import Outage
from tapwise_server.store.versions import Version

if TYPE_CHECKING:
    from tapwise_server.api.gateway import Gateway

_HEAD_START_SECONDS = 1


class Running(NamedTuple):
    app: "Gateway"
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
        services.job_queue.has_own_worker = settings.worker
        held.callback(services.store.database.engine.dispose)
        needs_worker = threading.Event()
        if not services.store.registry.names(1):  # no answer can come before a job has run
            needs_worker.set()
        if settings.worker:
            held.enter_context(embedded_worker(settings, environment, needs_worker))
        held.callback(tracing.start(settings, "tapwise-server"))
        models = ModelCache(services)
        held.callback(models.close)
        with _loading(given, services, models, needs_worker) as versions:
            # Only now, since a load spends its time outside Python, and these imports all of theirs inside.
            from tapwise_server import console
            from tapwise_server.api.app import build_app

            app = build_app(services, models, console.routes())
        del given  # this frame lasts as long as the server, and must keep no bundle or model in memory
        held.enter_context(_after_first_answers(services, needs_worker))
        held.enter_context(retention.applied(services))
        yield Running(app, models, versions)


@contextmanager
def _loading(
    given: Sequence[folders.Folder], services: Services, models: ModelCache, needs_worker: threading.Event
) -> Iterator[list[Version]]:
    """The folders' versions load during the block, whose end waits for them."""

    def load(folder: folders.Folder, version: Version) -> Pending:
        pending = models.load(version, folders.shapes_for(folder, version))
        pending.compiling.add_done_callback(lambda _: needs_worker.set())
        return pending

    registered = [(folder, *folders.register(folder, services)) for folder in given]
    loads = [load(folder, version) for folder, version, _ in registered]
    yield [version for _, version, _ in registered]
    for (folder, version, is_own), pending in zip(registered, loads, strict=True):
        error = pending.exception()
        if isinstance(error, DamagedError) or not is_own:  # a load checks only its own version's files
            folders.mend(folder, services)
            error = error and load(folder, version).exception()
        # A pushed version that cannot load is logged, and must not keep away the server that could delete it.
        if error and is_own:
            raise error


@contextmanager
def _after_first_answers(services: Services, needs_worker: threading.Event) -> Iterator[None]:
    """Starting a worker takes seconds of a core, so the requests that waited for a restart go first."""

    def start() -> None:
        needs_worker.set()
        with suppress(*Outage):  # every worker does the same as it starts
            services.prepare_queue()

    (timer := threading.Timer(_HEAD_START_SECONDS, start)).start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()


def create_app(
    settings: Settings | None = None, bundles: Sequence[Path] = (), shapes: Sequence[str] = ()
) -> ASGIApp:
    """Plain ASGI, which its lifespan starts and stops. By default, the settings are the environment's."""
    from fastapi.concurrency import contextmanager_in_threadpool  # `running` imports FastAPI later
    from starlette.routing import Router

    settings = settings or Settings.read()
    logs.to_stderr(settings.log_format, with_uvicorn=False, level=settings.log_level)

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
