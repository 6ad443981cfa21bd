"""Winograd's minimal filtering for 3×3: a tile of 4×4 outputs takes 36 products, not 144 (Lavin and Gray, 2016).

Input and filter are evaluated at six points on each of the last two axes, multiplied there, and
interpolated back. Any axis before those is convolved directly. The filter is transformed as it is used:
that costs less than fetching four times its size from memory.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add
from typing import Any

import numpy as np

from tapwise_lowering.codegen.builder import Builder, Routine
from tapwise_lowering.codegen.direct import Direct, by_width
from tapwise_lowering.codegen.formula import Columns, round_up
from tapwise_lowering.codegen.kernel import LINE, Task, ceil_div, dot, even_part, pitches_of
from tapwise_lowering.codegen.patch import Axis, Block, Sizes, pixel_pitch, staging_cycles
from tapwise_lowering.codegen.tile import MAX_HEIGHT, Runs, Tile
from tapwise_lowering.codegen.values import I32, Float, Index, Int, Pointer

SIDE, POINTS = 4, 6
"""Outputs and points along one axis of a tile."""
P, Q = 5 / 8, 3 / 2
"""The points are 0, ±P, ±Q and infinity. They round a third as much as the usual ±1 and ±2."""
WORKING_SET = 160 << 10
"""Floats at the points that a block should have at most, to stay in the second-level cache."""
MIN_TILES = 16
"""In a block, whatever its size, to repay the filter's transform."""


def tiled(axis: Axis) -> Axis:
    """From the axis of a direct convolution with 3 taps and a stride of 1."""
    return replace(axis, taps=POINTS, stride=SIDE * axis.dilation, slots=SIDE, interleave=axis.dilation)


def _of_input(d: Sequence[Float]) -> list[Float]:
    """For each point, the polynomial that is zero at all the other finite ones."""

    def pair(point: float, other: float) -> list[Float]:
        even, odd = d[2].fma(-other * other, d[4]), d[1].fma(-other * other, d[3])
        return [odd.fma(point, even), odd.fma(-point, even)]

    def end(low: Float, middle: Float, high: Float) -> Float:
        return low.fma((P * Q) ** 2, middle.fma(-P * P - Q * Q, high))

    return [end(*d[::2]), *pair(P, Q), *pair(Q, P), end(*d[1::2])]


_SCALES = (
    1 / (P * Q) ** 2,
    *[0.5 / (P * P * (P * P - Q * Q))] * 2,
    *[0.5 / (Q * Q * (Q * Q - P * P))] * 2,
    1,
)
"""One over each of those polynomials at its own point."""
_OF_FILTER = np.vstack([np.vander([0, P, -P, Q, -Q], 3, increasing=True), [0, 0, 1]]) * np.reshape(
    _SCALES, (-1, 1)
)


def _of_filter(g: Sequence[Float]) -> list[Float]:
    def pair(low: float, middle: float, high: float) -> list[Float]:
        even = g[2].fma(high, g[0] * low)
        return [g[1].fma(middle, even), g[1].fma(-middle, even)]

    return [g[0] * _SCALES[0], *pair(*_OF_FILTER[1]), *pair(*_OF_FILTER[3]), g[2]]


def _to_outputs(m: Sequence[Float]) -> list[Float]:
    p_even, p_odd, q_even, q_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + p_even + q_even,
        q_odd.fma(Q, p_odd * P),
        q_even.fma(Q**2, p_even * P**2),
        q_odd.fma(Q**3, p_odd.fma(P**3, m[5])),
    ]


