"""A dataset of finished tensors through a model, in batches of one size."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from jax import ShapeDtypeStruct
from numpy.typing import NDArray

from tapwise_export.errors import naming
from tapwise_export.format.manifest import Manifest
from tapwise_export.format.storage import Arrays
from tapwise_export.media import batching
from tapwise_export.media.batching import Stages
from tapwise_export.media.processing import Output
from tapwise_export.media.spec import ProcessingSpec
from tapwise_export.runtime.loaded_model import LoadedModel
from tapwise_export.verify.rows import batch_axis
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir import signature
from tapwise_lowering.ir.graph import Graph
from tapwise_server.datasets.contents import Contents
from tapwise_server.datasets.keys import LABEL
from tapwise_server.datasets.tensor_feed import Bound, TensorFeed
from tapwise_server.evaluation.evaluation import Evaluation, Measured
from tapwise_server.evaluation.options import Options
from tapwise_server.evaluation.tensor_task import TensorTask

_Rows: TypeAlias = Sequence[int]
_Pair: TypeAlias = tuple[NDArray[Any], NDArray[Any]]
_BATCH_VALUES = 1 << 21
"""Of a batch's inputs."""


class TensorEvaluation(Evaluation):
    def __init__(
        self,
        options: Options,
        manifest: Manifest,
        graph: Graph,
        spec: ProcessingSpec | None,
        sample_sizes: Mapping[str, int],
        contents: Contents,
    ) -> None:
        options.refuse(
            "input", "classes", "skip_unpaired", reason="this is for files, and the dataset has tensors"
        )
        if options.split not in (None, "all"):
            raise InputError("split: a dataset of tensors has no splits; `holdout` takes a share of its rows")
        self.options, self._graph, self._column = options, graph, _label_column(options, graph, contents)
        self._feed = feed = TensorFeed(contents, graph.inputs, [self._column])
        self.split, rows = options.held_out(len(feed)) if options.holdout else ("all", np.arange(len(feed)))
        self._rows, self.total = rows.tolist(), len(rows)
        self._batch, sizes = self._batch_size(sample_sizes, batch_axis(manifest) is not None)

        outputs = {output.name: output for output in graph.outputs}
        main = spec.y.name if spec else next(iter(outputs))
        self._output = name = options.output or main
        signature.check_names("output", [name], outputs, complete=False)
        if (shape := signature.shape_at(outputs[name], sizes))[:1] != (self._batch,):
            raise InputError(f"the output {name!r} is {list(shape)}, which does not start with the batch")
        meaning = (
            Output()
            if name != main
            else spec.output
            if spec
            else Output(classes=tuple(manifest.classes or ()))
        )
        with naming(f"the output {name!r} and the label {self._column!r}"):
            self._task = task = TensorTask(
                options,
                meaning,
                spec.input.channels_last if spec else None,
                x=feed.row[graph.inputs[0].name],
                y=ShapeDtypeStruct(shape[1:], outputs[name].dtype),
                label=feed.row[LABEL + self._column],
            )
        self.scorer = task.scorer
        if task.highest_label is not None:
            feed.bounds.append(Bound(self._column, task.highest_label, task.ignored))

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
                return bound(next(iter(signature.shape_at(inputs[0], sample_sizes)), 1))

    @contextmanager
    def opened(
        self, model: LoadedModel, path: Path, scratch: Path
    ) -> Iterator[tuple[Iterable[_Rows], Stages[_Rows]]]:
        self._feed.check(path, scratch, self._rows, lambda *_: None)
        with self._feed.opened(path, scratch) as read_row:

            def read(numbers: _Rows) -> Arrays:
                rows = [read_row(number) for number in numbers]
                rows += rows[-1:] * (self._batch - len(rows))  # so that one executable does for all
                return {key: np.stack([row[key] for row in rows]) for key in rows[0]}

            def compute(numbers: _Rows, batch: Arrays, _: object) -> _Pair:
                outputs = model.run({x.name: batch[x.name] for x in self._graph.inputs})
                return outputs[self._output], batch[LABEL + self._column]

            def score(numbers: _Rows, pair: _Pair) -> Measured:
                measured = []
                for number, y, label in zip(numbers, *pair, strict=False):
                    with naming(name := f"row {number}"):
                        measured.append((name, self._task.measure(np.asarray(y), np.asarray(label))))
                return measured

            batches = (self._rows[at : at + self._batch] for at in range(0, self.total, self._batch))
            yield batches, Stages(read, compute, score)


def _label_column(options: Options, graph: Graph, contents: Contents) -> str:
    spare = [name for name in contents.columns if name not in [x.name for x in graph.inputs]]
    if label := options.label or (spare[0] if len(spare) == 1 else None):
        return label
    raise InputError(
        f"label is missing: name the column of labels, of {', '.join(map(repr, contents.columns))}"
    )
