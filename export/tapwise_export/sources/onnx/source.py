"""An ONNX model as a `Source`. ONNX Runtime gives the numbers that every form must match."""

import tempfile
import weakref
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

import onnx
import onnx_ir as ir

from tapwise_export.format.storage import Arrays
from tapwise_export.reference.onnx_session import VERSIONS, Reference
from tapwise_export.sources import detections
from tapwise_export.sources.axes import sizes_in
from tapwise_export.sources.onnx import locating, rewriting
from tapwise_export.sources.onnx.importer import Imported
from tapwise_export.sources.onnx.roles import roles_of
from tapwise_export.sources.onnx.shapes import with_shapes
from tapwise_export.sources.onnx.statics import ADVICE
from tapwise_export.verify.source import Capture, Source
from tapwise_export.writers.onnx.draft import Original
from tapwise_export.writers.onnx.saving import save
from tapwise_lowering.errors import UnsupportedError
from tapwise_lowering.ir.graph import TensorSpec

_WIDEN = "Runtimes round half precision in different places; --widen (widen=True) makes it float32."


class OnnxSource(Source):
    """A file holds one mode, so batch norm keeps its statistics in training."""

    def __init__(
        self,
        model: onnx.ModelProto,
        file: Path | None,
        imported: Imported,
        sample: Arrays,
        specs: Sequence[TensorSpec],
        asked: Collection[str],
    ) -> None:
        """`file` holds this very model, if one does. `asked` names the axes that must stay dynamic."""
        self._model, self._file, self._imported, self._asked = model, file, imported, asked
        self._fixed = {name: sample[name] for name in imported.deciding}
        self.sample = {name: array for name, array in sample.items() if name not in self._fixed}
        self.versions = VERSIONS
        self._specs = [spec for spec in specs if spec.name in self.sample]

    def capture(self) -> Capture:
        return self._capture

    @cached_property
    def _capture(self) -> Capture:
        imported = self._imported
        draft = imported.graph(self._specs, self._fixed)
        graph = with_shapes(draft, imported.weights, self.sample, self._asked)
        try:
            graph = detections.with_padding(graph, imported.weights, self.sample)
        except UnsupportedError as error:
            raise UnsupportedError(f"{error}\n{ADVICE}") from None
        roles = roles_of(imported, {tensor.name for tensor in self._model.graph.initializer})
        sizes = sizes_in(graph.inputs, self.sample)
        return Capture(
            graph, imported.weights, roles, sizes, graph.guards, self._fixed, detections.describe(graph)
        )

    @cached_property
    def _reference(self) -> Reference:
        return _load_reference(ir.from_proto(self._model)) if self._file is None else Reference(self._file)

    def locate(self, inputs: Arrays, tolerance: float | None, platform: str | None, training: bool) -> str:
        reference = partial(self._inner_values, inputs)
        found = locating.first_difference(
            self._capture, inputs, self._imported.names, reference, tolerance, platform
        )
        return f"{found} {_WIDEN if rewriting.holds_halves(self._model) else ADVICE}".strip()

    def values(self, inputs: Arrays, nodes: Collection[str], training: bool) -> Arrays:
        imported = self._imported
        names = imported.names | {ref.name: name for name, ref in imported.outputs.items()}
        wanted = {node: names[node] for node in nodes if node in names}
        found = self._inner_values(inputs, [*wanted.values()])
        return {node: found[name] for node, name in wanted.items()}

    def _inner_values(self, inputs: Arrays, names: Sequence[str]) -> Arrays:
        """The outputs, and the values that the file calls by these names."""
        model = ir.from_proto(self._model)
        made = (value for node in model.graph for value in node.outputs)
        model.graph.outputs.extend([v for v in made if v.name in names and not v.is_graph_output()])
        return _load_reference(model).run(inputs | self._fixed)

    def run(self, inputs: Arrays) -> Arrays:
        return detections.pad(self._capture.graph, inputs, self._reference.run(inputs | self._fixed))

    def to_onnx(self) -> Original:
        """The user's own model, with the inputs that were specialised on as constants."""
        model = ir.from_proto(self._model)
        for value in [value for value in model.graph.inputs if value.name in self._fixed]:
            model.graph.inputs.remove(value)
            value.const_value = ir.tensor(self._fixed[str(value.name)], name=value.name)
            model.graph.register_initializer(value)
            model.ir_version = max(model.ir_version, 4)  # before that, an initializer had to be an input
        detections.pad_in_onnx(self._capture.graph, model)
        roles = self._capture.roles
        return Original(model, {name: name for name in roles if roles[name].role != "constant"})


def _load_reference(model: ir.Model) -> Reference:
    with ExitStack() as held:
        save(model, path := Path(held.enter_context(tempfile.TemporaryDirectory())) / "model.onnx")
        reference = Reference(path)
        weakref.finalize(reference, held.pop_all().close)  # its trial of an empty input reads the file again
        return reference