def _both_axes(
    transform: Callable[[Sequence[Float]], list[Float]], grid: Sequence[Sequence[Float]]
) -> list[Float]:
    """In row-major order."""
    columns = [transform(column) for column in zip(*map(transform, grid), strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


@dataclass(frozen=True)
class InputTransform(Routine):
    """One tile of a patch, to the 36 points."""

    parameters = (Pointer, Int, Int, Int, Pointer, Int)

    def write(self, b: Builder) -> None:
        tile, down, across, channels, target, pitch = b.arguments
        with b.loop(0, channels, b.lanes) as channel:
            grid = [
                [(tile + channel + down * y + across * x).floats(b.lanes) for x in range(POINTS)]
                for y in range(POINTS)
            ]
            at = target + channel
            for value in _both_axes(_of_input, grid):
                at.store(value)
                at += pitch


@dataclass(frozen=True)
class FilterTransform(Routine):
    """Nine taps of `size` floats each, to the six points of one row. A negative pitch mirrors the filter."""

    parameters = (Pointer, Int, Int, Int, Pointer, Int)

    def write(self, b: Builder) -> None:
        taps, tap_pitch, size, row, target, pitch = b.arguments
        weights = b.table(_OF_FILTER.astype(np.float32).view(np.int32)) + row * 3
        down = [(weights + y).ints().as_float().splat(b.lanes) for y in range(3)]
        with b.loop(0, size, b.lanes) as at:
            grid = [
                [(taps + at + tap_pitch * (3 * y + x)).floats(b.lanes) for y in range(3)] for x in range(3)
            ]
            mixed = [bottom.fma(down[2], middle.fma(down[1], top * down[0])) for top, middle, bottom in grid]
            for point, value in enumerate(_of_filter(mixed)):
                (target + at + pitch * point).store(value)


@dataclass(frozen=True)
class OutputTransform(Routine):
    """The sums of one tile at the 36 points, to its 16 pixels. Gives 0 if all of those are finite."""

    parameters = (Pointer, Int, Int, Pointer, Int)
    result = Int

    def write(self, b: Builder) -> Int:
        sums, pitch, columns, target, width = b.arguments
        zeros = b.variable(b.vector(0))
        with b.loop(0, columns, b.lanes) as column:
            grid = [
                [(sums + column + pitch * (POINTS * y + x)).floats(b.lanes) for x in range(POINTS)]
                for y in range(POINTS)
            ]
            pixels = _both_axes(_to_outputs, grid)
            for pixel, value in enumerate(pixels):
                (target + column + width * pixel).store(value)
            corners = (pixels[n] for n in (0, 3, 12, 15))  # every point is in one of them
            zeros.value = reduce(add, corners).fma(0, zeros.value)
        return zeros.value.is_nan().any().select(b.index(1), 0)


@dataclass(frozen=True)
class Winograd(Direct):
    """Its last two axes are `tiled`. A tile with a NaN or an inf, which would spread, is done again directly."""

    @cached_property
    def _chunk(self) -> int:
        """Tasks that follow each other share their block's transform."""
        return even_part(self.panels.count, 4096 // self.channels // self.panels.width)

    @property
    def _depth(self) -> int:
        """Of the sum at one point."""
        return self.panels.depth // 9

    def _tile_cycles(self, units: Any, height: int) -> Any:
        return POINTS**2 * np.ceil(units / height) * (self._depth * self.panels.cycles(height) + 40)

    def _cycles(self, sizes: Sizes) -> tuple[Any, Any]:
        units, tiles = math.prod(sizes.units), math.prod([*sizes.extents[:-2], *sizes.units[-2:]])
        panels, lanes = self.panels, self.isa.lanes
        filtering = self._depth * panels.vectors * 70 + panels.size / LINE * 2 * (self._chunks > 1)
        task = (self._products(units) + units * panels.vectors * 170 + filtering) * self._chunk
        inputs = staging_cycles(sizes, self.channels, lanes) + tiles * ceil_div(self.channels, lanes) * 110
        held = POINTS**2 * (tiles * self.channels + units * panels.width)
        fits = (held <= WORKING_SET) | (tiles <= MIN_TILES * math.prod(t.window for t in self.taps[:-2]))
        return np.where(fits, task * self._chunks + inputs, np.inf), task + inputs / 2

    @cached_property
    def _tiles(self) -> list[int]:
        """That a block transforms, along each axis."""
        return [*self._patch.extents[:-2], *(axis.block for axis in self.axes[-2:])]

    @cached_property
    def _tile_pitches(self) -> list[int]:
        return pitches_of(self._tiles, pixel_pitch(round_up(self.channels, self.isa.lanes)))

    @cached_property
    def _points(self) -> dict[str, int]:
        """Floats from one point to the next. An odd number of lines spreads the points over the cache."""
        sizes = {
            "inputs": self._tiles[0] * self._tile_pitches[0],
            "filters": self._depth * self.panels.width,
            "products": round_up(self._patch.units, self.height) * self.panels.width,
        }
        return {name: (ceil_div(size, LINE) | 1) * LINE for name, size in sizes.items()}

    @property
    def regions(self) -> dict[str, int]:
        at_points = {n: size * (POINTS if n == "filters" else POINTS**2) for n, size in self._points.items()}
        return super().regions | {"sums": SIDE**2 * self.panels.width, "tiles": self._listed} | at_points

    def write_task(self, b: Builder, task: Task) -> None:
        block, panels, scratch = self._patch.block(b, task.number // self._chunks), self.panels, task.scratch
        with b.when(self._is_new_block(task)):
            self._stage(b, task, block, Columns(0, self.channels))
            self._transform_inputs(b, task, block)
        count = math.prod(block.counts)
        with b.loop(*self._own_panels(b, task)[:2]) as panel:
            packed = task.buffers[-1] + panel * panels.size
            self._multiply_at_points(b, task, count, panel, packed)
            columns = Columns(0, panels.columns)
            if panels.count > 1:
                start = panel * panels.width
                columns = Columns(
                    start, (start + panels.width).least(panels.columns), panels.columns % b.lanes > 0
                )
            with b.loop(0, count) as unit:
                products = scratch["products"] + unit * panels.width
                used = columns.stop - columns.start
                flag = b.call(
                    OutputTransform(self.isa),
                    products,
                    self._points["products"],
                    used,
                    scratch["sums"],
                    panels.width,
                )
                with b.when(flag > 0):
                    self._directly(b, task, unit, packed)
                place = self._unit(task, unit)
                with b.nest([SIDE, SIDE]) as (y, x):
                    slots, sums = (
                        [*[0] * (len(self.axes) - 2), y, x],
                        scratch["sums"] + (y * SIDE + x) * panels.width,
                    )
                    self._epilogue(b, task, place, slots, columns, sums)

    def _transform_inputs(self, b: Builder, task: Task, block: Block) -> None:
        patch, scratch, outer = self._patch, task.scratch, self.axes[:-2]
        extents = [axis.extent(count) for axis, count in zip(outer, block.counts, strict=False)]
        with b.nest([*extents, *block.counts[-2:]]) as places:
            tile = scratch["patch"] + dot(places, [*patch.pitches[:-2], *patch.unit_pitches[-2:]])
            target = scratch["inputs"] + dot(places, self._tile_pitches)
            b.call(
                InputTransform(self.isa),
                tile,
                *patch.tap_pitches[-2:],
                self.channels,
                target,
                self._points["inputs"],
            )
        steps = [*(axis.unit_step for axis in outer), 1, 1]
        rows, count = scratch["tiles"].of(I32), b.variable(b.index(0))
        with b.nest(block.counts) as places:
            offset = dot(
                places, [step * pitch for step, pitch in zip(steps, self._tile_pitches, strict=True)]
            )
            (rows + count.value).store(b.index(offset).resized(I32))
            count.value += 1
        with b.loop(0, MAX_HEIGHT) as spare:
            (rows + (count.value + spare)).store(0)

    def _multiply_at_points(self, b: Builder, task: Task, count: Index, panel: Int, packed: Pointer) -> None:
        panels, scratch, points = self.panels, task.scratch, self._points
        size, outer = self.channels * panels.width, self.taps[:-2]
        windows = [taps.window for taps in outer]
        in_tiles = [
            axis.tap_step * pitch for axis, pitch in zip(self.axes[:-2], self._tile_pitches, strict=False)
        ]
        starts = [
            (dot([p for p, _ in pairs], in_tiles), dot([w for _, w in pairs], pitches_of(windows, size)))
            for pairs in itertools.product(*(taps.slots[0] for taps in outer))
        ]
        runs = Runs(b.table(starts), len(starts), self.channels)
        is_mirrored = (0, 0) not in self.taps[-1].slots[0]
        tile, fetched = Tile(self.isa, self.height, panels.vectors, 1, panels.width), b.variable(b.index(0))
        with b.loop(0, POINTS) as row:
            with b.nest([math.prod(windows)]) as (plane,):
                taps, pitch = packed + (plane * 9 + 8 * is_mirrored) * size, -size if is_mirrored else size
                target = scratch["filters"] + plane * size
                b.call(FilterTransform(self.isa), taps, pitch, size, row, target, points["filters"])
            with b.loop(0, POINTS) as column, b.loop(0, count, self.height) as top:
                point, filters = row * POINTS + column, scratch["filters"] + column * points["filters"]
                inputs = scratch["inputs"] + point * points["inputs"]
                products = scratch["products"] + (point * points["products"] + top * panels.width)
                ahead = (fetched.value < panels.size).select(packed + (fetched.value + panels.size), filters)
                fetched.value += self._depth * LINE
                for each in by_width(b, tile, panels, panel):
                    each.call(b, inputs, scratch["tiles"] + top, filters, runs, products, panels.width, ahead)

    def _directly(self, b: Builder, task: Task, unit: Int, packed: Pointer) -> None:
        panels, (down, across) = self.panels, self._patch.tap_pitches[-2:]
        (table,), depth, a_step = self._runs()
        runs, rows = Runs(b.table(table), len(table), depth), b.table(np.arange(SIDE) * across)
        tile = Tile(self.isa, SIDE, panels.vectors, a_step, panels.width)
        first = task.scratch["patch"] + (task.scratch["rows"].of(I32) + unit).index()
        with b.loop(0, SIDE) as y:
            sums = task.scratch["sums"] + y * (SIDE * panels.width)
            tile.call(b, first + y * down, rows, packed, runs, sums, panels.width)
