"""Elementwise work on one row of a kernel: what it reads its input through, or does to its result.

A kernel sees its arrays as rows, and computes along them in vectors. A reduction along the row ends a
pass over it, so a softmax or a layer norm is a formula of three passes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tapwise_lowering.codegen.builder import Builder, Variable
from tapwise_lowering.codegen.functions import COMPARISONS, FUNCTIONS, OF_BOOLS, REDUCTIONS, SELDOM
from tapwise_lowering.codegen.indexing import Factor, Factors, Indexing, NotIndexableError, offsets
from tapwise_lowering.codegen.values import I8, Float, Index, Int, Pointer, first_lanes

LOAD, CONSTANT, SUMS = "load", "constant", "sums"
"""The steps that take no operand. `SUMS` is the result of the kernel's product."""
FEW = 4
"""So many columns can be read one by one, and a vector can be picked from so many in a row."""
_STREAMED, _AHEAD, _ROWS_AHEAD = 1 << 14, 1024, 8
"""An array of so many floats is fetched at least so many floats, and so many rows, before it is read."""
_HELD = 8
"""Inputs whose addresses a task reads once."""

Count: TypeAlias = "Index | None"
"""The lanes of a vector that are in use, or None for all."""


class Load(NamedTuple):
    buffer: int
    indexing: Indexing
    is_bool: bool = False


class Step(NamedTuple):
    op: str
    operands: tuple[int, ...] = ()
    """Earlier steps."""
    detail: Any = None
    """A `Load`, or a constant as text: -0.0 equals 0.0, and must not share its kernel."""


@dataclass(frozen=True)
class Formula:
    width: int
    steps: tuple[Step, ...]
    results: tuple[int, ...]
    totals: tuple[int, ...] = ()
    """Reductions that are results too, with one value for the row."""

    @cached_property
    def uniform(self) -> list[bool]:
        """For each step, whether it is the same along the row."""
        flags: list[bool] = []
        for op, operands, detail in self.steps:
            if op == LOAD:
                flags.append(not any(f.stride or f.table for f in self.columns(detail)))
            else:
                flags.append(op in REDUCTIONS or (op != SUMS and all(flags[n] for n in operands)))
        return flags

    @cached_property
    def passes(self) -> list[int]:
        """For each step, the first pass that can have it."""
        levels: list[int] = []
        for op, operands, _ in self.steps:
            levels.append(max((levels[n] for n in operands), default=0) + (op in REDUCTIONS))
        return levels

    @cached_property
    def kept(self) -> list[int]:
        """The steps that a later pass reads from scratch memory."""
        steps, passes = self.steps, self.passes
        left = [
            n
            for step, level in zip(steps, passes, strict=True)
            if step.op not in REDUCTIONS
            for n in step.operands
            if passes[n] < level
        ]
        kept = set()
        while left:
            if self._is_bool(n := left.pop()):  # it is computed again
                left += steps[n].operands
            elif steps[n].operands and not self.uniform[n]:
                kept.add(n)
        return sorted(kept)

    @cached_property
    def reductions(self) -> list[int]:
        return [n for n, step in enumerate(self.steps) if step.op in REDUCTIONS]

    def branches(self, n: int) -> bool:
        return self.steps[n].op == SELDOM and self.uniform[self.steps[n].operands[0]]

    @cached_property
    def usual(self) -> set[int]:
        """The steps that every row needs."""
        found = {*self.results, *self.reductions, *self.kept}
        for n, step in reversed([*enumerate(self.steps)]):
            if n in found:
                found.update(step.operands[:2] if self.branches(n) else step.operands)
        return found

    def _is_bool(self, n: int) -> bool:
        op, operands, detail = self.steps[n]
        if op == "select_n":
            return self._is_bool(operands[1])
        return op in COMPARISONS or op in OF_BOOLS or (op == LOAD and detail.is_bool)

    @property
    def loads(self) -> list[Load]:
        return [step.detail for step in self.steps if step.op == LOAD]

    def unplaced(self) -> "Formula":
        def moved(load: Load) -> Load:
            return load._replace(buffer=0, indexing=load.indexing._replace(start=0))

        return replace(
            self, steps=tuple(s._replace(detail=moved(s.detail)) if s.op == LOAD else s for s in self.steps)
        )

    def columns(self, load: Load) -> Factors:
        return load.indexing.axes((self.width,))[0]

    def scratch(self, lanes: int) -> int:
        """Floats for one row: the kept steps, and then a vector for each reduction."""
        return len(self.kept) * round_up(self.width, lanes) + len(self.reductions) * lanes


