"""Runs a model's requests in turn, and together where their shapes allow.

Nothing waits for company: a batch is whatever arrived while the run before it was in hand.
"""

import asyncio
import time
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from tapwise_export.storage import Arrays
from tapwise_server.errors import UnavailableError
from tapwise_server.serving import payloads
from tapwise_server.serving.model import Key, Loaded, Model
from tapwise_server.serving.payloads import Tensor

INLINE_SECONDS = 0.002
"""A run this short stays on the event loop, since handing it to a thread would cost more."""
LEAST_FILL = 0.75
"""Of a bucket, for requests to be put together in it."""


@dataclass(slots=True)
class Work:
    model: Model
    key: Key
    loaded: Loaded
    """What would run it alone."""
    inputs: Mapping[str, Tensor]
    deadline: float
    done: asyncio.Future[Arrays]
    started_at: float = 0
    ended_at: float = 0
    timer: asyncio.TimerHandle | None = None

    def watch_deadline(self) -> None:
        """Only behind a run on a thread, since any other wait is too short to need a timer."""
        if self.timer is None:
            self.timer = self.done.get_loop().call_later(self.deadline - time.monotonic(), self.expire)

    def expire(self) -> None:
        if not (self.started_at or self.done.done()):
            self.done.set_exception(
                UnavailableError(f"{self.model.version}: the deadline passed in the queue")
            )


Outcome = tuple[list[Arrays | Exception], float, float]


class Lane:
    """One version's queue. On the event loop only."""

    def __init__(self, threads: Executor) -> None:
        self._threads, self._loop = threads, asyncio.get_running_loop()
        self._queue: deque[Work] = deque()
        self._is_awake = self._is_running = False

    def add(self, work: Work) -> None:
        self._queue.append(work)
        if self._is_running:
            work.watch_deadline()
        if not self._is_awake:
            self._is_awake = True
            self._loop.call_soon(self._next)  # after the other requests that this turn of the loop has read

    def _next(self) -> None:
        now = time.monotonic()
        for work in self._queue:
            if work.deadline < now:
                work.expire()
        self._queue = deque(work for work in self._queue if not work.done.done())
        self._is_awake = bool(self._queue)
        if not self._queue:
            return
        batch, loaded = _choose(self._queue)
        for work in batch:
            work.started_at = now
        self._queue = deque(work for work in self._queue if not work.started_at)
        if loaded.seconds < INLINE_SECONDS:
            _hand_out(batch, loaded, _run(batch, loaded))
            self._loop.call_soon(self._next)
        else:
            self._is_running = True
            for work in self._queue:
                work.watch_deadline()
            running = self._loop.run_in_executor(self._threads, _run, batch, loaded)
            running.add_done_callback(partial(self._ran, batch, loaded))

    def _ran(self, batch: list[Work], loaded: Loaded, running: asyncio.Future[Outcome]) -> None:
        self._is_running = False
        _hand_out(batch, loaded, running.result())
        self._next()


def bucket_for(rows: int) -> int:
    return 1 << (rows - 1).bit_length()


def _choose(queue: Sequence[Work]) -> tuple[list[Work], Loaded]:
    """The oldest request, with as many of its shape as fill a bucket that is loaded."""
    first = queue[0]
    model, key = first.model, first.key
    if len(queue) == 1 or not key.rows:
        return [first], first.loaded
    mates = [work for work in queue if work.key.rows and work.key[:2] == key[:2]]
    totals = [total for total in accumulate(work.key.rows or 0 for work in mates) if total <= model.max_rows]
    if len(totals) < 2:
        return [first], first.loaded
    model.order_ahead(key._replace(rows=bucket_for(totals[-1] + 1) // 2))
    buckets = model.buckets(key)
    for count in range(len(totals), 1, -1):
        rows = totals[count - 1]
        fit = next((each for each in buckets if (each.key.rows or 0) >= rows), None)
        if fit and (fit.seconds < INLINE_SECONDS or rows >= LEAST_FILL * (fit.key.rows or 0)):
            return mates[:count], fit
    return [first], first.loaded


def _run(batch: Sequence[Work], loaded: Loaded) -> Outcome:
    started = time.monotonic()
    results: list[Arrays | Exception]
    try:
        results = [*_together(batch, loaded)]
    except Exception as error:  # each alone, so that one request's fault is not its mates'
        results = [error] if len(batch) == 1 else [_run([work], work.loaded)[0][0] for work in batch]
    return results, started, time.monotonic()


def _together(batch: Sequence[Work], loaded: Loaded) -> list[Arrays]:
    first, size = batch[0], loaded.key.rows
    if len(batch) == 1 and first.key.rows == size:
        return [loaded.run({name: payloads.as_array(tensor) for name, tensor in first.inputs.items()})]
    outputs = loaded.run(
        {
            name: payloads.stacked([work.inputs[name] for work in batch], (size or 0, *like.shape[1:]))
            for name, like in first.inputs.items()
        }
    )
    results, start = [], 0
    for work in batch:
        stop = start + (work.key.rows or 0)
        results.append({name: array[start:stop] for name, array in outputs.items()})
        start = stop
    return results


def _hand_out(batch: Sequence[Work], loaded: Loaded, outcome: Outcome) -> None:
    results, started, ended = outcome
    seconds = ended - started
    loaded.used_at = ended
    loaded.seconds = seconds if seconds > 20 * INLINE_SECONDS else min(seconds, loaded.seconds)
    batch[0].model.tally.ran(sum(work.key.rows or 1 for work in batch), seconds)
    for work, result in zip(batch, results, strict=True):
        work.started_at, work.ended_at = started, ended
        if work.done.done():
            continue
        if isinstance(result, Exception):
            work.done.set_exception(result)
        else:
            work.done.set_result(result)
