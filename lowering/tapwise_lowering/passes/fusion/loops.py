"""Stores a node by a loop. Each function gives the nodes that have to be stored first, if there are any.

They raise `NotIndexableError` for a node that no loop suits.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import accumulate
from operator import mul

from tapwise_lowering.codegen.formula import FEW, Pattern, Source
from tapwise_lowering.codegen.functions import REDUCTIONS
from tapwise_lowering.codegen.indexing import Indexing, NotIndexableError
from tapwise_lowering.codegen.kernel import MAX_SCRATCH
from tapwise_lowering.codegen.loop import Loop
from tapwise_lowering.passes.fusion.caller import Caller
from tapwise_lowering.passes.fusion.nodes import OPAQUE, PRODUCT, TRANSPOSE, VIEWS, Extents, Node
from tapwise_lowering.passes.fusion.walk import Walk

SMALL = 256
"""Elements. Larger arrays of very short rows are left to XLA, which vectorises across the rows."""


def along_rows(caller: Caller, node: Node, replaced: Mapping[Node, Node]) -> list[Node]:
    """For anything but a reduction across rows. `replaced` has the memory that each result may take."""
    size, lanes = node.operands[0].size if node.reduces_rows else node.size, caller.isa.lanes
    if node.is_bool or size == 1:
        raise NotIndexableError
    axes = [size for size in node.shape if size > 1]
    reduced = node.detail.reduced if node.reduces_rows else node.row_width()
    width = reduced or axes[-1]
    walk = Walk(
        lanes, (size // width, width), goal=node, static=node.static, reduces=bool(reduced), periodic=True
    )
    source = walk.source([], [node]) if node.reduces_rows else walk.source([node])
    if node.op == TRANSPOSE and len({x for x in walk.missing if x.op in VIEWS}) > 1:
        return [node.operands[0]]  # which is less to store than each of the views that it is made of
    if walk.missing:
        return walk.missing
    stored = [node, *walk.to_store([node])]
    results, totals = ([x for x in stored if x.reduces_rows == kind] for kind in (False, True))
    source = walk.source(results, totals) if len(stored) > 1 else source
    source = source if reduced else _widened(source, axes, lanes)
    kernel = Loop(
        caller.isa, 0, 1, size // sum(part.width for part in source), source, (None,) * len(results)
    )
    if (kernel.width < FEW and size > SMALL and not reduced) or kernel.scratch > MAX_SCRATCH:
        raise NotIndexableError
    overwrites = {} if reduced else _overwrites(source, walk.buffers, results, replaced)
    caller.assign(kernel, walk.buffers, [*results, *totals], overwrites)
    return []


def _widened(source: Source, shape: Sequence[int], lanes: int) -> Source:
    """With as many axes in one row as every array allows."""
    for width in reversed([*accumulate(reversed(shape), mul)][1:] if len(source) == 1 else []):
        with suppress(NotIndexableError):
            wider = replace(source[0], width=width)
            for load in wider.loads:
                Pattern.of(wider.columns(load), lanes)
            return (wider,)
    return source


def _overwrites(
    source: Source, inputs: Sequence[Node], results: Sequence[Node], replaced: Mapping[Node, Node]
) -> dict[int, int]:
    """Inputs → the results that replace them, where each element is read only for its own place."""
    dense = Indexing.dense(results[0].size)
    moved = {load.buffer for part in source for load in part.loads if load.indexing != dense}
    return {
        old: new
        for old, x in enumerate(inputs)
        for new, y in enumerate(results)
        if replaced.get(y) is x and old not in moved and x.shape == y.shape
    }


def across_rows(caller: Caller, node: Node) -> list[Node]:
    extents: Extents = node.detail

    def walked(results: Sequence[Node]) -> tuple[Walk, Source]:
        shape = (extents.outer * extents.reduced, extents.inner)
        walk = Walk(caller.isa.lanes, shape, static=node.static, periodic=True)
        return walk, walk.source([x.operands[0] if x.op in REDUCTIONS else x for x in results])

    walk, source = walked(sums := [node])
    if any(x.op in VIEWS for x in walk.missing):  # one summand is less to store than each of its views
        return [node.operands[0]]
    if walk.missing:
        return walk.missing
    for other in _siblings(node, [*walk.inlined, *walk.buffers]):
        if not (both := walked([*sums, other]))[0].missing:
            (walk, source), sums = both, [*sums, other]
    if stored := walk.to_store(sums):
        walk, source = walked([*sums, *stored])
    across = (*(x.op for x in sums), *(None for _ in stored))
    kernel = Loop(caller.isa, 0, extents.outer, extents.reduced, source, across)
    parts = extents._replace(reduced=kernel.parts)
    arrays = caller.call(kernel, walk.buffers, node, [*(parts for _ in sums), *(x.shape for x in stored)])
    for each, array in zip(stored, arrays[len(sums) :], strict=True):
        each.array = array
    for each, array in zip(sums, arrays, strict=False):
        caller.finish(each, each.op, array, parts)
    return []


def _siblings(reduction: Node, read: Sequence[Node]) -> list[Node]:
    """Other reductions across the same rows that read some of the same, and wait for nothing."""

    @cache
    def is_ready(node: Node) -> bool:
        waits = node.op in (OPAQUE, PRODUCT) or node.op in REDUCTIONS
        return not node.is_pending or (not waits and all(map(is_ready, node.operands)))

    size = reduction.operands[0].size
    left = [node for node in read if node.size == size]
    seen, found = {reduction, *left}, []
    while left:
        for reader in left.pop().readers:
            if reader not in seen and all(map(is_ready, reader.operands)):
                seen.add(reader)
                if reader.is_elementwise:
                    left.append(reader)
                elif reader.op in REDUCTIONS and reader.is_pending and reader.detail == reduction.detail:
                    found.append(reader)
    return found
