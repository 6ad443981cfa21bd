"""Photos and volumes through the processing that serves them, each scored at its label's own size."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.errors import naming
from tapwise_export.media import inference
from tapwise_export.media.batching import Stages
from tapwise_export.media.fitting import Box
from tapwise_export.media.prediction import Prediction
from tapwise_export.media.preprocess import Preprocessed, preprocess
from tapwise_export.media.resampling.host import resampler_for
from tapwise_export.media.spec import ProcessingSpec
from tapwise_export.runtime.loaded_model import LoadedModel
from tapwise_lowering.errors import InputError
from tapwise_server.datasets import labelled, sources
from tapwise_server.datasets.classes import Palettes
from tapwise_server.datasets.contents import Contents
from tapwise_server.datasets.labelled import Example, Label, Labelled
from tapwise_server.evaluation import class_scores, value_scores
from tapwise_server.evaluation.evaluation import Evaluation, Measured
from tapwise_server.evaluation.options import Options
from tapwise_server.evaluation.scorer import Scorer


class FileEvaluation(Evaluation):
    def __init__(
        self, options: Options, spec: ProcessingSpec, contents: Contents, is_batched: bool, max_pixels: int
    ) -> None:
        options.refuse(
            "task", "output", "class_axis", reason="this is for tensors, and the dataset has files"
        )
        if spec.task.is_raw:
            raise InputError(
                "the model's processing does not say what its output is. Export it again with an "
                "`output.kind` of classes, mask, depth or image."
            )
        selection = labelled.Selection(
            options.input, options.label, options.classes, options.ignore_index, options.skip_unpaired
        )
        self._spec, self._data = spec, labelled.of(spec, contents, selection)
        self._is_batched, self._max_pixels = is_batched, max_pixels
        self.split, self._examples = _chosen(self._data, options)
        self.options, self.total = options, len(self._examples)
        self.scorer = self._scorer()

    def _scorer(self) -> Scorer:
        spec, options, data = self._spec, self.options, self._data
        if data.classes is None:
            if spec.output.kind == "depth":
                return value_scores.Depth(options.align)
            return value_scores.Images(options.data_range)
        if spec.output.kind == "mask":
            planes = spec.result_shape(spec.size)[0]
            return class_scores.Masks(class_scores.mask_names(data.class_names, planes))
        names = class_scores.class_names(data.class_names, data.classes.count)
        if spec.is_spatial:
            return class_scores.Segmentation(names)
        return class_scores.Classification(names, options.top_k, spec.output.logits, spec.task.reads_ids)

    @contextmanager
    def opened(
        self, model: LoadedModel, path: Path, scratch: Path
    ) -> Iterator[tuple[Iterable[int], Stages[int]]]:
        spec, data, resampler = self._spec, self._data, resampler_for(model.engine.device)
        shown, palettes = dict[int, Box](), Palettes()
        with sources.opened(path) as source:

            def read(number: int) -> Preprocessed:
                example = self._examples[number]
                files = data.inputs(source, example)
                file = preprocess(spec, files, example.name, self._max_pixels, resampler=resampler)
                shown[number] = file.fitted.shown
                return file.without_pixels()

            def score(number: int, prediction: Prediction) -> Measured:
                example = self._examples[number]
                assert prediction.picture is not None
                label = data.label(source, example, prediction.picture, self._max_pixels)
                palettes.add(example.label, label.colors)
                with naming(example.name):
                    arrays = self._comparable(prediction, label, shown.pop(number))
                    return [(example.name, self.scorer.measure(*arrays))]

            rows = inference.rows_for(spec, self._is_batched, self.total)
            yield range(self.total), inference.batched(read, model.run, score, rows)

    def _comparable(
        self, prediction: Prediction, label: Label, shown: Box
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """The served result, the label and where that counts, in the forms that the scorer takes."""
        spec, result, values, valid = self._spec, prediction.array, label.values, label.valid
        if not spec.is_spatial:
            return result, values, valid
        assert prediction.picture is not None
        if spec.output.kind == "image" and spec.input.fit == "crop":  # the result shows only the crop
            zooms = (own // side for own, side in zip(valid.shape, prediction.picture.sides, strict=True))
            part = tuple(slice(s.start * zoom, s.stop * zoom) for s, zoom in zip(shown, zooms, strict=True))
            values, valid = values[part], valid[part]
        if prediction.nifti and spec.input.orientation:
            from tapwise_export.media.codecs import volumes  # nibabel is slow to import

            values, valid = (
                volumes.as_stored(a, prediction.nifti, spec.input.orientation) for a in (values, valid)
            )
        if result.shape[: valid.ndim] != valid.shape:
            sizes = ["×".join(map(str, shape)) for shape in (result.shape[: valid.ndim], valid.shape)]
            raise InputError(f"the model's result is {sizes[0]}, and the label is {sizes[1]}")
        if spec.output.kind == "image":
            white = 1 if result.dtype.kind == "f" else np.iinfo(result.dtype).max
            result = np.divide(result.reshape(values.shape), white, dtype=np.float32)
            return result, np.divide(values, label.white, dtype=np.float32), valid
        if spec.output.kind == "mask":
            result = result.reshape(*valid.shape, -1)
            ids = np.arange(result.shape[-1]) if result.shape[-1] > 1 else 1  # as training reads such labels
            return result, values[..., None] == ids, np.broadcast_to(valid[..., None], result.shape)
        return result, values, valid


def _chosen(data: Labelled, options: Options) -> tuple[str, Sequence[Example]]:
    """The split's name, and its examples."""
    splits, wanted = data.splits, "train" if options.holdout else options.split
    wanted = wanted or ("validation" if "validation" in splits else "test" if "test" in splits else "all")
    if wanted == "all":  # two lists of files may name the same one
        return wanted, list({each.name: each for split in splits for each in data.examples(split)}.values())
    if wanted not in splits:
        has = (
            f"it has {', '.join(splits)}"
            if len(splits) > 1
            else "it has only one split, so leave `split` out"
        )
        raise InputError(f"split: the dataset has no labels for {wanted}; {has}")
    if options.holdout:
        name, rows = options.held_out(len(splits[wanted]))
        return name, [splits[wanted][row] for row in rows]
    return wanted, data.examples(wanted)
