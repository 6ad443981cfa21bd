"""Two batched products, with a formula such as a softmax between them. The scores never leave the cache."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from tapwise_lowering.codegen.builder import Builder
from tapwise_lowering.codegen.direct import Direct, Rows, by_width
from tapwise_lowering.codegen.formula import Columns, Count, Formula, Row
from tapwise_lowering.codegen.kernel import Task
from tapwise_lowering.codegen.tile import Panels, Runs, Tile
from tapwise_lowering.codegen.values import Float, Index, Pointer


@dataclass(frozen=True, kw_only=True)
class Attention(Direct):
    """Its last inputs are the packed values and the packed keys."""

    between: Formula
    values: Panels

    @cached_property
    def _chunk(self) -> int:
        """A task has whole rows of scores."""
        return self.panels.count

    def planned(self) -> tuple[Self, float]:
        planned, cycles = super().planned()
        return replace(planned, height=min(planned.height, self.values.heights[0])), cycles

    @property
    def regions(self) -> dict[str, int]:
        mixed = self.height * self.values.count * self.values.width
        return super().regions | {"kept": self.height * self.between.scratch(self.isa.lanes), "mixed": mixed}

    def _finish(self, b: Builder, task: Task, rows: Rows, columns: Columns) -> None:
        values, scratch, shape = self.values, task.scratch, [axis.outputs for axis in self.axes]
        # Each pass waits for the reduction before it, so all the rows take one pass before the next.
        for level in range(max(self.between.passes) + 1):
            with b.loop(rows.start, rows.stop) as unit:
                scores = scratch["sums"] + (unit - rows.start) * self._pitch
                kept = scratch["kept"] + (unit - rows.start) * self.between.scratch(b.lanes)
                row = Row(b, task.buffers, shape, self._unit(task, unit), scores, kept)
                row.run(self.between, columns, partial(_store, scores), only=level)

        packed, pitch = self._own_filter(task, rows, task.buffers[-2], values), values.count * values.width
        offsets, runs = b.table(np.arange(self.height) * self._pitch), Runs(b.table([0, 0]), 1, values.depth)
        tile = Tile(self.isa, self.height, values.vectors, 1, values.width)
        with b.loop(0, values.count) as panel:
            own, mixed = packed + panel * values.size, scratch["mixed"] + panel * values.width
            for each in by_width(b, tile, values, panel):
                each.call(b, scratch["sums"], offsets, own, runs, mixed, pitch)

        with b.loop(rows.start, rows.stop) as unit:
            mixed = scratch["mixed"] + (unit - rows.start) * pitch
            self._epilogue(b, task, self._unit(task, unit), rows.slots, Columns(0, values.columns), mixed)


def _store(row: Pointer, _: int, column: Index, __: Count, value: Float) -> None:
    (row + column).store(value)
