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
from tapwise_lowering.codegen.patch import Axis, Block, Patch, Sizes, cheapest, pixel_pitch, staging_cycles
from tapwise_lowering.codegen.tile import Panels, Runs, Tile
from tapwise_lowering.codegen.transforms import AtPoints
from tapwise_lowering.codegen.values import I32, Index, Pointer

SUMS = 80 << 10
"""Floats of the result that one task has. They stay in the second-level cache, beside the patches."""
PATCHES = 80 << 10
MAX_UNITS = 256
TASKS, MIN_CYCLES = 12, 3e5
"""Up to so many tasks, each at least so long, share the pixels of a small filter."""


@dataclass(frozen=True)
class Gradient(Kernel):
    """Gives [batch, parts, *window, channels of a group, columns]. The caller adds the parts up."""

    axes: tuple[Axis, ...]
    channels: int
    columns: int
    groups: int
    source: Source = ()
    cotangent: Source = ()
    lanewise: bool = False
    """Whether each column goes with its own channel alone. `groups` is then 1."""
    batched: bool = False
    """Whether the first axis is kept, and not summed."""
    width: int = 1
    """Columns in a task."""
    chunk: int = 1
    """Of a column's channels, those in a task."""
    parts: int = 1

    def planned(self) -> tuple[Self, float]:
        """With its blocks and tasks, and about how many cycles it takes."""
        width = even_part(self._panels.count, self._widest // self._panels.width) * self._panels.width
        cut = replace(
            self, width=width, chunk=even_part(self._own_channels, self._deepest(width), self.isa.lanes)
        )
        blocked, cycles = cheapest(self.axes[self.batched :], cut._cycles)
        parts = min(
            ceil_div(TASKS, cut.tasks), int(cycles / MIN_CYCLES) + 1, math.prod(a.blocks for a in blocked)
        )
        planned = replace(cut, axes=(*self.axes[: self.batched], *blocked), parts=parts)
        return planned, cut.tasks * (cycles + parts * planned._last_cycles)

    @property
    def _widest(self) -> int:
        return 1 if self.lanewise else 256 if self._taps == 1 else 128

    def _deepest(self, width: int) -> int:
        return SUMS // (self._taps * width)

    def _products(self, units: Sequence[Any]) -> Any:
        tiles = ceil_div(self._rows, self._height) * (self.width // self._panels.width)
        return tiles * (math.prod(units) * self._panels.cycles(self._height) + math.prod(units[:-1]) * 6 + 80)

    def _cycles(self, sizes: Sizes) -> tuple[Any, Any]:
        units, lanes = math.prod(sizes.units), self.isa.lanes
        each = (
            self._products(sizes.units)
            + staging_cycles(sizes, self._staged, lanes)
            + units * self.width / lanes * 4
        )
        held = math.prod(sizes.extents) * self._staged + units * self.width
        return np.where((units == 1) | ((units <= MAX_UNITS) & (held <= PATCHES)), each, np.inf), each / 8

    @property
    def _last_cycles(self) -> float:
        """Of a task, beside its blocks."""
        return self._rows * self.width / self.isa.lanes * 10

    @property
    def _window(self) -> Sequence[int]:
        return [axis.taps for axis in self.axes]

    @property
    def _taps(self) -> int:
        return math.prod(self._window)

    @property
    def _own_channels(self) -> int:
        """That one column goes with."""
        return 1 if self.lanewise else self.channels // self.groups

    @cached_property
    def _panels(self) -> Panels:
        return Panels(self.isa, 1, 1, self.columns // self.groups)

    @property
    def _staged(self) -> int:
        return self.width if self.lanewise else self.chunk

    @property
    def _rows(self) -> int:
        return self._taps * self.chunk

    @cached_property
    def _height(self) -> int:
        return min(self._panels.heights, key=lambda h: ceil_div(self._rows, h) * self._panels.cycles(h))

    @cached_property
    def _patches(self) -> tuple[Patch, Patch]:
        """Of the input, and of the output's gradient."""
        own = tuple(
            Axis(a.outputs, a.outputs, a.slots, a.slots, slots=a.slots, block=a.block) for a in self.axes
        )
        return Patch(self.axes, pixel_pitch(self._staged)), Patch(own, pixel_pitch(self.width))

    @property
    def _grid(self) -> tuple[int, int, int, int, int]:
        """Of the tasks: batch, parts, groups, chunks of channels and chunks of columns."""
        chunks = ceil_div(self._own_channels, self.chunk), ceil_div(self._panels.columns, self.width)
        return self.axes[0].size if self.batched else 1, self.parts, self.groups, *chunks

    @property
    def tasks(self) -> int:
        return math.prod(self._grid)

    @property
    def outputs(self) -> Sequence[int]:
        return [self._grid[0] * self.parts * self._taps * self._own_channels * self.columns]

    @property
    def regions(self) -> dict[str, int]:
        inputs, cotangents = self._patches
        sums = round_up(self._taps * self.chunk, self._height) * self.width
        return {"runs": 2 * inputs.units, "inputs": inputs.size, "cotangents": cotangents.size, "sums": sums}

    def _span(self, b: Builder, group: Index, chunk: Index, size: int, of: int) -> Columns:
        """One chunk of a group's channels or columns."""
        start = group * of + chunk * size
        stop = start + (of if size >= of else b.index(of - chunk * size).least(size))
        return Columns(start, stop, bool(of % b.lanes or size % b.lanes))

    def write_task(self, b: Builder, task: Task) -> None:
        (inputs, cotangents), scratch = self._patches, task.scratch
        batch, part, group, row_chunk, column_chunk = unravel(task.number, self._grid)
        columns = self._span(b, group, column_chunk, self.width, self._panels.columns)
        channels = (
            columns if self.lanewise else self._span(b, group, row_chunk, self.chunk, self._own_channels)
        )
        for name in self._cleared:
            with b.loop(0, self.regions[name] + 1, b.lanes) as at:
                (scratch[name] + at).store(b.vector(0))
        blocks = inputs.blocks // self._grid[0]
        with b.loop(*(batch * blocks + (part + n) * blocks // self.parts for n in (0, 1))) as number:
            block = inputs.block(b, number)
            inputs.stage(b, block, self.source, task.buffers, channels, scratch["inputs"])
            cotangents.stage(b, block, self.cotangent, task.buffers, columns, scratch["cotangents"])
            self._add_block(b, task, block, columns.stop - columns.start)
        self._finish(b, task)
        first = (batch * self.parts + part) * self._taps
        with b.nest([self._taps, 1 if self.lanewise else channels.stop - channels.start]) as (tap, channel):
            row = (first + tap) * self._own_channels + row_chunk * self.chunk + channel
            sums = scratch["sums"] + ((tap * self.chunk + channel) * self.width - columns.start)
            for column, lanes in columns.vectors(b):
                (task.outputs[0] + row * self.columns + column).store((sums + column).floats(b.lanes), lanes)

    @property
    def _cleared(self) -> Sequence[str]:
        return ["sums"]

    def _add_block(self, b: Builder, task: Task, block: Block, width: Index) -> None:
        runs, operands = (
            self._runs(b, task, block, self._patches),
            map(task.scratch.__getitem__, ("inputs", "cotangents")),
        )
        self._multiply(b, self._patches, [*operands], runs, width, task.scratch["sums"])

    def _finish(self, b: Builder, task: Task) -> None:
        """The sums are the result already."""

    def _runs(self, b: Builder, task: Task, block: Block, sides: Sequence[Patch | AtPoints]) -> Runs:
        """One for each line of the block."""
        starts, count = task.scratch["runs"].of(I32), b.variable(b.index(0))
        with b.nest(block.counts[:-1]) as line:
            for n, side in enumerate(sides):
                (starts + (2 * count.value + n)).store(
                    b.index(dot(line, side.unit_pitches[:-1])).resized(I32)
                )
            count.value += 1
        return Runs(starts, count.value, block.counts[-1])

    def _multiply(
        self,
        b: Builder,
        sides: Sequence[Patch | AtPoints],
        operands: Sequence[Pointer],
        runs: Runs,
        width: Index,
        sums: Pointer,
    ) -> None:
        pitches, panels = sides[0].tap_pitches, self._panels
        places = itertools.product(*map(range, self._window[: len(pitches)]))
        rows = b.table(
            [*(dot(place, pitches) + c for place in places for c in range(self.chunk)), *[0] * self._height]
        )
        a_step, b_step = (side.unit_pitches[-1] for side in sides)
        tile = Tile(self.isa, self._height, panels.vectors, a_step, b_step, self.lanewise, accumulates=True)
        with b.loop(0, width, panels.width) as left, b.loop(0, self._rows, self._height) as top:
            tile.call(
                b,
                operands[0],
                rows + top,
                operands[1] + left,
                runs,
                sums + (top * self.width + left),
                self.width,
            )