Source: TypeAlias = tuple[Formula, ...]
"""Side by side along the row, as the parts of a concatenation are."""


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class Pattern(NamedTuple):
    """The offsets of a vector's lanes, and how far the next vector is."""

    lanes: tuple[int, ...]
    advance: int

    @classmethod
    def of(cls, columns: Factors, lanes: int, periodic: bool = True) -> "Pattern":
        """Unless it is `periodic`, a vector may start at any column."""
        width = math.prod(factor.size for factor in columns)
        if len(columns) <= 1 and not any(factor.table for factor in columns):
            stride = columns[0].stride if columns else 0
            found = cls(tuple(stride * lane for lane in range(min(lanes, width))), stride * lanes)
        elif not periodic:
            raise NotIndexableError
        elif width <= lanes:
            found = cls(tuple(offsets(columns).tolist()), 0)
        else:
            outer, inner = Indexing(0, columns).axes((width // (p := math.gcd(width, lanes)), p))
            if len(outer) > 1 or outer[0].table:
                raise NotIndexableError
            within = offsets((Factor(lanes // p, outer[0].stride), *inner))
            found = cls(tuple(within.tolist()), outer[0].stride * (lanes // p))
        if len(set(found._starts(lanes))) > 2 and width > FEW:
            raise NotIndexableError
        return found

    def _starts(self, lanes: int) -> list[int]:
        """For each lane, of the stretch of memory that it is picked from. A channel shuffle has two."""
        if min(self.lanes) >= 0 and max(self.lanes) < FEW * lanes:
            return [0] * len(self.lanes)
        starts: list[int] = []
        for offset in self.lanes:
            starts.append(next((start for start in starts if 0 <= offset - start < lanes), offset))
        return starts

    def read(self, b: Builder, row: Pointer, column: Index, count: Count) -> Any:
        def load(at: Pointer, lanes: int, count: Count) -> Any:
            return at.ints(lanes, count) if at.element == I8 else at.floats(lanes, count)

        lanes = b.lanes
        first = row + (
            column // lanes * self.advance if self.advance % lanes else column * (self.advance // lanes)
        )
        if self.lanes == tuple(range(len(self.lanes))):
            return load(first, lanes, count)
        starts, within = (np.pad(each, (0, lanes - len(each))) for each in (self._starts(lanes), self.lanes))
        vector = None
        for start in np.unique(starts).tolist():
            places = (within - start) * (is_own := starts == start)
            reach = [0, *np.maximum.accumulate(places + is_own).tolist()]
            needed = (b.table(reach) + count).index() if isinstance(count, Int) else reach[count or -1]
            span = load(first + start, max(2, 1 << (reach[-1] - 1).bit_length()), needed)
            own, merged = span.shuffle(places.tolist()), (np.arange(lanes) + lanes * is_own).tolist()
            vector = own if vector is None else vector.shuffle(merged, own)
        return vector


class Columns(NamedTuple):
    start: Index
    stop: Index
    ragged: bool = True
    """Whether the last vector may be partial."""

    def vectors(self, b: Builder) -> Iterator[tuple[Index, Count]]:
        """The caller's loop body is emitted for the whole vectors, and again for a partial one."""
        start, stop, lanes = self.start, self.stop, b.lanes
        rest = (stop - start) % lanes if self.ragged else 0
        if isinstance(whole := stop - start - rest, int) and whole <= lanes:
            if whole:
                yield start, None
        else:
            with b.loop(start, stop - rest, lanes) as column:
                yield column, None
        if rest != 0:
            with b.when(rest > 0):
                yield stop - rest, rest


Sink: TypeAlias = Callable[[int, Index, Count, Float], None]
"""Takes a result's number, a column, the lanes in use, and the vector."""


class Buffers:
    """A kernel's inputs, by number."""

    def __init__(self, addresses: Pointer, count: int) -> None:
        self._addresses, self._count = addresses, count
        self._first = [(addresses + n).pointer() for n in range(min(count, _HELD))]

    def __getitem__(self, number: Index) -> Pointer:
        if isinstance(number, int):
            number += self._count * (number < 0)
            if number < len(self._first):
                return self._first[number]
        return (self._addresses + number).pointer()


@dataclass
class Row:
    """Emits formulas for the row at `place`, in an array whose rows have the `shape`."""

    b: Builder
    buffers: Buffers
    shape: Sequence[int]
    place: Sequence[Index]
    sums: Pointer | None = None
    """Where the product's result has its column 0."""
    scratch: Pointer | None = None

    def each(self, source: Source, columns: Columns, sink: Sink) -> None:
        """Parts that differ only in where they read, as a dense block's do, share their code."""
        if len(source) == 1:
            self.run(source[0], columns, sink)
            return
        b, edge = self.b, 0
        for _, alike in groupby(source, key=Formula.unplaced):
            first, *_ = parts = list(alike)
            places = [(load.buffer, load.indexing.start) for part in parts for load in part.loads]
            with b.nest([len(parts)]) as (number,):
                own_edge, own = edge + number * first.width, None
                if len(parts) > 1:
                    table = b.table(places) + number * (2 * len(first.loads))
                    own = [
                        ((table + 2 * n).index(), (table + (2 * n + 1)).index())
                        for n in range(len(first.loads))
                    ]
                ragged = columns.ragged or bool(edge % b.lanes or first.width % b.lanes)
                span = Columns(0, first.width)
                if not (columns.start == 0 and columns.stop == sum(part.width for part in source)):
                    start, stop = b.index(columns.start - own_edge), b.index(columns.stop - own_edge)
                    span = Columns(start.most(0), stop.least(first.width), ragged)
                with b.when(span.start < span.stop):
                    self.run(first, span, partial(_shifted, sink, own_edge), own)
            edge += len(parts) * first.width

    def write(self, source: Source, columns: Columns, target: Pointer) -> None:
        """Its one result, with the first of the columns at `target`."""
        origin = target + -1 * columns.start
        self.each(source, columns, lambda _, column, count, value: (origin + column).store(value, count))

    def _address(self, load: Load, width: int, place: tuple[Index, Index]) -> Pointer:
        buffer = self.buffers[place[0]].of(I8) if load.is_bool else self.buffers[place[0]]
        return buffer + (
            load.indexing._replace(start=0).at(self.b, (*self.shape, width), self.place) + place[1]
        )

    def run(
        self,
        formula: Formula,
        columns: Columns,
        sink: Sink,
        places: Sequence[tuple[Index, Index]] | None = None,
        only: int | None = None,
    ) -> list[Float]:
        """Gives the formula's totals. `places` are each load's buffer and start, if not its own.

        With `only` one pass, the row's reductions wait in its scratch memory for the next.
        """
        b, steps, passes = self.b, formula.steps, formula.passes
        loads = {n: step.detail for n, step in enumerate(steps) if step.op == LOAD}
        places = places or [(load.buffer, load.indexing.start) for load in loads.values()]
        addresses = {
            n: partial(self._address, loads[n], formula.width, place)
            for n, place in zip(loads, places, strict=True)
        }
        rows = {n: address() for n, address in addresses.items() if n in formula.usual}
        known: dict[int, Any] = {}

        def kept(n: int, column: Index) -> Pointer:
            assert self.scratch is not None
            return self.scratch + (formula.kept.index(n) * round_up(formula.width, b.lanes) + column)

        def waiting(n: int) -> Pointer:
            assert self.scratch is not None
            return self.scratch + (formula.scratch(b.lanes) - (formula.reductions.index(n) + 1) * b.lanes)

        def value(n: int, level: int, memo: dict[int, Any], column: Index = 0, count: Count = None) -> Any:
            if n not in memo:
                op, operands, detail = steps[n]
                if op == LOAD:
                    memo[n] = self._load(formula, n, rows.get(n) or addresses[n](), column, count, level)
                elif op == CONSTANT:
                    memo[n] = b.vector(float(detail))
                elif op == SUMS:
                    assert self.sums is not None
                    memo[n] = (self.sums + column).floats(b.lanes)
                elif op in REDUCTIONS:
                    memo[n] = waiting(n).floats(b.lanes)
                elif n in formula.kept and passes[n] < level:
                    memo[n] = kept(n, column).floats(b.lanes)
                elif formula.branches(n):
                    which, usual = (value(each, level, memo, column, count) for each in operands[:2])
                    chosen = b.variable(usual)
                    with b.when(which.lane(0)):
                        chosen.value = value(operands[2], level, dict(memo), column, count)
                    memo[n] = chosen.value
                else:
                    memo[n] = FUNCTIONS[op](*(value(each, level, memo, column, count) for each in operands))
            return memo[n]

        for level in range(max(passes) + 1) if only is None else [only]:
            for n, each in enumerate(passes):
                if each <= level and formula.uniform[n] and n in formula.usual:
                    value(n, level, known)
            ending = [n for n in formula.reductions if passes[n] == level + 1]
            if not ending and all(passes[n] != level for n in formula.results):
                continue
            totals = {n: _Total(b, steps[n].op) for n in ending}
            for column, count in columns.vectors(b):
                here = partial(value, level=level, memo=dict(known), column=column, count=count)
                for n in formula.kept:
                    if passes[n] == level:
                        kept(n, column).store(here(n))
                for n, total in totals.items():
                    total.add(here(steps[n].operands[0]), count)
                # All before any is stored, since a result may take the place of an input.
                results = {number: here(n) for number, n in enumerate(formula.results) if passes[n] == level}
                for number, vector in results.items():
                    sink(number, column, count, vector)
            known |= {n: total.result() for n, total in totals.items()}
            for n in totals if only is not None else ():
                waiting(n).store(known[n])
        return [known[n].lane(0) for n in formula.totals]

    def _load(self, formula: Formula, n: int, row: Pointer, column: Index, count: Count, level: int) -> Any:
        load, lanes = formula.steps[n].detail, self.b.lanes
        if formula.uniform[n]:
            vector = (row.ints() if load.is_bool else row.floats()).splat(lanes)
        else:
            pattern = Pattern.of(formula.columns(load), lanes)
            vector = pattern.read(self.b, row, column, count)
            if not level and pattern.advance == lanes and (ahead := _ahead(load.indexing, formula.width)):
                (row + (column + ahead)).prefetch()
        return vector.compare("!=", 0) if load.is_bool else vector


def _ahead(indexing: Indexing, width: int) -> int:
    """Floats from an element to one that should now be fetched. 0 if the cache holds the array, as a bias."""
    if math.prod(factor.size for factor in indexing.factors if factor.stride or factor.table) < _STREAMED:
        return 0
    rows = (indexing.axes((indexing.size // width, width))[0] or (Factor(1, width),))[-1]
    if rows.table and 3 * len(set(rows.table)) <= 2 * rows.size:  # enlarged, so most fetches would be repeats
        return 0
    pitch = max(rows.table or [0]) // rows.size or abs(rows.stride) or width
    return _AHEAD if pitch > _ROWS_AHEAD * _AHEAD else pitch * max(_ROWS_AHEAD, _AHEAD // pitch)


def _shifted(sink: Sink, edge: Index, result: int, column: Index, count: Count, value: Float) -> None:
    sink(result, column + edge, count, value)


class _Total:
    """A reduction along a row. Its order depends on the vector's width alone."""

    def __init__(self, b: Builder, op: str) -> None:
        self._b, self._op, self._start = b, op, REDUCTIONS[op][1]
        self._total: Variable[Float] = b.variable(b.vector(self._start))
        # An extreme that looked for NaN itself would make each turn wait three times as long for the last.
        self._has_nan = b.variable(b.vector(0).is_nan())

    def _combined(self, x: Float, y: Float) -> Float:
        if self._op == "reduce_sum":
            return x + y
        return (x > y if self._op == "reduce_max" else x < y).select(x, y)

    def add(self, vector: Float, count: Count) -> None:
        if count is not None:
            vector = first_lanes(vector.code, vector.lanes, count).select(vector, self._start)
        self._total.value = self._combined(self._total.value, vector)
        self._has_nan.value |= vector.is_nan()

    def result(self) -> Float:
        """In every lane."""
        total, lanes = self._total.value, self._b.lanes
        for bit in range(lanes.bit_length() - 1):
            total = self._combined(total, total.shuffle([lane ^ (1 << bit) for lane in range(lanes)]))
        return total if self._op == "reduce_sum" else self._has_nan.value.any().select(math.nan, total)
