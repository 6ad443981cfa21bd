"""A dataset of pictures or volumes, which go through the bundle's own processing."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct
from numpy.typing import NDArray

from tapwise_export.errors import TooLargeError, naming
from tapwise_export.format.archive import DAMAGE
from tapwise_export.format.storage import Arrays
from tapwise_export.media import fitting, intensity
from tapwise_export.media.codecs.decoding import decode
from tapwise_export.media.picture import Picture
from tapwise_export.media.preprocess import preprocess
from tapwise_export.media.resampling import tables
from tapwise_export.media.resampling.tables import Span
from tapwise_export.media.spec import USUAL_COLORS, ProcessingSpec
from tapwise_lowering.errors import InputError
from tapwise_server.datasets import archives, label_files
from tapwise_server.datasets.classes import IGNORE, Classes
from tapwise_server.datasets.feed import Reader
from tapwise_server.datasets.keys import LABEL, VALID

COLUMN = "label"
MAX_FILE_BYTES = 4 << 30
_AFFINE_TOLERANCE = 1e-2
"""Millimetres. Tools round a header's numbers differently."""


@dataclass(frozen=True)
class FileFeed:
    spec: ProcessingSpec
    items: Sequence[tuple[str, str | int]]
    """Each input's file, with its label's file or its class."""
    classes: Classes | None
    """None if the labels are images or depth maps."""
    size: tuple[int, ...]
    """A smaller picture is padded to this."""
    max_pixels: int

    def __len__(self) -> int:
        return len(self.items)

    @property
    def zoom(self) -> tuple[int, ...]:
        """A label's sides over its input's."""
        spec = self.spec
        if self.classes is not None or spec.output.kind == "depth":
            return (1,) * len(spec.size)
        ratios = list(map(divmod, spec.result_shape(spec.size)[1:], spec.size))
        if any(rest for _, rest in ratios):
            raise InputError(
                "target images need a model whose result is a whole multiple of its input's size"
            )
        return tuple(ratio for ratio, _ in ratios)

    @property
    def row(self) -> Mapping[str, ShapeDtypeStruct]:
        spec = self.spec
        row = {spec.x.name: ShapeDtypeStruct(self._shape(spec.channels, self.size), spec.x.dtype)}
        if isinstance(self.items[0][1], int):
            return row | {LABEL + COLUMN: ShapeDtypeStruct((), np.int32)}
        sides = [side * zoom for side, zoom in zip(self.size, self.zoom, strict=True)]
        shape = self._shape(planes, sides) if (planes := self._planes) > 1 else sides
        label = ShapeDtypeStruct(sides, np.int32) if self.classes else ShapeDtypeStruct(shape, spec.y.dtype)
        return row | {LABEL + COLUMN: label, VALID + COLUMN: ShapeDtypeStruct(sides, bool)}

    @property
    def _planes(self) -> int:
        return self.spec.result_shape(self.spec.size)[0]

    def _shape(self, channels: int, sides: Sequence[int]) -> tuple[int, ...]:
        return (*sides, channels) if self.spec.input.channels_last else (channels, *sides)

    @contextmanager
    def opened(self, path: Path, scratch: Path) -> Iterator[Reader]:
        zoom, planes = self.zoom if isinstance(self.items[0][1], str) else (), self._planes
        with archives.opened(path) as (archive, members):

            def load(name: str) -> bytes:
                if members[name].file_size > MAX_FILE_BYTES:
                    raise TooLargeError(f"{name} is over the limit of {MAX_FILE_BYTES} bytes")
                try:
                    return archive.read(members[name])
                except DAMAGE as error:
                    raise InputError(f"{name}: it is damaged in the zip file ({error})") from None

            def read(number: int) -> Arrays:
                (name, label), spec = self.items[number], self.spec
                file = preprocess(spec, load(name), name, self.max_pixels, self.size)
                x, placed = file.inputs[spec.x.name][0], file.fitted.placed
                row = {spec.x.name: x}
                if isinstance(label, int):
                    return row | {LABEL + COLUMN: np.array(label, np.int32)}
                with naming(label):
                    values, valid = self._label(load(label), label, file.picture, placed, zoom, planes)
                sides = x.shape[:-1] if spec.input.channels_last else x.shape[1:]
                frame = [side * times for side, times in zip(sides, zoom, strict=True)]
                starts = [part.start * times for part, times in zip(placed, zoom, strict=True)]
                values = _laid(values, starts, frame)
                values = values[0] if len(values) == 1 else np.moveaxis(values, 0, -spec.input.channels_last)
                return row | {LABEL + COLUMN: values, VALID + COLUMN: _laid(valid[None], starts, frame)[0]}

            yield read

    def _label(
        self, data: bytes, name: str, picture: Picture, placed: fitting.Box, zoom: Sequence[int], planes: int
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """[channels, *spatial] at the scale that its input was fitted to, and the pixels that count."""
        options, output = self.spec.input, self.spec.output
        sides = [(part.stop - part.start) * times for part, times in zip(placed, zoom, strict=True)]
        if self.classes is None and output.kind != "depth":
            same = planes == self.spec.channels or len(sides) == 3
            color = options.color if same else USUAL_COLORS.get(planes)
            options = replace(options, color=color, range=output.range, mean=output.mean, std=output.std)
            target = decode(data, name, options, planes, self.max_pixels)
            affine = target.nifti.affine if target.nifti and max(zoom) == 1 else None
            _check_matches(target.sides, affine, picture, zoom, bool(options.orientation))
            values = fitting.resized(fitting.spaced(target, options, self.max_pixels), sides, options)
            return intensity.normalised(values, target.white, options)[0], np.ones(sides, bool)
        file = label_files.read(data, len(sides), options.orientation, self.max_pixels)
        _check_matches(file.values.shape[:-1], file.affine, picture, zoom, bool(options.orientation))
        grid = fitting.spacing_spans(picture.sides, picture.spacing, options)
        if self.classes is not None:
            ids = _nearest(self.classes.of_mask(file), grid, sides)
            return np.maximum(ids, 0)[None], ids != IGNORE
        if file.values.shape[-1] != 1 or file.palette is not None:
            raise InputError("a depth map has one channel of numbers, and this has colours")
        depth = _nearest(file.values[..., 0], grid, sides).astype(np.float32)
        if file.values.dtype.kind != "f":
            if output.scale is None:
                raise InputError("whole numbers are depths only if the processing has an output.scale")
            depth /= output.scale
        known = np.isfinite(depth) & (depth != 0)
        return np.where(known, depth, 0)[None], known


def _check_matches(
    sides: Sequence[int], affine: Any, picture: Picture, zoom: Sequence[int], turned: bool
) -> None:
    expected = [side * times for side, times in zip(picture.sides, zoom, strict=True)]
    if list(sides) != expected:
        rotated = " Its input may be rotated by an EXIF tag that it lacks." * (list(sides) == expected[::-1])
        shown = ["×".join(map(str, each)) for each in (sides, expected)]
        raise InputError(f"its size is {shown[0]}, and its input needs {shown[1]}.{rotated}")
    compared = affine is not None and picture.nifti and not turned
    if compared and not np.allclose(affine, picture.nifti.affine, rtol=0, atol=_AFFINE_TOLERANCE):
        raise InputError("its affine differs from its input's, so their voxels lie in different places")


def _nearest(values: NDArray[Any], grid: Sequence[Span], sides: Sequence[int]) -> NDArray[Any]:
    """`grid` is that of the processing's spacing, which was then resized to `sides`."""
    for axis, (span, wanted) in enumerate(zip(grid, sides, strict=True)):
        if not (table := tables.nearest(span._replace(samples=wanted), values.shape[axis])).is_identity:
            values = values.take(table.index[:, 0], axis)
    return values


def _laid(planes: NDArray[Any], starts: Sequence[int], frame: Sequence[int]) -> NDArray[Any]:
    """In a frame of zeros, from which it may stick out."""
    ends = [
        wanted - start - side for wanted, start, side in zip(frame, starts, planes.shape[1:], strict=True)
    ]
    margins = [(max(start, 0), max(end, 0)) for start, end in zip(starts, ends, strict=True)]
    if any(map(any, margins)):
        planes = np.pad(planes, [(0, 0), *margins])
    return planes[:, *fitting.box([max(-start, 0) for start in starts], frame)]
