"""glibc's allocator and Python's collector, set up for large tensors and large libraries."""

import ctypes
import gc
import platform
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h
_NEW_OBJECTS, _COLLECTIONS = 50_000, 100
"""Before a collection of the youngest, and of the middle generation before a full one."""
_SWITCH_SECONDS = 1e-4

_lock = threading.Lock()
_blocks, _usual = 0, (gc.get_threshold(), sys.getswitchinterval())
"""The open blocks of `collecting_rarely`, and the settings from before them."""

caches: list[Callable[[], None]] = []
"""Each drops memory that is kept only for speed."""


def keep_freed_memory() -> bool:
    """Reuse large buffers, whose page faults can otherwise cost more than the work on them.

    It changes the whole process, so only Tapwise's own commands call it. Returns whether it applied.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    settings = ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1), (_M_ARENA_MAX, 1))
    return all(mallopt(name, value) for name, value in settings)


def give_back() -> None:
    """Return freed memory to the system, which `keep_freed_memory` otherwise never does."""
    for drop in caches:
        drop()
    gc.collect(1)  # JAX lets go of the arrays that it borrowed only in a collection
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """For importing and tracing, with native work on another thread. Such blocks may overlap on any threads.

    A full collection walks all of PyTorch and JAX, and tracing sets off many. The other thread needs Python's
    lock for a moment after each native call, and by default waits 5 ms for it.
    """
    global _blocks, _usual
    with _lock:
        if not _blocks or sys.getswitchinterval() > _SWITCH_SECONDS:
            _usual = gc.get_threshold(), sys.getswitchinterval()
            young, middle, old = gc.get_threshold()  # a `young` of 0 means never
            gc.set_threshold(young and max(young, _NEW_OBJECTS), middle, max(old, _COLLECTIONS))
            sys.setswitchinterval(_SWITCH_SECONDS)
        _blocks += 1
    try:
        yield
    finally:
        with _lock:
            _blocks -= 1
            if not _blocks and sys.getswitchinterval() <= _SWITCH_SECONDS:  # or the program has set its own
                gc.set_threshold(*_usual[0])
                sys.setswitchinterval(_usual[1])
