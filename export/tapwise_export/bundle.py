"""A bundle: the folder that export writes, opened for running."""

import threading
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

from numpy.typing import NDArray

from tapwise_export.compiler.local import Compiler, LocalCompiler
from tapwise_export.compiler.program import Gradients, Program
from tapwise_export.format import storage
from tapwise_export.format.archive import MANIFEST
from tapwise_export.format.manifest import ONNX
from tapwise_export.format.storage import Arrays
from tapwise_export.format.stored_bundle import StoredBundle
from tapwise_export.hardware.targets import PLATFORMS
from tapwise_export.media import folders, formats, inference, provenance
from tapwise_export.media.formats import MAX_PIXELS, NO_PROCESSING
from tapwise_export.media.prediction import Prediction
from tapwise_export.media.preprocess import preprocess
from tapwise_export.media.processing import Processing
from tapwise_export.media.resampling.host import resampler_for
from tapwise_export.media.spec import ProcessingSpec
from tapwise_export.runtime.engine import Engine
from tapwise_export.runtime.loaded_model import LoadedModel
from tapwise_export.runtime.xla import XlaEngine
from tapwise_export.verify import rows
from tapwise_export.writers import stablehlo
from tapwise_lowering.errors import InputError, UnsupportedError
from tapwise_lowering.ir import signature
from tapwise_lowering.options import FULL

_Path: TypeAlias = str | PathLike[str]
_File: TypeAlias = _Path | bytes | NDArray[Any]
_Files: TypeAlias = _File | Sequence[_File]


class Bundle(StoredBundle):
    """An exported model. Opening one checks every file against the manifest, and runs no code from it."""

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        compiler: Callable[["Bundle"], Compiler] = lambda _: LocalCompiler(),
        precision: str = FULL,
    ) -> None:
        """By default it runs on the CPU. `tapwise.load` makes the `compiler` for another device."""
        super().__init__(path)
        self._compiler, self._precision = compiler, precision
        self.processing_spec: ProcessingSpec | None = self._read(MANIFEST, self._check_processing)
        self._lock = threading.Lock()
        self._runner: LoadedModel | None = None

    @property
    def layout(self) -> ProcessingSpec | None:
        """The earlier name of `processing_spec`."""
        return self.processing_spec

    @property
    def runner(self) -> LoadedModel:
        with self._lock:
            if self._runner is None:
                engine = self.engine(self._compiler(self), self._precision)
                self._runner = LoadedModel(self.graph, self.manifest.weights, engine)
            return self._runner

    def engine(self, compiler: Compiler, precision: str = FULL) -> Engine:
        """What the bundle was exported for, with its weights loaded."""
        if self.manifest.is_compiled:
            return XlaEngine(self.graph, self.manifest.weights, self.weight_reader(), compiler, precision)
        from tapwise_export.runtime.onnx_runtime import OnnxRuntimeEngine  # slow to import

        return self._read(ONNX, lambda _: OnnxRuntimeEngine(self))

    def run(self, inputs: Mapping[str, Any]) -> Arrays:
        """The model's outputs, by name. The first call at a shape compiles."""
        return self.runner.run(inputs)

    def backward(
        self, inputs: Mapping[str, Any], grads: Mapping[str, Any], wrt: Sequence[str] | None = None
    ) -> Arrays:
        """From gradients of some outputs, those of the float inputs and the parameters, or of `wrt`."""
        return self.runner.backward(inputs, grads, wrt)

    def predict(self, source: _Files | Mapping[str, _Files], *, max_pixels: int = MAX_PIXELS) -> Prediction:
        """A photo or a volume through the bundle's `processing`: its path, its bytes, or an array.

        A list is one for each channel, or the slices of a DICOM series. Several inputs go by their names.
        """
        spec = self._require_processing()
        named = source if isinstance(source, Mapping) else {spec.x.name: source}
        if isinstance(source, Mapping) or len(spec.inputs) == 1:
            signature.check_names("input", named, spec.inputs)
        files = {name: folders.read_given(given, name, spec.takes) for name, given in named.items()}
        name = str(source) if isinstance(source, str | PathLike) else "the input"
        case = files if isinstance(source, Mapping) else files[spec.x.name]
        resampler = resampler_for(self.runner.engine.device)
        return inference.predict(preprocess(spec, case, name, max_pixels, resampler=resampler), self.run)

    def predict_files(
        self,
        source: _Path | Mapping[str, _Path],
        output: _Path,
        *,
        format: str | None = None,
        force: bool = False,
        max_pixels: int = MAX_PIXELS,
        progress: folders.Progress = lambda done, total: None,
        overlay: bool = False,
        colormap: bool = False,
    ) -> folders.Summary:
        """A file, a video or a folder to the like. A file that fails is in the summary, and stops no other.

        Several inputs go by their names, or as one folder that has a subfolder of each name.
        """
        spec, view = self._require_processing(), formats.view(overlay, colormap)
        paths = (
            {name: Path(path) for name, path in source.items()}
            if isinstance(source, Mapping)
            else Path(source)
        )
        name, digest = storage.folder_name(self.path), storage.digest(self.path / MANIFEST)
        made_by = provenance.origin(name, digest, view, self._precision)
        items, summary = folders.plan(
            paths, Path(output), spec.formats, format, force, spec.takes, view, made_by
        )
        count = inference.rows_for(spec, rows.batch_axis(self.manifest) is not None, len(items))
        stages = inference.stages(spec, self.run, max_pixels, resampler_for(self.runner.engine.device), count)
        return folders.work(items, summary, stages, progress)

    def _require_processing(self) -> ProcessingSpec:
        if self.processing_spec is None:
            raise InputError(NO_PROCESSING)
        return self.processing_spec

    def stablehlo(
        self, platform: str = "cpu", direction: str = "forward", shapes: signature.Shapes | None = None
    ) -> str:
        """MLIR text: the stored module or, given each input's shape, one lowered for those."""
        if not self.manifest.is_compiled:
            raise UnsupportedError(f"there is no StableHLO: {self.manifest.formats['stablehlo'].reason}")
        signature.check_names("platform", [platform], PLATFORMS, complete=False)
        signature.check_names("direction", [direction], stablehlo.DIRECTIONS, complete=False)
        if shapes is None:
            for file in self.manifest.stablehlo:
                if (file.platform, file.direction) == (platform, direction):
                    return stablehlo.to_text(self._read(file.path, Path.read_bytes))
            shapes = {name: array.shape for name, array in self.sample_inputs.items()}
        gradients = (
            Gradients.everything(self.graph, self.manifest.weights) if direction == "backward" else None
        )
        if gradients and not (gradients.of and gradients.wrt):
            raise InputError(f"there is no backward module: {stablehlo.NO_GRADIENT}")
        program = Program(self.graph, self.manifest.weights, gradients)
        exported = stablehlo.lower(program, signature.bind(self.graph, shapes), platform)
        return stablehlo.to_text(exported.mlir_module_serialized)

    @property
    def serving_sizes(self) -> list[dict[str, int]]:
        """What a server loads in any case: the sample's sizes, which check the weights, and its files'."""
        spec = self.processing_spec
        for_files = spec.sizes_for(spec.size) if spec and spec.has_one_shape else self.sample_sizes
        return [self.sample_sizes, *[for_files] * (for_files != self.sample_sizes)]

    def _check_processing(self, _: Path) -> ProcessingSpec | None:
        stored = self.manifest.processing
        return (
            None
            if stored is None
            else ProcessingSpec.of(Processing.from_json(stored), self.graph, self.sample_sizes)
        )
