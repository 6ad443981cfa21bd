"""From the model's output to a `Prediction`, in the frame of the file. Nothing here runs the model."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.format.storage import Arrays
from tapwise_export.media import fitting
from tapwise_export.media.fitting import Box
from tapwise_export.media.prediction import Prediction
from tapwise_export.media.preprocess import Preprocessed
from tapwise_export.media.resampling import tables
from tapwise_export.media.resampling.resampler import STRIPE, Planes
from tapwise_export.media.resampling.tables import Span
from tapwise_export.media.spec import ProcessingSpec
from tapwise_export.media.tasks import boxes
from tapwise_export.media.tasks.classes import Classes
from tapwise_export.media.tiling import Blender
from tapwise_lowering.errors import InputError

Progress = Callable[[int, int], None]
"""Takes the tiles done, and their total."""
Checkpoint = Callable[[], None]
"""Called between stripes. It raises to stop the work."""


def postprocess(file: Preprocessed, outputs: Arrays, checkpoint: Checkpoint = lambda: None) -> Prediction:
    """`outputs` are the model's for `file.inputs`. A file in tiles needs a `Stitcher` instead."""
    spec, task = file.spec, file.spec.task
    if task.is_raw:
        return _prediction(file, outputs[spec.y.name][0])
    if spec.output.kind == "boxes":
        return _detections(file, outputs)
    y = _planes(spec, outputs, file.fitted.x.shape[1:])[0]
    if isinstance(task, Classes) and not spec.is_spatial:
        return _prediction(file, y, labels=task.top(y, spec.output))
    return _prediction(file, _unfitted(file, y, checkpoint))


