"""Sums over the pixels: a filter's gradient, or a product whose first operand lies transposed."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from tapwise_lowering.codegen.builder import Builder
from tapwise_lowering.codegen.formula import Columns, Source, round_up
from tapwise_lowering.codegen.kernel import Kernel, Task, ceil_div, dot, even_part, unravel
from tapwise_lowering.codegen.patch import Axis, Patch, Sizes, cheapest, pixel_pitch, staging_cycles
from tapwise_lowering.codegen.tile import Panels, Runs, Tile
from tapwise_lowering.codegen.values import I32, Index

SUMS = 80 << 10
"""Floats of the result that one task has. They stay in the second-level cache, beside the patches."""
PATCHES = 80 << 10
MAX_UNITS = 256
MAX_COLUMNS = 256
TASKS, MIN_WORK = 16, 4e6
"""Up to so many tasks, each of so many multiply-adds, share the pixels of a small filter."""


@dataclass(frozen=True)
class Gradient(Kernel):
    """Gives [batch, parts, *window, channels of a group, columns]. The caller adds the parts up."""

    axes: tuple[Axis, ...]
    channels: int
    columns: int
    groups: int
    source: Source
    cotangent: Source
    lanewise: bool = False
    """Whether each column goes with its own channel alone. `groups` is then 1."""
    batched: bool = False
    """Whether the first axis is kept, and not summed."""

    def planned(self) -> Self:
        def cycles(sizes: Sizes) -> tuple[Any, Any]:
            units, lanes = math.prod(sizes.units), self.isa.lanes
            tiles = ceil_div(self._rows, self._height) * ceil_div(self._width, self._panels.width)
            each = tiles * (units * self._panels.cycles(self._height) + math.prod(sizes.units[:-1]) * 6 + 80)
            each = each + staging_cycles(sizes, self._staged, lanes) + units * self._width / lanes * 4
            held = math.prod(sizes.extents) * self._staged + units * self._width
            return np.where((units == 1) | ((units <= MAX_UNITS) & (held <= PATCHES)), each, np.inf), each / 8

        return replace(
            self, axes=(*self.axes[: self.batched], *cheapest(self.axes[self.batched :], cycles)[0])
        )

    @property
    def _taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def _own_channels(self) -> int:
        """That one column goes with."""
        return 1 if self.lanewise else self.channels // self.groups

    @cached_property
    def _panels(self) -> Panels:
        return Panels(self.isa, 1, 1, self.columns // self.groups)

    @cached_property
    def _width(self) -> int:
        """Columns in a task."""
        panels = self._panels
        most = 1 if self.lanewise else (MAX_COLUMNS // min(self._taps, 2)) // panels.width
        return even_part(panels.count, most) * panels.width

    @cached_property
    def _chunk(self) -> int:
        """Of a column's channels, those in a task."""
        return even_part(self._own_channels, SUMS // (self._taps * self._width), self.isa.lanes)

    @property
    def _staged(self) -> int:
        return self._width if self.lanewise else self._chunk

    @property
    def _rows(self) -> int:
        return self._taps * self._chunk

    @cached_property
    def _height(self) -> int:
        return min(self._panels.heights, key=lambda h: ceil_div(self._rows, h) * self._panels.cycles(h))

    @cached_property
    def _patches(self) -> tuple[Patch, Patch]:
        plain = tuple(Axis(axis.outputs, axis.outputs, block=axis.block) for axis in self.axes)
        return Patch(self.axes, pixel_pitch(self._staged)), Patch(plain, pixel_pitch(self._width))

    @cached_property
    def _grid(self) -> tuple[int, int, int, int, int]:
        """Of the tasks: batch, parts, groups, chunks of channels and chunks of columns."""
        batch = self.axes[0].size if self.batched else 1
        chunks = ceil_div(self._own_channels, self._chunk), ceil_div(self._panels.columns, self._width)
        work = (
            math.prod(a.outputs for a in self.axes) * self._taps * self.columns * max(self._own_channels, 8)
        )
        wanted = ceil_div(min(TASKS, int(work / MIN_WORK) + 1), batch * self.groups * math.prod(chunks))
        return batch, min(wanted, self._patches[0].blocks // batch), self.groups, *chunks

    @property
    def parts(self) -> int:
        return self._grid[1]

    @property
    def tasks(self) -> int:
        return math.prod(self._grid)

    @property
    def outputs(self) -> Sequence[int]:
        return [self._grid[0] * self.parts * self._taps * self._own_channels * self.columns]

    @property
    def regions(self) -> dict[str, int]:
        inputs, cotangents = self._patches
        sums = round_up(self._rows, self._height) * self._width
        return {"runs": 2 * inputs.units, "inputs": inputs.size, "cotangents": cotangents.size, "sums": sums}

    def _span(self, b: Builder, group: Index, chunk: Index, size: int, of: int) -> Columns:
        """One chunk of a group's channels or columns."""
        start = group * of + chunk * size
        stop = start + (of if size >= of else b.index(of - chunk * size).least(size))
        return Columns(start, stop, bool(of % b.lanes or size % b.lanes))

    def write_task(self, b: Builder, task: Task) -> None:
        (inputs, cotangents), scratch, panels = self._patches, task.scratch, self._panels
        batch, part, group, row_chunk, column_chunk = unravel(task.number, self._grid)
        columns = self._span(b, group, column_chunk, self._width, panels.columns)
        channels = (
            columns if self.lanewise else self._span(b, group, row_chunk, self._chunk, self._own_channels)
        )
        with b.loop(0, self.regions["sums"], b.lanes) as at:
            (scratch["sums"] + at).store(b.vector(0))

        places = itertools.product(*(range(axis.taps) for axis in self.axes))
        offsets = [
            dot(place, inputs.tap_pitches) + channel for place in places for channel in range(self._chunk)
        ]
        rows = b.table([*offsets, *[0] * self._height])
        steps = inputs.unit_pitches[-1], cotangents.pitch
        tile = Tile(self.isa, self._height, panels.vectors, *steps, self.lanewise, accumulates=True)
        blocks = inputs.blocks // self._grid[0]
        with b.loop(*(batch * blocks + (part + n) * blocks // self.parts for n in (0, 1))) as number:
            block = inputs.block(b, number)
            inputs.stage(b, block, self.source, task.buffers, channels, scratch["inputs"])
            cotangents.stage(b, block, self.cotangent, task.buffers, columns, scratch["cotangents"])
            starts, count = scratch["runs"].of(I32), b.variable(b.index(0))
            with b.nest(block.counts[:-1]) as line:
                for side, patch in enumerate(self._patches):
                    (starts + (2 * count.value + side)).store(
                        b.index(dot(line, patch.unit_pitches[:-1])).resized(I32)
                    )
                count.value += 1
            runs = Runs(starts, count.value, block.counts[-1])
            with (
                b.loop(0, columns.stop - columns.start, panels.width) as left,
                b.loop(0, self._rows, self._height) as top,
            ):
                sums = scratch["sums"] + (top * self._width + left)
                tile.call(
                    b, scratch["inputs"], rows + top, scratch["cotangents"] + left, runs, sums, self._width
                )

        first = (batch * self.parts + part) * self._taps
        with b.nest([self._taps, 1 if self.lanewise else channels.stop - channels.start]) as (tap, channel):
            row = (first + tap) * self._own_channels + row_chunk * self._chunk + channel
            sums = scratch["sums"] + ((tap * self._chunk + channel) * self._width - columns.start)
            for column, lanes in columns.vectors(b):
                (task.outputs[0] + row * self.columns + column).store((sums + column).floats(b.lanes), lanes)
