"""The register-tile product. All matrix products, convolutions and their gradients are made of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tapwise_lowering.codegen.builder import Builder, Routine
from tapwise_lowering.codegen.formula import Columns, Count
from tapwise_lowering.codegen.isa import InstructionSet
from tapwise_lowering.codegen.kernel import LINE, ceil_div
from tapwise_lowering.codegen.values import I32, Float, Index, Int, Pointer

MAX_HEIGHT = 12
"""Each row takes a general register, and x86 has 16."""
IN_FLIGHT = 8
"""Independent sums that keep two multiply-add units busy."""
PANEL = 128 << 10
"""Floats of one panel, beyond which a narrower one stays in the second-level cache better."""
SMALL_PANEL, FROM_SECOND_LEVEL = 6 << 10, 2.75
"""Floats of a panel that stays in the first-level cache, and the cycles for each line of any other."""


class Runs(NamedTuple):
    """What is summed over: some runs of equal depth. Each starts at a pair of offsets, into a and into b."""

    starts: Pointer
    number: Index
    depth: Index


@dataclass(frozen=True)
class Tile(Routine):
    """sums[row, column] = Σ a[rows[row] + k · a_step] · b[k · b_step + column], over each run's k."""

    height: int
    vectors: int
    a_step: int
    b_step: int
    lanewise: bool = False
    """Whether a has columns too, as in the gradient of a depthwise filter."""
    accumulates: bool = False
    """Whether it adds to the sums that are there."""
    is_column: bool = False
    """Whether b is a single column, and the vectors lie along k. Both steps are then 1."""
    parameters = (Pointer, Pointer, Pointer, Pointer, Int, Int, Pointer, Int, Pointer)

    def call(
        self,
        b: Builder,
        a: Pointer,
        rows: Pointer,
        columns: Pointer,
        runs: Runs,
        sums: Pointer,
        pitch: int,
        ahead: Pointer | None = None,
    ) -> None:
        """`ahead` is memory that a later tile needs. One line of it is fetched at each k."""
        b.call(self, a, rows, columns, *runs, sums, pitch, ahead or columns)

    def write(self, b: Builder) -> None:
        a, offsets, columns, starts, runs, depth, target, pitch, first_ahead = b.arguments
        lanes, ahead = b.lanes, b.variable(first_ahead)
        rows = [a + (offsets.of(I32) + row).index() for row in range(self.height)]
        sums = [[b.variable(b.vector(0)) for _ in range(self.vectors)] for _ in rows]
        with b.loop(0, runs) as run:
            a_start, b_start = ((starts.of(I32) + (2 * run + side)).index() for side in (0, 1))
            at = b.variable(columns + b_start)
            for k, count in self._steps(b, a_start, depth):
                factors = [(at.value + n * lanes).floats(lanes, count) for n in range(self.vectors)]
                for row, own in zip(rows, sums, strict=True):
                    scalar = None if self.lanewise or self.is_column else (row + k).floats().splat(lanes)
                    for n, total in enumerate(own):
                        x = scalar or (row + k + n * lanes).floats(lanes, count)
                        total.value = x.fma(factors[n], total.value)
                at.value += lanes if self.is_column else self.b_step
                if not self.accumulates:
                    ahead.value.prefetch()
                    ahead.value += LINE
        if self.is_column:
            totals = _sums_of_lanes([total.value for (total,) in sums])
            for row in range(self.height):
                (target + pitch * row).store(totals[row // lanes].lane(row % lanes))
            return
        for row, own in enumerate(sums):
            for n, total in enumerate(own):
                place = target + (pitch * row + n * lanes)
                place.store(total.value + place.floats(lanes) if self.accumulates else total.value)

    def _steps(self, b: Builder, start: Int, depth: Int) -> Iterator[tuple[Index, Count]]:
        if self.is_column:
            yield from Columns(start, start + depth).vectors(b)
        else:
            with b.loop(start, start + depth * self.a_step, self.a_step) as k:
                yield k, None


def _sums_of_lanes(vectors: list[Float]) -> list[Float]:
    """Each vector's sum, side by side."""
    lanes = vectors[0].lanes
    evens, odds = (range(first, 2 * lanes, 2) for first in (0, 1))
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [x.shuffle(evens, y) + x.shuffle(odds, y) for x, y in pairs]
    return vectors


@dataclass(frozen=True)
class Panels:
    """The second operand, packed as [groups, panels, depth, width]: a tile reads one panel in order."""

    isa: InstructionSet
    groups: int
    depth: int
    columns: int
    """Of one group."""
    narrow: bool = False
    """Whether each column is a panel, as suits a layer whose few outputs would fill no vector."""

    @cached_property
    def vectors(self) -> int:
        needed, widest = ceil_div(self.columns, self.isa.lanes), self.isa.registers // 8
        if widest * self.isa.lanes * self.depth > PANEL:
            widest = 2
        return ceil_div(needed, ceil_div(needed, widest))

    @property
    def width(self) -> int:
        return 1 if self.narrow else self.vectors * self.isa.lanes

    @property
    def each(self) -> int:
        """Panels in one group."""
        return ceil_div(self.columns, self.width)

    @property
    def count(self) -> int:
        return self.groups * self.each

    @property
    def size(self) -> int:
        """Of one panel."""
        return self.depth * self.width

    @property
    def last_vectors(self) -> int:
        """That are in use in a group's last panel."""
        return ceil_div(self.columns - (self.each - 1) * self.width, self.isa.lanes)

    @property
    def heights(self) -> Sequence[int]:
        """Of the tiles that fit the registers, beside one row of the panel and one value of a."""
        return range(min(MAX_HEIGHT, (self.isa.registers - 1) // self.vectors - 1), 0, -1)

    def cycles(self, height: int) -> float:
        """Of a tile, for one k. Two multiply-adds and two loads start in a cycle."""
        if self.narrow:  # each load is a whole vector, and the lanes are summed at the end
            return (max(height, IN_FLIGHT) + 1.5) / self.isa.lanes + 2 * height / self.depth
        fetching = FROM_SECOND_LEVEL * self.width / LINE * (self.size > SMALL_PANEL)
        return max(max(height * self.vectors, height + self.vectors + 1, IN_FLIGHT) / 2, fetching) + 0.5

    def first_column(self, panel: Index) -> Index:
        if self.groups == 1:
            return panel * self.width
        return panel // self.each * self.columns + panel % self.each * self.width
