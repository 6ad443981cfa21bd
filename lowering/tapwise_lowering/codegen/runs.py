"""What a product sums over: the places of a window, as runs through its input and its filter."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from tapwise_lowering.codegen.builder import Builder
from tapwise_lowering.codegen.kernel import pitches_of
from tapwise_lowering.codegen.patch import Axis
from tapwise_lowering.codegen.values import I32, Bool, Index, Int, Pointer


class Taps(NamedTuple):
    """How the filter meets one axis."""

    window: int
    slots: tuple[tuple[tuple[int, int], ...], ...]
    """For each of a unit's outputs, the pairs to multiply: a place in the unit, and one in the window."""


ONE_TAP = Taps(1, (((0, 0),),))


class RunTable(NamedTuple):
    """Its methods give pairs of 32-bit offsets, into the input and the filter, and how many there are."""

    phases: list[list[tuple[int, ...]]]
    """For each of a unit's outputs, its runs: a place along each axis, and last an offset into the filter."""
    rank: int

    @classmethod
    def of(cls, taps: Sequence[Taps], pitch: int, is_one_run: bool) -> Self:
        """With `is_one_run`, the kernel goes along the window's last axis itself."""
        pitches = pitches_of([each.window for each in taps], pitch)
        slots = [each.slots for each in (*taps[:-1], ONE_TAP if is_one_run else taps[-1])]
        phases = [
            [
                (*(place for place, _ in pairs), int(np.dot([tap for _, tap in pairs], pitches)))
                for pairs in itertools.product(*phase)
            ]
            for phase in itertools.product(*slots)
        ]
        return cls(phases, len(taps))

    @property
    def scratch(self) -> int:
        """Floats that `chosen` may write."""
        return 2 * max(map(len, self.phases))

    def all(self, b: Builder, phase: Index, pitches: Sequence[int]) -> tuple[Pointer, Int]:
        pairs = [(np.dot(places, pitches), offset) for runs in self.phases for *places, offset in runs]
        start, stop = self._bounds(b, phase)
        return b.table(pairs or [0]) + 2 * start, stop - start

    def chosen(
        self,
        b: Builder,
        phase: Index,
        find: Callable[[Sequence[Int]], tuple[Bool | bool, Index]],
        memory: Pointer,
    ) -> tuple[Pointer, Int]:
        """From a run's places, `find` tells whether it is wanted, and its offset into the input."""
        table, count = b.table([run for runs in self.phases for run in runs] or [0]), b.variable(b.index(0))
        with b.loop(*self._bounds(b, phase)) as run:
            *places, in_filter = ((table + (run * (self.rank + 1) + n)).index() for n in range(self.rank + 1))
            is_wanted, in_input = find(places)
            with b.when(is_wanted):
                for side, offset in enumerate((in_input, in_filter)):
                    (memory.of(I32) + (2 * count.value + side)).store(b.index(offset).resized(I32))
                count.value += 1
        return memory.of(I32), count.value

    def _bounds(self, b: Builder, phase: Index) -> tuple[Int, Int]:
        edges = b.table([*itertools.accumulate(map(len, self.phases), initial=0)]) + phase
        return edges.index(), (edges + 1).index()


def share_inside(axes: Sequence[Axis], height: int) -> float:
    """About what share of the runs meet more than padding, in tiles of `height` units along the last axis."""

    def share(axis: Axis, spread: int) -> float:
        firsts = axis.first + np.arange(axis.taps) * axis.dilation
        start, stop = (np.ceil((edge - firsts) / axis.stride) for edge in (0, axis.size))
        inside = (stop + spread).clip(0, axis.units) - (start - spread).clip(0, axis.units)
        return float(inside.mean()) / axis.units

    *outer, last = axes
    along = share(last, height // 2) if last.dilation > 1 else 1
    return along * math.prod(share(axis, 0) for axis in outer)
