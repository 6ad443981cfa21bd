"""A 3×3 convolution by Winograd's tiles on the last two axes. Any axis before those is convolved directly.

The filter is transformed as it is used: that costs less than fetching four times its size from memory.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tapwise_lowering.codegen.builder import Builder
from tapwise_lowering.codegen.direct import Direct, by_width
from tapwise_lowering.codegen.formula import Columns, round_up
from tapwise_lowering.codegen.kernel import LINE, Task, ceil_div, dot, even_part
from tapwise_lowering.codegen.patch import Block, Sizes, staging_cycles
from tapwise_lowering.codegen.runs import RunTable
from tapwise_lowering.codegen.tile import MAX_HEIGHT, Runs, Tile
from tapwise_lowering.codegen.transforms import (
    POINTS,
    SIDE,
    AtPoints,
    FilterTransform,
    FromPoints,
    point_pitch,
)
from tapwise_lowering.codegen.values import I32, Index, Int, Pointer

WORKING_SET = 160 << 10
"""Floats at the points that a block should have at most, to stay in the second-level cache."""
MIN_TILES = 24
"""In a block, whatever its size, to repay the filter's transform."""


@dataclass(frozen=True)
class Winograd(Direct):
    """A tile with a NaN or an inf, which would spread, is done again directly."""

    @cached_property
    def _chunk(self) -> int:
        """Tasks that follow each other share their block's transform."""
        return even_part(self.panels.count, 4096 // self._group_channels // self.panels.width)

    @property
    def _depth(self) -> int:
        """Of the sum at one point."""
        return self.panels.depth // 9

    def _tile_cycles(self, units: Any, height: int) -> Any:
        return POINTS**2 * np.ceil(units / height) * (self._depth * self.panels.cycles(height) + 40)

    def _cycles(self, sizes: Sizes) -> tuple[Any, Any]:
        units, tiles = math.prod(sizes.units), math.prod([*sizes.extents[:-2], *sizes.units[-2:]])
        panels, lanes = self.panels, self.isa.lanes
        filtering = self._depth * panels.vectors * 100 + panels.size / LINE * 2 * (self._chunks > 1)
        task = (self._products(units) + units * panels.vectors * 170 + filtering) * self._chunk
        inputs = staging_cycles(sizes, self.channels, lanes) + tiles * ceil_div(self.channels, lanes) * 110
        held = POINTS**2 * (tiles * self.channels + units * panels.width)
        fits = (held <= WORKING_SET) | (tiles <= MIN_TILES * math.prod(t.window for t in self.taps[:-2]))
        return np.where(fits, task * self._chunks + inputs, np.inf), task + inputs / 2

    @cached_property
    def _inputs(self) -> AtPoints:
        return AtPoints(self.isa, self._patch, self.channels)

    @cached_property
    def _points(self) -> dict[str, int]:
        width, tiles = self.panels.width, round_up(self._patch.units, self.height)
        return {"filters": point_pitch(self._depth * width), "products": point_pitch(tiles * width)}

    @property
    def regions(self) -> dict[str, int]:
        return super().regions | {
            "sums": SIDE**2 * self.panels.width,
            "tiles": self._listed,
            "inputs": self._inputs.size,
            "filters": POINTS * self._points["filters"],
            "products": POINTS**2 * self._points["products"],
        }

    def write_task(self, b: Builder, task: Task) -> None:
        block, panels, scratch = self._patch.block(b, task.number // self._chunks), self.panels, task.scratch
        with b.when(self._is_new_block(task)):
            self._stage(b, task, block)
            self._transform_inputs(b, task, block)
        count = math.prod(block.counts)
        with b.loop(*self._own_chunk(b, task)[:2]) as panel:
            packed = task.buffers[-1] + panel * panels.size
            self._multiply_at_points(b, task, count, panel, packed)
            columns = Columns(0, panels.columns)
            if panels.count > 1:
                start, end = b.index(panels.first_column(panel)), (panel // panels.each + 1) * panels.columns
                columns = Columns(start, (start + panels.width).least(end), panels.columns % b.lanes > 0)
            with b.loop(0, count) as unit:
                products = scratch["products"] + unit * panels.width
                used = columns.stop - columns.start
                flag = b.call(
                    FromPoints(self.isa, SIDE),
                    products,
                    self._points["products"],
                    used,
                    scratch["sums"],
                    panels.width,
                )
                with b.when(flag > 0):
                    self._directly(b, task, unit, panel, packed)
                place = self._unit(task, unit)
                with b.nest([SIDE, SIDE]) as (y, x):
                    slots, sums = (
                        [*[0] * (len(self.axes) - 2), y, x],
                        scratch["sums"] + (y * SIDE + x) * panels.width,
                    )
                    self._epilogue(b, task, place, slots, columns, sums)

    def _transform_inputs(self, b: Builder, task: Task, block: Block) -> None:
        scratch = task.scratch
        self._inputs.transform(b, block, scratch["patch"], scratch["inputs"])
        rows, count = scratch["tiles"].of(I32), b.variable(b.index(0))
        with b.nest(block.counts) as places:
            offset = dot(places, self._inputs.unit_pitches)
            (rows + count.value).store(b.index(offset).resized(I32))
            count.value += 1
        with b.loop(0, MAX_HEIGHT) as spare:
            (rows + (count.value + spare)).store(0)

    def _multiply_at_points(self, b: Builder, task: Task, count: Index, panel: Int, packed: Pointer) -> None:
        panels, scratch, points = self.panels, task.scratch, self._points
        size, outer = self._group_channels * panels.width, self.taps[:-2]
        windows = [taps.window for taps in outer]
        table = RunTable.of(outer, size, is_one_run=False)
        runs = Runs(*table.all(b, 0, self._inputs.tap_pitches), self._group_channels)
        is_mirrored = (0, 0) not in self.taps[-1].slots[0]
        tile, fetched = Tile(self.isa, self.height, panels.vectors, 1, panels.width), b.variable(b.index(0))
        with b.loop(0, POINTS) as row:
            with b.nest([math.prod(windows)]) as (plane,):
                taps, pitch = packed + (plane * 9 + 8 * is_mirrored) * size, -size if is_mirrored else size
                target = scratch["filters"] + plane * size
                b.call(FilterTransform(self.isa), taps, pitch, size, row, target, points["filters"])
            with b.loop(0, POINTS) as column, b.loop(0, count, self.height) as top:
                point, filters = row * POINTS + column, scratch["filters"] + column * points["filters"]
                inputs = scratch["inputs"] + (point * self._inputs.point_pitch + self._first_channel(panel))
                products = scratch["products"] + (point * points["products"] + top * panels.width)
                ahead = (fetched.value < panels.size).select(packed + (fetched.value + panels.size), filters)
                fetched.value += self._depth * LINE
                for each in by_width(b, tile, panels, panel):
                    each.call(b, inputs, scratch["tiles"] + top, filters, runs, products, panels.width, ahead)

    def _directly(self, b: Builder, task: Task, unit: Int, panel: Int, packed: Pointer) -> None:
        panels, (down, across) = self.panels, self._patch.tap_pitches[-2:]
        (depth, a_step), rows = self._along_run, b.table(np.arange(SIDE) * across)
        runs = Runs(*self._runs.all(b, 0, self._patch.tap_pitches), depth)
        tile = Tile(self.isa, SIDE, panels.vectors, a_step, panels.width)
        first = task.scratch["patch"] + (
            (task.scratch["rows"].of(I32) + unit).index() + self._first_channel(panel)
        )
        with b.loop(0, SIDE) as y:
            sums = task.scratch["sums"] + y * (SIDE * panels.width)
            tile.call(b, first + y * down, rows, packed, runs, sums, panels.width)
