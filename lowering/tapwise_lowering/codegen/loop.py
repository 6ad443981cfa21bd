"""Elementwise work with no product in it: norms, softmaxes, pools, resizes, and sums along or across rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from tapwise_lowering.codegen.builder import Builder
from tapwise_lowering.codegen.formula import Columns, Count, Row, Source
from tapwise_lowering.codegen.functions import REDUCTIONS
from tapwise_lowering.codegen.indexing import NotIndexableError
from tapwise_lowering.codegen.kernel import Kernel, Task, ceil_div, even_part, unravel
from tapwise_lowering.codegen.values import Float, Index

TASK = 16 << 10
"""Elements, or 64 KiB of each array."""
MIN_ROWS, MAX_ROWS = 32, 512
"""That a task reduces across: its partial result is small beside its input, and gathers little rounding."""


@dataclass(frozen=True)
class Loop(Kernel):
    """Its outputs are the formulas' results, and then their totals."""

    batch: int
    rows: int
    """In each of the batch."""
    source: Source
    across: tuple[str | None, ...]
    """For each result, any reduction across the rows. The caller finishes its [batch, parts, width]."""

    @property
    def width(self) -> int:
        return sum(formula.width for formula in self.source)

    @cached_property
    def _chunk(self) -> int:
        """Columns in a task."""
        if self.source[0].reductions:
            return self.width
        return even_part(self.width, TASK // (MIN_ROWS if any(self.across) else 1) * 2, self.isa.lanes)

    @cached_property
    def _height(self) -> int:
        rows = TASK // max(self._chunk, self.isa.lanes)
        return even_part(self.rows, min(max(rows, MIN_ROWS), MAX_ROWS) if any(self.across) else rows)

    @property
    def parts(self) -> int:
        return ceil_div(self.rows, self._height)

    @cached_property
    def _line(self) -> int:
        """So many rows in a row are an even stride apart, or at places from one table, in every array."""
        loads, rows = (
            [(f.width, load.indexing) for f in self.source for load in f.loads],
            self.batch * self.rows,
        )
        factors = [indexing.axes((rows, width))[0] for width, indexing in loads]
        line = math.gcd(rows, *(own[-1].size for own in factors if own))
        try:
            for width, indexing in loads:
                indexing.axes((rows // line, line, width))
        except NotIndexableError:
            return rows
        return line if line >= 4 else rows

    @property
    def _grid(self) -> tuple[int, int, int]:
        return self.batch, self.parts, ceil_div(self.width, self._chunk)

    @property
    def tasks(self) -> int:
        return math.prod(self._grid)

    @property
    def outputs(self) -> Sequence[int]:
        results = [self.batch * (self.parts if op else self.rows) * self.width for op in self.across]
        return [*results, *[self.batch * self.rows] * len(self.source[0].totals)]

    @property
    def regions(self) -> dict[str, int]:
        return {"kept": self.source[0].scratch(self.isa.lanes)}

    def write_task(self, b: Builder, task: Task) -> None:
        batch, part, chunk = unravel(task.number, self._grid)
        columns, line = Columns(0, self.width), self._line
        if self._chunk < self.width:
            start = b.index(chunk) * self._chunk
            columns = Columns(start, (start + self._chunk).least(self.width), self.width % b.lanes > 0)
        partial = (batch * self.parts + part) * self.width
        for output, op in zip(task.outputs, self.across, strict=False):
            for column, count in columns.vectors(b) if op else ():
                (output + partial + column).store(b.vector(REDUCTIONS[str(op)][1]), count)

        first = b.index(batch * self.rows + part * self._height)
        stop = (first + self._height).least((batch + 1) * self.rows)
        with (
            b.loop(first // line, (stop + (line - 1)) // line) as outer,
            b.loop((first - outer * line).most(0), (stop - outer * line).least(line)) as inner,
        ):
            number = outer * line + inner

            def sink(result: int, column: Index, count: Count, value: Float) -> None:
                op = self.across[result]
                at = task.outputs[result] + (partial if op else number * self.width) + column
                at.store(REDUCTIONS[op][0](at.floats(b.lanes, count), value) if op else value, count)

            shape = self.batch * self.rows // line, line
            row = Row(b, task.buffers, shape, (outer, inner), scratch=task.scratch["kept"])
            if len(self.source) > 1:
                row.each(self.source, columns, sink)
            else:
                totals = row.run(self.source[0], columns, sink)
                for output, total in zip(task.outputs[len(self.across) :], totals, strict=True):
                    (output + number).store(total)
