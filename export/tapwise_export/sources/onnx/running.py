"""Runs an ONNX model the way a bundle is run, but with no bundle and at whatever shapes its inputs have."""

from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np
import onnx

from tapwise_export.compiler import local
from tapwise_export.compiler.runnable import Bound, Prepared
from tapwise_export.format.onnx import protos
from tapwise_export.runtime.loaded_model import MAX_EXECUTABLES
from tapwise_export.sources.onnx.importer import import_model
from tapwise_export.sources.onnx.rewriting import innermost
from tapwise_export.sources.onnx.statics import refuse_data_dependent
from tapwise_lowering import boundary
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import FLOAT32
from tapwise_lowering.ir.graph import TensorSpec
from tapwise_lowering.ir.signature import check_names
from tapwise_lowering.lower import Signature, lower
from tapwise_lowering.options import Options, platform_of
from tapwise_lowering.rules.onnx.vision import NMS

Fixed = tuple[tuple[str, str, tuple[int, ...], bytes], ...]
"""The inputs that decide shapes, as a key."""


class Running:
    """Compiles once for each set of shapes, and of values of the inputs that decide shapes."""

    def __init__(self, model: onnx.ModelProto, device: Any) -> None:
        self._declared = {value.name: value.type for value in protos.inputs_of(model.graph)}
        for kind, values in (("input", protos.inputs_of(model.graph)), ("output", model.graph.output)):
            for value in values:
                if code := innermost(value.type).tensor_type.elem_type:
                    protos.dtype_of(code, f"{kind} {value.name!r}")
        self._imported, self._device = import_model(model), device
        refuse_data_dependent(self._imported.nodes, NMS)  # a bundle pads its result, but a backend may not
        self.inputs, self.outputs = list(self._declared), [value.name for value in model.graph.output]
        self._weights = boundary.device_put(self._imported.weights, device)
        self._prepared: Prepared = WeakValueDictionary()
        self._load = lru_cache(MAX_EXECUTABLES)(self._compile)

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """A sequence is a list, and an empty optional None."""
        check_names("input", inputs, self.inputs)
        values = {name: _checked(name, inputs[name], declared) for name, declared in self._declared.items()}
        deciding = {name: values.pop(name) for name in self._imported.deciding}
        for name, value in deciding.items():
            if not isinstance(value, np.ndarray):
                raise InputError(f"input {name!r} decides a shape, so it must be a tensor")
        fixed = tuple((name, a.dtype.name, a.shape, a.tobytes()) for name, a in deciding.items())
        arrays, tree = jax.tree.flatten(list(values.values()))
        run, results = self._load(fixed, tree, *(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in arrays))
        named = dict(zip(self._imported.outputs, jax.tree.unflatten(results, run(*arrays)), strict=True))
        return [named[name] for name in self.outputs]

    def _compile(self, fixed: Fixed, tree: Any, *likes: Any) -> tuple[Bound, Any]:
        """Also the tree of its results."""
        arrays = {name: np.frombuffer(data, dtype).reshape(shape) for name, dtype, shape, data in fixed}
        # Only the names count here: the signature has the dtypes and shapes.
        inputs = [TensorSpec(name, FLOAT32, ()) for name in self.inputs if name not in arrays]
        graph, platform = self._imported.graph(inputs, arrays), platform_of(self._device)
        signature = Signature(self._weights, inputs=jax.tree.unflatten(tree, likes))
        with jax.default_device(self._device):
            lowered = lower(graph, {}, Options(platform), signature)
            executable = local.build(lowered, self._device, partial(local.compile_for, platform))
        return executable.bind([*self._weights.values()], self._prepared), lowered.results


def _checked(name: str, value: Any, declared: onnx.TypeProto) -> Any:
    if declared.HasField("optional_type"):
        return None if value is None else _checked(name, value, declared.optional_type.elem_type)
    if declared.HasField("sequence_type"):
        return [_checked(name, item, declared.sequence_type.elem_type) for item in value]
    array = np.asarray(value)
    dtype, axes = protos.tensor_type(onnx.helper.make_value_info(name, declared), "input")
    if array.dtype != dtype:
        raise InputError(f"input {name!r}: expected dtype {dtype}, got {array.dtype}")
    if axes and not protos.fits(array.shape, axes):
        raise InputError(f"input {name!r}: expected shape {protos.describe(axes)}, got {list(array.shape)}")
    return array
