"""Runs a model's requests in turn, and together where their shapes allow.

No request waits for others to join it: a batch is whatever arrived while the run before it was in hand.
"""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

from tapwise_export.format.manifest import XLA
from tapwise_export.format.storage import Arrays
from tapwise_export.hardware.devices import Device
from tapwise_export.runtime.engine import Key, Loaded
from tapwise_server.errors import UnavailableError
from tapwise_server.serving import payloads
from tapwise_server.serving.payloads import Tensor
from tapwise_server.serving.served_model import ServedModel

INLINE_SECONDS = 0.002
"""On the plain CPU, a run this short stays on the event loop: handing it to a thread would cost more."""
RUNS_A_CARD = 2
"""Of one version at a time. While one computes, the other is copied in or out."""
LEAST_FILL = 0.75
"""Of a bucket, for requests to be put together in it."""


@dataclass(slots=True)
class Work:
    model: ServedModel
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


class Batcher:
    """One version's queue. On the event loop only."""

    def __init__(self, threads: Executor, device: Device, busy: list[int]) -> None:
        """`busy` counts the runs that each device has in hand, of every version."""
        self._threads, self._loop, self._busy = threads, asyncio.get_running_loop(), busy
        self._depth, self._may_inline = (RUNS_A_CARD, False) if device.card else (1, True)
        self._running = [0] * device.count
        self._queue: deque[Work] = deque()
        self._is_awake = False

    def add(self, work: Work) -> None:
        self._queue.append(work)
        self._wake([work])

    def _wake(self, waiting: Iterable[Work]) -> None:
        if min(self._running) >= self._depth:
            for work in waiting:
                work.watch_deadline()
        elif not self._is_awake:
            self._is_awake = True
            self._loop.call_soon(self._next)  # after the other requests that this turn of the loop has read

    def _next(self) -> None:
        now, self._is_awake = time.monotonic(), False
        for work in self._queue:
            if work.deadline < now:
                work.expire()
        self._queue = deque(work for work in self._queue if not work.done.done())
        free = [replica for replica, runs in enumerate(self._running) if runs < self._depth]
        if self._queue and free:
            batch, loaded = _choose(self._queue)
            for work in batch:
                work.started_at = now
            self._queue = deque(work for work in self._queue if not work.started_at)
            self._start(batch, loaded, min(free, key=self._busy.__getitem__))
        if self._queue:
            self._wake(self._queue)

    def _start(self, batch: list[Work], loaded: Loaded, replica: int) -> None:
        if self._may_inline and loaded.seconds < INLINE_SECONDS:
            _hand_out(batch, loaded, replica, _run(batch, loaded, replica))
            return
        self._count(replica, 1)
        running = self._loop.run_in_executor(self._threads, _run, batch, loaded, replica)
        running.add_done_callback(partial(self._ran, batch, loaded, replica))

    def _ran(self, batch: list[Work], loaded: Loaded, replica: int, running: asyncio.Future[Outcome]) -> None:
        self._count(replica, -1)
        _hand_out(batch, loaded, replica, running.result())
        self._next()

    def _count(self, replica: int, change: int) -> None:
        self._running[replica] += change
        self._busy[replica] += change


def bucket_for(rows: int) -> int:
    return 1 << (rows - 1).bit_length()


def _can_join(work: Work) -> bool:
    """Buckets are XLA's. A bridged request must cause no compile before its shape has recurred."""
    return bool(work.key.rows) and work.loaded.engine == XLA


def _choose(queue: Sequence[Work]) -> tuple[list[Work], Loaded]:
    """The oldest request, with as many of its shape as fill a bucket that is loaded."""
    first = queue[0]
    model, key = first.model, first.key
    if len(queue) == 1 or not _can_join(first):
        return [first], first.loaded
    same_shape = [work for work in queue if _can_join(work) and work.key[:2] == key[:2]]
    totals = [
        total for total in accumulate(work.key.rows or 0 for work in same_shape) if total <= model.max_rows
    ]
    if len(totals) < 2:
        return [first], first.loaded
    model.prefetch(key._replace(rows=bucket_for(totals[-1] + 1) // 2))
    buckets = model.buckets(key)
    for count in range(len(totals), 1, -1):
        rows = totals[count - 1]
        fit = next((each for each in buckets if (each.key.rows or 0) >= rows), None)
        if fit and (fit.seconds < INLINE_SECONDS or rows >= LEAST_FILL * (fit.key.rows or 0)):
            return same_shape[:count], fit
    return [first], first.loaded


def _run(batch: Sequence[Work], loaded: Loaded, replica: int) -> Outcome:
    started = time.monotonic()
    results: list[Arrays | Exception]
    try:
        results = [*_together(batch, loaded, replica)]
    except Exception as error:  # each alone, so that one request's fault fails no other
        results = [error] if len(batch) == 1 else [_run([work], work.loaded, replica)[0][0] for work in batch]
    return results, started, time.monotonic()


def _together(batch: Sequence[Work], loaded: Loaded, replica: int) -> list[Arrays]:
    first, size = batch[0], loaded.key.rows
    if len(batch) == 1 and first.key.rows == size:
        return [
            loaded.run({name: payloads.as_array(tensor) for name, tensor in first.inputs.items()}, replica)
        ]
    outputs = loaded.run(
        {
            name: payloads.stacked([work.inputs[name] for work in batch], (size or 0, *like.shape[1:]))
            for name, like in first.inputs.items()
        },
        replica,
    )
    results, start = [], 0
    for work in batch:
        stop = start + (work.key.rows or 0)
        results.append({name: array[start:stop] for name, array in outputs.items()})
        start = stop
    return results


def _hand_out(batch: Sequence[Work], loaded: Loaded, replica: int, outcome: Outcome) -> None:
    results, started, ended = outcome
    seconds = ended - started
    loaded.used_at = ended
    loaded.seconds = seconds if seconds > 20 * INLINE_SECONDS else min(seconds, loaded.seconds)
    batch[0].model.metrics.ran(sum(work.key.rows or 1 for work in batch), seconds, replica)
    for work, result in zip(batch, results, strict=True):
        work.started_at, work.ended_at = started, ended
        if work.done.done():
            continue
        if isinstance(result, Exception):
            work.done.set_exception(result)
        else:
            work.done.set_result(result)
