"""The versions that a server has loaded, and which of them a name means."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from tapwise_export.runner import Runner
from tapwise_export.storage import Arrays
from tapwise_server.errors import NotFoundError
from tapwise_server.jobs import queues
from tapwise_server.services import Services
from tapwise_server.serving.pool_compiler import PoolCompiler, still_compiling
from tapwise_server.store.database import Outage
from tapwise_server.store.versions import Version

MAX_LOADED = 16
"""Beyond this many versions, the one that was used longest ago is unloaded."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Model:
    version: Version
    runner: Runner
    files: ExitStack


class WouldWaitError(Exception):
    """The version or the shape is not loaded yet."""


class Models:
    def __init__(self, services: Services) -> None:
        self._services, self._lock = services, threading.Lock()
        self._loaded: OrderedDict[str, Future[Model]] = OrderedDict()
        self._preferred: dict[str, int] = {}
        self._resolved: dict[tuple[str, str | None], Version] = {}
        self.closing = threading.Event()
        """Ends every wait for the pool."""

    def prefer(self, version: Version) -> None:
        """Let the model's bare name mean this version, until a newer one is pushed."""
        self._preferred[str(self._services.store.registry.get(version.model))] = version.version

    def resolve(self, reference: str, wanted: str | None = None) -> Version:
        registry = self._services.store.registry
        try:
            version = registry.get(reference, wanted)
            preferred = (
                self._preferred.get(str(version)) if (reference, wanted) == (version.model, None) else None
            )
            if preferred not in (None, version.version) and preferred in registry.numbers(reference):
                version = registry.get(reference, preferred)
        except NotFoundError:
            self._resolved.pop((reference, wanted), None)
            raise
        except Outage:
            if (reference, wanted) not in self._resolved:
                raise
            version = self._resolved[reference, wanted]
            log.warning("The database is away, so %r still means %s", reference, version)
        self._resolved[reference, wanted] = version
        return version

    def load(self, version: Version, shapes: Sequence[Mapping[str, int]] | None = None) -> Future[Model]:
        """Start loading it, unless that has happened. It is ready once its declared shapes are."""
        with self._lock:
            if str(version) not in self._loaded:
                future = self._loaded[str(version)] = Future[Model]()
                arguments = (version, shapes or version.shapes, future)
                threading.Thread(target=self._load, args=arguments, name=f"load {version}").start()
            self._loaded.move_to_end(str(version))
            future, surplus = self._loaded[str(version)], list(self._loaded)[:-MAX_LOADED]
        self.unload(surplus)
        return future

    def get(self, version: Version, seconds: float) -> Model:
        try:
            return self.load(version).result(seconds)
        except TimeoutError:
            queue = queues.for_compiler(self._services.target.platform, urgent=True)
            unserved = queue not in self._services.board.roster.queues()
            raise still_compiling(version, queues.unserved(queue) if unserved else None) from None

    def run(self, version: Version, inputs: Mapping[str, Any], may_wait: bool) -> Arrays:
        if not may_wait and not (
            (load := self.load(version)).done() and load.result().runner.is_prepared(inputs)
        ):
            raise WouldWaitError
        return self.get(version, self._services.settings.compile_wait_seconds).runner.run(inputs)

    def unload(self, versions: Sequence[str]) -> None:
        """Requests in flight finish, since they hold the weights and the executables."""
        with self._lock:
            futures = [self._loaded.pop(name) for name in versions if name in self._loaded]
        for future in futures:
            future.add_done_callback(_close_files)

    def close(self) -> None:
        self.closing.set()
        self.unload(list(self._loaded))

    def _load(self, version: Version, shapes: Sequence[Mapping[str, int]], future: Future[Model]) -> None:
        try:
            with ExitStack() as files:
                bundle = files.enter_context(self._services.bundles.opened(version))
                compiler = PoolCompiler(self._services, version, bundle, self.closing)
                runner = Runner(bundle.graph, bundle.manifest.weights, bundle.weights, compiler)
                for sizes in (*bundle.serving_sizes, *shapes):
                    runner.prepare(sizes)
                compiler.wait_seconds = self._services.settings.compile_wait_seconds
                future.set_result(Model(version, runner, files.pop_all()))
        except Exception as error:
            with self._lock:
                if self._loaded.get(str(version)) is future:
                    del self._loaded[str(version)]  # so that the next request tries again
            future.set_exception(error)


def _close_files(loaded: Future[Model]) -> None:
    if loaded.exception() is None:
        loaded.result().files.close()
