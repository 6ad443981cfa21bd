"""Carries a new count of classes from the head to the outputs.

A graph has its sizes written out, as in `view(x, [batch, 1000])`. To learn which of them count classes, the
nodes are traced twice side by side, with the old shapes of the weights and with the new. Nothing is compiled.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from tapwise_export.format.manifest import Weight
from tapwise_lowering import boundary
from tapwise_lowering.errors import TapwiseError
from tapwise_lowering.interpreter import run_node
from tapwise_lowering.ir.dtypes import dtype_named
from tapwise_lowering.ir.graph import Graph, Node, Ref, TensorSpec, substitute
from tapwise_lowering.ir.signature import Shapes
from tapwise_server.training.head.errors import refusal

_RESHAPES = ("aten.view.default", "aten._unsafe_view.default", "aten.view_copy.default", "onnx.Reshape")
_SIZES = {
    **dict.fromkeys((*_RESHAPES, "aten.expand.default", "onnx.Expand"), 1),
    "aten.native_group_norm.default": 4,
    "onnx.Resize": 3,
}
"""The ops that are told the size of the class axis → the argument that tells them."""


class Change(NamedTuple):
    """The weights and the count of classes, before and after."""

    old_weights: Mapping[str, Weight]
    new_weights: Mapping[str, Weight]
    old_count: int
    new_count: int


class Scaling(NamedTuple):
    """Of a node's list of sizes: each is multiplied by its `times`, and divided by its `over`."""

    argument: int
    times: tuple[int, ...]
    over: tuple[int, ...]


class Resized(NamedTuple):
    graph: Graph
    scalings: dict[str, Scaling]
    """By the name of the node that got one."""


def resize(graph: Graph, shapes: Shapes, change: Change) -> Resized:
    """`shapes` are those of the sample."""
    tracer = _Tracer(graph, change)
    old, new = (
        {value: _like(weights[name]) for value, name in graph.weights.items()}
        for weights in (change.old_weights, change.new_weights)
    )
    specs = zip(graph.input_values, graph.inputs, strict=True)
    inputs = {value: jax.ShapeDtypeStruct(tuple(shapes[spec.name]), spec.dtype) for value, spec in specs}
    boundary.eval_shape(tracer.trace, old | inputs, {n: w for n, w in new.items() if w.shape != old[n].shape})
    return Resized(replace(graph, nodes=tuple(tracer.nodes), outputs=tuple(tracer.outputs)), tracer.scalings)


def _like(weight: Weight) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(tuple(weight.shape), dtype_named(weight.dtype))


