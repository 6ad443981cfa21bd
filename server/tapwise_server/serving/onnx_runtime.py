"""A version whose bundle was exported for ONNX Runtime. It runs on the CPU, and nothing is compiled."""

from collections.abc import Callable, Mapping, Sequence

from tapwise_export.compiling.footprint import check_limit, nbytes
from tapwise_server.serving.model import Key, Loaded, Model, Pending
from tapwise_server.serving.pool_compiler import PoolCompiler


class OnnxRuntimeModel(Model):
    def __init__(self, compiler: PoolCompiler, grown: Callable[[], None]) -> None:
        super().__init__(compiler, grown)
        self._run = compiler.bundle.runner.run

    @property
    def size_bytes(self) -> int:
        return self.version.size_bytes

    def check_footprint(self, sizes: Mapping[str, int]) -> None:
        """Its outputs' sizes may depend on the data."""
        inputs = sum(nbytes(spec, sizes) for spec in self.graph.inputs)
        check_limit(inputs, self._limit(sizes), f"{self.version}, for its inputs alone,")

    def find(self, key: Key) -> Loaded:
        """A new one each time, so that no run counts as known to be short."""
        return Loaded(key, self._run, 0)

    def warm(self, shapes: Sequence[Mapping[str, int]], pending: Pending) -> None:
        self._run(self._compiler.bundle.sample_inputs)
