"""The memory that generated kernels pass their arrays in. All of a process's executables share it."""

import numpy as np
from numpy.typing import NDArray

from tapwise_export import allocator

_ALIGNMENT = 64
"""XLA takes an array so aligned as it is, and copies any other."""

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
    spare = np.empty(floats + _ALIGNMENT, np.float32)
    return spare[-spare.ctypes.data % _ALIGNMENT // spare.itemsize :][:floats]


put_back = _idle.append
free_idle = _idle.clear
allocator.caches.append(free_idle)
