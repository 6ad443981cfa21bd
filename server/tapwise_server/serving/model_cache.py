"""The versions that a server has loaded, and which of them a name means."""

import asyncio
import gc
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import psutil

from tapwise_export import allocator
from tapwise_export.runtime.loaded_model import Pending
from tapwise_server.errors import ConflictError, NotFoundError
from tapwise_server.jobs.queue import RETRY_SECONDS
from tapwise_server.jobs.services import Services
from tapwise_server.serving.lookups import Lookups
from tapwise_server.serving.metrics import Metrics
from tapwise_server.serving.pool_compiler import PoolCompiler, still_compiling
from tapwise_server.serving.served_model import ServedModel
from tapwise_server.serving.shutdown import Shutdown
from tapwise_server.store.versions import Version

HAND_OVER_SECONDS = 5
"""How long requests wait for a name's new version to load, before the one before it goes on answering."""

log = logging.getLogger(__name__)


class ModelCache:
    def __init__(self, services: Services) -> None:
        self._services, self._lock, settings = services, threading.Lock(), services.settings
        self._loads: dict[str, Pending] = {}
        self._ready: dict[str, ServedModel] = {}
        self._warming: dict[str, ServedModel] = {}
        """Versions that are not ready yet, but have a bridge to answer from."""
        self._answering: dict[tuple[str, str | None], str] = {}
        self._room = (settings.max_loaded_mb or 0) << 20 or (
            services.device.budget or psutil.virtual_memory().total
        ) // 2
        self.withdrawn: set[str] = set()
        """Models that were unloaded on request, and stay so until one loads them."""
        self.shutdown = Shutdown(settings.drain_seconds)
        self.lookups, self.metrics = Lookups(services.store.database), Metrics(services.job_queue)
        self.metrics.loaded.set_function(
            lambda: sum(model.size_bytes for model in (self._warming | self._ready).values())
        )

    async def resolve(self, reference: str, wanted: str | None = None) -> Version:
        get = self._services.store.registry.get
        return await self.lookups.get((reference, wanted), partial(get, reference, wanted))

    def ready(self, version: Version) -> ServedModel | None:
        return self._ready.get(str(version))

    def loading(self, version: Version) -> Pending | None:
        """Its load, which may have ended or failed."""
        return self._loads.get(str(version))

    def is_loading(self, version: Version) -> bool:
        load = self.loading(version)
        return load is not None and not load.done()

    def is_bridging(self, version: Version) -> bool:
        """Whether it answers from its bridge while it loads, for names that no earlier version answers."""
        return str(version) in self._warming

    def standing_in(self, model: str, alias: str | None) -> int | None:
        """The version that last answered for a name, and goes on while the name's new version loads."""
        names = [(model, None)] if alias is None else [(f"{model}@{alias}", None), (model, alias)]
        found = [each for name in names if (each := self._ready.get(self._answering.get(name, "")))]
        return max(found, key=lambda each: each.used_at).version.version if found else None

    def answering(self, name: tuple[str, str | None], version: Version) -> ServedModel | None:
        """The version, if it is ready. From then on it answers for this name."""
        if (model := self._ready.get(key := str(version))) is not None:
            self._answering[name], model.used_at = key, time.monotonic()
        return model

    async def taking_over(
        self, name: tuple[str, str | None], version: Version, seconds: float
    ) -> ServedModel:
        """For a version that is not ready: it, or while it compiles, the one that had the name before.

        If no version had the name, the new one answers from its bridge meanwhile.
        """
        before, load = self._ready.get(self._answering.get(name, "")), self._loads.get(str(version))
        if before is None or not await self._is_there(before.version):
            deadline = time.monotonic() + seconds
            await _until_loaded_or_compiling(load := self.load(version), seconds)
            if model := self._warming.get(str(version)):
                return model
            return await self._loaded(version, load, deadline - time.monotonic())
        if load is None or (load.done() and time.monotonic() - load.started_at > RETRY_SECONDS):
            load = self.load(version)
        patience = min(seconds / 2, load.started_at + HAND_OVER_SECONDS - time.monotonic())
        await _until_loaded_or_compiling(load, patience)
        before.used_at = time.monotonic()
        return self.answering(name, version) or before

    async def _is_there(self, version: Version) -> bool:
        """Another server may have deleted it."""
        try:
            await self.resolve(str(version))
        except NotFoundError:
            self.unload(version.model, [version.version])
            return False
        return True

    async def get(self, version: Version, seconds: float) -> ServedModel:
        return await self._loaded(version, self.load(version), seconds)

    async def _loaded(self, version: Version, load: Pending, seconds: float) -> ServedModel:
        try:
            model: ServedModel = await asyncio.wait_for(asyncio.wrap_future(load), seconds)
        except TimeoutError:
            raise still_compiling(version, load.why) from None
        return model

    def load(self, version: Version, shapes: Sequence[Mapping[str, int]] | None = None) -> Pending:
        """Start loading it, unless that has happened. It is ready once its declared shapes are warm."""
        if version.model in self.withdrawn:
            raise ConflictError(
                f"model {version.model!r} was unloaded. POST /v2/repository/models/NAME/load brings it back."
            )
        with self._lock:
            load = self._loads.get(str(version))
            if load is None or (load.done() and load.exception()):
                load = self._loads[str(version)] = Pending()
                arguments = (version, shapes or version.shapes, load)
                threading.Thread(target=self._load, args=arguments, name=f"load {version}").start()
        return load

    def unload(self, name: str, numbers: Sequence[int] | None = None) -> None:
        """Requests in flight finish, since they hold the weights and the executables."""
        with self._lock:
            for key in list(self._loads):
                model, _, number = key.rpartition("@")
                if model == name and (numbers is None or int(number) in numbers):
                    del self._loads[key]
                    self._warming.pop(key, None)
                    if self._ready.pop(key, None):
                        # A refused request's traceback holds its model in a cycle, and an idle server
                        # allocates too little ever to collect one.
                        _soon(gc.collect)

    def close(self) -> None:
        self.shutdown.end()
        self.lookups.close()
        with self._lock:
            self._loads.clear()
            self._warming.clear()
            self._ready.clear()

    def _load(self, version: Version, shapes: Sequence[Mapping[str, int]], load: Pending) -> None:
        try:
            with ExitStack() as files:
                bundle = files.enter_context(self._services.bundles.opened(version))
                services, metrics = self._services, self.metrics.of(version)
                compiler = PoolCompiler(
                    bundle, services.device, str(version), services, version, self.shutdown, metrics
                )
                model = ServedModel(compiler, self._make_room)
                if model.engine.device.target != services.target:
                    log.warning("%s was exported for ONNX Runtime, so it runs on the CPU", version)
                weakref.finalize(model, _release, files.pop_all())
            with self._bridging(model, load):
                model.warm(shapes, load)
        except Exception as error:
            log.warning("%s could not be loaded: %s", version, error)
            load.set_exception(error.with_traceback(None))
            return
        with self._lock:
            if self._loads.get(str(version)) is load:
                self._ready[str(version)], model.used_at = model, time.monotonic()
        self._make_room()
        load.set_result(model)

    @contextmanager
    def _bridging(self, model: ServedModel, load: Pending) -> Iterator[None]:
        key = str(model.version)
        with self._lock:
            if model.bridge and self._loads.get(key) is load:
                self._warming[key] = model
        try:
            yield
        finally:
            with self._lock:
                if self._warming.get(key) is model:
                    del self._warming[key]

    def _make_room(self) -> None:
        """The version in use last stays, whatever its size."""
        by_age = sorted(self._ready.copy().values(), key=lambda model: model.used_at)
        while len(by_age) > 1 and (
            len(by_age) > self._services.settings.max_loaded or sum(m.size_bytes for m in by_age) > self._room
        ):
            oldest = by_age.pop(0).version
            log.info("%s is unloaded to make room", oldest)
            self.unload(oldest.model, [oldest.version])


async def _until_loaded_or_compiling(load: Pending, seconds: float) -> None:
    if seconds > 0 and not load.compiling.done():
        settled = [asyncio.wrap_future(load), asyncio.wrap_future(load.compiling)]
        await asyncio.wait(settled, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        for each in settled:
            _ = each.exception() if each.done() else each.cancel()


def _release(files: ExitStack) -> None:
    """Runs as the last request lets go of a model, whose buffers are freed just after."""

    def tidy() -> None:
        files.close()
        allocator.give_back()

    _soon(tidy)


def _soon(work: Callable[[], object]) -> None:
    try:
        threading.Timer(0.05, work).start()
    except RuntimeError:  # the interpreter is ending
        work()
