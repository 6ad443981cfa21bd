"""How many more processes a worker has room for, beside a job that Python's lock holds to one core."""

import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tapwise_lowering.codegen.cores import core_count

MAX_PROCESSES = 7
MAX_BYTES = 2 << 30
"""Of all the further processes on one worker."""
_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)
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


def room(used: Usage, cores: float) -> int:
    """For more processes like one that has `used` so much of the `cores`."""
    if used.thread < _BUSY * used.wall:  # it waits for the model, the store or its turn on a core
        return 0
    by_cores = int(cores * used.wall / used.process + 0.65) - 1  # a third of a process's room is worth taking
    return max(0, min(by_cores, MAX_PROCESSES))


def fits(processes: int, resident: int) -> bool:
    """Whether this worker has the memory for so many further processes, each of `resident` bytes."""
    return processes * resident <= min(MAX_BYTES, _available() // 2)


def _available() -> int:
    """A container's limit counts too, which psutil does not see."""
    free = [psutil.virtual_memory().available]
    for limit, used in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # there is no such file, or its limit is "max"
            free.append(int((_CGROUP / limit).read_text()) - int((_CGROUP / used).read_text()))
    return int(min(free))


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
