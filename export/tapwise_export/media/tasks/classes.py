"""`kind: classes` or `labels`: the class of each pixel, or the likeliest classes of a whole picture."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media import drawing
from tapwise_export.media.codecs import photos
from tapwise_export.media.intensity import Levels
from tapwise_export.media.processing import Output, Processing
from tapwise_export.media.resampling.resampler import Planes, Resampler
from tapwise_export.media.tasks.task import Task, class_names, label, sigmoid, softmax
from tapwise_lowering.errors import InputError
from tapwise_lowering.kernels.taps.table import Table

_NO_CLASS = 65535


class Classes(Task):
    is_discrete = True
    needs_map = False

    def problem(self, output: Output, channels: int, is_map: bool) -> str | None:
        if is_map and channels == 1:
            return "one channel has no argmax; use the kind mask"
        return super().problem(output, channels, is_map)

    def resize(
        self, y: Planes, axes: Sequence[Table], resampler: Resampler, processing: Processing, levels: Levels
    ) -> Iterator[NDArray[Any]]:
        if all(table.is_identity for table in axes):
            return super().resize(y, axes, resampler, processing, levels)
        return (ids[..., None] for ids in resampler.argmax(y, axes))

    def convert(self, y: Planes, processing: Processing, levels: Levels) -> NDArray[Any]:
        # NumPy's own argmax would first transpose the whole.
        best, found = y[0].copy(), np.zeros(y.shape[1:], np.uint8 if len(y) < 256 else np.uint16)
        for number, plane in enumerate(y[1:], 1):
            np.maximum(found, (plane > best) * found.dtype.type(number), out=found)
            np.maximum(best, plane, out=best)
        return found[..., None]

    def encode(self, result: NDArray[Any], output: Output, format: str) -> bytes:
        palette = drawing.PALETTE.ravel().tolist() if result.dtype == np.uint8 else None
        return photos.write_map(result, format, class_names(output), palette)

    def draw(self, result: NDArray[Any], output: Output) -> drawing.Layer:
        return drawing.of_classes(result, output.classes)

    def top(self, scores: Planes, output: Output) -> list[dict[str, Any]]:
        """For a whole picture."""
        shares = scores.astype(np.float64)
        if output.logits:
            shares = sigmoid(shares) if len(scores) == 1 else softmax(shares)
        best = np.argsort(-scores, kind="stable")[: output.top].tolist()
        return [{"index": i, "label": label(i, output), "score": float(shares[i])} for i in best]


class ClassIds(Classes):
    """For a model that ends in an argmax of its own."""

    reads_ids = True
    needs_float = False

    def problem(self, output: Output, channels: int, is_map: bool) -> str | None:
        return "class ids have one channel" if channels != 1 else None

    def resize(
        self, y: Planes, axes: Sequence[Table], resampler: Resampler, processing: Processing, levels: Levels
    ) -> Iterator[NDArray[Any]]:
        return Task.resize(self, y, axes, resampler, processing, levels)

    def convert(self, y: Planes, processing: Processing, levels: Levels) -> NDArray[Any]:
        if y.size and not 0 <= y.min() <= y.max() < _NO_CLASS:
            raise InputError(
                f"the model's class ids run from {y.min():g} to {y.max():g}; expected 0 to 65534"
            )
        return y[0, ..., None].astype(np.uint16)

    def finish(self, result: NDArray[Any], output: Output) -> NDArray[Any]:
        is_wide = len(output.classes or ()) > 255 or ((result >= 255) & (result != _NO_CLASS)).any()
        return result if is_wide else result.astype(np.uint8)

    def top(self, scores: Planes, output: Output) -> list[dict[str, Any]]:
        return [{"index": int(scores[0]), "label": label(int(scores[0]), output), "score": None}]
