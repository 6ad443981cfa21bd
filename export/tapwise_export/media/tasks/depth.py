"""`kind: depth`: one float for each pixel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media import drawing
from tapwise_export.media.codecs import photos
from tapwise_export.media.processing import Output
from tapwise_export.media.tasks.task import Task
from tapwise_lowering.errors import InputError


class Depth(Task):
    outside = np.nan

    def problem(self, output: Output, channels: int, is_map: bool) -> str | None:
        return "depth has one channel" if channels != 1 else super().problem(output, channels, is_map)

    def draw(self, result: NDArray[Any], output: Output) -> drawing.Layer:
        return drawing.of_numbers(result)

    def encode(self, result: NDArray[Any], output: Output, format: str) -> bytes:
        """In a PNG, depth = level / scale + offset, and its text states both. Level 0 is also `outside`."""
        if format != "png":
            return super().encode(result, output, format)
        lowest, highest, scale, offset = float(np.nanmin(result)), float(np.nanmax(result)), output.scale, 0.0
        if scale is None:
            scale = 65534 / ((highest - lowest) or 1)
            offset = lowest - 1 / scale
        elif round(lowest * scale) < 0 or round(highest * scale) > 65535:
            raise InputError(
                f"depths from {lowest:g} to {highest:g} do not fit 16 bits at the scale {scale:g}; "
                "use TIFF or .npy"
            )
        levels = np.empty(result.shape, np.uint16)
        for rows, part in zip(np.array_split(levels, 64), np.array_split(result, 64), strict=True):
            rows[:] = np.nan_to_num(np.rint((part.astype(np.float64) - offset) * scale))
        return photos.write_map(levels, format, {"scale": repr(scale), "offset": repr(offset)})
