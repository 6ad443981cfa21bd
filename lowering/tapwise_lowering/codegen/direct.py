"""Matrix products and direct convolutions: grouped, dilated and transposed, with an epilogue."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple, Self

import numpy as np

from tapwise_lowering.codegen.builder import Builder
from tapwise_lowering.codegen.formula import LOAD, Columns, Count, Formula, Load, Row, Source
from tapwise_lowering.codegen.kernel import LINE, Kernel, Task, ceil_div, dot, even_part, pitches_of, unravel
from tapwise_lowering.codegen.patch import (
    Axis,
    Block,
    Patch,
    Sizes,
    cheapest,
    pixel_pitch,
    staging_cycles,
)
from tapwise_lowering.codegen.runs import RunTable, Taps, share_inside
from tapwise_lowering.codegen.tile import MAX_HEIGHT, Panels, Runs, Tile
from tapwise_lowering.codegen.values import I32, Bool, Float, Index, Int, Pointer, all_of

CHUNK = 32 << 10
"""Floats of the filter that one task works with. They stay in the second-level cache, beside the patch."""
PATCH = 96 << 10
MAX_UNITS = 1024
MAX_COLUMNS = 512
"""Of one task, so that a tile's sums stay in the first-level cache until the epilogue."""
SKIPS_BELOW = 0.95
"""The share of the products that meet no padding. With more, it costs more to look for the others."""


class Chunk(NamedTuple):
    """A task's panels, and their columns."""

    start: Index
    stop: Index
    columns: Columns


class Rows(NamedTuple):
    """Of one tile: some of a block's units, and which of its outputs each gives."""

    start: Int
    stop: Int
    slots: Sequence[Index]


