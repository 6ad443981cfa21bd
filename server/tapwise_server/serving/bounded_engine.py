"""ONNX Runtime with a bound on a run's memory, which it cannot tell before the run."""

from tapwise_export.bundle import Bundle
from tapwise_export.compiler.footprint import check_limit
from tapwise_export.errors import DoesNotFitError
from tapwise_export.format.manifest import ONNX
from tapwise_export.format.storage import Arrays
from tapwise_export.reference.onnx_session import arena
from tapwise_export.runtime.onnx_runtime import OnnxRuntimeEngine
from tapwise_lowering.errors import InputError

_COPIES = 2
"""Of the weights, that the arena may hold: as they are stored, and packed for a kernel."""
_ARENA_IS_FULL = "is smaller than requested bytes"


class BoundedEngine(OnnxRuntimeEngine):
    def __init__(self, bundle: Bundle, limit: int) -> None:
        self._limit, files = limit, bundle.manifest.files
        stored = sum((bundle.path / name).stat().st_size for name in files if name.startswith(ONNX))
        with arena(limit + _COPIES * stored):
            super().__init__(bundle)

    def run(self, arrays: Arrays, replica: int) -> Arrays:
        try:
            outputs = super().run(arrays, replica)
        except InputError as error:
            if _ARENA_IS_FULL not in str(error):
                raise
            raise DoesNotFitError(
                f"on these inputs the model needs more than the limit of {self._limit >> 20:,} MiB "
                "for one request; --max-request-memory-mb sets it"
            ) from None
        check_limit(sum(a.nbytes for a in outputs.values()), self._limit, "the model, for its outputs alone,")
        return outputs
