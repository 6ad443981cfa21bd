"""From a request's tensors to its results: admission, its executable, and its turn."""

import asyncio
import logging
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tapwise_export.errors import DoesNotFitError, TooLargeError
from tapwise_export.format.storage import Arrays
from tapwise_export.hardware.devices import Device
from tapwise_export.runtime.engine import Key, Loaded
from tapwise_server.errors import BusyError
from tapwise_server.serving.batcher import RUNS_A_CARD, Batcher, Work, bucket_for
from tapwise_server.serving.bridge import NotBridgedError
from tapwise_server.serving.model_cache import ModelCache
from tapwise_server.serving.payloads import Tensor
from tapwise_server.serving.pool_compiler import still_compiling
from tapwise_server.serving.served_model import ServedModel
from tapwise_server.settings import Settings

MAX_PADDING = 4
"""Until its own bucket is compiled, a request may run in one this many times as large."""
_VERSIONS_AT_ONCE = 8

log = logging.getLogger(__name__)


@dataclass(slots=True)
class RequestContext:
    """One request's way through the server."""

    deadline: float
    """By when its run must have started, on the monotonic clock."""
    waited: float = 0
    computed: float = 0
    engine: str = ""
    """Those that ran it, between commas. Its files or tiles may straddle the end of a compile."""


class QueueSlot:
    """In a model's queue, for the length of a `with` block."""

    __slots__ = ("_depths", "_queue")

    def __init__(self, depths: Counter[tuple[str, str]], queue: tuple[str, str]) -> None:
        self._depths, self._queue = depths, queue

    def __enter__(self) -> None:
        self._depths[self._queue] += 1

    def __exit__(self, *_: object) -> None:
        self._depths[self._queue] -= 1


class Scheduler:
    """On the event loop only."""

    def __init__(self, models: ModelCache, settings: Settings) -> None:
        self._models, self._max_queue = models, settings.max_queue
        count = settings.devices or 1
        self._threads = ThreadPoolExecutor(_VERSIONS_AT_ONCE * RUNS_A_CARD * count, "tapwise-run")
        self._busy: defaultdict[Device, list[int]] = defaultdict(lambda: [0] * count)
        self._batchers: weakref.WeakKeyDictionary[ServedModel, Batcher] = weakref.WeakKeyDictionary()
        self._depths: Counter[tuple[str, str]] = Counter()

    def slot(self, model: str, waiting_for: str) -> QueueSlot:
        """Each model has its own queues, and those who wait for a compile do not crowd out the others."""
        depths, queue = self._depths, (model, waiting_for)
        if queue not in depths:
            depths[queue] = 0
            self._models.metrics.queued.labels(*queue).set_function(lambda: depths[queue])
        if depths[queue] >= self._max_queue:
            raise BusyError(
                f"{self._max_queue} requests already wait for {model!r}; --max-queue sets the limit"
            )
        return QueueSlot(depths, queue)

    async def model(self, reference: str, wanted: str | None, context: RequestContext) -> ServedModel:
        version = await self._models.resolve(reference, wanted)
        if (model := self._models.answering((reference, wanted), version)) is None:
            started = time.monotonic()
            with self.slot(version.model, "load"):
                model = await self._models.taking_over(
                    (reference, wanted), version, context.deadline - started
                )
            self._models.answering((reference, wanted), version)
            context.waited += time.monotonic() - started
        return model

    async def run(
        self, model: ServedModel, key: Key, inputs: Mapping[str, Tensor], context: RequestContext
    ) -> Arrays:
        arrived = time.monotonic()
        if loaded := model.find(key) or _padded(model, key):
            model.metrics.in_memory.count += 1
            work = await self._in_turn(model, key, loaded, inputs, context)
        else:
            work = await self._at_new_shape(model, key, inputs, context)
        context.waited += work.started_at - arrived
        context.computed += work.ended_at - work.started_at
        engine, before = work.loaded.engine, context.engine
        context.engine = ",".join(sorted({*before.split(","), engine})) if before else engine
        return work.done.result()

    async def _at_new_shape(
        self, model: ServedModel, key: Key, inputs: Mapping[str, Tensor], context: RequestContext
    ) -> Work:
        own = _own_bucket(model, key)
        try:
            with self.slot(model.version.model, "load"):
                bridge = await model.bridge_for(own)
                loaded = bridge and await bridge.loaded(key, context.deadline)
            if bridge and loaded:
                work = await self._in_turn(model, key, loaded, inputs, context)
                model.note_bridged(bridge, own, work.ended_at - work.started_at)
                return work
        except NotBridgedError as error:
            log.info("A request to %s at %s waits for a compile: %s", model.version, model.sizes(key), error)
        with self.slot(model.version.model, "compile"):
            loaded = await _compiled(model, key, context)
        return await self._in_turn(model, key, loaded, inputs, context)

    async def _in_turn(
        self,
        model: ServedModel,
        key: Key,
        loaded: Loaded,
        inputs: Mapping[str, Tensor],
        context: RequestContext,
    ) -> Work:
        if (batcher := self._batchers.get(model)) is None:
            device = model.engine.device
            batcher = self._batchers[model] = Batcher(self._threads, device, self._busy[device])
        with self.slot(model.version.model, "run"):
            work = Work(
                model, key, loaded, inputs, context.deadline, asyncio.get_running_loop().create_future()
            )
            batcher.add(work)
            try:
                await work.done
            finally:
                if work.timer:
                    work.timer.cancel()
        return work


def _own_bucket(model: ServedModel, key: Key) -> Key:
    if not key.rows or key.rows > model.max_rows:
        return key
    bucket = key._replace(rows=min(bucket_for(key.rows), model.max_rows))
    return bucket if model.find(bucket) or model.admits(bucket) else key


def _padded(model: ServedModel, key: Key) -> Loaded | None:
    if not key.rows or key.rows > model.max_rows:
        return None
    own = _own_bucket(model, key)
    for loaded in model.buckets(key):
        if key.rows <= (loaded.key.rows or 0) <= MAX_PADDING * bucket_for(key.rows):
            if (loaded.key.rows or 0) > (own.rows or 0):
                model.prefetch(own)
            return loaded
    return None


async def _compiled(model: ServedModel, key: Key, context: RequestContext) -> Loaded:
    pending = model.start_loading(own := _own_bucket(model, key))
    try:
        loaded: Loaded = await asyncio.wait_for(
            asyncio.wrap_future(pending), context.deadline - time.monotonic()
        )
    except TimeoutError:
        raise still_compiling(model.version, pending.why) from None
    except (TooLargeError, DoesNotFitError):
        if own == key or model.admits(own):
            raise
        return await _compiled(model, key, context)  # only the padding was too much
    return loaded
