"""Convolutions and matrix products as nodes. A node's detail is its kernel, with no formulas yet."""

from dataclasses import replace
from functools import partial
from typing import Any

from tapwise_lowering.codegen import plans
from tapwise_lowering.codegen.depthwise import Depthwise
from tapwise_lowering.codegen.gradient import Gradient
from tapwise_lowering.codegen.isa import InstructionSet
from tapwise_lowering.ir.dtypes import FLOAT32
from tapwise_lowering.kernels.convolution.layer import Layer, Role
from tapwise_lowering.passes.fusion.graph import Rule, zero_margins
from tapwise_lowering.passes.fusion.nodes import PRODUCT, TRANSPOSE, Node, reshape, transpose

MIN_BATCHED, MIN_BATCHED_COLUMNS = 512, 4
"""Multiply-adds and columns of each product in a batch. Smaller ones are mostly padding."""


def rules(isa: InstructionSet) -> dict[str, Rule]:
    return {"convolution": partial(_convolution, isa), "dot_general": partial(_dot, isa)}


def _with_own_padding(x: Node, layer: Layer) -> tuple[Node, Layer]:
    """Zeros that a pad puts around the input become the layer's padding, which costs a kernel nothing."""
    inner, order = (x.operands[0], x.detail) if x.op == TRANSPOSE else (x, range(len(x.shape)))
    padding = dict(zip(order[1:-1], layer.padding, strict=True))
    while (margins := zero_margins(inner)) and (axis := inner.detail.axis) in padding:
        padding[axis] = padding[axis][0] + margins[0], padding[axis][1] + margins[1]
        inner = inner.inputs[0]
    if tuple(padding.values()) == layer.padding:
        return x, layer
    x = transpose(inner, order)
    return x, replace(layer, sizes=x.shape[1:-1], padding=tuple(padding.values()))


def _convolution(
    isa: InstructionSet, a: Node, b: Node, *, layer: Layer, role: Role, strategy: str
) -> Node | None:
    if not (plan := plans.of_convolution(isa, layer, role).get(strategy)):
        return None
    if role != Role.INPUT:
        unpadded, own = _with_own_padding(a, layer)
        if better := plans.of_convolution(isa, own, role).get(strategy):
            a, plan = unpadded, better
    kernel, groups, shape = plan.kernel, layer.groups, layer.shape(role)
    if isinstance(kernel, Gradient):
        if groups == 1 and len(kernel.axes) == 1:  # with the operands exchanged, it lies as the filter does
            kernel = plans.of_transposed_product(isa, 1, layer.outputs, layer.pixels, layer.channels)
            return Node(PRODUCT, shape, FLOAT32, [b, a], kernel)
        by_place = Node(PRODUCT, (layer.taps, shape[1], shape[0]), FLOAT32, [a, b], kernel)
        return reshape(transpose(by_place, (2, 1, 0)), shape)
    weight = reshape(b, (groups, layer.outputs // groups, layer.channels // groups, layer.taps))
    order = (0, 3, 2, 1) if role == Role.OUTPUT else (0, 3, 1, 2)
    order = (1, 3, 2, 0) if isinstance(kernel, Depthwise) else order
    panels = kernel.panels
    matrices = reshape(transpose(weight, order), (panels.groups, panels.depth, panels.columns))
    return Node(PRODUCT, shape, FLOAT32, [a, matrices], kernel)


def _dot(isa: InstructionSet, a: Node, b: Node, *, dimension_numbers: Any, **_: Any) -> Node | None:
    """Of matrices, as the layout pass leaves them."""
    summed, shared = dimension_numbers
    lead = len(shared[0])
    is_plain = shared == (((0,), (0,)) if lead else ((), ())) and len(summed[0]) == 1
    if not is_plain or a.is_bool or {len(a.shape), len(b.shape)} != {lead + 2}:
        return None
    a_is_turned, b_is_turned = summed[0][0] == lead, summed[1][0] != lead
    batch, depth = a.shape[0] if lead else 1, a.shape[summed[0][0]]
    rows, columns = (x.size // (batch * depth) for x in (a, b))
    if batch > 1 and (rows * depth * columns < MIN_BATCHED or columns < MIN_BATCHED_COLUMNS):
        return None
    shape = (batch, rows, columns)[not lead :]
    a, b = (reshape(x, (batch, *x.shape[-2:])) for x in (a, b))
    b = transpose(b, (0, 2, 1)) if b_is_turned else b
    if a_is_turned and not b.static:
        return Node(
            PRODUCT, shape, FLOAT32, [a, b], plans.of_transposed_product(isa, batch, rows, depth, columns)
        )
    if (kernel := plans.of_product(isa, batch, rows, depth, columns)) is None:
        return None
    return Node(PRODUCT, shape, FLOAT32, [transpose(a, (0, 2, 1)) if a_is_turned else a, b], kernel)
