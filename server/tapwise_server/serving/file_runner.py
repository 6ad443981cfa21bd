"""Files through a served model. Threads only compute: a file waits for its model on the event loop."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from tapwise_export import allocator
from tapwise_export.compiler.footprint import nbytes
from tapwise_export.errors import TooLargeError, naming
from tapwise_export.format.storage import Arrays
from tapwise_export.media import footprint
from tapwise_export.media.footprint import Footprint
from tapwise_export.media.formats import View
from tapwise_export.media.postprocess import Stitcher, postprocess
from tapwise_export.media.prediction import Prediction
from tapwise_export.media.preprocess import Preprocessed, Source, preprocess
from tapwise_export.media.resampling.host import resampler_for
from tapwise_export.media.spec import ProcessingSpec
from tapwise_lowering.codegen.cores import core_count
from tapwise_server.errors import UnavailableError
from tapwise_server.serving.memory_budget import MemoryBudget
from tapwise_server.serving.scheduler import RequestContext, Scheduler
from tapwise_server.serving.served_model import ServedModel
from tapwise_server.settings import Settings

T = TypeVar("T")
_CORES = core_count()
THREADS = min(32, _CORES + 2)
"""A few more than the cores, so that huge files do not hold up all the small ones."""
MAX_IN_MEMORY, MAX_IN_MEMORY_A_MODEL = 256, 16
"""Requests with files fitted to a model. They stay so through a compile, so no model may have every place."""
_DECODE_MB = max(512, 128 * _CORES)
_SMALL = 16 << 20
"""A file that needs no more does not queue for memory: the threads and the places bound those."""
_BATCH_BYTES = 128 << 20
"""Of the tensors of one request's files that run together."""
_IDLE_SECONDS = 0.5


@dataclass(frozen=True)
class Work(Generic[T]):
    """What one request asks of each of its cases."""

    model: ServedModel
    spec: ProcessingSpec
    context: RequestContext
    encode: Callable[[Prediction], T]
    """It shares its thread with `postprocess`."""
    view: View | None = None
    abandoned: threading.Event = field(default_factory=threading.Event)

    def checkpoint(self) -> None:
        if self.abandoned.is_set():
            raise CancelledError


