"""What the kinds of output have in common."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media import drawing
from tapwise_export.media.codecs import photos
from tapwise_export.media.intensity import Levels
from tapwise_export.media.processing import Output, Processing
from tapwise_export.media.resampling.resampler import Planes, Resampler
from tapwise_lowering.kernels.taps.table import Table


class Task:
    is_raw = False
    """Whether the result is the model's output as it is, and so never a map over the input."""
    keeps_scale = False
    """Whether the result stays at the model's scale, where others are resized to the input's size."""
    is_discrete = False
    """Whether its values are labels, which a viewer must not interpolate."""
    reads_ids = False
    """Whether the model's output is labels already, which are picked and never mixed."""
    needs_float = True
    needs_map = True
    outside: float | None = None
    """What stands where a crop left the input out. None is the largest integer."""

    def problem(self, output: Output, channels: int, is_map: bool) -> str | None:
        """Why a model with so many output channels cannot do this task."""
        if output.classes and len(output.classes) != channels:
            return f"it has {channels} classes, and {len(output.classes)} are named"
        return None

    def picture_formats(self, channels: int) -> list[str]:
        """Those that can hold a 2-d result, the default first."""
        return ["png", "tiff"]

    def resize(
        self, y: Planes, axes: Sequence[Table], resampler: Resampler, processing: Processing, levels: Levels
    ) -> Iterator[NDArray[Any]]:
        """Stripes of the result, from the output at its own size."""
        return (self.convert(stripe, processing, levels) for stripe in resampler.stripes(y, axes))

    def convert(self, y: Planes, processing: Processing, levels: Levels) -> NDArray[Any]:
        """A stripe of the output as a stripe of the result, [*spatial, channels]."""
        return np.moveaxis(y, 0, -1)

    def finish(self, result: NDArray[Any], output: Output) -> NDArray[Any]:
        return result

    def draw(self, result: NDArray[Any], output: Output) -> drawing.Layer:
        """A 2-d result in colours."""
        raise NotImplementedError

    def encode(self, result: NDArray[Any], output: Output, format: str) -> bytes:
        """In one of `picture_formats`."""
        return photos.write_map(result, format, class_names(output))


def class_names(output: Output) -> dict[str, str]:
    """As a PNG's text."""
    return {"classes": json.dumps(output.classes)} if output.classes else {}


def label(index: int, output: Output) -> str:
    return output.classes[index] if output.classes and 0 <= index < len(output.classes) else str(index)


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    shares = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(shares / shares.sum(-1, keepdims=True))
