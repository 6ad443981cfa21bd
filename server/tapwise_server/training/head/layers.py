"""Finds a model's head: the last layers before its outputs that have one channel for each class."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise_export.format.manifest import Weight
from tapwise_lowering.ir.graph import Graph, Node, Ref
from tapwise_server.training.head.errors import refusal

_PRODUCTS = {
    "aten.convolution.default": (0, 1, 2),
    "aten.linear.default": (0, 1, 2),
    "aten.addmm.default": (1, 2, 0),
    **dict.fromkeys(("onnx.Conv", "onnx.ConvTranspose", "onnx.Gemm"), (0, 1, 2)),
    **dict.fromkeys(("aten.mm.default", "aten.bmm.default", "onnx.MatMul"), (0, 1, 2)),
}
"""Where each has its input, its weight and, if it has so many arguments, its bias."""
_NORMS = {
    "aten._native_batch_norm_legit_no_training.default": {1: 1.0, 2: 0.0, 3: 0.0, 4: 1.0},
    "aten._native_batch_norm_legit_functional.default": {1: 1.0, 2: 0.0, 3: 0.0, 4: 1.0},
    "aten._native_batch_norm_legit.no_stats": {1: 1.0, 2: 0.0},
    "aten.native_group_norm.default": {1: 1.0, 2: 0.0},
    "aten.native_layer_norm.default": {2: 1.0, 3: 0.0},
    "onnx.BatchNormalization": {1: 1.0, 2: 0.0, 3: 0.0, 4: 1.0},
    "onnx.InstanceNormalization": {1: 1.0, 2: 0.0},
    "onnx.LayerNormalization": {1: 1.0, 2: 0.0},
}
"""Each one's per-channel arguments → the value that PyTorch starts them at."""
_PRELU_SLOPE = 0.25
_SUMS = ("aten.add.Tensor", "onnx.Add")
_LOOKUPS = ("aten.embedding.default", "onnx.Gather")
_SHAPE_READERS = ("aten.sym_size.int", "aten.sym_numel.default", "onnx.Shape", "onnx.Size")
_TRANSPOSES = ("aten.permute.default", "onnx.Transpose")
_COPIES = re.compile(r"aten\.(_to_copy|clone|alias|view|repeat)\.|onnx\.(Identity|Cast|Unsqueeze)$")
_LINEAR = re.compile(
    r"size\.|aten\.(add|slice|clone|alias|_?upsample\w+|\w*pad\w*)\."
    r"|onnx\.(Add|Slice|Identity|Pad|Resize|Upsample|Constant)"
)
"""Ops that are no activation."""


