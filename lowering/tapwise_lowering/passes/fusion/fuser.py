"""Stores a node only when something needs it in memory, with one kernel for all that leads up to it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import fields, replace
from functools import cache
from itertools import accumulate, takewhile
from operator import mul
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from tapwise_lowering.codegen import primitive
from tapwise_lowering.codegen.direct import Attention, Direct
from tapwise_lowering.codegen.formula import FEW, Pattern, Source
from tapwise_lowering.codegen.functions import REDUCTIONS
from tapwise_lowering.codegen.gradient import Gradient
from tapwise_lowering.codegen.indexing import Indexing, NotIndexableError
from tapwise_lowering.codegen.isa import InstructionSet
from tapwise_lowering.codegen.kernel import MAX_SCRATCH, Kernel
from tapwise_lowering.codegen.loop import Loop
from tapwise_lowering.codegen.pack import Pack
from tapwise_lowering.codegen.threads import Handler
from tapwise_lowering.passes.fusion import graph, nodes, products
from tapwise_lowering.passes.fusion.graph import Graph
from tapwise_lowering.passes.fusion.nodes import (
    BROADCAST,
    OPAQUE,
    PRODUCT,
    RESHAPE,
    TAKE,
    TRANSPOSE,
    VIEWS,
    Extents,
    Node,
    Shape,
)
from tapwise_lowering.passes.fusion.walk import Walk

SMALL = 256
"""Elements. Larger arrays of very short rows are left to XLA, which vectorises across the rows."""
MAX_PROLOGUE = 64
"""Steps of a formula that a product reads through. Its threads and its overlapping blocks each repeat them."""
MAX_DEPTH = 64
"""Of the ops in one kernel."""


def fuse(
    function: Callable[[Sequence[Array]], Sequence[Array]],
    arrays: Sequence[Array],
    weights: int,
    isa: InstructionSet,
    sharers: int = 1,
    replaced: Sequence[Array] = (),
) -> list[Array]:
    """Inside a trace: the function's results. The first of the arrays are `weights`, prepared at load.

    The first results may take the memory of the `replaced` arrays, one for each.
    """
    closed = jax.make_jaxpr(function)(list(arrays))
    made = Graph(graph.rules(isa.lanes) | products.rules(isa))
    results = made.add(closed, [nodes.given(x, static=n < weights) for n, x in enumerate(arrays)])
    given = {id(node.array): node for node in made.constants}
    pairs = zip(results, replaced, strict=False)
    successors = {_unshaped(y): given[id(x)] for y, x in pairs if id(x) in given}
    return _Fuser(isa, sharers, successors).run(results, made.effects)


class _Begun(NamedTuple):
    """A product that waits only for its epilogue."""

    kernel: Direct
    buffers: list[Node]
    packed: list[Node]


class _Fuser:
    def __init__(self, isa: InstructionSet, sharers: int, replaced: Mapping[Node, Node]) -> None:
        self._isa, self._sharers, self._replaced = isa, sharers, replaced
        self._begun: dict[Node, _Begun] = {}
        self._turn: Any = primitive.FIRST_TURN

    def run(self, results: Sequence[Node], effects: Sequence[Node]) -> list[Array]:
        end = Node(OPAQUE, (), None, [*results, *effects])
        ordered = sorted(end.beneath(lambda _: True), key=lambda node: node.number)
        for node in ordered:
            for operand in dict.fromkeys(node.operands):
                operand.readers.append(node)
        for node in ordered[:-1]:
            if node.op == OPAQUE:
                self._by_xla(node)
            elif node.op == PRODUCT:
                self._begin(node)
            elif node.is_pending:
                node.depth = max(x.depth if x.is_pending else 0 for x in node.operands) + (
                    node.op not in VIEWS
                )
                # To wait with these would only keep their operands in memory.
                is_due = node.readers == [end] or (node.op in REDUCTIONS and not node.reduces_rows)
                if node.is_kept or node.depth > MAX_DEPTH or (is_due and node.op != BROADCAST):
                    self._store(node)
        return [*map(self._array, results)]

    def _array(self, node: Node) -> Any:
        """For XLA, which fuses a broadcast or a slice into its reader."""
        if node.is_pending and node.op in (RESHAPE, BROADCAST) and node.plain:
            return node.plain(self._array(node.operands[0]))
        self._store(node)
        is_shaped = getattr(node.array, "shape", ()) == node.shape
        return node.array if is_shaped else lax.reshape(node.array, node.shape)

    def _by_xla(self, node: Node) -> None:
        if node.plain is None:  # one of an op's results
            whole = node.operands[0].array
            node.array = whole[node.detail] if isinstance(whole, list | tuple) else whole
            return
        arrays = [*map(self._array, node.inputs)]
        if node.is_pending:
            with _scope(node):
                node.array = node.plain(*arrays)

    def _call(
        self,
        kernel: Kernel,
        inputs: Sequence[Node],
        named: Node,
        shapes: Sequence[Shape],
        overwrites: Mapping[int, int] | None = None,
    ) -> list[Array]:
        kernel, arrays = replace(kernel, inputs=len(inputs)), [node.array for node in inputs]
        handler = Handler(self._isa, kernel, 1 if named.static else self._sharers, named.static)
        turn = primitive.FIRST_TURN if named.static else self._turn
        with _scope(named):
            results, turn = primitive.call(handler, arrays, turn, shapes, overwrites or {})
        self._turn = self._turn if named.static else turn
        return results

    def _store(self, node: Node) -> None:
        while node.is_pending:
            if node.op == RESHAPE:
                self._store(node.operands[0])
                node.array = node.operands[0].array
            elif not node.is_bool and (product := node.product()) and not node.reductions():
                self._store_first(self._as_epilogue(node, product))
            else:
                try:
                    self._store_first(self._as_loop(node))
                except NotIndexableError:
                    self._otherwise(node)

    def _store_first(self, missing: Sequence[Node]) -> None:
        """A product waits while others are missing, since it may then take a longer epilogue."""
        for node in [x for x in missing if not x.product()] or missing:
            self._store(node)

    def _otherwise(self, node: Node) -> None:
        if node.op in (TRANSPOSE, TAKE) and not node.is_bool:
            with suppress(NotIndexableError):
                base, indexing = node.indexed()
                # The columns are all that lies inside the source's own innermost axis.
                width = math.prod(
                    f.size for f in takewhile(lambda f: f.stride != 1, reversed(indexing.factors))
                )
                if width > 1:
                    node.array = self._copy(
                        node, base, Pack(self._isa, 1, indexing, (1, node.size // width, width), width)
                    )
        if node.is_pending:
            self._by_xla(node)

    def _copy(self, view: Node, base: Node, kernel: Pack) -> Array:
        kernel.check()
        self._store(base)
        return self._call(kernel, [base], view, [(size,) for size in kernel.outputs])[0]

    def _packed(self, matrices: Node, width: int) -> Node:
        groups, depth, columns = matrices.shape
        try:
            base, indexing = matrices.indexed()
            kernel = Pack(self._isa, 1, indexing, (groups, depth, columns), width)
            return nodes.given(self._copy(matrices, base, kernel))
        except NotIndexableError:
            self._store(matrices)
            return self._packed(matrices, width)

    def _as_loop(self, node: Node) -> list[Node]:
        """Gives the nodes that have to be stored first, if any."""
        is_reduction = node.op in REDUCTIONS
        size = node.operands[0].size if is_reduction else node.size
        if node.is_bool or size == 1:
            raise NotIndexableError
        if is_reduction and not node.reduces_rows:
            return self._across_rows(node)
        long = [size for size in node.shape if size > 1]
        reduced = node.detail.reduced if is_reduction else node.row_width()
        shape = (size // (reduced or long[-1]), reduced or long[-1])
        walk = Walk(
            self._isa.lanes, shape, goal=node, static=node.static, reduces=bool(reduced), periodic=True
        )
        source = walk.source([], [node]) if is_reduction else walk.source([node])
        if walk.missing:
            return walk.missing
        stored = [node, *walk.to_store([node])]
        results, totals = ([x for x in stored if (x.op in REDUCTIONS) == kind] for kind in (False, True))
        source = walk.source(results, totals) if len(stored) > 1 else source
        source = source if reduced else self._widened(source, long)
        kernel = Loop(self._isa, 0, 1, size // sum(f.width for f in source), source, (None,) * len(results))
        if (kernel.width < FEW and size > SMALL and not reduced) or kernel.scratch > MAX_SCRATCH:
            raise NotIndexableError
        overwrites = {} if reduced else self._overwrites(source, walk.buffers, results)
        self._assign(kernel, walk.buffers, [*results, *totals], overwrites)
        return []

    def _overwrites(self, source: Source, inputs: Sequence[Node], results: Sequence[Node]) -> dict[int, int]:
        """Inputs → the results that replace them, where each element is read only for its own place."""
        pairs = {
            inputs.index(old): n
            for n, new in enumerate(results)
            if (old := self._replaced.get(new)) and old in inputs
        }
        moved = {
            x.buffer for part in source for x in part.loads if x.indexing != Indexing.dense(results[0].size)
        }
        return {
            old: new
            for old, new in pairs.items()
            if old not in moved and inputs[old].shape == results[new].shape
        }

    def _assign(
        self,
        kernel: Kernel,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        overwrites: Mapping[int, int] | None = None,
    ) -> None:
        arrays = self._call(kernel, inputs, outputs[0], [node.shape for node in outputs], overwrites)
        for node, array in zip(outputs, arrays, strict=True):
            node.array = array

    def _widened(self, source: Source, shape: Sequence[int]) -> Source:
        """With as many axes in one row as every array allows."""
        for width in reversed([*accumulate(reversed(shape), mul)][1:] if len(source) == 1 else []):
            with suppress(NotIndexableError):
                wider = replace(source[0], width=width)
                for load in wider.loads:
                    Pattern.of(wider.columns(load), self._isa.lanes)
                return (wider,)
        return source

    def _across_rows(self, node: Node) -> list[Node]:
        extents: Extents = node.detail

        def walked(results: Sequence[Node]) -> tuple[Walk, Source]:
            shape = (extents.outer * extents.reduced, extents.inner)
            walk = Walk(self._isa.lanes, shape, static=node.static, periodic=True)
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
        kernel = Loop(self._isa, 0, extents.outer, extents.reduced, source, across)
        parts = extents._replace(reduced=kernel.parts)
        arrays = self._call(kernel, walk.buffers, node, [*(parts for _ in sums), *(x.shape for x in stored)])
        for each, array in zip([*sums, *stored], arrays, strict=True):
            each.array = array if each in stored else self._finished(each, each.op, array, parts)
        return []

    def _finished(self, node: Node, op: str, partial: Array, parts: Extents) -> Any:
        if parts.reduced == 1:
            return partial
        total = nodes.reduction(op, nodes.given(partial, node.static), parts)
        total.scope = node.scope
        self._store(total)
        return total.array

    def _source(self, reader: Node, node: Node, shape: Shape, buffers: list[Node], groups: int) -> Source:
        """For a product's operand. Whatever the product should not compute as it reads is stored now."""
        while True:
            walk = Walk(self._isa.lanes, shape, [*buffers], static=reader.static, periodic=groups == 1)
            source = walk.source([node])
            is_long = max(len(formula.steps) for formula in source) > MAX_PROLOGUE
            if not (missing := walk.missing or walk.to_store([])[-1:] or [node] * is_long):
                buffers[:] = walk.buffers
                return source
            self._store_first(missing)

    def _begin(self, node: Node) -> None:
        node.has_read = True
        (x, other), kernel, buffers = node.operands, node.detail, list[Node]()
        sizes = [axis.size for axis in kernel.axes]
        if isinstance(kernel, Gradient):
            source = self._source(node, x, (*sizes, kernel.channels), buffers, kernel.groups)
            shape = (*(axis.outputs for axis in kernel.axes), kernel.columns)
            kernel = replace(
                kernel, source=source, cotangent=self._source(node, other, shape, buffers, kernel.groups)
            )
            batch = sizes[0] if kernel.batched else 1
            parts = Extents(batch, kernel.parts, node.size // batch)
            node.array = self._finished(
                node, "reduce_sum", self._call(kernel, buffers, node, [parts])[0], parts
            )
            return
        packed = self._packed(other, kernel.panels.width)
        if not self._begin_attention(node, packed):
            source = self._source(node, x, (*sizes, kernel.channels), buffers, 1)
            self._begun[node] = _Begun(replace(kernel, source=source), buffers, [packed])

    def _begin_attention(self, node: Node, values: Node) -> bool:
        """If its first operand is another product, through a reduction such as a softmax's."""
        weights, second = node.operands[0], node.detail
        shape = (*(axis.size for axis in second.axes), second.channels)
        while second.batched and weights.row_width() == shape[-1] and (first := weights.product()):
            kernel, buffers, packed = self._begun[first]
            if type(kernel) is not Direct or not kernel.batched or node.static != first.static:
                break
            if (*(axis.size for axis in kernel.axes), kernel.panels.columns) != shape:
                break
            walk = Walk(self._isa.lanes, shape, [*buffers], static=node.static, product=first, reduces=True)
            (between,) = walk.source([weights])
            if walk.missing:
                self._store_first(walk.missing)
                continue
            own = {each.name: getattr(kernel, each.name) for each in fields(kernel)}
            both, _ = Attention(**own, between=between, values=second.panels).planned()
            if walk.to_store([]) or both.scratch > MAX_SCRATCH:
                break
            self._begun[node] = _Begun(both, walk.buffers, [values, *packed])
            return True
        return False

    def _as_epilogue(self, node: Node, product: Node) -> list[Node]:
        kernel, buffers, packed = self._begun[product]
        rows = [axis.outputs for axis in kernel.axes]
        walk = Walk(
            self._isa.lanes, (*rows, node.size // math.prod(rows)), [*buffers], node, node.static, product
        )
        (epilogue,) = walk.source([node])
        if walk.missing:
            return walk.missing
        if len(results := [node, *walk.to_store([node])]) > 1:
            (epilogue,) = walk.source(results)
        self._assign(replace(kernel, epilogue=epilogue), [*walk.buffers, *packed], results)
        return []


def _unshaped(node: Node) -> Node:
    return node.operands[0] if node.op == RESHAPE else node


def _scope(node: Node) -> Any:
    return jax.named_scope(node.scope) if node.scope else nullcontext()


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
