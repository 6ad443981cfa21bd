"""An evaluation, checked against its model and its data."""

from collections.abc import Mapping

from tapwise_export.format.manifest import Manifest
from tapwise_export.media.spec import ProcessingSpec
from tapwise_export.verify import rows
from tapwise_lowering.errors import InputError, UnsupportedError
from tapwise_lowering.ir.graph import Graph
from tapwise_server.datasets.contents import Contents
from tapwise_server.evaluation import class_scores, value_scores
from tapwise_server.evaluation.evaluation import Evaluation
from tapwise_server.evaluation.files import FileEvaluation
from tapwise_server.evaluation.options import Options
from tapwise_server.evaluation.tensors import TensorEvaluation

_ONLY_FOR = {
    "top_k": (class_scores.Classification, "a classifier"),
    "data_range": (value_scores.Images, "a model that makes images"),
    "align": (value_scores.Depth, "a depth model"),
}


def plan(
    options: Options,
    manifest: Manifest,
    graph: Graph,
    spec: ProcessingSpec | None,
    sample_sizes: Mapping[str, int],
    contents: Contents,
    max_pixels: int,
) -> Evaluation:
    if spec and spec.output.kind == "boxes":
        raise UnsupportedError("a detector's boxes cannot be evaluated")
    evaluation: Evaluation
    if contents.format != "files":
        evaluation = TensorEvaluation(options, manifest, graph, spec, sample_sizes, contents)
    elif spec is None:
        raise InputError(
            "the dataset holds files, and the model has no processing to turn them into tensors. "
            "Export it again with --processing, or give it a safetensors or npz file."
        )
    else:
        evaluation = FileEvaluation(
            options, spec, contents, rows.batch_axis(manifest) is not None, max_pixels
        )
    for name, (scorer, model) in _ONLY_FOR.items():
        if not isinstance(evaluation.scorer, scorer):
            options.refuse(name, reason=f"this is only for {model}")
    return evaluation