@dataclass(frozen=True)
class Direct(Kernel):
    """Its last input is the packed filter. A task is one block of outputs, for one chunk of the panels."""

    axes: tuple[Axis, ...]
    taps: tuple[Taps, ...]
    channels: int
    panels: Panels
    source: Source
    epilogue: Formula
    batched: bool = False
    """Whether each index of the first axis has a filter of its own."""
    height: int = 1

    def planned(self) -> tuple[Self, float]:
        """With its blocks and its tiles' height, and about how many cycles it takes."""
        axes = self.axes[1:] if self.batched else self.axes
        blocked, cycles = cheapest(axes, self._cycles)
        units = math.prod(axis.block for axis in blocked)
        height = min(self.panels.heights, key=lambda h: self._tile_cycles(units, h))
        return replace(self, axes=(*self.axes[: self.batched], *blocked), height=height), cycles

    def _tile_cycles(self, units: Any, height: int) -> Any:
        """For one panel."""
        steps = self.panels.depth * (self._useful if self._skips else 1)
        return np.ceil(units / height) * (steps * self.panels.cycles(height) + 30)

    @cached_property
    def _useful(self) -> float:
        return share_inside(self.axes, MAX_HEIGHT)

    @property
    def _skips(self) -> bool:
        """Whether each tile leaves out the runs that meet only padding, as most of a dilated layer's do."""
        return self._useful < SKIPS_BELOW

    def _products(self, units: Any) -> Any:
        return reduce(np.minimum, (self._tile_cycles(units, height) for height in self.panels.heights))

    def _cycles(self, sizes: Sizes) -> tuple[Any, Any]:
        units, pixels = math.prod(sizes.units), math.prod(sizes.extents)
        fetching = self.panels.size / LINE * 2 * (self._chunks > 1)
        task = (self._products(units) + units * self.panels.vectors * 4 + fetching) * self._chunk + 200
        staging = staging_cycles(sizes, self._staged, self.isa.lanes)
        room = max(PATCH, MAX_HEIGHT * 2 * self.panels.depth * self.panels.groups)
        fits = (units == 1) | ((units <= MAX_UNITS) & (pixels * self._staged <= room))
        each = task * self._chunks + staging
        return np.where(fits, each, np.inf), task + staging

    @property
    def _columns(self) -> int:
        return self.panels.groups * self.panels.columns

    @property
    def _group_channels(self) -> int:
        return self.channels // self.panels.groups

    def _first_channel(self, panel: Int) -> Index:
        """That a panel's group reads."""
        return panel // self.panels.each * self._group_channels if self.panels.groups > 1 else 0

    @cached_property
    def _chunk(self) -> int:
        """Panels in a task."""
        panels = self.panels
        return even_part(panels.count, min(CHUNK // panels.size, MAX_COLUMNS // panels.width))

    @property
    def _chunks(self) -> int:
        return ceil_div(self.panels.count, self._chunk)

    @property
    def _staged(self) -> int:
        """Channels in the patch."""
        return self.channels

    @property
    def source_shape(self) -> tuple[int, ...]:
        return (*(axis.size for axis in self.axes), self.channels)

    @cached_property
    def _plain_source(self) -> Load | None:
        """If the source is one array, with its channels side by side."""
        steps = [step for formula in self.source for step in formula.steps]
        if [step.op for step in steps] != [LOAD]:
            return None
        load: Load = steps[0].detail
        return load if self.source[0].columns(load) in ((), ((self.channels, 1, ()),)) else None

    @cached_property
    def _in_place(self) -> Load | None:
        """The source, if the product can read it where it lies."""
        return self._plain_source if all(axis.is_plain for axis in self.axes) else None

    @cached_property
    def _patch(self) -> Patch:
        return Patch(self.axes, pixel_pitch(self._staged))

    @property
    def _pitch(self) -> int:
        """Of the sums."""
        return self._chunk * self.panels.width

    @property
    def _listed(self) -> int:
        return self._patch.units + MAX_HEIGHT

    @property
    def tasks(self) -> int:
        return self._patch.blocks * self._chunks

    @property
    def outputs(self) -> Sequence[int]:
        return [math.prod(axis.outputs for axis in self.axes) * self.epilogue.width] * len(
            self.epilogue.results
        )

    @property
    def regions(self) -> dict[str, int]:
        return {
            "sums": self.height * self._pitch,
            "rows": self._listed,
            "units": self._listed * len(self.axes),
            "runs": self._runs.scratch,
            "patch": 0 if self._in_place else self._patch.size,
        }

    def write_task(self, b: Builder, task: Task) -> None:
        block = self._patch.block(b, task.number // self._chunks)
        chunk = self._own_chunk(b, task)
        with b.when(self._is_new_block(task)):
            self._stage(b, task, block)
        count, (depth, a_step), panels = math.prod(block.counts), self._along_run, self.panels
        tile = Tile(self.isa, self.height, panels.vectors, a_step, panels.width, is_column=panels.narrow)
        with b.loop(0, count, self.height) as top, b.nest([len(self._runs.phases)]) as (phase,):
            slots = unravel(b.index(phase), [axis.slots for axis in self.axes])
            rows = Rows(top, (top + self.height).least(count), slots)
            if self._skips:
                runs = Runs(*self._useful_runs(b, task, rows, phase), depth)
            else:
                runs = Runs(*self._runs.all(b, phase, self._patch.tap_pitches), depth)
            self._multiply(b, task, tile, rows, runs, chunk)
            self._finish(b, task, rows, chunk.columns)

    def _is_new_block(self, task: Task) -> Bool:
        return ~(task.previous // self._chunks).equals(task.number // self._chunks)

    def _own_chunk(self, b: Builder, task: Task) -> Chunk:
        panels = self.panels
        if self._chunks == 1:
            return Chunk(0, panels.count, Columns(0, self._columns))
        first = task.number % self._chunks * self._chunk
        last = (first + self._chunk).least(panels.count)
        stop = b.index(panels.first_column(last)).least(self._columns)
        return Chunk(first, last, Columns(panels.first_column(first), stop, panels.columns % b.lanes > 0))

    def _stage(self, b: Builder, task: Task, block: Block) -> None:
        """Also lists the block's units, and where the product finds each one's first sample."""
        if not self._in_place:
            self._patch.stage(
                b, block, self.source, task.buffers, Columns(0, self.channels), task.scratch["patch"]
            )
        rows, listed = task.scratch["rows"].of(I32), task.scratch["units"].of(I32)
        count = b.variable(b.index(0))
        with b.nest(block.counts) as places:
            units = [first + place for first, place in zip(block.firsts, places, strict=True)]
            if load := self._in_place:
                offset = load.indexing.at(b, self.source_shape, units)
            else:
                offset = dot(places, self._patch.unit_pitches)
            (rows + count.value).store(b.index(offset).resized(I32))
            for number, unit in enumerate(units):
                (listed + (count.value * len(units) + number)).store(b.index(unit).resized(I32))
            count.value += 1
        with b.loop(0, MAX_HEIGHT) as spare:  # the last tile repeats the first row
            (rows + (count.value + spare)).store(rows.ints())

    @property
    def _tap_depth(self) -> int:
        return self.panels.depth // math.prod(taps.window for taps in self.taps)

    @property
    def _is_one_run(self) -> bool:
        """Whether the last axis of the window is one even stretch, in the patch and in the filter."""
        last = self.taps[-1]
        is_in_order = last.slots == (tuple((n, n) for n in range(last.window)),)
        return is_in_order and self._tap_depth in (1, self._patch.tap_pitches[-1])

    @property
    def _along_run(self) -> tuple[int, int]:
        """Its depth, and its step in the patch."""
        if not self._is_one_run:
            return self._tap_depth, 1
        return self._tap_depth * self.taps[-1].window, self._patch.tap_pitches[-1] // self._tap_depth

    @cached_property
    def _runs(self) -> RunTable:
        return RunTable.of(self.taps, self._tap_depth * self.panels.width, self._is_one_run)

    def _useful_runs(self, b: Builder, task: Task, rows: Rows, phase: Index) -> tuple[Pointer, Int]:
        axes = self.axes[:-1] if self._is_one_run else self.axes
        checked = [n for n, axis in enumerate(axes) if axis.is_padded]
        first = self._unit(task, rows.start)
        ends = {n: [b.variable(b.index(first[n])) for _ in range(2)] for n in checked}
        with b.loop(rows.start + 1, rows.stop) as number:
            unit = self._unit(task, number)
            for n, (low, high) in ends.items():
                low.value, high.value = low.value.least(unit[n]), high.value.most(unit[n])

        def find(taps: Sequence[Int]) -> tuple[Bool | bool, Index]:
            checks = [self.axes[n].meets(low.value, high.value, taps[n]) for n, (low, high) in ends.items()]
            return all_of(checks), dot(taps, self._patch.tap_pitches)

        return self._runs.chosen(b, phase, find, task.scratch["runs"])

    def _own_filter(self, task: Task, rows: Rows, packed: Pointer, panels: Panels) -> Pointer:
        number = self._unit(task, rows.start)[0] if self.batched else 0
        return packed + number * (panels.count * panels.size)

    def _multiply(self, b: Builder, task: Task, tile: Tile, rows: Rows, runs: Runs, chunk: Chunk) -> None:
        panels, packed = self.panels, self._own_filter(task, rows, task.buffers[-1], self.panels)
        a = task.buffers[self._in_place.buffer] if self._in_place else task.scratch["patch"]
        offsets = task.scratch["rows"].of(I32) + rows.start
        with b.loop(chunk.start, chunk.stop) as panel:
            own = ahead = packed + panel * panels.size
            if self._in_place:  # the next tile's rows
                ahead = panel.equals(chunk.start).select(a + (offsets + self.height).index(), ahead)
            if self._chunks > 1:  # the first tiles each fetch a share of the next task's panel
                share = rows.start // self.height * (panels.depth * LINE)
                ahead = (share < panels.size).select(own + (share + self._chunk * panels.size), ahead)
            sums = task.scratch["sums"] + (panels.first_column(panel) - chunk.columns.start)
            for each in by_width(b, tile, panels, panel):
                each.call(b, a + self._first_channel(panel), offsets, own, runs, sums, self._pitch, ahead)

    def _finish(self, b: Builder, task: Task, rows: Rows, columns: Columns) -> None:
        with b.loop(rows.start, rows.stop) as unit:
            sums = task.scratch["sums"] + (unit - rows.start) * self._pitch
            self._epilogue(b, task, self._unit(task, unit), rows.slots, columns, sums)

    def _unit(self, task: Task, number: Int) -> list[Index]:
        listed = task.scratch["units"].of(I32) + number * len(self.axes)
        return [(listed + n).index() if axis.units > 1 else 0 for n, axis in enumerate(self.axes)]

    def _epilogue(
        self,
        b: Builder,
        task: Task,
        unit: Sequence[Index],
        slots: Sequence[Index],
        columns: Columns,
        sums: Pointer,
    ) -> None:
        """Of one output pixel, whose first sum is at `sums`."""
        shape, place = [axis.outputs for axis in self.axes], [*map(Axis.output, self.axes, unit, slots)]
        checks = [
            b.index(index) < axis.outputs
            for index, axis in zip(place, self.axes, strict=True)
            if axis.units * axis.slots > axis.outputs
        ]
        with b.when(all_of(checks)):
            pixel = dot(place, pitches_of(shape, self.epilogue.width))

            def sink(result: int, column: Index, count: Count, value: Float) -> None:
                (task.outputs[result] + pixel + column).store(value, count)

            Row(b, task.buffers, shape, place, sums + -1 * columns.start).run(self.epilogue, columns, sink)


def by_width(b: Builder, tile: Tile, panels: Panels, panel: Int) -> Iterator[Tile]:
    """The caller's body is emitted for the tile, and again for a group's last panel if that is narrower."""
    if panels.last_vectors == panels.vectors:
        yield tile
        return
    is_last = (panel % panels.each).equals(panels.each - 1)
    with b.when(~is_last):
        yield tile
    with b.when(is_last):
        yield replace(tile, vectors=panels.last_vectors)
