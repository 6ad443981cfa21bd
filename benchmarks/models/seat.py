"""What runs in a contender's process. It holds one contender at a time."""

import gc
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.models.contenders import Ready, Task, start_runtime
from benchmarks.processes import peak_memory
from tapwise_export.allocator import give_back

_seated: list[Ready] = []


def empty(name: str) -> int:
    """The process's memory with a contender's libraries, before any model."""
    start_runtime(name)
    return int(psutil.Process().memory_info().rss)


def start(make: Callable[[Task], Ready], task: Task) -> tuple[list[Any], float]:
    """The results of two calls, and the seconds spent compiling. Memory's peak starts anew."""
    _seated.clear()
    gc.collect()
    _seated.append(ready := make(task))
    started = time.perf_counter()
    first, seconds = ready.call(), time.perf_counter() - started
    results = [np.array(first), np.array(ready.call())]
    gc.collect()
    give_back()
    Path("/proc/self/clear_refs").write_text("5")
    return results, seconds if ready.compile_seconds is None else ready.compile_seconds


def timed(seconds: float) -> list[float]:
    return repeated(_seated[0].call, seconds)


def repeated(call: Callable[[], Any], seconds: float) -> list[float]:
    times: list[float] = []
    while sum(times) < seconds:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return times


def peak() -> int:
    return peak_memory("self")
