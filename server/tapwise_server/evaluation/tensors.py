"""A dataset of finished tensors through a model. An output is resized to its label, as a served one is."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct
from numpy.typing import NDArray

from tapwise_export.errors import naming
from tapwise_export.format.storage import Arrays
from tapwise_export.media import batching
from tapwise_export.media.batching import Stages
from tapwise_export.media.intensity import Levels
from tapwise_export.media.processing import Input, Output, Processing
from tapwise_export.media.resampling import tables
from tapwise_export.media.resampling.host import HOST
from tapwise_export.media.resampling.tables import Span
from tapwise_export.media.spec import ProcessingSpec
from tapwise_export.media.tasks import FOR_INTEGERS, TASKS
from tapwise_export.runtime.loaded_model import LoadedModel
from tapwise_lowering.errors import InputError, UnsupportedError
from tapwise_lowering.ir import signature
from tapwise_lowering.ir.dtypes import is_float
from tapwise_lowering.ir.graph import Graph
from tapwise_server.datasets.augmentation import looks_channels_last
from tapwise_server.datasets.contents import Contents
from tapwise_server.datasets.keys import LABEL
from tapwise_server.datasets.tensor_feed import Bound, TensorFeed
from tapwise_server.evaluation import class_scores, value_scores
from tapwise_server.evaluation.evaluation import Evaluation, Measured
from tapwise_server.evaluation.options import Options
from tapwise_server.evaluation.scorer import Measurement, Scorer

_IGNORED = -100
"""PyTorch's default `ignore_index`."""
_BATCH_VALUES = 1 << 21
"""Of a batch's inputs."""
_ZERO_TO_ONE = Levels(1, np.zeros(1), np.ones(1), np.zeros(1), np.ones(1))


