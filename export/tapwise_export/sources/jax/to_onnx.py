"""A JAX function's ONNX model, from jax2onnx."""

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import jax
import onnx_ir as ir

from tapwise_export.onnx_file.draft import OPSET, Draft, Placeholders
from tapwise_export.storage import Arrays
from tapwise_lowering.graph import TensorSpec

NOT_INSTALLED = "jax2onnx is not installed; install Tapwise with its `jax2onnx` extra, and export again"


def is_installed() -> bool:
    return find_spec("jax2onnx") is not None


def draft(function: Callable[..., Any], weights: Arrays, inputs: Sequence[TensorSpec], wide: bool) -> Draft:
    """The weights go in as inputs and become initializers later, so that none is folded or transposed."""
    specs = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in weights.values()]
    specs += [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in inputs]
    proto = import_module("jax2onnx").to_onnx(function, specs, opset=OPSET, enable_double_precision=wide)
    model, stored = ir.from_proto(proto), {}
    if len(model.graph.inputs) != len(specs):
        raise ValueError(f"it kept {len(model.graph.inputs)} of the function's {len(specs)} arguments")
    for value, (name, array) in zip(list(model.graph.inputs), weights.items(), strict=False):
        model.graph.inputs.remove(value)
        value.const_value, stored[str(value.name)] = ir.tensor(array, name=value.name), name
        model.graph.register_initializer(value)
    return Draft(model, Placeholders(), stored)
