"""A bundle's files, checked against its manifest and read."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError

from tapwise_export.errors import BundleError, summary
from tapwise_export.format import storage, validation
from tapwise_export.format.archive import MANIFEST, check_is_bundle, is_inside
from tapwise_export.format.manifest import (
    FORMAT_VERSION,
    GRAD,
    GRADIENT_SAMPLES,
    GRAPH,
    SAMPLE,
    WEIGHTS,
    Manifest,
)
from tapwise_export.format.storage import Arrays
from tapwise_export.format.weight_file import ReadWeights, WeightFile, from_memory
from tapwise_lowering.ir import signature
from tapwise_lowering.ir.graph import Graph

T = TypeVar("T")
_HASHES_AT_ONCE = 4


class StoredBundle:
    """What a bundle holds, with no way to run it. Its tensors are read when they are first needed."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        check_is_bundle(self.path)
        self._stamps: dict[str, tuple[int, ...]] = {}
        self.manifest: Manifest = self._read(MANIFEST, _read_manifest)
        self._check_files()
        self.graph: Graph = self._read(GRAPH, _read_graph)
        self.sample_sizes: dict[str, int] = self._read(SAMPLE, self._check_sample)
        """The size of each dynamic axis in the sample."""
        self._read(WEIGHTS, self._check_weights)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    @cached_property
    def weights(self) -> Arrays:
        return self._read(WEIGHTS, storage.read_tensors)

    def weight_reader(self) -> ReadWeights:
        """From `weights` if they have been read, and otherwise from the file, each time anew."""
        return from_memory(self.weights) if "weights" in vars(self) else self._read(WEIGHTS, WeightFile)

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

    @property
    def sample_gradients(self) -> tuple[Arrays, Arrays]:
        """Gradients of the outputs, and samples of the gradients that follow. Empty if none were verified."""
        grads = {name: array for name, array in self._sample.items() if name.startswith(GRAD)}
        samples = {
            name.removeprefix(GRADIENT_SAMPLES): array
            for name, array in self._sample.items()
            if name.startswith(GRADIENT_SAMPLES)
        }
        return grads, samples

    @cached_property
    def _sample(self) -> Arrays:
        return self._read(SAMPLE, storage.read_tensors)

    def _read(self, name: str, read: Callable[[Path], T]) -> T:
        try:
            value = read(self.path / name)
            if name in self._stamps and _stamp(self.path / name) != self._stamps[name]:
                self._check_file(name, "has changed since the bundle was opened. Open it again.")
            return value
        except (
            OSError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            ArithmeticError,
            RecursionError,
            SafetensorError,
        ) as error:
            raise BundleError(f"{self.path / name} cannot be read: {summary(error)}") from None

    def _check_sample(self, path: Path) -> dict[str, int]:
        shapes = storage.read_shapes(path)
        signature.check_names(
            "tensor", [f"output.{s.name}" for s in self.graph.outputs], shapes, complete=False
        )
        return signature.bind(
            self.graph, {spec.name: shapes[f"input.{spec.name}"] for spec in self.graph.inputs}
        )

    def _check_weights(self, path: Path) -> None:
        shapes = storage.read_shapes(path)
        for name in {*self.manifest.weights, *self.graph.weights.values()}:
            if shapes.get(name) != self.manifest.weights[name].shape:
                raise ValueError(f"{name!r} is missing, or has another shape than the manifest says")

    def _check_files(self) -> None:
        listed = self.manifest.files
        needed = {GRAPH, WEIGHTS, SAMPLE, self.manifest.train_graph or GRAPH}
        if unlisted := sorted(needed.union(file.path for file in self.manifest.stablehlo) - listed.keys()):
            raise BundleError(f"{self.path / MANIFEST} has no hash for {', '.join(unlisted)}")
        for name in listed:
            if not is_inside(name):
                raise BundleError(f"{self.path / MANIFEST} names {name!r}, which is outside the bundle")
            if not (self.path / name).is_file():
                raise BundleError(f"{self.path / name} is missing. Copy or export the bundle again.")
        check = partial(
            self._check_file, problem="was changed or cut short. Copy or export the bundle again."
        )
        with ThreadPoolExecutor(_HASHES_AT_ONCE) as threads:
            list(threads.map(check, listed))

    def _check_file(self, name: str, problem: str) -> None:
        try:
            stamp, digest = _stamp(self.path / name), storage.digest(self.path / name)
        except OSError as error:
            raise BundleError(f"{self.path / name} cannot be read: {error.strerror}") from None
        if digest != self.manifest.files[name]:
            raise BundleError(f"{self.path / name} {problem}")
        self._stamps[name] = stamp


def _stamp(path: Path) -> tuple[int, ...]:
    """Tells, without hashing it again, that a file is the one that was checked."""
    stat = path.stat()
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns


def _read_json(path: Path) -> Any:
    validation.check_storable(data := json.loads(path.read_bytes()), "the file")
    return data


def _read_manifest(path: Path) -> Manifest:
    data = _read_json(path)
    if data["format_version"] != FORMAT_VERSION:
        raise BundleError(
            f"{path.parent} has bundle format {data['format_version']}, and this release reads "
            f"format {FORMAT_VERSION}. Upgrade Tapwise."
        )
    return Manifest.from_json(data)


def _read_graph(path: Path) -> Graph:
    validation.check_types(graph := Graph.from_json(_read_json(path)), "graph")
    return graph
