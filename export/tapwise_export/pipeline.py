"""Export, stage by stage: open the source, capture it, write each format and verify it, publish."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from tapwise_export.allocator import collecting_rarely, give_back
from tapwise_export.bundle import Bundle
from tapwise_export.compiler.program import Gradients, Program
from tapwise_export.errors import ExportError, summary
from tapwise_export.format import class_names, storage
from tapwise_export.format.manifest import GRAPH, ONNX, TRAIN_GRAPH, StableHloFile, Status
from tapwise_export.format.storage import Arrays
from tapwise_export.format.stored_bundle import StoredBundle
from tapwise_export.media.processing import Processing, Suggested, merged
from tapwise_export.media.spec import ProcessingSpec
from tapwise_export.overlap import together
from tapwise_export.sources.axes import apply_limits
from tapwise_export.sources.onnx.engine import OnnxRuntimeModel
from tapwise_export.sources.options import FORMATS, Options
from tapwise_export.sources.registry import open_source
from tapwise_export.verify import completion, gradient_check, onnx_check, rows, training_check
from tapwise_export.verify.source import Capture, Source
from tapwise_export.verify.verifier import Verifier
from tapwise_export.writers import bundle, stablehlo
from tapwise_lowering.errors import InputError, TapwiseError
from tapwise_lowering.ir.dtypes import is_float
from tapwise_lowering.ir.graph import Graph
from tapwise_lowering.ir.signature import check_names

_NOT_ASKED = Status("absent", "not among the formats asked for")
_NO_ONNX = onnx_check.Converted(_NOT_ASKED.reason, {})


@collecting_rarely()
def export(model: Any, path: Path, options: Options) -> Bundle:
    """`model` is anything that the registry knows. The bundle appears at `path` whole or not at all."""
    check_names("format", options.formats, FORMATS, complete=False)
    if options.tolerance is not None and not 0 <= options.tolerance < math.inf:
        raise InputError(f"tolerance must be a number from 0 up, got {options.tolerance}")
    if options.classes is not None:
        options = replace(options, classes=class_names.parse(options.classes, "--classes (classes=)"))
    unfinished = None if options.quick or options.force else completion.unfinished_at(path)
    replaces = options.force or unfinished is not None
    storage.check_destination(path, replaces)
    source = open_source(model, options)
    new_parents = [parent for parent in path.resolve().parents if not parent.exists()]
    try:
        with storage.atomic_folder(path, replaces) as folder:
            if isinstance(source, OnnxRuntimeModel):
                storage.check_destination(path, options.force)
                source.write(folder, options)
            else:
                _write(source, folder, options, unfinished)
    except (OSError, SafetensorError) as error:
        raise ExportError(f"{path} could not be written: {summary(error)}") from error
    finally:
        for parent in new_parents:  # empty only after a failure
            with suppress(OSError):
                parent.rmdir()
    return Bundle(path)


def _write(source: Source, folder: Path, options: Options, unfinished: StoredBundle | None) -> None:
    """The stages that fail soonest come first."""

    def stage(name: str) -> None:
        give_back()  # each stage's runtime has an arena of its own, so freed memory would add up
        options.progress(name)

    stage("Capturing the model")
    capture = apply_limits(source.capture(), options.limits, source.sample)
    for remark in capture.remarks:
        logging.getLogger(__name__).warning("%s.", remark[0].upper() + remark[1:])
    processing = source.processing or options.processing
    if unfinished is not None:
        completion.check_same_model(unfinished, capture)
        processing = processing if options.processing else unfinished.manifest.processing or processing
    if options.classes is not None:
        processing = _with_classes(processing, options.classes, capture.graph)
    if processing is not None and not isinstance(processing, Suggested):
        # Before the long part. The guards are not yet widened, so its own sizes must wait.
        early = Processing.from_json(processing)
        early = early.without_sizes()
        ProcessingSpec.of(early, capture.graph, capture.traced)
    verifier = Verifier(source, capture, options.tolerance)

    stage("Comparing XLA with the source, and converting to ONNX")
    (graph, xla), onnx_model, batching = together(
        lambda: verifier.graph(options.fast_math, options.quick),
        lambda: onnx_check.convert(verifier) if "onnx" in options.formats else _NO_ONNX,
        lambda: rows.check(verifier.capture.graph, source.sample, verifier.sample.sizes, source.run),
    )
    processing = bundle.complete_processing(processing, graph, verifier.sample.sizes)

    stage("Writing and checking the files" + ", the gradients and training mode" * (not options.quick))
    # ONNX Runtime's memory is given up first. Then the longest chain of compiles goes before the others.
    onnx, (modules, files, gradients), (capture, train_graph, training) = together(
        lambda: onnx_check.write_and_check(verifier, onnx_model, folder / ONNX),
        lambda: _write_stablehlo(verifier, graph, folder, options),
        lambda: (capture, None, completion.LEFT_OUT) if options.quick else _add_training(verifier, folder),
    )
    graph = replace(graph, separate_rows=batching.state == "verified")
    bundle.write_graph(folder, graph)
    manifest = bundle.new_manifest(
        graph,
        {"xla": xla, "onnx": onnx} | modules | {"training": training, rows.STATUS: batching},
        source.versions,
        verifier.widest_tolerance,
        weights=capture.roles,
        onnx_initializers=onnx_model.initializers,
        stablehlo=files,
        train_graph=train_graph,
        processing=processing,
        classes=None if options.classes is None else list(options.classes),
        fixed_inputs={name: array.tolist() for name, array in capture.fixed_inputs.items()},
    )
    bundle.finish(folder, manifest, capture.weights, verifier.sample, gradients)


def _with_classes(
    processing: Mapping[str, Any] | None, classes: Sequence[str], graph: Graph
) -> Mapping[str, Any] | None:
    """The processing with these names, if the model has so many classes."""
    kind = processing and Processing.from_json(processing).output.kind
    # A detector may add a class, and a mask's one channel may have two names.
    counts = {len(classes), len(classes) + (kind == "boxes"), len(classes) - (kind == "mask")}
    if not any(counts.intersection(y.shape[1:]) or not is_float(y.dtype) for y in graph.outputs):
        raise InputError(
            f"--classes names {len(classes)} classes, but the model gives {graph.outputs[0].describe()}. "
            f"Build the model with {len(classes)}, or give its factory a parameter `num_classes`."
        )
    if processing is None:
        return None
    named = merged(processing, {"output": {"classes": classes}})
    return Suggested(named) if isinstance(processing, Suggested) else named


def _write_stablehlo(
    verifier: Verifier, graph: Graph, folder: Path, options: Options
) -> tuple[dict[str, Status], list[StableHloFile], Arrays]:
    """Each module's status, the files, and the verified gradients for the sample."""
    if "stablehlo" not in options.formats:
        return {"stablehlo": _NOT_ASKED}, [], {}
    if options.quick:
        return {"stablehlo": completion.LEFT_OUT}, [], {}
    capture, sizes = verifier.capture, verifier.sample.sizes
    forward = stablehlo.lower_all(Program(graph, capture.roles), sizes)
    among = [probe for probe in verifier.required if probe.sizes == sizes or not forward.concrete_because]
    checks, (backward, backward_files, reference) = together(
        lambda: verifier.check(
            "the StableHLO", lambda p: forward.run_on_cpu(capture.weights | p.inputs), among
        ),
        lambda: _write_backward(verifier, graph, folder, forward.concrete_because),
    )
    on_cpu = {"forward": Status("verified", checks=checks), "backward": backward}
    files = forward.write(folder) + backward_files
    statuses = {} if backward_files else {"stablehlo/backward": backward}
    for file in files:
        elsewhere = Status("not run", f"export opens no {file.platform} device")
        statuses[f"stablehlo/{file.platform}-{file.direction}"] = (
            on_cpu[file.direction] if file.platform == "cpu" else elsewhere
        )
    return statuses, files, reference


