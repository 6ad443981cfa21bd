"""A trained bundle: its parent's graphs, the new weights, and a sample that a second runtime gave."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from tapwise_export.bundle import Bundle
from tapwise_export.errors import VerificationError
from tapwise_export.format.manifest import ONNX, SAMPLE, WEIGHTS, Status
from tapwise_export.format.onnx.bundled import check_files
from tapwise_export.format.storage import Arrays
from tapwise_export.onnx_file.weights import write_with_weights
from tapwise_export.reference.comparison import compare
from tapwise_export.reference.onnx_session import Session
from tapwise_export.reference.probes import Probe
from tapwise_export.runtime.loaded_model import LoadedModel
from tapwise_export.writers import bundle
from tapwise_server.training.loop import DivergedError

_NOT_CHECKED_AGAIN = "with the weights that were exported"


def write(parent: Bundle, weights: Arrays, class_names: Sequence[str] | None, folder: Path) -> Status:
    """Returns how XLA's results were checked."""
    manifest, inputs = parent.manifest, parent.sample_inputs
    for name in manifest.files:
        if name not in (WEIGHTS, SAMPLE) and not name.startswith(ONNX):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(parent.path / name, folder / name)
    onnx, expected = manifest.formats["onnx"], None
    if ONNX in manifest.files:
        check_files(parent.path, manifest.files)
        write_with_weights(parent, weights, folder / ONNX)
        expected = Session(folder / ONNX).run(inputs) if onnx.state == "verified" else None
    outputs = _outputs(parent, weights, expected, folder)
    for name, before in parent.sample_outputs.items():
        if np.isfinite(before).all() and not np.isfinite(outputs[name]).all():
            raise DivergedError(f"the trained model's {name!r} is NaN or infinite, so it is not published")

    formats = {name: _inherit(status) for name, status in manifest.formats.items()}
    if expected is not None:
        source = "onnxruntime"
        try:
            check = compare("XLA", outputs, expected, parent.sample_sizes, manifest.tolerance_override)
        except VerificationError as error:
            raise VerificationError(
                f"the trained model is not published. With ONNX Runtime on its new ONNX file "
                f"as the source, {error}"
            ) from None
        formats["xla"] = formats["onnx"] = Status("verified", "XLA against ONNX Runtime", [check])
        # The file's nodes are the parent's, so it handles other sizes as that did. A server relies on this.
        if others := [each for each in onnx.checks if each.sizes != parent.sample_sizes]:
            reason = f"XLA against ONNX Runtime; at other sizes, {_NOT_CHECKED_AGAIN}"
            formats["onnx"] = Status("verified", reason, [check, *others])
    else:
        expected, source = outputs, "xla (self-checked)"
        formats["xla"] = Status("self-checked", f"no ONNX file runs, to compare with: {onnx.reason}")

    processing = manifest.processing
    if processing is not None and class_names:
        processing = {**processing, "output": {**processing["output"], "classes": list(class_names)}}
    versions = manifest.versions | bundle.versions_of("optax", "onnxruntime")
    changed = replace(
        manifest, formats=formats, sample_source=source, versions=versions, processing=processing
    )
    bundle.finish(folder, changed, weights, Probe(parent.sample_sizes, inputs, expected))
    return formats["xla"]


def _outputs(parent: Bundle, weights: Arrays, expected: Arrays | None, folder: Path) -> Arrays:
    """On the sample. If the new weights cannot bear the parent's fast math, the graph gives it up."""

    @cache
    def run(fast_math: bool) -> Arrays:
        graph = replace(parent.graph, shortcuts=fast_math)
        return LoadedModel.of_graph(graph, parent.manifest.weights, weights).call(
            parent.sample_inputs, parent.sample_sizes
        )

    if parent.graph.shortcuts:
        try:
            compare("XLA", run(True), expected or run(False), {}, parent.manifest.tolerance_override)
            return run(True)
        except VerificationError:
            bundle.write_graph(folder, replace(parent.graph, shortcuts=False))
    return run(False)


def _inherit(status: Status) -> Status:
    """Weights are arguments, so those files are the same, but their checks were not made with these."""
    if status.state != "verified" or _NOT_CHECKED_AGAIN in status.reason:
        return status
    return replace(status, reason=f"{status.reason}; {_NOT_CHECKED_AGAIN}".removeprefix("; "))
