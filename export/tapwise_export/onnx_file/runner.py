"""Runs a bundle whose engine is ONNX Runtime, with the calls of a `Runner`."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tapwise_export.errors import BundleError, ExportError, summary
from tapwise_export.manifest import ONNX
from tapwise_export.onnx_file.runtime import Session
from tapwise_export.sources.onnx.loading import check_external_data
from tapwise_export.storage import Arrays
from tapwise_lowering import signature
from tapwise_lowering.errors import InputError, UnsupportedError
from tapwise_lowering.graph import Graph

NO_GRADIENTS = "this model runs on ONNX Runtime, so it has no gradients and no StableHLO"


def check_files(folder: Path, listed: Collection[str]) -> None:
    """Refuse a bundle whose ONNX file is missing, or names data that is not the bundle's own."""
    if ONNX not in listed:
        raise BundleError(f"{folder} runs on ONNX Runtime, but has no {ONNX}")
    try:
        check_external_data(folder / ONNX, listed)
    except ExportError as error:
        raise BundleError(f"{folder / ONNX} cannot be used: {error}") from None


class OnnxRuntimeRunner:
    """On the CPU. Safe to share between threads, and nothing compiles at a new shape."""

    def __init__(self, graph: Graph, folder: Path, listed: Collection[str]) -> None:
        check_files(folder, listed)
        self.graph = graph
        try:
            self._session = Session(folder / ONNX, as_named_in_file=True)
        except Exception as error:  # its errors share no base class
            raise BundleError(f"ONNX Runtime cannot load {folder / ONNX}: {summary(error)}") from None

    def run(self, inputs: Mapping[str, Any]) -> Arrays:
        names = [spec.name for spec in self.graph.inputs]
        if not isinstance(inputs, Mapping):
            raise InputError(f"expected a dict of inputs with the keys {names}, got {type(inputs).__name__}")
        signature.check_names("input", inputs, names)
        arrays = {name: np.asarray(inputs[name]) for name in names}
        arrays = {
            name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in arrays.items()
        }
        for spec in self.graph.inputs:
            signature.check_dtype("input", spec, arrays[spec.name])
        signature.bind(self.graph, {name: array.shape for name, array in arrays.items()})
        try:
            return self._session.run(arrays)
        except Exception as error:
            raise InputError(f"ONNX Runtime fails on these inputs: {summary(error)}") from None

    def backward(
        self, inputs: Mapping[str, Any], grads: Mapping[str, Any], wrt: Sequence[str] | None = None
    ) -> NoReturn:
        raise UnsupportedError(NO_GRADIENTS)