def _write_backward(
    verifier: Verifier, graph: Graph, folder: Path, concrete_because: str
) -> tuple[Status, list[StableHloFile], Arrays]:
    capture = verifier.capture
    gradients = Gradients.everything(graph, capture.roles)
    program = Program(graph, capture.roles, gradients)
    modules = stablehlo.lower_backward(program, verifier.sample.sizes, concrete_because)
    if isinstance(modules, str):
        return Status("absent", modules), [], {}
    status, reference = gradient_check.check_backward(
        verifier, gradients, lambda arrays: modules.run_on_cpu(capture.weights | arrays)
    )
    return status, modules.write(folder), reference


def _add_training(verifier: Verifier, folder: Path) -> tuple[Capture, str | None, Status]:
    """The capture with the training graph's own constants added, that graph's file, and its status."""
    capture = verifier.capture
    try:
        training = verifier.source.capture_training()
        if training.graph == verifier.source.capture().graph:
            return capture, GRAPH, Status("verified", "the same graph as for inference")
        training, status = training_check.with_single_rows(verifier, training, verifier.training(training))
    except TapwiseError as error:  # a model that cannot train can still serve
        return capture, None, Status("absent", str(error))
    graph = replace(training.graph, separate_rows=training_check.has_separate_rows(verifier.source, training))
    bundle.write_graph(folder, graph, TRAIN_GRAPH)
    merged = replace(
        capture, weights=capture.weights | training.weights, roles=capture.roles | training.roles
    )
    return merged, TRAIN_GRAPH, status
