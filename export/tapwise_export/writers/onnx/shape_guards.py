"""Puts the model's shape guards into the ONNX file, so that it fails where it would be wrong."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from tapwise_export.writers.onnx.builder import INT64, Builder, Tensor
from tapwise_lowering.ir.expressions import Expr, axes_in, evaluate, render
from tapwise_lowering.ir.graph import Graph


def _operations(b: Builder) -> dict[str, Callable[..., Any]]:
    plain = ("add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge")
    return {
        **{name: getattr(operator, name) for name in plain},
        "eq": b.equal,
        "ne": lambda x, y: b.abs(x - y) > 0.0,
        "neg": lambda x: 0.0 - x,
        "not": lambda x: b.op("Not", x),
        "and": lambda *xs: reduce(operator.and_, xs),
        "or": lambda *xs: reduce(operator.or_, xs),
        "max": lambda *xs: reduce(b.maximum, xs),
        "min": lambda *xs: reduce(b.minimum, xs),
        "pow": lambda x, y: b.op("Pow", *b.alike(x, y)),
        "sqrt": lambda x: b.op("Sqrt", x),
        "float": lambda x: x,
        "floor": b.floor,
        "ceil": lambda x: 0.0 - b.floor(0.0 - x),
        "trunc": lambda x: b.where(x < 0.0, 0.0 - b.floor(0.0 - x), b.floor(x)),
        "round": b.rint,
        "abs": b.abs,
        "if": b.where,
    }


def _sizes(b: Builder, graph: Graph, model: ir.Model) -> dict[str, Tensor]:
    sizes: dict[str, Tensor] = {}
    # An old file lists its weights among its inputs.
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    for spec, value in zip(graph.inputs, inputs, strict=True):
        for axis, name in enumerate(spec.shape):
            if isinstance(name, str) and name not in sizes:
                sizes[name] = b.size(b.wrap(value), axis)
    return sizes


def in_onnx(b: Builder, size: Expr, graph: Graph, model: ir.Model) -> Any:
    """A size that follows from the inputs' shapes: a number, or a value of the model."""
    return evaluate(size, _sizes(b, graph, model) if axes_in(size) else {}, _operations(b))


def add_guards(model: ir.Model, graph: Graph, guards: Sequence[Expr]) -> None:
    """ONNX has no assertion, so a broken guard is a Gather out of range, in a node named after it."""
    if not guards:
        return
    b = Builder()
    sizes = _sizes(b, graph, model)
    zero: Any = np.zeros(1, INT64)
    for guard in guards:
        index = b.op("Not", evaluate(guard, sizes, _operations(b))).astype(INT64)
        zero = b.op("Gather", zero, b.column(index))
        b.nodes[-1].name = f"shape guard: {render(guard)}"
    # On the outputs, where it costs a runtime none of its fusions and layouts.
    reshapes = []
    for output in model.graph.outputs:
        shape = b.op("Shape", b.wrap(output), dtype=INT64) + zero
        reshapes.append(b.op("Reshape", b.wrap(output), shape, allowzero=1).value)
    model.graph.extend(b.nodes)
    for number, (output, guarded) in enumerate(zip(list(model.graph.outputs), reshapes, strict=True)):
        guarded.shape, guarded.name, output.name = output.shape, output.name, f"{output.name}_unguarded"
        model.graph.outputs[number] = guarded
