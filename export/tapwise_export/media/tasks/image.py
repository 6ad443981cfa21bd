"""`kind: image`: pixels in the input's own units and bit depth, at the model's scale."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media import intensity
from tapwise_export.media.codecs import photos
from tapwise_export.media.intensity import Levels
from tapwise_export.media.processing import Output, Processing
from tapwise_export.media.resampling.resampler import Planes
from tapwise_export.media.tasks.task import Task


class Image(Task):
    keeps_scale = True
    needs_float = False

    def picture_formats(self, channels: int) -> list[str]:
        return ["png", "tiff", "jpeg", "webp"] if channels in (1, 3, 4) else []

    def convert(self, y: Planes, processing: Processing, levels: Levels) -> NDArray[Any]:
        y = intensity.restored(y, levels, processing.output)
        y = y[::-1] if processing.input.color == "bgr" and len(y) == 3 else y
        if levels.white != 1:
            white = 255 if levels.white <= 255 else 65535  # 12 bits are written as 16
            y *= white / levels.white
            y = np.rint(y, out=y).clip(0, white, out=y).astype(np.uint8 if white == 255 else np.uint16)
        return super().convert(y, processing, levels)

    def encode(self, result: NDArray[Any], output: Output, format: str) -> bytes:
        return photos.write_pixels(result, format)