class Stitcher:
    """`postprocess` for a file in tiles. It takes the outputs a batch at a time, and keeps none of them."""

    def __init__(self, file: Preprocessed, progress: Progress = lambda done, total: None) -> None:
        assert file.tiles is not None
        self._file, spec, task, sides = file, file.spec, file.spec.task, file.picture.sides
        self._blender = Blender(file.tiles, spec.result_shape(spec.size), progress, task.reads_ids)
        # Logits on another grid than the file's are gathered whole, to be resized.
        is_resized = spec.input.spacing or (not task.keeps_scale and self._blender.shape[1:] != sides)
        self._whole = np.empty(self._blender.shape, np.float32) if task.is_raw or is_resized else None
        self._canvas = _Canvas(file, self._blender.shape[1:] if task.keeps_scale else sides)

    def add(self, outputs: Arrays) -> None:
        """Those of the next batch of tiles."""
        spec, levels = self._file.spec, self._file.fitted.levels
        for stripe in self._blender.add(_planes(spec, outputs, spec.size), self._whole):
            rows = max(1, STRIPE // max(1, stripe[:, :1].size))
            for start in range(0, stripe.shape[1] if self._whole is None else 0, rows):
                self._canvas.add(spec.task.convert(stripe[:, start : start + rows], spec.processing, levels))

    def finish(self, checkpoint: Checkpoint = lambda: None) -> Prediction:
        file, whole = self._file, self._whole
        if whole is None:
            return _prediction(file, self._canvas.result())
        return _prediction(file, whole if file.spec.task.is_raw else _unfitted(file, whole, checkpoint))


class _Canvas:
    """A result that is filled in from the top. The stripes cover `shown`, or all of it."""

    def __init__(self, file: Preprocessed, sides: Sequence[int], shown: Box | None = None) -> None:
        self._spec, self._sides, self._shown, self._row = file.spec, sides, shown, 0
        self._array: NDArray[Any] | None = None

    def add(self, part: NDArray[Any]) -> None:
        if self._array is None:
            self._array, outside = (
                np.empty((*self._sides, part.shape[-1]), part.dtype),
                self._spec.task.outside,
            )
            if self._shown:
                self._array[:] = np.iinfo(part.dtype).max if outside is None else outside
        self._array[self._shown or ...][self._row : self._row + len(part)] = part
        self._row += len(part)

    def result(self) -> NDArray[Any]:
        """[*sides], or [*sides, channels]."""
        assert self._array is not None
        array = self._array[..., 0] if self._array.shape[-1] == 1 else self._array
        return self._spec.task.finish(array, self._spec.output)


def _planes(spec: ProcessingSpec, outputs: Arrays, sides: Sequence[int]) -> Planes:
    """The output for an input of `sides`, as float32 with its channels first."""
    y = outputs[spec.y.name]
    y = np.moveaxis(y, -1, 1) if spec.input.channels_last and y.ndim == len(sides) + 2 else y
    y = y.astype(np.float32, copy=False).reshape(len(y), *spec.result_shape(sides))
    if not spec.task.is_raw and not np.isfinite(y).all():
        raise InputError(f"the model's {spec.y.name!r} holds NaN or infinite values; check the input's range")
    return y


def _unfitted(file: Preprocessed, y: Planes, checkpoint: Checkpoint) -> NDArray[Any]:
    """From the model's frame back to the picture's, in one resampling."""
    spec, task, fitted, picture = file.spec, file.spec.task, file.fitted, file.picture
    grid = fitting.spacing_spans(picture.sides, picture.spacing, spec.input)
    axes, covered = [], []
    for axis, (inner, shown, spaced) in enumerate(zip(fitted.inner, fitted.shown, grid, strict=True), 1):
        zoom = y.shape[axis] / fitted.x.shape[axis]
        start, stop = inner.start * zoom, inner.stop * zoom
        if spec.input.fit == "letterbox" or spec.input.spacing:  # the bars must not bleed in
            y = y[(slice(None),) * axis + (slice(int(start), math.ceil(stop)),)]
            start, stop = start % 1, stop - int(start)
        own, edges = _in_the_file(shown, spaced, picture.sides[axis - 1])
        samples = (own.stop - own.start) * (zoom if task.keeps_scale else 1)
        low, high = (start + edge * (stop - start) for edge in edges)
        span = Span(low, high, max(1, round(samples)))
        axes.append((tables.nearest if task.reads_ids else tables.linear)(span, y.shape[axis]))
        covered.append(own)
    sides = tuple(table.out_size for table in axes)
    is_whole = task.keeps_scale or sides == picture.sides
    canvas = _Canvas(file, sides) if is_whole else _Canvas(file, picture.sides, tuple(covered))
    for part in task.resize(y, axes, file.resampler, spec.processing, fitted.levels):
        checkpoint()
        canvas.add(part)
    return canvas.result()


def _in_the_file(shown: slice, spaced: Span, side: int) -> tuple[slice, tuple[float, float]]:
    """The file's values that `shown` of the spaced grid covers, and their two edges as shares of `shown`."""
    step = (spaced.stop - spaced.start) / spaced.samples
    low, high = spaced.start + shown.start * step, spaced.start + shown.stop * step
    first = min(round(low), side - 1) if shown.start else 0
    stop = min(max(round(high), first + 1), side) if shown.stop < spaced.samples else side
    return slice(first, stop), ((first - low) / (high - low), (stop - low) / (high - low))


def _detections(file: Preprocessed, outputs: Arrays) -> Prediction:
    output, fitted, (height, width) = file.spec.output, file.fitted, file.picture.sides
    scores, places, ids = boxes.first_row(outputs, output)
    found = boxes.detect(scores, places, ids, output, fitted.x.shape[1:])
    rows, columns = fitted.placed
    scale = width / (columns.stop - columns.start), height / (rows.stop - rows.start)
    corners = (found.corners - [columns.start, rows.start] * 2) * (scale * 2)
    if output.nms is not None:  # as such detectors do. DETR's own boxes may stick out.
        corners = corners.clip(0, [width, height] * 2)
    table = np.column_stack([corners, found.scores, found.ids]).astype(np.float32)
    return _prediction(file, table, found=boxes.records(table, output))


def _prediction(
    file: Preprocessed,
    array: NDArray[Any],
    labels: list[dict[str, Any]] | None = None,
    found: list[dict[str, Any]] | None = None,
) -> Prediction:
    spec, picture = file.spec, file.picture
    if spec.is_spatial and picture.nifti and spec.input.orientation:
        from tapwise_export.media.codecs import volumes  # nibabel is slow to import

        array = volumes.as_stored(array, picture.nifti, spec.input.orientation)
    return Prediction(array, labels, spec.output, spec.formats, picture.format, picture.nifti, found, picture)
