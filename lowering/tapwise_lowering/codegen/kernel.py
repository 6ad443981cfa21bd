"""What every kernel is: independent tasks over some buffers, with a bounded scratch memory."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from tapwise_lowering.codegen.builder import Builder, Routine
from tapwise_lowering.codegen.formula import Buffers, round_up
from tapwise_lowering.codegen.values import POINTER, Index, Int, Pointer

MAX_SCRATCH = 2 << 20
"""Floats, for each thread. Work that would need more is left to XLA."""
MAX_ELEMENTS = 2**31 - 1
"""Of an array, since tables hold 32-bit offsets."""
LINE = 16
"""Floats in a cache line."""
FIRST = 1 << 62
"""In place of the previous task, for a thread that has done none."""


@dataclass
class Task:
    number: Int
    previous: Int
    """The last one that used this scratch memory."""
    buffers: Buffers
    outputs: Sequence[Pointer]
    scratch: dict[str, Pointer]


@dataclass(frozen=True)
class Kernel(Routine):
    """Its tasks follow from its shapes alone, so any number of threads gives the same bits."""

    inputs: int
    parameters = (Pointer, Int, Int, Pointer)

    @property
    @abstractmethod
    def tasks(self) -> int: ...

    @property
    @abstractmethod
    def outputs(self) -> Sequence[int]:
        """The size of each. They are float32."""

    @property
    @abstractmethod
    def regions(self) -> dict[str, int]:
        """The parts of the scratch memory, in floats. A whole vector may be read or written at the end."""

    @abstractmethod
    def write_task(self, b: Builder, task: Task) -> None: ...

    @property
    def scratch(self) -> int:
        return self._edges()[-1]

    def _edges(self) -> list[int]:
        return [*accumulate((round_up(size, LINE) + LINE for size in self.regions.values()), initial=0)]

    def write(self, b: Builder) -> None:
        addresses, number, previous, scratch = b.arguments
        buffers = Buffers(addresses.of(POINTER), self.inputs)
        outputs = [buffers[self.inputs + n] for n in range(len(self.outputs))]
        regions = {name: scratch + edge for name, edge in zip(self.regions, self._edges(), strict=False)}
        self.write_task(b, Task(number, previous, buffers, outputs, regions))


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def even_part(size: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal parts that are about `most` at most."""
    return min(size, round_up(ceil_div(size, ceil_div(size, max(most, 1))), multiple))


def unravel(number: Int, shape: Sequence[int]) -> list[Index]:
    pitches = pitches_of(shape)
    return [number // pitch % size if size > 1 else 0 for size, pitch in zip(shape, pitches, strict=True)]


def pitches_of(shape: Sequence[int], last: int = 1) -> list[int]:
    return [last * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def dot(place: Sequence[Index], pitches: Sequence[int]) -> Index:
    total: Index = 0
    for index, pitch in zip(place, pitches, strict=True):
        total += index * pitch
    return total
