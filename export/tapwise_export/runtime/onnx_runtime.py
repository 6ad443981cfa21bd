"""The ONNX Runtime engine. It runs on the CPU, and compiles nothing."""

from collections.abc import Mapping

from tapwise_export.compiler.local import Terms
from tapwise_export.errors import BundleError, summary
from tapwise_export.format.manifest import ONNX, ONNX_RUNTIME
from tapwise_export.format.onnx.bundled import check_files
from tapwise_export.format.storage import Arrays
from tapwise_export.format.stored_bundle import StoredBundle
from tapwise_export.hardware.devices import CPU
from tapwise_export.reference.onnx_session import Session
from tapwise_export.runtime.engine import Key, Loaded
from tapwise_lowering.errors import InputError, UnsupportedError

NO_GRADIENTS = "this model runs on ONNX Runtime, so it has no gradients and no StableHLO"


class OnnxRuntimeEngine:
    device = CPU

    def __init__(self, bundle: StoredBundle) -> None:
        folder, listed = bundle.path, bundle.manifest.files
        check_files(folder, listed)
        self.sized = bundle.graph.inputs  # an output's size may depend on the data
        self.size_bytes = sum((folder / name).stat().st_size for name in listed if name.startswith(ONNX))
        try:
            self._session = Session(folder / ONNX, as_named_in_file=not bundle.manifest.is_compiled)
        except Exception as error:  # its errors share no base class
            raise BundleError(f"ONNX Runtime cannot load {folder / ONNX}: {summary(error)}") from None

    def require_gradients(self) -> None:
        raise UnsupportedError(NO_GRADIENTS)

    def at_once(self, key: Key) -> Loaded:
        """A new one each time, so that no run counts as known to be short."""
        return Loaded(key, self.run, 0, engine=ONNX_RUNTIME)

    def load(self, key: Key, sizes: Mapping[str, int], terms: Terms) -> Loaded:
        return self.at_once(key)

    def run(self, arrays: Arrays, replica: int) -> Arrays:
        try:
            return self._session.run(arrays)
        except Exception as error:
            raise InputError(f"ONNX Runtime fails on these inputs: {summary(error)}") from None
