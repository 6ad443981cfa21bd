"""A picture as the model's input: its size, then its values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media import intensity
from tapwise_export.media.intensity import Levels
from tapwise_export.media.picture import Picture, check_size
from tapwise_export.media.processing import Input
from tapwise_export.media.resampling import tables
from tapwise_export.media.resampling.host import HOST
from tapwise_export.media.resampling.resampler import Planes, Resampler
from tapwise_export.media.resampling.tables import Span

Box = tuple[slice, ...]


@dataclass(frozen=True)
class Fitted:
    x: Planes
    levels: Levels
    inner: Box
    """The part of `x` that shows the picture."""
    shown: Box
    """The part of the picture that it shows."""
    placed: Box
    """Where the whole picture lies, in the frame of `x`. After a crop it sticks out."""


def box(starts: Sequence[int], sides: Sequence[int]) -> Box:
    return tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))


def spacing_spans(sides: Sequence[int], spacing: Sequence[float] | None, options: Input) -> list[Span]:
    """The grid at the processing's spacing, over a scan's own. As MONAI's, it starts at the same voxel."""
    if not (options.spacing and spacing):
        return [Span(0, side, side) for side in sides]
    steps = np.divide(options.spacing, np.maximum(spacing, 1e-9)).tolist()
    return [
        tables.stepping(step, round((side - 1) / step + 1)) for side, step in zip(sides, steps, strict=True)
    ]


def spaced(picture: Picture, options: Input, limit: int, resampler: Resampler = HOST) -> Picture:
    if not options.spacing:
        return picture
    spans = spacing_spans(picture.sides, picture.spacing, options)
    check_size([span.samples for span in spans], limit, picture.values.shape[-1])
    table = tables.nearest if options.resample == "nearest" else tables.linear
    passes = sorted(enumerate(map(table, spans, picture.sides)), key=lambda p: p[1].out_size / p[1].in_size)
    return replace(picture, values=resampler.apply(picture.values, passes), words=None)


def fit(
    picture: Picture, options: Input, size: Sequence[int], limit: int, resampler: Resampler = HOST
) -> Fitted:
    """`size` is what the model is to get. With `tile`, the picture keeps its own."""
    sides, scaled = picture.sides, scaled_sides(picture.sides, options, size)
    everything = box([0] * len(sides), sides)
    # A sliver grows without bound when its short side does.
    check_size(scaled, max(limit, math.prod(size)))
    x, levels = intensity.normalised(resized(picture, scaled, options, resampler), picture.white, options)
    if options.fit == "crop":
        starts = [(side - kept) // 2 for side, kept in zip(scaled, size, strict=True)]
        shown = tuple(
            slice(
                first := min(round(start * side / now), side - 1),
                max(round((start + kept) * side / now), first + 1),
            )
            for start, kept, side, now in zip(starts, size, sides, scaled, strict=True)
        )
        placed = box([-start for start in starts], scaled)
        return Fitted(x[:, *box(starts, size)], levels, box([0] * len(size), size), shown, placed)
    frame = size if options.fit in ("pad", "letterbox") else scaled
    x, inner = padded(x, frame, options, centred=options.fit == "letterbox")
    return Fitted(x, levels, inner, everything, inner)


def scaled_sides(sides: Sequence[int], options: Input, size: Sequence[int]) -> Sequence[int]:
    ratios = [wanted / side for wanted, side in zip(size, sides, strict=True)]
    if options.fit in ("pad", "tile", "none"):
        return sides
    if options.fit == "letterbox":
        return [max(1, round(side * min(ratios))) for side in sides]
    if options.fit == "crop":
        if options.resize_to is None:
            wanted, side = max(zip(size, sides, strict=True), key=lambda pair: pair[0] / pair[1])
        elif len(options.resize_to) == 1:
            wanted, side = options.resize_to[0], min(sides)
        else:
            return options.resize_to
        return [each * wanted // side for each in sides]
    if step := options.keep_aspect:
        ratio = min(ratios, key=lambda ratio: abs(1 - ratio))  # as DPT does: the scale that changes least
        return [max(1, round(side * ratio / step)) * step for side in sides]
    if options.shorter_side:  # with the roundings of DETR's processor
        least, most, shorter = min(sides), max(sides), float(options.shorter_side)
        if options.longer_side and most / least * shorter > options.longer_side:
            shorter = options.longer_side * least / most
        if round(shorter) == least:
            return sides
        return [max(1, round(shorter) if side == least else int(shorter * side / least)) for side in sides]
    return size


def resized(
    picture: Picture, sides: Sequence[int], options: Input, resampler: Resampler = HOST
) -> NDArray[Any]:
    if picture.sides == tuple(sides):
        return picture.values
    channels, axes = picture.values.shape[-1], list(zip(picture.sides, sides, strict=True))
    values = picture.values if picture.words is None else picture.words
    values = values if values.strides[-1] else values[..., :1]  # grey that only poses as colour
    is_volume, in_bytes = len(sides) == 3, False
    if is_volume and options.antialias is None and options.resample != "area":
        found = [tables.linear(Span(0, size, count), size) for size, count in axes]
    elif options.antialias is False or options.resample == "area":
        only_shrinks = is_volume or all(count <= size for size, count in axes)
        found = [tables.opencv(*axis, options.resample, only_shrinks) for axis in axes]
    else:
        found, in_bytes = [tables.pillow(*axis, options.resample) for axis in axes], values.dtype == np.uint8
    # Pillow's rule. Bytes are rounded between the passes, so their order shows in the result.
    rows_first = not is_volume and picture.sides[0] - sides[0] > max(0, 2 * (picture.sides[1] - sides[1]))
    values = resampler.apply(values, list(enumerate(found))[:: 1 if rows_first else -1], in_bytes)
    if options.antialias is False and picture.white > 1:  # OpenCV saturates a cubic's overshoot
        values = values.clip(0, picture.white)
    return np.broadcast_to(values[..., :channels], (*sides, channels))


def padded(x: Planes, size: Sequence[int], options: Input, centred: bool) -> tuple[Planes, Box]:
    """At least as large as `size`, and where in that the original lies."""
    extra = [max(0, wanted - side) for wanted, side in zip(size, x.shape[1:], strict=True)]
    starts = [each // 2 * centred for each in extra]
    inner = box(starts, x.shape[1:])
    if any(extra):
        margins = [(0, 0), *((start, each - start) for start, each in zip(starts, extra, strict=True))]
        if options.pad_mode == "constant":
            x = np.pad(x, margins, constant_values=options.fill)
        else:
            x = np.pad(x, margins, "edge" if options.pad_mode == "replicate" else options.pad_mode)
    return x, inner
