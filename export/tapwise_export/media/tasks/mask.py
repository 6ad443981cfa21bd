"""`kind: mask`: for each channel, whether its sigmoid is above the threshold."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media import drawing
from tapwise_export.media.intensity import Levels
from tapwise_export.media.processing import Output, Processing
from tapwise_export.media.resampling.resampler import Planes
from tapwise_export.media.tasks.task import Task


class Mask(Task):
    is_discrete = True
    outside = 0

    def problem(self, output: Output, channels: int, is_map: bool) -> str | None:
        return None  # one channel may have two names: background and foreground

    def picture_formats(self, channels: int) -> list[str]:
        return super().picture_formats(channels) if channels == 1 else []

    def convert(self, y: Planes, processing: Processing, levels: Levels) -> NDArray[Any]:
        cut = processing.output.threshold
        if processing.output.logits:
            cut = math.log(cut / (1 - cut)) if cut else -math.inf
        return np.moveaxis(y > cut, 0, -1).astype(np.uint8)

    def encode(self, result: NDArray[Any], output: Output, format: str) -> bytes:
        return super().encode(result * 255, output, format)

    def draw(self, result: NDArray[Any], output: Output) -> drawing.Layer:
        """Where several channels are set, the last one shows."""
        planes = result.reshape(*result.shape[:2], -1)
        count = planes.shape[-1]
        ids = (planes * np.arange(1, count + 1, dtype=np.uint16)).max(-1)
        names = output.classes or (["mask"] if count == 1 else [str(number) for number in range(count)])
        return drawing.of_classes(ids, ["background", *names[-count:]])


class MaskBits(Mask):
    """For a model that applies its own threshold."""

    reads_ids = True
    needs_float = False

    def convert(self, y: Planes, processing: Processing, levels: Levels) -> NDArray[Any]:
        return np.asarray(np.moveaxis(y != 0, 0, -1), np.uint8)
