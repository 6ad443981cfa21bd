"""A bundle: the folder that export writes, opened for running."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError

from tapwise_export import stablehlo, storage
from tapwise_export.compiler import Compiler
from tapwise_export.errors import BundleError
from tapwise_export.manifest import FORMAT_VERSION, GRAPH, MANIFEST, SAMPLE, WEIGHTS, Manifest
from tapwise_export.program import Gradients, Program
from tapwise_export.runner import Runner
from tapwise_export.storage import Arrays
from tapwise_lowering import signature
from tapwise_lowering.errors import InputError
from tapwise_lowering.graph import Graph

T = TypeVar("T")


class Bundle:
    """An exported model. Opening one checks every file against the manifest, and runs no code from it."""

    def __init__(self, path: str | PathLike[str], compiler: Compiler | None = None) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / MANIFEST).is_file():
            found = f"has no {MANIFEST}" if self.path.exists() else "does not exist"
            raise BundleError(f"{self.path} is not a bundle: it {found}. `tapwise export` makes one.")
        self.manifest: Manifest = self._read(MANIFEST, _read_manifest)
        self._check_files()
        self.graph: Graph = self._read(GRAPH, _read_graph)
        self.weights: Arrays = self._read(WEIGHTS, storage.read_tensors)
        self._runner = Runner(self.graph, self.manifest.weights, self.weights, compiler)

    def __repr__(self) -> str:
        return f"Bundle({str(self.path)!r})"

    def run(self, inputs: Mapping[str, Any]) -> Arrays:
        """The model's outputs, by name. The first call at a shape compiles."""
        return self._runner.run(inputs)

    def backward(
        self, inputs: Mapping[str, Any], grads: Mapping[str, Any], wrt: Sequence[str] | None = None
    ) -> Arrays:
        """From gradients of some outputs, those of the float inputs and the parameters, or of `wrt`."""
        return self._runner.backward(inputs, grads, wrt)

    def stablehlo(
        self, platform: str = "cpu", direction: str = "forward", shapes: signature.Shapes | None = None
    ) -> str:
        """MLIR text: the stored module or, given each input's shape, one lowered for those."""
        signature.check_names("platform", [platform], stablehlo.PLATFORMS, complete=False)
        signature.check_names("direction", [direction], stablehlo.DIRECTIONS, complete=False)
        if shapes is None:
            for file in self.manifest.stablehlo:
                if (file.platform, file.direction) == (platform, direction):
                    return stablehlo.to_text((self.path / file.path).read_bytes())
            shapes = {name: array.shape for name, array in self.sample_inputs.items()}
        gradients = (
            Gradients.everything(self.graph, self.manifest.weights) if direction == "backward" else None
        )
        if gradients and not (gradients.of and gradients.wrt):
            raise InputError(f"there is no backward module: {stablehlo.NO_GRADIENT}")
        program = Program(self.graph, self.manifest.weights, gradients)
        exported = stablehlo.lower(program, signature.bind(self.graph, shapes), platform)
        return stablehlo.to_text(exported.mlir_module_serialized)

    def state_dict(self) -> Arrays:
        """The weights under all of their names in the source's state_dict."""
        return {
            alias: self.weights[name]
            for name, weight in self.manifest.weights.items()
            if weight.role != "constant"
            for alias in (name, *weight.aliases)
        }

    @cached_property
    def train_graph(self) -> Graph:
        if self.manifest.train_graph is None:
            raise BundleError(
                f"{self.path} has no training graph: {self.manifest.formats['training'].reason}"
            )
        return self._read(self.manifest.train_graph, _read_graph)

    @property
    def sample_inputs(self) -> Arrays:
        return {spec.name: self._sample[f"input.{spec.name}"] for spec in self.graph.inputs}

    @property
    def sample_outputs(self) -> Arrays:
        """What the source gave for `sample_inputs`."""
        return {spec.name: self._sample[f"output.{spec.name}"] for spec in self.graph.outputs}

    @cached_property
    def _sample(self) -> Arrays:
        return self._read(SAMPLE, storage.read_tensors)

    def _read(self, name: str, read: Callable[[Path], T]) -> T:
        try:
            return read(self.path / name)
        except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
            raise BundleError(f"{self.path / name} cannot be read: {type(error).__name__}: {error}") from None

    def _check_files(self) -> None:
        listed = self.manifest.files
        needed = {GRAPH, WEIGHTS, SAMPLE, self.manifest.train_graph or GRAPH}
        if unlisted := sorted(needed.union(file.path for file in self.manifest.stablehlo) - listed.keys()):
            raise BundleError(f"{self.path / MANIFEST} has no hash for {', '.join(unlisted)}")
        for name, expected in listed.items():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise BundleError(f"{self.path / MANIFEST} names {name!r}, which is outside the bundle")
            if not (self.path / name).is_file():
                raise BundleError(f"{self.path / name} is missing. Copy or export the bundle again.")
            if self._read(name, storage.digest) != expected:
                raise BundleError(
                    f"{self.path / name} was changed or cut short. Copy or export the bundle again."
                )


def _read_manifest(path: Path) -> Manifest:
    data = json.loads(path.read_bytes())
    if data["format_version"] != FORMAT_VERSION:
        raise BundleError(
            f"{path.parent} has bundle format {data['format_version']}, and this release reads "
            f"format {FORMAT_VERSION}. Upgrade Tapwise."
        )
    return Manifest.from_json(data)


def _read_graph(path: Path) -> Graph:
    return Graph.from_json(json.loads(path.read_bytes()))
