"""Non-maximum suppression at the end of a model, although the number of boxes that it keeps is data.

Its rule gives the most rows that there can be. That is right only if what follows treats each row alone,
which is checked here. Each output with such rows is then padded, and one more counts the real ones.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir

from tapwise_export.compiler.local import run_once
from tapwise_export.errors import summary
from tapwise_export.format.storage import Arrays
from tapwise_export.reference.comparison import excess
from tapwise_export.sources.axes import sizes_in
from tapwise_export.writers.onnx.builder import INT64, Builder, Tensor
from tapwise_export.writers.onnx.shape_guards import in_onnx
from tapwise_lowering.errors import TapwiseError, UnsupportedError
from tapwise_lowering.interpreter import listing, run_node
from tapwise_lowering.ir.dtypes import FLOAT32
from tapwise_lowering.ir.expressions import evaluate, render
from tapwise_lowering.ir.graph import Graph, Node, Ref, TensorSpec, every_node
from tapwise_lowering.rules.aten import vision as aten_vision
from tapwise_lowering.rules.onnx import vision as onnx_vision
from tapwise_lowering.rules.padded_rows import COUNT, FIRST_ROWS, filler

SUPPRESSIONS = (aten_vision.NMS, onnx_vision.NMS)
_PROBLEM = (
    "the number of boxes that non-maximum suppression keeps depends on the data, and XLA needs every shape"
)


def with_padding(graph: Graph, weights: Arrays, inputs: Arrays) -> Graph:
    """The graph as it is, if it suppresses nothing."""
    found = [node for node in every_node(graph.nodes) if node.op in SUPPRESSIONS]
    if not found:
        return graph
    if len(found) > 1 or found[0] not in graph.nodes:
        raise UnsupportedError(
            f"{_PROBLEM}. A model may do it once, outside branches and loops:{listing(found)}"
        )
    suppression, sizes = found[0], sizes_in(graph.inputs, inputs)
    axes = _row_axes(graph, suppression, weights, inputs)
    values = dict(zip((spec.name for spec in graph.outputs), graph.output_values, strict=True))
    shapes = {spec.name: spec.shape for spec in graph.outputs}
    longest = max(axes, key=lambda name: evaluate(shapes[name][axes[name]], sizes))
    count = Node("kept:count", COUNT, (Ref(suppression.name), values[longest], axes[longest]))
    masks = {n: Node(f"kept:{n}", FIRST_ROWS, (values[n], Ref(count.name), axis)) for n, axis in axes.items()}
    name = "count"
    while name in {*values, *inputs, *weights}:
        name += "_"
    return replace(
        graph,
        nodes=(*graph.nodes, count, *masks.values()),
        outputs=(*graph.outputs, TensorSpec(name, INT64, ())),
        output_values=(
            *(Ref(masks[n].name) if n in masks else ref for n, ref in values.items()),
            Ref(count.name),
        ),
    )


def _row_axes(graph: Graph, suppression: Node, weights: Arrays, inputs: Arrays) -> dict[str, int]:
    """Each output with a row for each kept box → that axis. Fewer boxes must give the first rows of more."""
    follows, tail = {suppression.name}, []
    for node in graph.nodes:
        if not follows.isdisjoint(ref.name for ref in node.refs()):
            follows.add(node.name)
            tail.append(
                replace(node, kwargs={}) if node.op == "onnx.output" else node
            )  # less its shape check
    results = {
        s.name: r.name for s, r in zip(graph.outputs, graph.output_values, strict=True) if r.name in follows
    }

    def refusal(why: str) -> UnsupportedError:
        return UnsupportedError(
            f"{_PROBLEM}. So what follows it must treat each box alone, as picking rows does, but {why}:"
            + listing([suppression])
        )

    def trials(weights: Any, arrays: Any) -> dict[int, dict[str, Any]]:
        values = {value: weights[name] for value, name in graph.weights.items()}
        values.update(zip(graph.input_values, arrays, strict=True))
        for node in (node for node in graph.nodes if node.name not in follows or node is suppression):
            values[node.name] = run_node(node, values)
        shape, scores = values[suppression.name].shape, values[suppression.args[1].name]
        kept, found = (
            np.random.default_rng(0).integers(0, scores.shape, shape),
            {},
        )  # the sample may have none
        for count in {min(n, shape[0]) for n in (0, 1, 2, shape[0] // 2, shape[0])}:
            values[suppression.name] = jnp.asarray(kept[:count])
            try:
                for node in tail:
                    values[node.name] = run_node(node, values)
            except (TapwiseError, TypeError, ValueError, IndexError, ArithmeticError) as error:
                if count:  # with none, an op may refuse what the source takes
                    raise refusal(f"it fails when {count} are kept ({summary(error, lines=1)})") from None
            else:
                found[count] = {name: values[value] for name, value in results.items()}
        return found

    found = run_once(trials, weights, [*inputs.values()])
    axes = {}
    for name, whole in found[max(found)].items():
        axis = next((a for a, size in enumerate(found[min(found)][name].shape) if size == min(found)), None)
        if (
            len(found) < 2
            or axis is None
            or any(
                excess(outputs[name], whole[(*[slice(None)] * axis, slice(count))], None)
                for count, outputs in found.items()
            )
        ):
            raise refusal(f"output {name!r} does not")
        axes[name] = axis
    return axes


def _padded(graph: Graph) -> Iterator[tuple[int, TensorSpec, int]]:
    """Each padded output's place, itself and its axis of rows."""
    masks = {node.name: node for node in graph.nodes if node.op == FIRST_ROWS}
    for at, (spec, ref) in enumerate(zip(graph.outputs, graph.output_values, strict=True)):
        if ref.name in masks:
            yield at, spec, masks[ref.name].args[2]


