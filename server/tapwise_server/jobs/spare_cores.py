"""How many more processes a worker has room for, beside a job that Python's lock holds to one core."""

import time
from typing import NamedTuple

import psutil

from tapwise_lowering.microbatches import core_count

MAX_PROCESSES = 7
MAX_BYTES = 2 << 30
"""Of all the further processes on one worker."""
_SAMPLE_SECONDS = 0.25
_BUSY = 0.6
"""The share of the time that a thread must work to be what a job waits for."""


class Usage(NamedTuple):
    """Seconds, by the clock and of the processor."""

    wall: float
    thread: float
    process: float

    @classmethod
    def now(cls) -> "Usage":
        return cls(time.monotonic(), time.thread_time(), time.process_time())


def places() -> int:
    return max(1, min(MAX_PROCESSES, core_count() - 1))


def room(used: Usage, cores: float, resident: int, available: int) -> int:
    """For processes like one that has `used` so much of `cores`, and holds `resident` bytes."""
    if used.thread < _BUSY * used.wall:  # it waits for the model, the store or its turn on a core
        return 0
    by_cores = int(cores * used.wall / used.process + 0.65) - 1  # a third of a process's room is worth taking
    return max(0, min(by_cores, MAX_PROCESSES, min(MAX_BYTES, available // 2) // resident))


class Meter:
    """Watches the thread that asks it, from the first question on."""

    def __init__(self) -> None:
        self._since: Usage | None = None

    def sample(self) -> Usage | None:
        """What was used since the last sample, once that is long enough to tell."""
        now = Usage.now()
        since = self._since = self._since or now
        if now.wall - since.wall < _SAMPLE_SECONDS:
            return None
        self._since = now
        return Usage(*(later - earlier for later, earlier in zip(now, since, strict=True)))


def room_here(used: Usage, workers: int) -> int:
    """For each of the `workers` that share this machine."""
    resident, available = psutil.Process().memory_info().rss, psutil.virtual_memory().available
    return room(used, core_count() / workers, resident, available // workers)
