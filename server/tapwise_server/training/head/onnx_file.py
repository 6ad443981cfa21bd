"""A bundle's ONNX file, with a new head."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tapwise_export.bundle import Bundle
from tapwise_export.format.manifest import ONNX, Weight
from tapwise_export.format.onnx import loading
from tapwise_export.format.onnx.bundled import check_files
from tapwise_export.format.storage import Arrays
from tapwise_export.reference.onnx_session import RENAMED
from tapwise_export.sources.onnx.importer import import_model
from tapwise_export.writers.onnx.saving import save
from tapwise_server.training.head import resizing
from tapwise_server.training.head.resizing import Change, Resized, Scaling


def write(parent: Bundle, resized: Resized, change: Change, fresh: Arrays, path: Path) -> None:
    """`resized` is the parent's graph with the new head, and `fresh` has that head's weights."""
    check_files(parent.path, parent.manifest.files)
    model, stored = ir.load(parent.path / ONNX), parent.manifest.onnx_initializers
    arrays = {initializer: fresh[name] for initializer, name in stored.items() if name in fresh}
    for name, array in arrays.items():
        value = model.graph.initializers[name]
        value.const_value, value.shape = ir.tensor(array, name=name), ir.Shape(array.shape)
    if resized.scalings:  # so the file has the count written out too
        _scale_sizes(model.graph, _scalings(parent, change, arrays))
    # The shapes that the file notes for inner values are hints, and a runtime refuses one that is wrong.
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value not in model.graph.outputs:
                value.shape = None
    specs = zip(model.graph.outputs, parent.graph.outputs, resized.graph.outputs, strict=True)
    for value, old, new in specs:
        if value.shape is not None:
            sizes = zip(value.shape, old.shape, new.shape, strict=True)
            value.shape = ir.Shape([own if a == b else int(str(b)) for own, a, b in sizes])
    save(model, path, model.metadata_props.get(RENAMED))


def _scalings(parent: Bundle, change: Change, fresh: Arrays) -> dict[str, Scaling]:
    """By the name of each node's result in the file, whose nodes need not be those of the graph."""
    imported = import_model(loading.load(parent.path / ONNX))
    old, new = (
        {name: Weight("parameter", array.dtype.name, list(array.shape)) for name, array in arrays.items()}
        for arrays in (imported.weights, imported.weights | fresh)
    )
    graph = replace(imported.graph(parent.graph.inputs, {}), outputs=(), output_values=())
    shapes = {name: array.shape for name, array in parent.sample_inputs.items()}
    found = resizing.resize(graph, shapes, change._replace(old_weights=old, new_weights=new)).scalings
    return {imported.names[node]: scaling for node, scaling in found.items() if node in imported.names}


def _scale_sizes(graph: ir.Graph, scalings: Mapping[str, Scaling]) -> None:
    for node in list(graph):
        if (scaling := scalings.get(str(node.outputs[0].name))) is None:
            continue
        sizes, prefix = node.inputs[scaling.argument], f"{node.outputs[0].name}:sizes{len(graph)}"
        for op, factors in (("Mul", scaling.times), ("Div", scaling.over)):
            constant = ir.node("Constant", [], {"value": ir.tensor(np.array(factors, np.int64))})
            scaled = ir.node(op, [sizes, constant.outputs[0]])
            constant.name = constant.outputs[0].name = f"{prefix}:{op}:by"
            scaled.name = scaled.outputs[0].name = f"{prefix}:{op}"
            graph.insert_before(node, [constant, scaled])
            sizes = scaled.outputs[0]
        node.replace_input_with(scaling.argument, sizes)