def describe(graph: Graph) -> list[str]:
    """The bound, for the report."""
    bounds = [f"{spec.name!r} to {render(spec.shape[axis])}" for _, spec, axis in _padded(graph)]
    if not bounds:
        return []
    return [
        f"the rows of kept boxes are padded with 0, or -1 for integers ({', '.join(bounds)}), and the added "
        f"output {graph.outputs[-1].name!r} says how many are real"
    ]


def pad(graph: Graph, inputs: Arrays, outputs: Arrays) -> Arrays:
    """The source's own outputs, as the graph gives them."""
    padded, counts = dict(outputs), []
    for _, spec, axis in _padded(graph):
        rows = outputs[spec.name]
        counts.append(rows.shape[axis])
        missing = max(evaluate(spec.shape[axis], sizes_in(graph.inputs, inputs)) - rows.shape[axis], 0)
        widths = [(0, missing * (a == axis)) for a in range(rows.ndim)]
        padded[spec.name] = np.pad(rows, widths, constant_values=filler(rows.dtype))
    return padded | ({graph.outputs[-1].name: np.array(max(counts), INT64)} if counts else {})


def pad_in_onnx(graph: Graph, model: ir.Model) -> None:
    """The same for an ONNX model of the source, in ops that every opset with NonMaxSuppression has."""
    b, counts, outputs = Builder(), [], model.graph.outputs
    for at, spec, axis in _padded(graph):
        rows = Tensor(b, outputs[at], spec.dtype)
        shape, is_axis = b.op("Shape", rows, dtype=INT64), np.arange(len(spec.shape)) == axis
        counts.append(b.op("Gather", shape, np.array(axis)))
        most = b.cast(in_onnx(b, spec.shape[axis], graph, model), INT64)
        rest = shape + (most - counts[-1] * 2) * is_axis.astype(INT64)
        fill = b.op("Expand", filler(spec.dtype), rest)
        _replace_output(model, at, b.op("Concat", rows, fill, axis=axis).value, spec)
    if counts:
        count = b.op("Max", *(count.astype(FLOAT32) for count in counts)).astype(INT64).value
        count.name, count.shape = graph.outputs[-1].name, ir.Shape([])
        outputs.append(count)
        model.graph.extend(b.nodes)


def _replace_output(model: ir.Model, at: int, value: ir.Value, spec: TensorSpec) -> None:
    old = model.graph.outputs[at]
    value.name, old.name, old.shape = old.name, f"{old.name}_unpadded", None
    value.shape = ir.Shape([size if isinstance(size, int) else None for size in spec.shape])
    model.graph.outputs[at] = value
