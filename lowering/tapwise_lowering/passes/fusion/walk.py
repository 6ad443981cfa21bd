"""Collects one kernel's formulas, from its results down to the arrays that are stored.

A node that the kernel should not compute itself is noted as missing. The caller stores it, and walks again.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from tapwise_lowering.codegen.formula import CONSTANT, FEW, LOAD, SUMS, Formula, Load, Pattern, Source, Step
from tapwise_lowering.codegen.functions import COSTLY, REDUCTIONS
from tapwise_lowering.codegen.indexing import Factor, Factors, Indexing, NotIndexableError, offsets
from tapwise_lowering.passes.fusion import nodes
from tapwise_lowering.passes.fusion.nodes import (
    BROADCAST,
    CHOOSE,
    OPAQUE,
    PRODUCT,
    RESHAPE,
    TAKE,
    VIEWS,
    Node,
    Shape,
)

MAX_READS = 1.3
"""Of each element of a value that is computed anew through every view of it."""
MAX_RECOMPUTED = 48
"""Ops. A function of one stored array is computed again by each reader, which is quicker than memory."""
COSTLY_OPS = 16
"""What an exponential counts as."""
MIN_PARTS, MAX_PARTS = 10, 64
"""That a row may have, however narrow they are, and however wide."""

Chain = tuple[Node, ...]
"""The views and choices between a node and the kernel's result, the nearest first."""


class _SplitError(Exception):
    """The row has parts that come from different arrays."""

    def __init__(self, cuts: Any) -> None:
        self.cuts = cuts