class TensorEvaluation(Evaluation):
    def __init__(
        self,
        options: Options,
        graph: Graph,
        sample_sizes: Mapping[str, int],
        spec: ProcessingSpec | None,
        contents: Contents,
        is_batched: bool,
    ) -> None:
        options.refuse(
            "input", "classes", "skip_unpaired", reason="this is for files, and the dataset has tensors"
        )
        if options.split not in (None, "all"):
            raise InputError("split: a dataset of tensors has no splits; `holdout` takes a share of its rows")
        self.options, self._graph, self._column = options, graph, _label_column(options, graph, contents)
        self._feed = TensorFeed(contents, graph.inputs, [self._column])
        everything = "all", np.arange(len(self._feed))
        self.split, self._rows = options.held_out(len(self._feed)) if options.holdout else everything
        self.total = len(self._rows)
        self._batch, sizes = self._batch_size(sample_sizes, is_batched)

        outputs = {output.name: output for output in graph.outputs}
        self._output = options.output or (spec.y.name if spec else next(iter(outputs)))
        signature.check_names("output", [self._output], outputs, complete=False)
        shape = signature.shape_at(output := outputs[self._output], sizes)
        if shape[:1] != (self._batch,):
            raise InputError(
                f"the output {self._output!r} is {list(shape)}, which does not start with the batch"
            )
        y, label = ShapeDtypeStruct(shape[1:], output.dtype), self._feed.row[LABEL + self._column]
        self._processing = Processing(Input(), Output())
        if spec and spec.y.name == self._output:
            self._processing = replace(spec.processing, input=replace(spec.input, color=None))
        self._kind = options.task or _kind(self._processing.output.kind, y, label)
        self._class_axis = self._find_class_axis(spec, y, label)
        self._reads_ids = not is_float(y.dtype) and self._kind in FOR_INTEGERS
        self._ignored = _IGNORED if options.ignore_index is None else options.ignore_index
        self.scorer = self._scorer(y, label)

    def _batch_size(self, sample_sizes: Mapping[str, int], is_batched: bool) -> tuple[int, dict[str, int]]:
        """Also the model's sizes for it. The sample's batch is the one that every model takes."""
        row, inputs = self._feed.row, self._graph.inputs

        def bound(rows: int) -> tuple[int, dict[str, int]]:
            return rows, signature.bind(self._graph, {x.name: (rows, *row[x.name].shape) for x in inputs})

        values = sum(math.prod(row[x.name].shape) for x in inputs)
        rows = max(1, min(batching.MAX_ROWS, self.total, _BATCH_VALUES // max(1, values)))
        try:
            return bound(rows if is_batched else 1)
        except InputError:
            with naming("the dataset's rows do not fit the model"):
                return bound((*signature.shape_at(inputs[0], sample_sizes), 1)[0])

    def _find_class_axis(
        self, spec: ProcessingSpec | None, y: ShapeDtypeStruct, label: ShapeDtypeStruct
    ) -> int | None:
        """Of one row of the output: 0, −1, or None if it has no such axis."""
        x = self._feed.row[self._graph.inputs[0].name]
        if self.options.class_axis:
            return min(self.options.class_axis, 0) if y.ndim else None
        is_one_plane = x.ndim in (3, 4) and y.ndim == x.ndim - 1 and y.ndim == label.ndim
        if y.ndim == 0 or is_one_plane or (not is_float(y.dtype) and y.shape == label.shape and not spec):
            return None
        if spec:
            return -spec.input.channels_last
        first, last = label.shape == y.shape[1:], label.shape == y.shape[:-1]
        if y.ndim > 1 and first and last:
            raise InputError(
                f"class_axis is missing: the classes of rows of {list(y.shape)} could be first or last"
            )
        return -1 if last or (not first and y.ndim > 2 and looks_channels_last(y.shape)) else 0

    def _scorer(self, y: ShapeDtypeStruct, label: ShapeDtypeStruct) -> Scorer:
        options, output, kind = self.options, self._processing.output, self._kind
        planes, *sides = self._planes(np.broadcast_to(0, y.shape), y.ndim).shape
        channels, *own = self._planes(np.broadcast_to(0, label.shape), y.ndim).shape
        are_ids = kind in ("classes", "mask") and channels == 1
        resizes = kind in ("classes", "mask", "depth") and len(sides) == len(own) and len(own) in (2, 3)
        fits = (
            (are_ids or channels == planes) and (resizes or own == sides) and (kind != "depth" or planes == 1)
        )
        if not (fits or (kind == "regression" and math.prod(y.shape) == math.prod(label.shape) == 1)):
            raise InputError(
                f"for the task {kind}, rows of the output {self._output!r}, {y.dtype}{list(y.shape)}, "
                f"cannot be compared with the label {self._column!r}, {label.dtype}{list(label.shape)}"
            )
        if kind == "depth":
            return value_scores.Depth(options.align)
        if kind == "image":
            return value_scores.Images(options.data_range)
        if kind == "regression":
            return value_scores.Regression()
        if self._reads_ids and kind == "classes" and not output.classes:
            raise InputError(
                "the model gives class ids, so its processing must name them in `output.classes`"
            )
        count = len(output.classes or ()) if self._reads_ids and kind == "classes" else max(planes, 2)
        self._feed.bounds.append(Bound(self._column, count - 1 if are_ids else 1, self._ignored))
        if kind == "mask":
            return class_scores.Masks(class_scores.mask_names(output.classes, planes))
        names = class_scores.class_names(output.classes, count)
        if not sides:
            return class_scores.Classification(names, options.top_k, output.logits, self._reads_ids)
        if planes == 1 and not self._reads_ids:
            raise InputError("task: one channel has no argmax; use the task mask")
        return class_scores.Segmentation(names)

    def _planes(self, row: NDArray[Any], rank: int) -> NDArray[Any]:
        """A row of the output, which has `rank` axes, or of its label, as [channels, *spatial]."""
        if self._class_axis is not None and row.ndim == rank:
            return np.moveaxis(row, self._class_axis, 0)
        return row if row.ndim == rank + 1 and len(row) == 1 else row[None]

    @contextmanager
    def opened(
        self, model: LoadedModel, path: Path, scratch: Path
    ) -> Iterator[tuple[Iterable[Sequence[int]], Stages[Sequence[int]]]]:
        with self._feed.opened(path, scratch) as read_row:

            def read(numbers: Sequence[int]) -> Arrays:
                rows = [read_row(number) for number in numbers]
                rows += rows[-1:] * (self._batch - len(rows))  # so that one executable does for all
                return {key: np.stack([row[key] for row in rows]) for key in rows[0]}

            def compute(
                numbers: Sequence[int], batch: Arrays, _: object
            ) -> tuple[NDArray[Any], NDArray[Any]]:
                outputs = model.run({x.name: batch[x.name] for x in self._graph.inputs})
                return outputs[self._output], batch[LABEL + self._column]

            def score(numbers: Sequence[int], pair: tuple[NDArray[Any], NDArray[Any]]) -> Measured:
                names = [f"row {number}" for number in numbers]
                return [(name, self._measure(name, *row)) for name, *row in zip(names, *pair, strict=False)]

            batches = (self._rows[at : at + self._batch].tolist() for at in range(0, self.total, self._batch))
            yield batches, Stages(read, compute, score, lambda batch: sum(a.nbytes for a in batch.values()))

    def _measure(self, name: str, y: NDArray[Any], label: NDArray[Any]) -> Measurement | None:
        y, label = self._planes(y, y.ndim).astype(np.float32), self._planes(label, y.ndim)
        with naming(name):
            if not np.isfinite(y).all():
                raise InputError(f"the model's {self._output!r} holds NaN or infinite values")
            if self._kind != "depth" and not np.isfinite(label).all():
                raise InputError("its label holds NaN or infinite values")
            return self.scorer.measure(*self._comparable(y, label))

    def _comparable(
        self, y: NDArray[Any], label: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """The result, the label and where that counts, in the forms that the scorer takes."""
        if self._kind == "regression":
            return y.ravel(), label.ravel().astype(np.float64), np.ones((), bool)
        if self._kind == "image":
            images = (self._result(each.astype(np.float32), label.shape[1:]) for each in (y, label))
            return next(images), next(images), np.ones((), bool)
        if self._kind == "depth":
            return self._result(y, label.shape[1:])[..., 0], label[0], np.ones((), bool)
        valid, sides = label.astype(np.float64) != self._ignored, label.shape[1:]
        if self._kind == "mask":
            label = np.moveaxis(label, 0, -1)
            masks = label == np.arange(len(y)) if label.shape[-1] < len(y) else label > 0.5
            return self._result(y, sides), masks, np.broadcast_to(np.moveaxis(valid, 0, -1), masks.shape)
        if len(label) == 1 and (label != np.rint(label)).any():
            raise InputError("its label holds values that are not whole numbers, so they are no class ids")
        ids = label[0] if len(label) == 1 else label.argmax(0)
        return self._result(y, sides)[..., 0] if sides else y, ids, valid[0]

    def _result(self, y: NDArray[Any], sides: Sequence[int]) -> NDArray[Any]:
        """As a served model would answer for a picture of these sides: [*sides, channels]."""
        task = (FOR_INTEGERS if self._reads_ids else TASKS)[self._kind]
        if y.shape[1:] == tuple(sides):
            return task.convert(y, self._processing, _ZERO_TO_ONE)
        table = tables.nearest if self._reads_ids else tables.linear
        axes = [table(Span(0, own, side), own) for own, side in zip(y.shape[1:], sides, strict=True)]
        return np.concatenate(list(task.resize(y, axes, HOST, self._processing, _ZERO_TO_ONE)))


def _label_column(options: Options, graph: Graph, contents: Contents) -> str:
    spare = [name for name in contents.columns if name not in [x.name for x in graph.inputs]]
    if label := options.label or (spare[0] if len(spare) == 1 else None):
        return label
    raise InputError(
        f"label is missing: name the column of labels, of {', '.join(map(repr, contents.columns))}"
    )


def _kind(stated: str, y: ShapeDtypeStruct, label: ShapeDtypeStruct) -> str:
    """The processing's kind, or else what a row's label suggests."""
    if stated == "boxes":
        raise UnsupportedError("a detector's boxes cannot be evaluated")
    if stated != "tensor":
        return "classes" if stated == "labels" else stated
    if is_float(label.dtype):
        return "image" if y.ndim > 2 and label.shape == y.shape else "regression"
    if not is_float(y.dtype) or math.prod(y.shape) == 1:
        return "classes"
    return "mask" if label.shape == y.shape or (y.ndim > 2 and y.shape[0] == 1) else "classes"