class FileRunner:
    """On the event loop only. A request that is cancelled starts nothing more, on a thread or a device.

    Memory is claimed from a file's header, before it is decoded. Most files give it back while they wait for
    their model. Those that cannot, such as a volume in tiles, have half of the budget, and hold up no photo.
    """

    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self._scheduler, self._settings = scheduler, settings
        self._threads = ThreadPoolExecutor(THREADS, "tapwise-files")
        self._places = asyncio.Semaphore(MAX_IN_MEMORY)
        self._places_by_model: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(MAX_IN_MEMORY_A_MODEL)
        )
        half = (settings.max_decode_mb or _DECODE_MB) << 19
        self._brief, self._lasting = MemoryBudget(half), MemoryBudget(half)
        self._trim: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def admitted(self, model: ServedModel, context: RequestContext) -> AsyncIterator[None]:
        """Inside, a request may call `predict`."""
        places = self._places_by_model[model.version.model], self._places
        with self._scheduler.slot(model.version.model, "files"):
            async with _in_time(model, context.deadline, *places):
                yield

    async def in_thread(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    async def predict(self, work: Work[T], cases: Sequence[tuple[str, Source]]) -> list[T]:
        """For each case, by the name that its errors are to have."""
        needs = await self.in_thread(lambda: [self._measure(work, *case) for case in cases])
        results: list[T] = []
        if work.view == "overlay" or work.spec.input.fit == "tile" or not work.spec.has_one_shape:
            for (name, source), need in zip(cases, needs, strict=True):
                async with self._holding(work, self._lasting, need.total):
                    results.append(await self._whole(work, name, source))
            return results
        rows = _rows_at_once(work, len(cases))
        for start in range(0, len(cases), rows):
            results += await self._together(work, cases[start : start + rows], needs[start : start + rows])
        return results

    def _measure(self, work: Work[T], name: str, source: Source) -> Footprint:
        need = footprint.of(work.spec, source, name, self._settings.max_pixels, bool(work.view))
        if need.total > (most := self._settings.max_request_memory_mb) << 20:
            raise TooLargeError(
                f"{name}: it would take {need.total >> 20} MiB to decode and answer, over the limit "
                f"of {most} MiB; --max-request-memory-mb sets it"
            )
        return need

    @asynccontextmanager
    async def _holding(self, work: Work[T], budget: MemoryBudget, size: int) -> AsyncIterator[None]:
        if size <= _SMALL:
            yield
            return
        started = time.monotonic()
        try:
            async with _in_time(work.model, self._deadline(work.context), budget.holding(size)):
                work.context.waited += time.monotonic() - started
                yield
        finally:
            if self._trim:
                self._trim.cancel()
            self._trim = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._give_back)

    def _give_back(self) -> None:
        if not (self._brief.held or self._lasting.held):
            self._threads.submit(allocator.give_back)

    async def _compute(self, work: Work[Any], function: Callable[[], T]) -> T:
        """If it is cancelled, the thread is told to stop, and is waited for: it still uses its memory."""
        future = self._threads.submit(function)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            work.abandoned.set()
            if not future.cancel():
                await asyncio.gather(asyncio.wrap_future(future), return_exceptions=True)
            raise

    def _preprocess(self, work: Work[T], name: str, source: Source) -> Preprocessed:
        resampler = resampler_for(work.model.engine.device)
        file = preprocess(work.spec, source, name, self._settings.max_pixels, resampler=resampler)
        return file if work.view == "overlay" else file.without_pixels()

    async def _postprocess(self, work: Work[T], file: Preprocessed, outputs: Arrays) -> T:
        with naming(file.name):
            return await self._compute(work, lambda: work.encode(postprocess(file, outputs, work.checkpoint)))

    async def _together(
        self, work: Work[T], cases: Sequence[tuple[str, Source]], needs: Sequence[Footprint]
    ) -> list[T]:
        """Cases of one shape, in one run."""

        async def read(number: int) -> Preprocessed:
            async with self._holding(work, self._brief, needs[number].reading):
                return await self._compute(work, lambda: self._preprocess(work, *cases[number]))

        async def finish(number: int) -> T:
            own = {name: y[number : number + 1] for name, y in outputs.items()} if files[1:] else outputs
            async with self._holding(work, self._brief, needs[number].finishing):
                return await self._postprocess(work, files[number], own)

        files = await _all(map(read, range(len(cases))))
        inputs = await self.in_thread(_stacked, files) if files[1:] else files[0].inputs
        with naming(files[0].name):
            outputs = await self._run(work, inputs)
        return await _all(map(finish, range(len(cases))))

    async def _whole(self, work: Work[T], name: str, source: Source) -> T:
        file = await self._compute(work, lambda: self._preprocess(work, name, source))
        with naming(name):
            if file.tiles is None:
                return await self._postprocess(work, file, await self._run(work, file.inputs))
            stitcher = await self._stitch(work, file, file.tiles.batches)
            return await self._compute(work, lambda: work.encode(stitcher.finish(work.checkpoint)))

    async def _stitch(self, work: Work[T], file: Preprocessed, batches: int) -> Stitcher:
        """The next batch of tiles runs while the last one is summed."""

        async def run_batch(batch: int) -> Arrays:
            return await self._run(work, await self.in_thread(file.tile_inputs, batch))

        running = asyncio.create_task(self._run(work, file.inputs))
        try:
            stitcher = await self.in_thread(Stitcher, file)
            for batch in range(1, batches):
                outputs = await running
                running = asyncio.create_task(run_batch(batch))
                await self.in_thread(stitcher.add, outputs)
            await self.in_thread(stitcher.add, await running)
        finally:
            running.cancel()
        return stitcher

    async def _run(self, work: Work[T], inputs: Arrays) -> Arrays:
        key, _ = work.model.bind({name: array.shape for name, array in inputs.items()})
        work.context.deadline = self._deadline(work.context)
        return await self._scheduler.run(work.model, key, inputs, work.context)

    def _deadline(self, context: RequestContext) -> float:
        """Once a request has started in time, its later tiles and files do not run out of it."""
        return time.monotonic() + self._settings.deadline_seconds if context.computed else context.deadline


@asynccontextmanager
async def _in_time(
    model: ServedModel, deadline: float, *turns: AbstractAsyncContextManager[Any]
) -> AsyncIterator[None]:
    async with AsyncExitStack() as held:
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                for turn in turns:
                    await held.enter_async_context(turn)
        except TimeoutError:
            raise UnavailableError(f"{model.version}: the deadline passed in the queue") from None
        yield


async def _all(steps: Iterable[Awaitable[T]]) -> list[T]:
    """As `gather`, but the first failure cancels the rest, and they have ended when this does."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        return [await task for task in tasks]
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


def _stacked(files: Sequence[Preprocessed]) -> Arrays:
    return {name: np.concatenate([file.inputs[name] for file in files]) for name in files[0].inputs}


def _rows_at_once(work: Work[T], count: int) -> int:
    model, spec = work.model, work.spec
    if count == 1 or spec.batch > 1 or not model.max_rows:
        return 1
    sizes = spec.sizes_for(spec.size)
    fitting = _BATCH_BYTES // sum(nbytes(each, sizes) for each in model.engine.sized)
    rows = max(1, min(count, model.max_rows, 1 << max(fitting.bit_length() - 1, 0)))
    is_allowed = all(model.admits(model.key(sizes)._replace(rows=n)) for n in (rows, count % rows or rows))
    return rows if is_allowed else 1