@dataclass(frozen=True)
class Fresh:
    """A weight of the head, and how PyTorch starts it."""

    class_axes: tuple[int, ...]
    fan_in_of: str | None = None
    """A layer's weight and bias are uniform within ±1/√fan_in. This names the weight that has the fan."""
    fan_axis: int = 0
    """The one axis of that weight that is no part of its fan_in."""
    fill: float = 0.0
    """For every other weight."""

    def shape(self, old: Sequence[int], count: int) -> list[int]:
        return [count if axis in self.class_axes else size for axis, size in enumerate(old)]

    def draw(self, name: str, weights: Mapping[str, Weight], seed: int) -> NDArray[Any]:
        """`weights` has the new shapes."""
        if self.fan_in_of is None:
            return np.full(weights[name].shape, self.fill)
        shape = weights[self.fan_in_of].shape
        bound = (math.prod(shape) // shape[self.fan_axis]) ** -0.5
        return np.random.default_rng([seed, *name.encode()]).uniform(-bound, bound, weights[name].shape)


class Head(NamedTuple):
    classes: int
    """How many the model has now."""
    weights: dict[str, Fresh]


class _Layer(NamedTuple):
    """A convolution or a linear layer, with a stored weight."""

    node: str
    source: str
    """The value that it is applied to."""
    weight: str
    bias: str | None
    inputs: int
    outputs: int
    output_axis: int
    """Of the weight: 0 or 1. The other of the two runs over the inputs."""


def find(graphs: Sequence[Graph], weights: Mapping[str, Weight], output: str) -> Head:
    """`graphs` are for inference and, if there is one, for training, where auxiliary heads often are."""
    models = [_Model(graph, weights) for graph in graphs]
    count, fresh = models[0].count_classes(output), dict[str, Fresh]()
    for model in models:
        fresh |= model.head(output, count)
    used = {name for graph in graphs for name in graph.weights.values()}
    return Head(count, fresh | _unused_heads({n: w for n, w in weights.items() if n not in used}, count))


def _unused_heads(unused: Mapping[str, Weight], count: int) -> dict[str, Fresh]:
    """An auxiliary head that no output shows is in no graph, and must still fit PyTorch's model."""
    layers = {n: w.shape for n, w in unused.items() if n.endswith(".weight") and len(w.shape) > 1}
    if any(shape[0] != count == shape[1] for shape in layers.values()):  # so that is a hidden width
        return {}
    return {
        name: Fresh((0,), weight)
        for weight, shape in layers.items()
        for name in (weight, weight.removesuffix("weight") + "bias")
        if shape[0] == count and name in unused
    }


class _Model:
    """A graph, seen as layers with other nodes between them."""

    def __init__(self, graph: Graph, weights: Mapping[str, Weight]) -> None:
        self._graph, self._weights = graph, weights
        self._nodes = {node.name: node for node in graph.nodes}
        self._outputs = {s.name: ref.name for s, ref in zip(graph.outputs, graph.output_values, strict=True)}
        self._readers: dict[str, list[str]] = defaultdict(list)
        for node in graph.nodes:
            for ref in node.refs():
                self._readers[ref.name].append(node.name)
        self._layers = {node.name: layer for node in graph.nodes if (layer := self._layer(node))}

    def count_classes(self, output: str) -> int:
        spec = next(spec for spec in self._graph.outputs if spec.name == output)
        for layer in reversed(self._layers_before(self._outputs[output])):
            if layer.outputs in spec.shape[1:]:
                return layer.outputs
        raise refusal(
            f"the output {output!r} is {spec.describe()}, and it does not come from a plain linear layer or "
            "convolution with one channel for each class"
        )

    def head(self, output: str, count: int) -> dict[str, Fresh]:
        # In training mode a model often names its main output differently.
        main, layers = output if output in self._outputs else next(iter(self._outputs)), list[_Layer]()
        for name in sorted(self._outputs, key=lambda name: name != main):
            last = [layer for layer in self._layers_before(self._outputs[name]) if layer.outputs == count]
            if not self._are_hidden(new := [layer for layer in last if layer not in layers], last):
                layers += new
            elif name == main:
                raise refusal(f"the output {name!r} holds features, as a backbone's does, and not classes")
        for layer in layers:  # the list grows as it is read
            layers += [each for each in self._scores_into(layer, layers) if each not in layers]
        return self._fresh_weights(layers, count)

    def _scores_into(self, layer: _Layer, head: Sequence[_Layer]) -> list[_Layer]:
        """An FCN enlarges its scores with a layer from classes to classes, with no activation before it."""
        if layer.inputs != layer.outputs:
            return []
        way = self._walk([layer.source], self._operands)
        if not all(_LINEAR.match(node.op) or node.op in (*_PRODUCTS, *_SHAPE_READERS) for node in way):
            return []
        before = [each for each in self._layers_before(layer.source) if each.outputs == layer.outputs]
        return [] if self._are_hidden(before, [*head, *before]) else before

    def _are_hidden(self, layers: Collection[_Layer], head: Collection[_Layer]) -> bool:
        """Whether a layer outside the head takes their channels as its own inputs."""
        later = {self._layers.get(node.name) for node in self._after(layers)} - {*head}
        return any(each and each.inputs == layer.outputs for each in later for layer in layers)

    def _fresh_weights(self, layers: Sequence[_Layer], count: int) -> dict[str, Fresh]:
        fresh, after = dict[str, Fresh](), self._after(layers)
        for layer in layers:
            takes_classes = self._nodes[layer.node] in after and layer.inputs == count
            # PyTorch counts a transposed convolution's fan_in from the weight's axis 1 too.
            fan_axis = layer.output_axis if len(self._weights[layer.weight].shape) == 2 else 0
            fresh[layer.weight] = Fresh(
                (0, 1) if takes_classes else (layer.output_axis,), layer.weight, fan_axis
            )
            sums = [node for node in self._after([layer]) if node.op in _SUMS]
            for name in (layer.bias, *(self._stored(x)[0] for node in sums for x in node.args)):
                if name and self._is_learnable(name) and (axes := self._class_axis(name, count)):
                    fresh[name] = Fresh(axes, layer.weight, fan_axis)
        for node in after:
            is_prelu = count > 1 and (node.op == "onnx.PRelu" or node.module.endswith("(PReLU)"))
            starts = dict.fromkeys((0, 1), _PRELU_SLOPE) if is_prelu else _NORMS.get(node.op, {})
            for at, x in enumerate(node.args):
                if at in starts and (name := self._stored(x)[0]) and (axes := self._class_axis(name, count)):
                    fresh[name] = Fresh(axes, fill=starts[at])
        self._refuse_shared(fresh, {*(layer.node for layer in layers), *(node.name for node in after)})
        return fresh

    def _refuse_shared(self, fresh: Collection[str], head: Collection[str]) -> None:
        for node in self._graph.nodes:
            if node.name not in head and node.op in (*_PRODUCTS, *_NORMS, *_LOOKUPS):
                for name in (self._stored(x)[0] for x in node.args):
                    if name in fresh:
                        raise refusal(f"the last layer's {name!r} is also used {node.origin()}")

    def _class_axis(self, name: str, count: int) -> tuple[int, ...]:
        """Of a weight that has one value for each class, such as [K] or [1, K, 1, 1]. Else nothing."""
        shape = self._weights[name].shape
        if not shape or math.prod(shape) != count or count not in shape:
            return ()
        return (shape.index(count) if count > 1 else int(len(shape) in (2, 4, 5)),)

    def _layer(self, node: Node) -> _Layer | None:
        if node.op not in _PRODUCTS:
            return None
        x, given, bias = (node.args[at] if at < len(node.args) else None for at in _PRODUCTS[node.op])
        weight, is_flipped = self._stored(given)
        if node.op == "aten.convolution.default":
            inputs_first, groups = node.args[6], node.args[8]
        else:
            outputs_first = node.op in ("aten.linear.default", "onnx.Conv") or node.kwargs.get("transB")
            inputs_first, groups = not outputs_first, node.kwargs.get("group", 1)
        if not (weight and self._is_learnable(weight) and isinstance(x, Ref)) or groups != 1:
            return None
        if len(shape := self._weights[weight].shape) < 2:
            return None
        axis = int(bool(inputs_first) != is_flipped)
        return _Layer(node.name, x.name, weight, self._stored(bias)[0], shape[1 - axis], shape[axis], axis)

    def _is_learnable(self, name: str) -> bool:
        return self._weights[name].role in ("parameter", "frozen")

    def _stored(self, argument: Any) -> tuple[str | None, bool]:
        """The weight of which an argument is a copy, if any, and whether it was transposed on the way."""
        is_flipped = False
        while isinstance(argument, Ref) and (node := self._nodes.get(argument.name)):
            if node.op not in _TRANSPOSES and not _COPIES.match(node.op):
                break
            argument, is_flipped = node.args[0], is_flipped != (node.op in _TRANSPOSES)
        return self._graph.weights.get(argument.name) if isinstance(argument, Ref) else None, is_flipped

    def _layers_before(self, value: str) -> list[_Layer]:
        """Those with no other layer between them and the value."""
        return [self._layers[n.name] for n in self._walk([value], self._operands) if n.name in self._layers]

    def _after(self, layers: Iterable[_Layer]) -> list[Node]:
        """The nodes that their results reach, up to and with the next layers."""
        first = [name for layer in layers for name in self._readers[layer.node]]
        return self._walk(first, lambda node: self._readers[node.name])

    def _operands(self, node: Node) -> list[str]:
        return [ref.name for ref in node.refs()]

    def _walk(self, start: Iterable[str], neighbours: Callable[[Node], list[str]]) -> list[Node]:
        """In the graph's order. A walk ends at a product, and at a node that reads only a shape."""
        found, pending = set[str](), [*start]
        while pending:
            if (name := pending.pop()) in self._nodes and name not in found:
                found.add(name)
                if (node := self._nodes[name]).op not in (*_PRODUCTS, *_SHAPE_READERS):
                    pending += neighbours(node)
        return [node for node in self._graph.nodes if node.name in found]
