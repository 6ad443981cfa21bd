"""How one row of an output is compared with one row of a label tensor."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct
from numpy.typing import NDArray

from tapwise_export.media.intensity import Levels
from tapwise_export.media.processing import Input, Output, Processing
from tapwise_export.media.resampling import tables
from tapwise_export.media.resampling.host import HOST
from tapwise_export.media.resampling.tables import Span
from tapwise_export.media.tasks import FOR_INTEGERS, TASKS
from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import is_float
from tapwise_server.datasets.augmentation import looks_channels_last
from tapwise_server.evaluation import class_scores, value_scores
from tapwise_server.evaluation.options import Options
from tapwise_server.evaluation.scorer import Measurement, Scorer

_IGNORED = -100
"""PyTorch's default `ignore_index`."""
_ZERO_TO_ONE = Levels(1, np.zeros(1), np.ones(1), np.zeros(1), np.ones(1))
_EVERYWHERE = np.ones((), bool)


class TensorTask:
    """`x`, `y` and `label` are rows of the model's first input, of its output and of the labels."""

    def __init__(
        self,
        options: Options,
        output: Output,
        channels_last: bool | None,
        *,
        x: ShapeDtypeStruct,
        y: ShapeDtypeStruct,
        label: ShapeDtypeStruct,
    ) -> None:
        self._processing, self._rank = Processing(Input(), output), y.ndim
        stated = {"tensor": None, "labels": "classes"}.get(output.kind, output.kind)
        self._kind = options.task or stated or _kind(y, label)
        self._reads_ids = not is_float(y.dtype) and self._kind in FOR_INTEGERS
        self._class_axis = _class_axis(options, channels_last, x, y, label)
        self.ignored = _IGNORED if options.ignore_index is None else options.ignore_index
        self.highest_label: int | None = None
        """If the labels are classes."""
        planes, *sides = self._planes(np.broadcast_to(0, y.shape)).shape
        channels, *own = self._planes(np.broadcast_to(0, label.shape)).shape
        if not self._fits(planes, sides, channels, own):
            raise InputError(
                f"for the task {self._kind}, rows of {y.dtype}{list(y.shape)} cannot be compared with rows "
                f"of {label.dtype}{list(label.shape)}"
            )
        self.scorer = self._scorer(options, planes, channels, is_map=bool(sides))

    def _fits(self, planes: int, sides: list[int], channels: int, own: list[int]) -> bool:
        if self._kind in ("image", "regression"):
            return (planes, sides) == (channels, own)
        has_size = sides == own or (len(sides) == len(own) and len(own) in (2, 3))
        return has_size and channels in (1, planes) and (self._kind != "depth" or planes == 1)

    def _scorer(self, options: Options, planes: int, channels: int, is_map: bool) -> Scorer:
        output = self._processing.output
        if self._kind == "depth":
            return value_scores.Depth(options.align)
        if self._kind == "image":
            return value_scores.Images(options.data_range)
        if self._kind == "regression":
            return value_scores.Regression()
        count = len(output.classes or ()) if self._reads_ids and self._kind == "classes" else max(planes, 2)
        if not count:
            raise InputError("the model gives class ids, so its processing must name them in output.classes")
        self.highest_label = count - 1 if channels == 1 else 1
        if self._kind == "mask":
            return class_scores.Masks(class_scores.mask_names(output.classes, planes))
        names = class_scores.class_names(output.classes, count)
        if not is_map:
            return class_scores.Classification(names, options.top_k, output.logits, self._reads_ids)
        if planes == 1 and not self._reads_ids:
            raise InputError("one channel has no argmax; use the task mask")
        return class_scores.Segmentation(names)

    def measure(self, y: NDArray[Any], label: NDArray[Any]) -> Measurement | None:
        y, label = self._planes(y).astype(np.float32), self._planes(label)
        if not np.isfinite(y).all():
            raise InputError("the model's output holds NaN or infinite values")
        if self._kind != "depth" and not np.isfinite(label).all():
            raise InputError("its label holds NaN or infinite values")
        return self.scorer.measure(*self._comparable(y, label))

    def _planes(self, row: NDArray[Any]) -> NDArray[Any]:
        """A row of the output or of the labels, as [channels, *spatial]."""
        if self._class_axis is not None and row.ndim == self._rank:
            return np.moveaxis(row, self._class_axis, 0)
        return row if row.ndim == self._rank + 1 and len(row) == 1 else row[None]

    def _comparable(
        self, y: NDArray[Any], label: NDArray[Any]
    ) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        """The result, the label and where that counts, in the forms that the scorer takes."""
        sides = label.shape[1:]
        if self._kind == "regression":
            return y, label.astype(np.float64), _EVERYWHERE
        if self._kind == "image":
            return self._result(y, sides), self._result(label.astype(np.float32), sides), _EVERYWHERE
        if self._kind == "depth":
            return self._result(y, sides)[..., 0], label[0], _EVERYWHERE
        valid = label != self.ignored
        if self._kind == "mask":
            label = np.moveaxis(label, 0, -1)
            masks = label == np.arange(len(y)) if label.shape[-1] < len(y) else label > 0.5
            return self._result(y, sides), masks, np.broadcast_to(np.moveaxis(valid, 0, -1), masks.shape)
        if len(label) == 1 and is_float(label.dtype) and (label != np.rint(label)).any():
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


def _kind(y: ShapeDtypeStruct, label: ShapeDtypeStruct) -> str:
    """For a model whose processing does not say."""
    if is_float(label.dtype):
        return "image" if y.ndim > 2 and label.shape == y.shape else "regression"
    if not is_float(y.dtype) or math.prod(y.shape) == 1:
        return "classes"
    return "mask" if label.shape == y.shape or (y.ndim > 2 and y.shape[0] == 1) else "classes"


def _class_axis(
    options: Options,
    channels_last: bool | None,
    x: ShapeDtypeStruct,
    y: ShapeDtypeStruct,
    label: ShapeDtypeStruct,
) -> int | None:
    """Of a row of the output: 0, −1, or None if it has no such axis."""
    if y.ndim and options.class_axis:
        return min(options.class_axis, 0)
    is_one_plane = x.ndim in (3, 4) and y.ndim == x.ndim - 1
    if not y.ndim or is_one_plane or (not is_float(y.dtype) and channels_last is None):
        return None
    if channels_last is not None:
        return -channels_last
    first, last = label.shape == y.shape[1:], label.shape == y.shape[:-1]
    if y.ndim > 1 and first and last:
        raise InputError(
            f"class_axis is missing: in rows of {list(y.shape)}, the classes could be first or last"
        )
    return -1 if last or (not first and y.ndim > 2 and looks_channels_last(y.shape)) else 0