class _Tracer:
    def __init__(self, graph: Graph, change: Change) -> None:
        self._graph, self._old_count, self._new_count = graph, change.old_count, change.new_count
        self._old: dict[str, Any] = {}
        self._new: dict[str, Any] = {}
        self._strides: dict[str, int] = {}
        """Each value that the head reaches → the stride of the classes within their axis.

        That is 1, unless a reshape has merged the class axis with the axes after it.
        """
        self.nodes: list[Node] = []
        self.outputs: list[TensorSpec] = []
        self.scalings: dict[str, Scaling] = {}

    def trace(self, old: Mapping[str, Any], changed: Mapping[str, Any]) -> None:
        self._old, self._new, self._strides = dict(old), {**old, **changed}, dict.fromkeys(changed, 1)
        key = jax.random.key(0)
        for node in self._graph.nodes:
            self._new[node.name] = self._old[node.name] = run_node(node, self._old, key)
            if not (reached := [ref.name for ref in node.refs() if ref.name in self._strides]):
                self.nodes.append(node)
                continue
            self._strides[node.name] = self._strides[reached[0]]
            for each in self._rewrite(node):
                try:
                    self._new[each.name] = run_node(each, self._new, key)
                except (TapwiseError, TypeError, ValueError, IndexError):  # how rules and JAX refuse shapes
                    raise self._refusal(f"{node.op} {node.origin()}") from None
                self.nodes.append(each)
        results = zip(self._graph.outputs, self._graph.output_values, strict=True)
        self.outputs = [replace(spec, shape=self._shape(spec.shape, ref, spec.name)) for spec, ref in results]

    def _refusal(self, place: str) -> Exception:
        return refusal(f"the graph fixes the count of classes at {self._old_count}, with {place}")

    def _shape(self, declared: Sequence[Any], value: Ref, name: str) -> tuple[Any, ...]:
        """An output's declared shape, with the new sizes."""
        old, new = np.shape(self._old[value.name]), np.shape(self._new[value.name])
        if len(old) != len(new) or any(size != a != b for size, a, b in zip(declared, old, new, strict=True)):
            raise self._refusal(f"the shape of its output {name!r}")
        return tuple(size if a == b else b for size, a, b in zip(declared, old, new, strict=True))

    def _rewrite(self, node: Node) -> list[Node]:
        """The node for the new count, after any nodes that compute its sizes."""
        if node.op == "onnx.output" and "shape" in node.kwargs:
            shape = self._shape(node.kwargs["shape"], node.args[0], node.module)
            return [replace(node, kwargs={**node.kwargs, "shape": shape})]
        at = _SIZES.get(node.op, len(node.args))
        if at >= len(node.args) or node.args[at] is None:
            return [node]
        x, result = node.args[0].name, jax.tree.leaves(self._old[node.name])[0].shape
        old, new = np.shape(self._old[x]), np.shape(self._new[x])
        axis = next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), None)
        if axis is None:
            return [node]
        axis = self._after_reshape(node, axis) if node.op in _RESHAPES else axis + len(result) - len(old)
        sizes = np.ravel(substitute(node.args[at], lambda ref: self._new[ref.name])).tolist()
        # The axes that the sizes are for. A list that is too short is for the last axes.
        axes = [1] if isinstance(node.args[at], int) else node.kwargs.get("axes") or range(-len(sizes), 0)
        # A -1, or a size that was read from a shape, follows the classes by itself.
        stale = [
            (n % len(result), size) == (axis, result[axis]) for n, size in zip(axes, sizes, strict=False)
        ]
        if not any(stale):
            return [node]
        times, over = (tuple(n if each else 1 for each in stale) for n in (self._new_count, self._old_count))
        self.scalings[node.name] = scaling = Scaling(at, times, over)
        scale = _scale_tensor if node.op.startswith("onnx.") else _scale_numbers
        argument, helpers = scale(node.args[at], scaling, f"{node.name}_sizes{len(self.nodes)}")
        return [*helpers, replace(node, args=(*node.args[:at], argument, *node.args[at + 1 :]))]

    def _after_reshape(self, node: Node, axis: int) -> int:
        """The axis of the result that holds the classes, which are on `axis` of the operand."""
        x, result = node.args[0].name, self._old[node.name].shape
        stride = self._strides[x] * math.prod(self._old[x].shape[axis + 1 :])
        holding = [
            n
            for n in range(len(result))
            if not stride % math.prod(result[n + 1 :])
            and not math.prod(result[n:]) % (stride * self._old_count)
        ]
        if not holding:
            raise self._refusal(f"{node.op} {node.origin()}")
        # Only a single class can lie on several axes.
        found = min(holding, key=lambda n: (result[n] != self._old_count, abs(n - axis)))
        self._strides[node.name] = stride // math.prod(result[found + 1 :])
        return found


def _scale_numbers(given: Any, scaling: Scaling, name: str) -> tuple[Any, list[Node]]:
    """ATen's sizes: each is a number, or a node's result."""
    helpers: list[Node] = []

    def scale(size: Any, times: int, over: int) -> Any:
        if isinstance(size, int):
            return size * times // over
        if times == over:
            return size
        helpers.append(Node(f"{name}_product", "size.mul", (size, times)))
        helpers.append(Node(name, "size.floordiv", (Ref(f"{name}_product"), over)))
        return Ref(name)

    scaled = tuple(map(scale, given if isinstance(given, tuple) else [given], scaling.times, scaling.over))
    return scaled if isinstance(given, tuple) else scaled[0], helpers


def _scale_tensor(given: Ref, scaling: Scaling, name: str) -> tuple[Ref, list[Node]]:
    """ONNX's sizes: one tensor of them."""
    helpers: list[Node] = []
    for op, values in (("Mul", scaling.times), ("Div", scaling.over)):
        factors = {"values": values, "shape": (len(values),), "dtype": np.dtype(np.int64)}
        helpers.append(Node(f"{name}_{op}_by", "onnx.Constant", (), factors))
        helpers.append(Node(f"{name}_{op}", f"onnx.{op}", (given, Ref(f"{name}_{op}_by")), {"static": True}))
        given = Ref(helpers[-1].name)
    return given, helpers
