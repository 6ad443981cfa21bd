"""glibc's allocator, set up for large tensors."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h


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
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
