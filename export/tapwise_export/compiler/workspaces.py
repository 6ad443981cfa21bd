"""The memory that generated kernels pass their arrays in. All of a process's executables share it."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from tapwise_export import allocator
from tapwise_export.compiler.alignment import empty_aligned

_idle: list[NDArray[np.float32]] = []
"""At most one for each call that has run beside the others. A list's pop and append need no lock."""


def take(floats: int) -> NDArray[np.float32]:
    """At least so large. Hand it to `put_back` once the call has ended, and drop it if that failed."""
    try:
        if len(found := _idle.pop()) >= floats:
            return found
        del found
    except IndexError:
        pass
    return empty_aligned([floats], np.float32)


def free_idle(floats: int) -> None:
    """Those that were made for an executable that needs just so much."""
    taken = []
    with suppress(IndexError):
        while True:
            taken.append(_idle.pop())
    _idle.extend(each for each in taken if len(each) != floats)


put_back = _idle.append
allocator.caches.append(_idle.clear)
