"""How many cores a kernel takes, and which."""

import os
from dataclasses import dataclass

from tapwise_lowering.codegen.builder import Builder, Routine
from tapwise_lowering.codegen.values import I32, I64, Int, Value

_MASK_WORDS = 16
"""Of a `cpu_set_t`."""
_THIS_THREAD = 0


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Microbatches(Routine):
    """Adds to the number that are unfinished in this process, and gives the number from before.

    They share the cores evenly, so the last ones of a batch take those that the others leave.
    """

    parameters = (Int,)
    result = Int

    def write(self, b: Builder) -> Int:
        (change,), count = b.arguments, b.static(8)
        with b.when(change.equals(0)):  # so that readers share its cache line
            b.leave(count.atomic_load())
        return count.atomic("add", change)


def _from_c(b: Builder, function: str, *arguments: Value | int) -> Int:
    returned: Int = b.call(function, *arguments, result=Int)
    return returned.resized(I32).resized(I64)


def current(b: Builder) -> Int:
    return _from_c(b, "sched_getcpu")


def move_off(b: Builder, core: Int) -> None:
    """If this thread is on that core and may use another. It may use the same cores afterwards.

    On a busy machine, Linux often wakes a thread on its waker's core, and leaves both there for many
    milliseconds while another core is idle.
    """
    mask, size = b.on_stack(I64, _MASK_WORDS), 8 * _MASK_WORDS
    with (
        b.when(current(b).equals(core) & (core >= 0) & (core < 64 * _MASK_WORDS)),
        b.when(_from_c(b, "sched_getaffinity", _THIS_THREAD, size, mask).equals(0)),
    ):
        allowed = (word := mask + core // 64).ints()
        for bits in (allowed - (allowed & (b.index(1) << core % 64)), allowed):
            word.store(bits)
            _from_c(b, "sched_setaffinity", _THIS_THREAD, size, mask)
