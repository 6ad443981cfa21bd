"""A model with new classes: its outline when a job is submitted, and its bundle when the job runs."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tapwise_export.bundle import Bundle
from tapwise_export.errors import VerificationError, summary
from tapwise_export.format import class_names
from tapwise_export.format.manifest import GRAPH, ONNX, Manifest, Status, Weight
from tapwise_export.format.storage import Arrays
from tapwise_export.media.processing import Output
from tapwise_export.media.spec import ProcessingSpec
from tapwise_export.reference import probes
from tapwise_export.reference.comparison import compare
from tapwise_export.runtime.loaded_model import LoadedModel
from tapwise_export.writers import bundle
from tapwise_lowering.ir.dtypes import dtype_named
from tapwise_lowering.ir.graph import Graph
from tapwise_lowering.ir.signature import shape_at
from tapwise_server.training.head import layers, resizing
from tapwise_server.training.head.errors import refusal
from tapwise_server.training.head.layers import Fresh
from tapwise_server.training.head.resizing import Change, Resized
from tapwise_server.training.plan import Subject

_NO_STABLEHLO = Status(
    "absent", "the exported files had other classes; Bundle.stablehlo() lowers the new graph"
)
_BEFORE = "before the model got new classes"


class _Derived(NamedTuple):
    subject: Subject
    resized: Resized
    change: Change
    fresh: dict[str, Fresh]


def outline(subject: Subject, sample_sizes: Mapping[str, int], classes: Sequence[str]) -> Subject:
    """This needs no tensors, so a model that cannot take new classes is refused at submission."""
    return _derive(subject, sample_sizes, classes).subject


def replace(parent: Bundle, classes: Sequence[str], seed: int, folder: Path) -> tuple[Bundle, list[str]]:
    """Writes the bundle into `folder`, and verifies it. Also names the weights that were made afresh.

    The same seed gives the same weights, so a job that resumes makes its bundle again.
    """
    derived = _derive(Subject.of(parent), parent.sample_sizes, classes)
    manifest, graph, train_graph, _ = derived.subject
    fresh = {
        name: how.draw(name, manifest.weights, seed).astype(dtype_named(manifest.weights[name].dtype))
        for name, how in derived.fresh.items()
    }
    bundle.write_graph(folder, graph)
    if train_graph is not None and manifest.train_graph not in (None, GRAPH):
        bundle.write_graph(folder, train_graph, str(manifest.train_graph))
    if ONNX in parent.manifest.files:
        from tapwise_server.training.head import onnx_file  # no server needs its imports

        onnx_file.write(parent, derived.resized, derived.change, fresh, folder / ONNX)
    weights = parent.weights | fresh
    manifest, sample = _verify(parent, derived, weights, folder)
    bundle.finish(folder, manifest, weights, sample)
    return Bundle(folder), list(fresh)


def _derive(subject: Subject, sizes: Mapping[str, int], classes: Sequence[str]) -> _Derived:
    names, (manifest, graph, train_graph, spec) = class_names.parse(classes, "head.classes"), subject
    if spec is not None and spec.output.kind in ("depth", "image", "boxes"):
        raise refusal(f"it is for a model that gives classes or masks, and this gives {spec.output.kind}")
    output = graph.outputs[0].name if spec is None else spec.y.name
    head = layers.find([graph, train_graph] if train_graph else [graph], manifest.weights, output)
    weights = manifest.weights | {
        name: _new_weight(manifest.weights[name], how, len(names)) for name, how in head.weights.items()
    }
    change = Change(manifest.weights, weights, head.classes, len(names))
    shapes = {x.name: shape_at(x, sizes) for x in graph.inputs}
    resized = resizing.resize(graph, shapes, change)
    _check_output(graph, resized.graph, output, change)
    if train_graph is not None:
        is_same = manifest.train_graph == GRAPH
        train_graph = resized.graph if is_same else resizing.resize(train_graph, shapes, change).graph
    if spec is not None:
        processing = dataclasses.replace(spec.processing, output=_with_classes(spec, names, head.classes))
        spec = ProcessingSpec.of(processing, resized.graph, sizes)
    manifest = dataclasses.replace(
        manifest,
        outputs=list(resized.graph.outputs),
        weights=weights,
        formats=_statuses(manifest),
        stablehlo=[],
        processing=spec.processing.to_json() if spec else None,
        classes=list(names),
    )
    return _Derived(Subject(manifest, resized.graph, train_graph, spec), resized, change, head.weights)


def _new_weight(old: Weight, how: Fresh, count: int) -> Weight:
    """A new layer learns, also in a model that was frozen as a whole."""
    role = "parameter" if old.role == "frozen" else old.role
    return Weight(role, old.dtype, how.shape(old.shape, count), old.aliases)


def _check_output(old: Graph, new: Graph, name: str, change: Change) -> None:
    before, after = (next(y for y in graph.outputs if y.name == name) for graph in (old, new))
    moved = [(a, b) for a, b in zip(before.shape, after.shape, strict=True) if a != b]
    if change.old_count != change.new_count and moved != [(change.old_count, change.new_count)]:
        raise refusal(
            f"the graph fixes the count of classes at {change.old_count}: with {change.new_count} channels "
            f"in its last layer, the output {name!r} would be {after.describe()}"
        )


def _with_classes(spec: ProcessingSpec, names: tuple[str, ...], old_count: int) -> Output:
    """A map of one channel is read by a threshold, and a map of several by its argmax."""
    output, kind = spec.output, spec.output.kind
    if kind == "mask" and old_count == 1 < len(names) and output.logits:
        kind = "classes"
    elif kind == "classes" and len(names) == 1 and spec.is_spatial:
        kind = "mask"
    return dataclasses.replace(output, kind=kind, classes=names)


def _statuses(manifest: Manifest) -> dict[str, Status]:
    """Only the source could repeat the checks of training mode and of batching, so those say their age."""

    def dated(status: Status) -> Status:
        if status.state != "verified" or _BEFORE in status.reason:
            return status
        return dataclasses.replace(status, reason=f"{status.reason}; {_BEFORE}".removeprefix("; "))

    kept = {name: dated(s) for name, s in manifest.formats.items() if not name.startswith("stablehlo")}
    return kept | {"stablehlo": _NO_STABLEHLO}


def _verify(
    parent: Bundle, derived: _Derived, weights: Arrays, folder: Path
) -> tuple[Manifest, probes.Probe]:
    """The graph and the ONNX file were rewritten apart, so each checks the other before any training."""
    manifest, graph = derived.subject.manifest, derived.subject.graph
    # Whether fast math holds depends on the weights, so publishing decides that.
    model = LoadedModel.of_graph(dataclasses.replace(graph, shortcuts=False), manifest.weights, weights)
    sizes, inputs, onnx = parent.sample_sizes, parent.sample_inputs, parent.manifest.formats["onnx"]
    if onnx.state != "verified":
        status = Status("self-checked", f"no ONNX file runs, to compare with: {onnx.reason}")
        formats, source = manifest.formats | {"xla": status}, "xla (self-checked)"
        sample = probes.Probe(sizes, inputs, model.call(inputs, sizes))
        return dataclasses.replace(manifest, formats=formats, sample_source=source), sample

    from tapwise_export.reference.onnx_session import Session  # no server needs its imports

    cases = [(sizes, inputs)]
    # A size that was rewritten might be right for the sample alone.
    if derived.resized.scalings and (other := next(probes.other_sizes(graph, sizes), None)):
        cases.append((other, probes.inputs_at(graph.inputs, inputs, other)))
    try:
        session = Session(folder / ONNX)
        expected = [probes.Probe(at, arrays, session.run(arrays)) for at, arrays in cases]
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise refusal(f"the model's ONNX file cannot take new classes ({summary(error, lines=1)})") from None
    try:
        checks = [
            compare("XLA", model.call(p.inputs, p.sizes), p.expected, p.sizes, manifest.tolerance_override)
            for p in expected
        ]
    except VerificationError as error:
        raise VerificationError(
            f"head: with ONNX Runtime on the new ONNX file as the source, {error}"
        ) from None
    formats = manifest.formats | dict.fromkeys(
        ("xla", "onnx"), Status("verified", "XLA against ONNX Runtime", checks)
    )
    return dataclasses.replace(manifest, formats=formats, sample_source="onnxruntime"), expected[0]
