"""A convolution whose every output channel comes from its own input channel alone.

It has few multiply-adds for each sample, so a copy or a second load of one would cost as much as they do.
A strip of outputs along the last axis therefore loads each sample once, and from where it lies if it can.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from tapwise_lowering.codegen.builder import Builder
from tapwise_lowering.codegen.direct import PATCH, Direct
from tapwise_lowering.codegen.formula import Columns, Count, Load, round_up
from tapwise_lowering.codegen.kernel import Task, dot, even_part, unravel
from tapwise_lowering.codegen.patch import Sizes, are_inside, cheapest
from tapwise_lowering.codegen.runs import ONE_TAP
from tapwise_lowering.codegen.values import I32, Bool, Index, Int, Pointer, all_of

MAX_STRIP = 14
MAX_UNROLLED = 13
"""Places in the window's last axis. A longer one is a loop, as the other axes are."""
MAX_EDGES = 8
"""Strips that reach into the padding. Each has code of its own."""


class Strip(NamedTuple):
    units: int
    inside: range | None = None
    """The places that it may read, if not all. The others are padding."""


@dataclass(frozen=True)
class Depthwise(Direct):
    """Its `height` is the units in a strip. A task is one block of outputs, for one panel."""

    def planned(self) -> tuple[Self, float]:
        (*outer, last), cycles = cheapest(self.axes, self._cycles)
        height = even_part(last.block, min(MAX_STRIP, self.isa.registers - 2 - min(len(self._unrolled), 7)))
        axes = (*outer, replace(last, block=round_up(last.block, height)))
        return replace(self, axes=axes, height=height), cycles

    def _cycles(self, sizes: Sizes) -> tuple[Any, Any]:
        units, pixels, panels = math.prod(sizes.units), math.prod(sizes.extents), self.panels
        rows = math.prod(sizes.units[:-1]) * 60
        task = rows + panels.vectors * (units * (panels.depth / 2 + 4) + pixels * 3) + 200
        return task * self._chunks + 1e30 * ((units > 1) & (pixels * self._staged > PATCH)), task

    @cached_property
    def _chunk(self) -> int:
        return 1

    @property
    def _staged(self) -> int:
        return self.panels.width

    @cached_property
    def _unrolled(self) -> tuple[tuple[int, int], ...]:
        """The pairs of the last axis, if a strip has them in its code."""
        first, *others = self.taps[-1].slots
        return () if others or len(first) > MAX_UNROLLED else first

    @cached_property
    def _edges_of_row(self) -> dict[int, Strip]:
        """By its first unit, each strip that is short or reaches into the padding."""
        axis, edges = self.axes[-1], {}
        starts = range(0, axis.units, self.height)
        for start in (*starts[: MAX_EDGES + 1], *starts[-MAX_EDGES - 1 :]):
            units, origin = min(self.height, axis.units - start), start * axis.stride + axis.first
            reach = (units - 1) * axis.stride + axis.span
            if units < self.height or origin < 0 or origin + reach > axis.size:
                edges[start] = Strip(units, range(-origin, axis.size - origin))
        return edges

    @cached_property
    def _in_place(self) -> Load | None:
        if not (load := self._plain_source) or not self._unrolled or len(self._edges_of_row) > MAX_EDGES:
            return None
        along = load.indexing.axes(self.source_shape)[-2]
        return load if len(along) <= 1 and not any(factor.table for factor in along) else None

    @property
    def _is_one_run(self) -> bool:
        return bool(self._unrolled)

    @property
    def regions(self) -> dict[str, int]:
        return {
            "sums": self.height * self._pitch,
            "runs": self._runs.scratch,
            "patch": 0 if self._in_place else self._patch.size,
        }

    def write_task(self, b: Builder, task: Task) -> None:
        block, chunk = self._patch.block(b, task.number // self._chunks), self._own_chunk(b, task)
        columns = chunk.columns
        if not self._in_place:
            self._patch.stage(b, block, self.source, task.buffers, columns, task.scratch["patch"])
        panel, first = task.buffers[-1] + chunk.start * self.panels.size, block.firsts[-1]
        with b.nest([*block.counts[:-1], len(self._runs.phases)]) as (*places, phase):
            outer = [start + place for start, place in zip(block.firsts, places, strict=False)]
            runs = self._list_runs(b, task, outer, places, phase)
            slots = unravel(b.index(phase), [axis.slots for axis in self.axes])
            with b.loop(first, stop := first + block.counts[-1], self.height) as start:
                self._multiply_strip(b, task, start, first, runs, panel, columns)
                with b.loop(start, (start + self.height).least(stop)) as unit:
                    sums = task.scratch["sums"] + (unit - start) * self._pitch
                    self._epilogue(b, task, [*outer, unit], slots, columns, sums)

    def _list_runs(
        self, b: Builder, task: Task, units: Sequence[Index], places: Sequence[Index], phase: Index
    ) -> Int:
        """Of one row of outputs: offsets into the source and the panel. Gives their number."""

        def find(taps: Sequence[Int]) -> tuple[Bool | bool, Index]:
            if not (load := self._in_place):
                return True, dot(places, self._patch.unit_pitches[:-1]) + dot(taps, self._patch.tap_pitches)
            outer = zip(self.axes, units, taps, strict=False)
            samples = [tap * axis.dilation + axis.origin(unit) for axis, unit, tap in outer]
            is_inside = are_inside(b, self.axes, samples)
            if isinstance(is_inside, Bool):  # the indexing may read a table
                samples = [is_inside.select(sample, 0) for sample in samples]
            return is_inside, load.indexing.at(b, self.source_shape, samples)

        return self._runs.chosen(b, phase, find, task.scratch["runs"])[1]

    def _multiply_strip(
        self, b: Builder, task: Task, start: Int, first: Index, runs: Int, panel: Pointer, columns: Columns
    ) -> None:
        axis, special = self.axes[-1], dict[int, Strip]()
        if load := self._in_place:
            along = load.indexing.axes(self.source_shape)[-2]
            steps, pitch = (axis.stride, axis.dilation), along[0].stride if along else 0
            x, special = task.buffers[load.buffer] + axis.origin(start) * pitch, self._edges_of_row
        else:
            steps, pitch = (axis.unit_step, axis.tap_step), self._patch.pitch
            x = task.scratch["patch"] + ((start - first) * (axis.unit_step * pitch) - columns.start)

        def multiply(strip: Strip, column: Index, count: Count) -> None:
            sums = [b.variable(b.vector(0)) for _ in range(strip.units)]
            with b.loop(0, runs) as run:
                in_x, in_panel = (
                    (task.scratch["runs"].of(I32) + (2 * run + side)).index() for side in (0, 1)
                )
                samples, weights = x + (in_x + column), panel + (in_panel + (column - columns.start))
                pairs = self._unrolled or ONE_TAP.slots[0]
                factors = {w: (weights + w * self.panels.width).floats(b.lanes) for _, w in pairs}
                uses = sorted(
                    (n * steps[0] + p * steps[1], n, w) for n in range(strip.units) for p, w in pairs
                )
                for place, own in itertools.groupby(uses, lambda use: use[0]):
                    if strip.inside is None or place in strip.inside:
                        sample = (samples + place * pitch).floats(b.lanes, count)
                        for _, n, w in own:
                            sums[n].value = sample.fma(factors[w], sums[n].value)
            for n, total in enumerate(sums):
                (task.scratch["sums"] + (column + n * self._pitch - columns.start)).store(total.value)

        cases: list[tuple[Bool | bool, Strip]] = [(start.equals(at), own) for at, own in special.items()]
        if len(special) * self.height < axis.units:
            cases.append((all_of([~start.equals(at) for at in special]), Strip(self.height)))
        for is_it, strip in cases:
            with b.when(is_it):
                if load:
                    for column, count in columns.vectors(b):
                        multiply(strip, column, count)
                else:
                    with b.loop(columns.start, columns.stop, b.lanes) as column:
                        multiply(strip, column, None)
