"""Copies a view into panels for a product. One panel as wide as the rows is a plain transposition."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tapwise_lowering.codegen.builder import Builder, Routine
from tapwise_lowering.codegen.formula import Columns, round_up
from tapwise_lowering.codegen.indexing import Factor, Factors, Indexing, NotIndexableError, offset_at
from tapwise_lowering.codegen.kernel import Kernel, Task, ceil_div, even_part, unravel
from tapwise_lowering.codegen.values import Index, Int, Pointer

HEIGHT, WIDTH = 128, 64
"""Of a piece that is transposed in the first-level cache."""
TASK = 16 << 10


@dataclass(frozen=True)
class Transpose(Routine):
    """One vector's rows, of any length, to as many vectors."""

    parameters = (Pointer, Int, Pointer)

    def write(self, b: Builder) -> None:
        (source, length, target), lanes = b.arguments, b.lanes
        low, high = ([n // 2 + half + n % 2 * lanes for n in range(lanes)] for half in (0, lanes // 2))
        with b.loop(0, length, lanes) as at:
            rows = [(source + at + n * HEIGHT).floats(lanes) for n in range(lanes)]
            for _ in range(lanes.bit_length() - 1):  # each perfect shuffle moves one bit from row to lane
                pairs = zip(rows, rows[lanes // 2 :], strict=False)
                rows = [x.shuffle(half, y) for x, y in pairs for half in (low, high)]
            for n, row in enumerate(rows):
                (target + (at + n) * WIDTH).store(row)


class _Rows(NamedTuple):
    """In the order of the source's memory, as [outer, run]."""

    shape: tuple[int, int]
    source: Indexing
    target: Indexing


@dataclass(frozen=True)
class Pack(Kernel):
    """From [groups, depth, columns] to [groups, panels, depth, width]. Zeros fill the last panel."""

    indexing: Indexing
    shape: tuple[int, int, int]
    width: int

    def check(self) -> None:
        """Raises `NotIndexableError` unless the source is contiguous along the columns or some rows."""
        for indexing in self._rows[1:]:
            indexing.axes(self._rows.shape)

    @property
    def _panels(self) -> int:
        return ceil_div(self.shape[2], self.width)

    @property
    def _columns(self) -> Factors:
        return self.indexing.axes(self.shape)[2]

    @property
    def _is_contiguous(self) -> bool:
        return self._columns in ((), (Factor(self.shape[2], 1),))

    @cached_property
    def _rows(self) -> _Rows:
        (groups, depth, _), axes = self.shape, self.indexing.axes(self.shape)
        factors = [*axes[0], *axes[1]]
        source = Indexing.of(self.indexing.start, [factors])
        target = Indexing.of(
            0, [[Factor(groups, self._panels * depth * self.width), Factor(depth, self.width)]]
        )
        if self._is_contiguous:
            return _Rows((groups, depth), source, target)
        sizes = [factor.size for factor in factors]
        order = sorted(
            range(len(sizes)), key=lambda n: -factors[n].stride if factors[n].stride > 0 else -math.inf
        )
        source, target = source.transposed(sizes, order), target.transposed(sizes, order)
        if not source.factors or source.factors[-1].stride != 1:
            raise NotIndexableError
        return _Rows((groups * depth // source.factors[-1].size, source.factors[-1].size), source, target)

    @cached_property
    def _grid(self) -> tuple[int, int, int, int]:
        """Of the pieces: outer rows, panels, pieces across a panel, and pieces along the run."""
        outer, run = self._rows.shape
        return outer, self._panels, ceil_div(self.width, WIDTH), ceil_div(run, HEIGHT)

    @property
    def _pieces(self) -> int:
        """In a task."""
        return even_part(math.prod(self._grid), TASK // (min(self._rows.shape[1], HEIGHT) * WIDTH))

    @property
    def tasks(self) -> int:
        return ceil_div(math.prod(self._grid), self._pieces)

    @property
    def outputs(self) -> Sequence[int]:
        return [self.shape[0] * self._panels * self.shape[1] * self.width]

    @property
    def regions(self) -> dict[str, int]:
        return {"runs": self.isa.lanes * HEIGHT, "piece": HEIGHT * WIDTH}

    def write_task(self, b: Builder, task: Task) -> None:
        rows, (_, depth, total), lanes = self._rows, self.shape, b.lanes
        with b.loop(
            first := task.number * self._pieces, (first + self._pieces).least(math.prod(self._grid))
        ) as number:
            outer, panel, across, along = unravel(number, self._grid)
            top, left = along * HEIGHT, panel * self.width + across * WIDTH
            height = b.index(rows.shape[1] - top).least(HEIGHT)
            width = b.index(self.width - across * WIDTH).least(WIDTH) if self.width > WIDTH else self.width
            if not self._is_contiguous:
                run = task.buffers[0] + rows.source.at(b, rows.shape, (outer, top))
                self._transpose(b, task, run, height, left, width)
            target = task.outputs[0] + (panel * depth * self.width + across * WIDTH)
            with b.loop(0, height) as row:
                place = outer, top + row
                own = target + rows.target.at(b, rows.shape, place)
                for column, count in Columns(0, width, self.width % lanes > 0).vectors(b):
                    if self._is_contiguous:
                        source = task.buffers[0] + rows.source.at(b, rows.shape, place) + (left + column)
                        inside = (
                            b.index(total - left - column).least(lanes)
                            if total % self.width or count
                            else None
                        )
                        vector = source.floats(lanes, inside)
                    else:
                        vector = (task.scratch["piece"] + row * WIDTH + column).floats(lanes)
                    (own + column).store(vector, count)

    def _transpose(
        self, b: Builder, task: Task, run: Pointer, height: Int, left: Index, width: Index
    ) -> None:
        lanes, runs = b.lanes, task.scratch["runs"]
        with b.loop(0, width, lanes) as group:
            with b.loop(0, b.index(width - group).least(lanes)) as lane:
                inside, own = (column := left + group + lane) < self.shape[2], runs + lane * HEIGHT
                with b.when(inside):
                    source = run + offset_at(b, self._columns, column)
                    for at, count in Columns(0, height, self._rows.shape[1] % lanes > 0).vectors(b):
                        (own + at).store((source + at).floats(lanes, count))
                with b.when(~inside), b.loop(0, round_up(HEIGHT, lanes), lanes) as at:
                    (own + at).store(b.vector(0))
            b.call(Transpose(self.isa), runs, height, task.scratch["piece"] + group)