@dataclass
class Walk:
    lanes: int
    shape: Shape
    """The kernel's rows, and last their width."""
    buffers: list[Node] = field(default_factory=list)
    """The stored nodes that the kernel reads."""
    goal: Node | None = None
    """The one that the kernel is there to store."""
    static: bool = False
    """Whether the kernel runs at load."""
    product: Node | None = None
    """The one whose epilogue this is."""
    reduces: bool = False
    """Whether the kernel sees whole rows."""
    periodic: bool = False
    """Whether its vectors start at whole multiples of their width."""
    missing: list[Node] = field(default_factory=list)
    inlined: dict[Node, None] = field(default_factory=dict)
    """The nodes whose every element the kernel computes."""
    through_views: set[Node] = field(default_factory=set)
    """Its other nodes."""
    _masks: dict[tuple[Node, int], Node] = field(default_factory=dict)
    _row_width: Callable[[Node], int | None] = field(default_factory=lambda: cache(Node.row_width))
    """Each part of a row asks again."""

    def source(self, results: Sequence[Node], totals: Sequence[Node] = ()) -> Source:
        """Raises `NotIndexableError` if no stored node could help."""
        edges = [0, self.shape[-1]]
        while True:
            try:
                return tuple(self._formula(range(*part), results, totals) for part in pairwise(edges))
            except _SplitError as split:
                edges = sorted({*edges, *split.cuts})

    def _formula(self, columns: range, results: Sequence[Node], totals: Sequence[Node]) -> Formula:
        self._columns = columns
        self._steps: dict[Step, int] = {}
        self._seen: dict[tuple[Node, Chain], int] = {}
        values = tuple(self._visit(node, ()) for node in results)
        reduced = tuple(self._reduction(node) for node in totals)
        return Formula(len(columns), tuple(self._steps), values, reduced)

    def _step(self, op: str, *operands: int, detail: Any = None) -> int:
        return self._steps.setdefault(Step(op, operands, detail), len(self._steps))

    def _miss(self, node: Node) -> int:
        self.missing.append(node)
        return self._step(CONSTANT, detail="0")

    def _visit(self, node: Node, chain: Chain) -> int:
        if (node, chain) not in self._seen:
            self._seen[node, chain] = self._first_visit(node, chain)
        return self._seen[node, chain]

    def _first_visit(self, node: Node, chain: Chain) -> int:
        if node.op == CONSTANT and not node.is_bool:
            return self._step(CONSTANT, detail=repr(float(node.array)))
        if not node.is_pending:
            return self._load(node, chain)
        if not (node.op in VIEWS or self._computes(node, chain)):
            return self._miss(node)
        if chain or node.op in REDUCTIONS:
            self.through_views.add(node)
        if node.op in VIEWS:
            step = self._visit(node.operands[0], chain if node.op == RESHAPE else (node, *chain))
        elif node.op == CHOOSE:
            step = self._choose(node, chain)
        elif node.op in REDUCTIONS:
            step = self._reduction(node)
        elif node is self.product:
            step = self._step(SUMS)
        else:
            step = self._step(node.op, *(self._visit(x, chain) for x in node.operands))
        if not chain:
            self.inlined[node] = None
        return step

    def _reduction(self, node: Node) -> int:
        return self._step(node.op, self._visit(node.operands[0], ()))

    def _computes(self, node: Node, chain: Chain) -> bool:
        if node.op == PRODUCT or node.op == OPAQUE:
            return node is self.product and not chain
        if node is self.goal or self._is_row_value(node, chain):
            return True
        if node.op in REDUCTIONS or (node.static and not (self.static or node.is_spread)):
            return False
        if node.op == CHOOSE:
            return True
        if chain and node.reads > MAX_READS:
            return False
        if self._row_width(node):
            return self.reduces and not chain
        # Stored by its product's own kernel, with all of this as the epilogue.
        product = None if node.is_bool else node.product()
        return product is None or (product is self.product and not chain) or bool(node.reductions())

    @property
    def _size(self) -> int:
        return math.prod(self.shape)

    def _is_row_value(self, node: Node, chain: Chain) -> bool:
        """Whether it has one value for each row, from a reduction along that same row."""
        width, rows = self.shape[-1], math.prod(self.shape[:-1])
        if not self.reduces or node.size != rows or len(self._columns) < width:
            return False
        beneath = node.beneath(lambda x: x.is_elementwise)
        if not any(x.reduces_rows and x.detail.reduced == width for x in beneath):
            return False
        try:
            return self._indexing(node, chain) == Indexing.of(0, [[Factor(rows, 1), Factor(width, 0)]])
        except NotIndexableError:
            return False

    def _indexing(self, node: Node, chain: Chain, indexing: Indexing | None = None) -> Indexing:
        indexing = indexing or Indexing.dense(node.size)
        for view in chain:
            indexing = view.through(indexing)
        if len(self._columns) < (width := self.shape[-1]):
            indexing = indexing.taken((self._size // width, width), 1, self._columns)
        return indexing

    def _split(self, cuts: Any) -> None:
        """Starts again with the row in more parts, if this kernel can have them."""
        most = min(MAX_PARTS, max(len(self._columns) // FEW, MIN_PARTS))
        if 0 < len(cuts) < most and not (self.product or self.reduces):
            raise _SplitError((self._columns.start + cuts).tolist())

    def _blame(self, chain: Chain) -> int:
        """The nearest view is stored, unless it is what this kernel is for."""
        if not chain or chain[0] is self.goal:
            raise NotIndexableError
        return self._miss(chain[0])

    def _load(self, node: Node, chain: Chain) -> int:
        columns: Factors = ()
        try:
            indexing = self._indexing(node, chain)
            columns = indexing.axes((*self.shape[:-1], len(self._columns)))[-1]
            Pattern.of(columns, self.lanes, self.periodic and len(self._columns) == self.shape[-1])
        except NotIndexableError:
            if len(columns) == 1 and columns[0].table:  # a pad's margins are parts of their own
                steps = np.diff(columns[0].table)
                bends = np.flatnonzero(np.diff(steps)) + 1
                self._split(bends + (steps[bends] != 1))
            return self._blame(chain)
        if node not in self.buffers:
            self.buffers.append(node)
        return self._step(LOAD, detail=Load(self.buffers.index(node), indexing, node.is_bool))

    def _choose(self, node: Node, chain: Chain) -> int:
        (axis, which), blamed = node.detail, (node, *chain)
        own = Indexing.of(0, [[Factor(size, int(n == axis)) for n, size in enumerate(node.shape)]])
        try:
            indexing = self._indexing(node, chain, own)
            *rows, columns = indexing.axes((*self.shape[:-1], len(self._columns)))
        except NotIndexableError:
            return self._blame(blamed)
        starts = indexing.start + np.unique(
            offsets(tuple(f for own in rows for f in own if f.stride or f.table))
        )
        if any(factor.stride or factor.table for factor in columns):
            chosen = which[starts[0] + offsets(columns)]
            if len(starts) == 1:
                self._split(np.flatnonzero(np.diff(chosen)) + 1)
            if len(starts) > 1 or np.ptp(chosen):
                return self._blame(blamed)
        first, *others = np.unique(which[starts]).tolist()
        step = self._visit(node.operands[first], chain)
        for other in others:
            mask = self._masks.setdefault((node, other), nodes.along(which == other, axis, node.shape))
            step = self._step(
                "select_n", self._visit(mask, chain), step, self._visit(node.operands[other], chain)
            )
        return step

    def to_store(self, results: Sequence[Node]) -> list[Node]:
        """Of the kernel's other nodes, those that a later reader needs and cannot cheaply compute again."""
        inside = {*self.inlined, *self.through_views, *results}

        @cache
        def is_alive(node: Node) -> bool:
            if not node.is_pending or node.has_read:
                return False
            return node.op in (OPAQUE, PRODUCT) or any(map(is_alive, node.readers))

        @cache
        def escapes(node: Node) -> bool:
            """A view or a mask is never stored, so its readers read its operand."""
            return any(
                escapes(x)
                if x in inside and (x.op in VIEWS or x.is_bool)
                else x not in inside and is_alive(x)
                for x in node.readers
                if x not in results
            )

        stored: list[Node] = []

        def is_costly(node: Node) -> bool:
            """To compute again. Of a choice's operands, one element needs only one."""
            seen, left, read, ops = {node}, [node], 0.0, 0.0
            while left:
                x = left.pop()
                if x in stored or x in results or not x.is_pending or x not in inside:
                    read += x.size / self._size
                elif x.op not in REDUCTIONS:
                    ops += {PRODUCT: math.inf, RESHAPE: 0, BROADCAST: 0}.get(
                        x.op, COSTLY_OPS if x.op in COSTLY else 1
                    )
                    left += (new := [y for y in dict.fromkeys(x.operands) if y not in seen])
                    ops -= sum(y.op == TAKE for y in new) if x.op == CHOOSE else 0
                    seen.update(new)
            return read > 1.5 or ops > MAX_RECOMPUTED

        for node in sorted(self.inlined, key=lambda node: node.number):
            if node.op in VIEWS or node.is_bool or node in results or not escapes(node):
                continue
            if _is_read_by_xla(node) or is_costly(node):
                stored.append(node)

        @cache
        def lives_on(node: Node) -> bool:
            others = (x for x in node.readers if x not in stored and x not in results)
            return any(lives_on(x) if x in inside else is_alive(x) for x in others)

        totals = (x for x in self.through_views if x.op in REDUCTIONS and x not in results and lives_on(x))
        return stored + sorted(totals, key=lambda node: node.number)


def _is_read_by_xla(node: Node) -> bool:
    return any(x.op == OPAQUE or (x.op == RESHAPE and _is_read_by_xla(x)) for x in node.readers)
