"""Stores a node only when something needs it in memory, with one kernel for all that leads up to it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

import jax
from jax import Array, lax

from tapwise_lowering.codegen.functions import REDUCTIONS
from tapwise_lowering.codegen.indexing import NotIndexableError
from tapwise_lowering.codegen.isa import InstructionSet
from tapwise_lowering.passes.fusion import graph, loops, nodes, product_rules, products
from tapwise_lowering.passes.fusion.caller import Caller
from tapwise_lowering.passes.fusion.nodes import (
    BROADCAST,
    OPAQUE,
    PRODUCT,
    RESHAPE,
    TAKE,
    TRANSPOSE,
    VIEWS,
    Node,
)

MAX_DEPTH = 64
"""Of the ops in one kernel."""


def fuse(
    function: Callable[[Sequence[Array]], Sequence[Array]],
    arrays: Sequence[Array],
    weights: int,
    isa: InstructionSet,
    replaced: Sequence[Array] = (),
    one_run: bool = False,
) -> list[Array]:
    """Inside a trace: the function's results. The first of the arrays are `weights`, prepared at load.

    The first results may take the memory of the `replaced` arrays, one for each.
    """
    made = graph.Graph(graph.rules(isa.lanes) | product_rules.rules(isa))
    arguments = [nodes.given(x, static=n < weights) for n, x in enumerate(arrays)]
    results = made.add(jax.make_jaxpr(function)(list(arrays)), arguments)
    given = {id(node.array): node for node in made.constants}
    pairs = zip(results, replaced, strict=False)
    successors = {y.operands[0] if y.op == RESHAPE else y: given[id(x)] for y, x in pairs if id(x) in given}
    return _Fuser(isa, successors, one_run).run(results, made.effects)


class _Fuser:
    def __init__(self, isa: InstructionSet, replaced: Mapping[Node, Node], one_run: bool) -> None:
        self._caller, self._replaced = Caller(isa, self._store, one_run), replaced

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
                products.begin(self._caller, node)
            elif node.is_pending:
                node.depth = max(x.depth if x.is_pending else 0 for x in node.operands) + (
                    node.op not in VIEWS
                )
                # To wait with these would only keep their operands in memory.
                is_due = node.readers == [end] or (node.op in REDUCTIONS and not node.reduces_rows)
                if node.is_kept or node.depth > MAX_DEPTH or (is_due and node.op != BROADCAST):
                    self._store(node)
        return [*map(self._array, results)]

    def _store(self, node: Node) -> None:
        caller = self._caller
        while node.is_pending:
            missing: list[Node] = []
            if node.op == RESHAPE:
                self._store(node.operands[0])
                node.array = node.operands[0].array
            elif not node.is_bool and (product := node.product()) and not node.reductions():
                missing = products.as_epilogue(caller, node, product)
            elif node.op in REDUCTIONS and not node.reduces_rows:
                missing = loops.across_rows(caller, node)
            else:
                try:
                    missing = loops.along_rows(caller, node, self._replaced)
                except NotIndexableError:
                    self._transpose(node)
                    self._by_xla(node)
            caller.store_first(missing)

    def _transpose(self, node: Node) -> None:
        """Stores the node if it is a view that a transposition gives."""
        if node.op in (TRANSPOSE, TAKE) and not node.is_bool:
            with suppress(NotIndexableError):
                # The columns are all that lies inside the source's own innermost axis.
                inner = takewhile(lambda factor: factor.stride != 1, reversed(node.indexed()[1].factors))
                if (width := math.prod(factor.size for factor in inner)) > 1:
                    node.array = self._caller.pack(node, (1, node.size // width, width), width)

    def _by_xla(self, node: Node) -> None:
        if node.plain is None:  # one of an op's results
            whole = node.operands[0].array
            node.array = whole[node.detail] if isinstance(whole, list | tuple) else whole
        elif node.is_pending:
            arrays = [*map(self._array, node.inputs)]
            with node.named():
                node.array = node.plain(*arrays)

    def _array(self, node: Node) -> Any:
        """For XLA, which fuses a broadcast into its reader."""
        if node.is_pending and node.op in (RESHAPE, BROADCAST) and node.plain:
            return node.plain(self._array(node.operands[0]))
        self._store(node)
        is_shaped = getattr(node.array, "shape", ()) == node.shape
        return node.array if is_shaped else lax.reshape(node.array, node.shape)
