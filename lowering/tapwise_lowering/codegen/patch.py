"""A window that slides in blocks. Each block's input is first written to scratch memory, as its patch.

That is where a pad, a concatenation, a resize or an activation before the kernel is read through. The
patch holds the zero padding too, so the product needs no care at the edges.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tapwise_lowering.codegen import planes
from tapwise_lowering.codegen.builder import Builder
from tapwise_lowering.codegen.formula import Buffers, Columns, Count, Formula, Row, Source
from tapwise_lowering.codegen.kernel import LINE, ceil_div, dot, pitches_of, unravel
from tapwise_lowering.codegen.values import Bool, Float, Index, Int, Pointer, all_of

CORES = 3
"""Blocks are cut so that this many finish together. More cores share the same blocks."""


@dataclass(frozen=True)
class Axis:
    """A window moves along it in units. A unit reads `taps` samples, and gives `slots` outputs."""

    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    first: int = 0
    """The first unit's first sample. Samples outside the axis are zero."""
    slots: int = 1
    interleave: int = 1
    """So many units in a row start one sample apart, and their outputs alternate."""
    block: int = 1
    """Units in a block."""

    @property
    def units(self) -> int:
        whole, rest = divmod(self.outputs, self.slots * self.interleave)
        return whole * self.interleave + min(rest, self.interleave)

    @property
    def blocks(self) -> int:
        return ceil_div(self.units, self.block)

    @property
    def is_plain(self) -> bool:
        """Whether each output is made of the sample in its own place."""
        return (self.size, self.taps, self.stride, self.first, self.slots) == (self.outputs, 1, 1, 0, 1)

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_dense(self) -> bool:
        """Whether a patch holds a stretch of the axis. If not, each unit has a copy of its samples."""
        return self.interleave == 1 and (self.block - 1) * self.stride + self.span <= self.block * self.taps

    @property
    def unit_step(self) -> int:
        return self.stride if self.is_dense else self.taps

    @property
    def tap_step(self) -> int:
        return self.dilation if self.is_dense else 1

    def extent(self, units: Any) -> Any:
        """In the patch."""
        return (units - 1) * self.unit_step + (self.taps - 1) * self.tap_step + 1

    def origin(self, unit: Index) -> Index:
        return unit // self.interleave * self.stride + unit % self.interleave + self.first

    def sample(self, first_unit: Index, place: Index) -> Index:
        """That a patch holds at one of its places."""
        if self.is_dense:
            return self.origin(first_unit) + place
        return self.origin(first_unit + place // self.taps) + place % self.taps * self.dilation

    def output(self, unit: Index, slot: Index = 0) -> Index:
        return (unit // self.interleave * self.slots + slot) * self.interleave + unit % self.interleave

    def meets(self, first_unit: Int, last_unit: Int, tap: Int) -> Bool:
        """Whether that tap may lie inside the axis, for any of those units."""
        reach = tap * self.dilation
        return (reach + self.origin(last_unit) >= 0) & (reach + self.origin(first_unit) < self.size)

    @property
    def is_padded(self) -> bool:
        return bool(self.first < 0 or self.origin(self.units - 1) + self.span > self.size)


class Sizes(NamedTuple):
    """Of one block, as arrays over all the ways to cut the axes."""

    units: Sequence[Any]
    extents: Sequence[Any]
    blocks: Any


def cheapest(
    axes: Sequence[Axis], cycles: Callable[[Sizes], tuple[Any, Any]]
) -> tuple[tuple[Axis, ...], float]:
    """The axes with their blocks, and the cycles in all.

    `cycles` gives the cost of a block, infinite if it does not fit, and that of its longest task.
    """
    options = [[replace(axis, block=block) for block in _blocks(axis.units)] for axis in axes]

    def grid(size: Callable[[Axis], int]) -> Sequence[Any]:
        return np.ix_(*([float(size(axis)) for axis in own] for own in options))

    blocks = math.prod(grid(lambda axis: axis.blocks))
    each, longest = cycles(Sizes(grid(lambda a: a.block), grid(lambda a: a.extent(a.block)), blocks))
    total = blocks * each + longest * (CORES / 2)
    best = np.unravel_index(total.argmin(), total.shape)
    return tuple(own[n] for own, n in zip(options, best, strict=True)), float(total[best])


def _blocks(units: int) -> list[int]:
    parts = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
    round_ = (1, 2, 4, 6, 12, 24, 48, 96, 192, 384, 768)
    return sorted({*(ceil_div(units, n) for n in parts), *(n for n in round_ if n < units)}, reverse=True)


def pixel_pitch(channels: int) -> int:
    """Pixels a multiple of 1 KiB apart would compete for a few sets of the first-level cache."""
    return channels + LINE * (channels % 256 == 0)


def staging_cycles(sizes: Sizes, channels: int, lanes: int) -> Any:
    return math.prod(sizes.extents[:-1]) * (40 + sizes.extents[-1] * (3 + 4 * ceil_div(channels, lanes)))


class Block(NamedTuple):
    firsts: Sequence[Index]
    counts: Sequence[Index]
    """Of units, along each axis."""


@dataclass(frozen=True)
class Patch:
    axes: tuple[Axis, ...]
    pitch: int
    """Floats from one pixel to the next."""

    @cached_property
    def extents(self) -> list[int]:
        return [axis.extent(axis.block) for axis in self.axes]

    @cached_property
    def pitches(self) -> list[int]:
        return pitches_of(self.extents, self.pitch)

    @property
    def size(self) -> int:
        return math.prod(self.extents) * self.pitch

    @property
    def units(self) -> int:
        """In a whole block."""
        return math.prod(axis.block for axis in self.axes)

    @property
    def blocks(self) -> int:
        return math.prod(axis.blocks for axis in self.axes)

    @property
    def unit_pitches(self) -> list[int]:
        return [axis.unit_step * pitch for axis, pitch in zip(self.axes, self.pitches, strict=True)]

    @property
    def tap_pitches(self) -> list[int]:
        return [axis.tap_step * pitch for axis, pitch in zip(self.axes, self.pitches, strict=True)]

    def block(self, b: Builder, number: Int) -> Block:
        places = unravel(number, [axis.blocks for axis in self.axes])
        firsts = [place * axis.block for place, axis in zip(places, self.axes, strict=True)]
        counts = [
            b.index(axis.units - first).least(axis.block) if axis.units % axis.block else axis.block
            for first, axis in zip(firsts, self.axes, strict=True)
        ]
        return Block(firsts, counts)

    def stage(
        self,
        b: Builder,
        block: Block,
        source: Source,
        buffers: Buffers,
        columns: Columns,
        memory: Pointer,
    ) -> None:
        sizes, last = [axis.size for axis in self.axes], self.axes[-1]
        is_whole = isinstance(columns.stop, int) and columns.stop == self.pitch == sum(
            f.width for f in source
        )
        by_rows = planes.along_pixels(source, sizes, b.lanes) if is_whole and last.is_dense else None
        extents = [axis.extent(n) for axis, n in zip(self.axes, block.counts, strict=True)]
        with b.nest(extents[:-1] if by_rows else extents) as places:
            samples = [*map(Axis.sample, self.axes, block.firsts, places)]
            pixel = memory + dot(places, self.pitches[: len(places)])
            inside = are_inside(b, self.axes, samples)
            if by_rows:
                if any(axis.is_padded for axis in self.axes):
                    _clear(b, pixel, Columns(0, extents[-1] * self.pitch))
                with b.when(inside):
                    row = Row(b, buffers, sizes[:-1], samples)
                    self._stage_row(row, by_rows, b.index(last.origin(block.firsts[-1])), extents[-1], pixel)
                return
            with b.when(inside):
                Row(b, buffers, sizes, samples).write(source, columns, pixel)
            if isinstance(inside, Bool):
                with b.when(~inside):
                    _clear(b, pixel, columns)

    def _stage_row(self, row: Row, formula: Formula, first: Int, pixels: Index, memory: Pointer) -> None:
        vectors: list[Float] = []

        def sink(_: int, column: Index, count: Count, value: Float) -> None:
            vectors.append(value)
            if len(vectors) == self.pitch:
                planes.store_interleaved(row.b, vectors, memory + (column - first) * self.pitch, count)
                vectors.clear()

        start = first.most(0)
        row.run(formula, Columns(start, (first + pixels).least(formula.width).most(start)), sink)


def are_inside(b: Builder, axes: Sequence[Axis], samples: Sequence[Index]) -> Bool | bool:
    """Whether none is padding. The `samples` may leave out the last axes."""
    checks = [
        (b.index(sample) >= 0) & (b.index(sample) < axis.size)
        for axis, sample in zip(axes, samples, strict=False)
        if axis.is_padded
    ]
    return all_of(checks)


def _clear(b: Builder, memory: Pointer, columns: Columns) -> None:
    for column, count in columns.vectors(b):
        (memory + (column - columns.start)).store(b.vector(0), count)
