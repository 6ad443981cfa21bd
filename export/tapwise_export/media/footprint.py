"""The memory that a file will take, from its header alone."""

import math
from typing import NamedTuple

from tapwise_export.media import fitting
from tapwise_export.media.codecs.decoding import measure
from tapwise_export.media.preprocess import Source, by_input
from tapwise_export.media.resampling.resampler import STRIPE
from tapwise_export.media.spec import ProcessingSpec

_FLOAT = 4
_RESULT_BYTES = {"classes": 3, "labels": 3, "mask": 4, "depth": 12, "image": 8}
"""For each value of a result: the array, and its copies on the way to a file."""
_DRAWING_BYTES = 24


class Footprint(NamedTuple):
    """In bytes."""

    reading: int
    """To decode and fit it."""
    finishing: int
    """To make its result, and encode that."""

    @property
    def total(self) -> int:
        return self.reading + self.finishing


def of(spec: ProcessingSpec, source: Source, name: str, max_pixels: int, is_drawn: bool = False) -> Footprint:
    reading, sizes = 0, []
    for x, files, place in by_input(spec, source, name):
        options, channels = spec.inputs[x.name], spec.channels_of(x)
        header = measure(files, place, options, channels, max_pixels)
        spaced = [span.samples for span in fitting.spacing_spans(header.sides, header.spacing, options)]
        fitted = fitting.scaled_sides(spaced, options, options.size or ())
        floats = math.prod(fitted) * (1 if options.fit == "tile" else 2)  # once more when padded or batched
        floats += math.prod(spaced[:-1]) * fitted[-1] * (list(fitted) != spaced)
        floats += 2 * math.prod(spaced) * bool(options.spacing or options.normalize)
        reading += math.prod(header.sides) * header.decoding_bytes + floats * channels * _FLOAT
        sizes.append((header.sides, fitted))
    sides, fitted = sizes[0]
    finishing = math.prod(sides) * _DRAWING_BYTES * is_drawn
    if spec.output.kind != "boxes":
        planes, *result = spec.result_shape(spec.size)
        zoom, is_tiled = math.prod(result) / math.prod(spec.size), spec.input.fit == "tile"
        logits = planes * zoom * math.prod(fitted) * _FLOAT
        if is_tiled and spec.is_spatial and not spec.input.spacing and (zoom == 1 or spec.task.keeps_scale):
            logits *= min(
                1, 2 * spec.size[0] / fitted[0]
            )  # one row of tiles, and the stripe that it completes
        finishing += int(logits)
        if spec.is_spatial:
            channels = planes if spec.output.kind in ("mask", "image") else 1
            values = math.prod(sides) * channels * (zoom if spec.task.keeps_scale else 1)
            finishing += int(values * _RESULT_BYTES[spec.output.kind] + min(values, STRIPE) * 4 * _FLOAT)
    return Footprint(reading, finishing)
