"""The memory that generated kernels pass their arrays in. All of a process's executables share it."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export import allocator
from tapwise_export.compiler.alignment import empty_aligned
from tapwise_export.errors import out_of_memory
from tapwise_lowering.passes.workspace import Memory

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


class Lender:
    """Calls a function whose kernels take some arrays by address, and keeps those alive for them.

    The function's first arguments are `fixed`, and it waits for its results.
    """

    def __init__(self, run: Callable[..., Any], memory: Memory, fixed: Sequence[Any]) -> None:
        self._run, self._memory, self._fixed = run, memory, fixed
        self._passed, self._lent = self._parted(fixed, 0)
        self._addresses = [x.ctypes.data for x in self._lent]
        weakref.finalize(self, free_idle, memory.workspace)

    def _parted(self, arrays: Sequence[Any], first: int) -> tuple[list[Any], list[NDArray[Any]]]:
        """Those that XLA takes and checks, and those that are lent."""
        passed, lent = [], []
        for number, array in enumerate(arrays, first):
            if (shape := self._memory.lent.get(number)) is None:
                passed.append(array)
                continue
            lent.append(x := np.asarray(array, order="C"))
            if x.shape != shape or x.dtype != np.float32:
                raise TypeError(f"argument {number} is {x.dtype}{[*x.shape]}; expected float32{[*shape]}")
        return passed, lent

    def __call__(self, *arrays: Any) -> Any:
        passed, lent = self._parted(arrays, len(self._fixed))
        try:
            workspace = take(self._memory.workspace)
        except MemoryError as error:
            raise out_of_memory("this call", error) from None
        addresses = [workspace.ctypes.data, *self._addresses, *(x.ctypes.data for x in lent)]
        table = empty_aligned((len(addresses), 2), np.int32)
        table.view(np.int64)[:, 0] = addresses
        # A signal can end this call while XLA runs on. XLA holds the table until it is done, and so all this.
        owner = SimpleNamespace(__array_interface__=table.__array_interface__, table=table)
        owner.lent = (self._lent, lent, workspace)
        results = self._run(*self._passed, *passed, np.asarray(owner))
        del owner.lent  # JAX lets go of the table only in a later collection
        put_back(workspace)
        return results
