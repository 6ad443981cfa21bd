"""glibc's allocator and Python's collector, set up for large tensors and large libraries."""

import ctypes
import gc
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h
_NEW_OBJECTS = 50_000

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
    """A full collection walks all of PyTorch and JAX, and importing or tracing them sets off many."""
    before = gc.get_threshold()
    gc.set_threshold(before[0] and max(before[0], _NEW_OBJECTS), *before[1:])  # 0 means never
    try:
        yield
    finally:
        gc.set_threshold(*before)
