"""A product's operands are settled when it is reached. It runs only once its epilogue is known."""

import math
from dataclasses import fields, replace
from typing import NamedTuple

from tapwise_lowering.codegen.attention import Attention
from tapwise_lowering.codegen.direct import Direct
from tapwise_lowering.codegen.formula import Source
from tapwise_lowering.codegen.gradient import Gradient
from tapwise_lowering.codegen.indexing import NotIndexableError
from tapwise_lowering.codegen.kernel import MAX_SCRATCH
from tapwise_lowering.passes.fusion import nodes
from tapwise_lowering.passes.fusion.caller import Caller
from tapwise_lowering.passes.fusion.nodes import Extents, Node, Shape
from tapwise_lowering.passes.fusion.walk import Walk

MAX_PROLOGUE = 64
"""Steps of a formula that a product reads through. Threads and overlapping blocks each repeat them."""


class _Begun(NamedTuple):
    kernel: Direct
    buffers: list[Node]
    packed: list[Node]


def begin(caller: Caller, node: Node) -> None:
    node.has_read = True
    if isinstance(node.detail, Gradient):
        _store_gradient(caller, node, node.detail)
        return
    (x, matrices), kernel, buffers = node.operands, node.detail, list[Node]()
    packed = _packed(caller, matrices, kernel.panels.width)
    if not (begun := _as_attention(caller, node, packed)):
        source = _source(caller, node, x, kernel.source_shape, buffers)
        begun = _Begun(replace(kernel, source=source), buffers, [packed])
    node.detail = begun


def as_epilogue(caller: Caller, node: Node, product: Node) -> list[Node]:
    """Stores the node, or gives those that have to be stored first."""
    kernel, buffers, packed = product.detail
    rows = [axis.outputs for axis in kernel.axes]
    walk = Walk(
        caller.isa.lanes, (*rows, node.size // math.prod(rows)), [*buffers], node, node.static, product
    )
    (epilogue,) = walk.source([node])
    if walk.missing:
        return walk.missing
    if len(results := [node, *walk.to_store([node])]) > 1:
        (epilogue,) = walk.source(results)
    caller.assign(replace(kernel, epilogue=epilogue), [*walk.buffers, *packed], results)
    return []


def _store_gradient(caller: Caller, node: Node, kernel: Gradient) -> None:
    (x, g), buffers = node.operands, list[Node]()
    source = _source(caller, node, x, (*(axis.size for axis in kernel.axes), kernel.channels), buffers)
    cotangent = _source(caller, node, g, (*(axis.outputs for axis in kernel.axes), kernel.columns), buffers)
    batch = kernel.axes[0].size if kernel.batched else 1
    extents = Extents(batch, kernel.parts, node.size // batch)
    (parts,) = caller.call(replace(kernel, source=source, cotangent=cotangent), buffers, node, [extents])
    caller.finish(node, "reduce_sum", parts, extents)


def _packed(caller: Caller, matrices: Node, width: int) -> Node:
    groups, depth, columns = matrices.shape
    try:
        return nodes.given(caller.pack(matrices, (groups, depth, columns), width))
    except NotIndexableError:
        caller.store(matrices)
        return _packed(caller, matrices, width)


def _source(caller: Caller, product: Node, operand: Node, shape: Shape, buffers: list[Node]) -> Source:
    """Whatever the product should not compute as it reads is stored now. Adds to the `buffers`."""
    periodic = getattr(product.detail, "groups", 1) == 1  # a group's channels start anywhere
    while True:
        walk = Walk(caller.isa.lanes, shape, [*buffers], static=product.static, periodic=periodic)
        source = walk.source([operand])
        is_long = max(len(formula.steps) for formula in source) > MAX_PROLOGUE
        if not (missing := walk.missing or walk.to_store([])[-1:] or [operand] * is_long):
            buffers[:] = walk.buffers
            return source
        caller.store_first(missing)


def _as_attention(caller: Caller, node: Node, values: Node) -> _Begun | None:
    """If its first operand comes from another product, through a reduction such as a softmax's."""
    weights, second = node.operands[0], node.detail
    shape = second.source_shape
    while second.batched and weights.row_width() == shape[-1] and (first := weights.product()):
        kernel, buffers, keys = first.detail
        fits = (*(axis.size for axis in kernel.axes), kernel.panels.columns) == shape
        if not (fits and type(kernel) is Direct and kernel.batched and node.static == first.static):
            break
        walk = Walk(caller.isa.lanes, shape, [*buffers], static=node.static, product=first, reduces=True)
        (between,) = walk.source([weights])
        if not walk.missing:
            own = {each.name: getattr(kernel, each.name) for each in fields(kernel)}
            both, _ = Attention(**own, between=between, values=second.panels).planned()
            if walk.to_store([]) or both.scratch > MAX_SCRATCH:
                break
            return _Begun(both, walk.buffers, [values, *keys])
        caller.store_first(walk.missing)
    return None
