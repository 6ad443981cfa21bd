"""A dataset of pictures or volumes, which go through the bundle's own processing."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jax import ShapeDtypeStruct
from numpy.typing import NDArray

from tapwise_export.errors import naming
from tapwise_export.format.storage import Arrays
from tapwise_export.media import fitting, intensity
from tapwise_export.media.codecs.decoding import decode
from tapwise_export.media.picture import Picture
from tapwise_export.media.preprocess import preprocess
from tapwise_export.media.resampling import tables
from tapwise_export.media.resampling.tables import Span
from tapwise_server.datasets import sources
from tapwise_server.datasets.classes import Palettes
from tapwise_server.datasets.feed import Progress, Reader
from tapwise_server.datasets.keys import LABEL, VALID
from tapwise_server.datasets.labelled import Example, Label, Labelled
from tapwise_server.datasets.prefetching import prefetched
from tapwise_server.datasets.sources import Source

COLUMN = "label"
KEPT_BYTES = 256 << 20
"""Of decoded rows, for each reader. A small dataset is decoded once."""


@dataclass(frozen=True)
class FileFeed:
    data: Labelled
    examples: Sequence[Example]
    size: tuple[int, ...]
    """A smaller picture is padded to this."""
    max_pixels: int

    def __len__(self) -> int:
        return len(self.examples)

    @property
    def row(self) -> Mapping[str, ShapeDtypeStruct]:
        data, spec = self.data, self.data.spec
        row = {
            x.name: ShapeDtypeStruct(self._shape(spec.channels_of(x), self.size), x.dtype)
            for x in spec.graph.inputs
        }
        if data.task == "classes":
            return row | {LABEL + COLUMN: ShapeDtypeStruct((), np.int32)}
        sides = [side * zoom for side, zoom in zip(self.size, data.zoom, strict=True)]
        shape = self._shape(data.planes, sides) if data.planes > 1 else sides
        label = ShapeDtypeStruct(sides, np.int32) if data.classes else ShapeDtypeStruct(shape, spec.y.dtype)
        return row | {LABEL + COLUMN: label, VALID + COLUMN: ShapeDtypeStruct(sides, bool)}

    def _shape(self, channels: int, sides: Sequence[int]) -> tuple[int, ...]:
        return (*sides, channels) if self.data.spec.input.channels_last else (channels, *sides)

    def check(self, path: Path, scratch: Path, rows: Sequence[int], tell: Progress) -> None:
        if self.data.task == "classes":
            return
        data, spec, palettes = self.data, self.data.spec, Palettes()
        with sources.opened(path) as source:

            def colors_of(example: Example) -> tuple[str, Mapping[int, int]]:
                files = data.inputs(source, example)[spec.x.name]
                picture = decode(files, example.name, spec.input, spec.channels, self.max_pixels)
                return example.label, data.label(source, example, picture, self.max_pixels).colors

            for done, (name, colors) in enumerate(prefetched(colors_of, (self.examples[n] for n in rows)), 1):
                palettes.add(name, colors)
                tell(done, len(rows))

    @contextmanager
    def opened(self, path: Path, scratch: Path) -> Iterator[Reader]:
        with sources.opened(path) as source:
            yield _Kept(partial(self._read, source))

    def _read(self, source: Source, number: int) -> Arrays:
        data, spec, example = self.data, self.data.spec, self.examples[number]
        file = preprocess(spec, data.inputs(source, example), example.name, self.max_pixels, self.size)
        row = {name: batch[0] for name, batch in file.inputs.items()}
        label = data.label(source, example, file.picture, self.max_pixels)
        if data.task == "classes":
            return row | {LABEL + COLUMN: label.values}
        x, placed = row[spec.x.name], file.fitted.placed
        frame = np.multiply(x.shape[:-1] if spec.input.channels_last else x.shape[1:], data.zoom).tolist()
        starts = np.multiply([part.start for part in placed], data.zoom).tolist()
        sides = np.multiply([part.stop - part.start for part in placed], data.zoom).tolist()
        with naming(example.label):
            values, valid = (_laid(each, starts, frame) for each in self._fitted(label, file.picture, sides))
        values = values[0] if len(values) == 1 else np.moveaxis(values, 0, -spec.input.channels_last)
        return row | {LABEL + COLUMN: values, VALID + COLUMN: valid[0]}

    def _fitted(self, label: Label, picture: Picture, sides: Sequence[int]) -> tuple[NDArray[Any], ...]:
        """The label at its fitted input's scale, and what counts. Both are [planes, *sides]."""
        if label.target is None:
            grid = fitting.spacing_spans(picture.sides, picture.spacing, self.data.spec.input)
            return tuple(_nearest(each, grid, sides)[None] for each in (label.values, label.valid))
        options = self.data.target_options
        values = fitting.resized(fitting.spaced(label.target, options, self.max_pixels), sides, options)
        return intensity.normalised(values, label.white, options)[0], np.ones((1, *sides), bool)


class _Kept:
    """Keeps the first rows that fit. In a shuffled epoch, the most recent ones would be no likelier."""

    def __init__(self, read: Reader) -> None:
        self._read, self._rows = read, dict[int, Arrays]()
        self._room, self._lock = KEPT_BYTES, threading.Lock()

    def __call__(self, number: int) -> Arrays:
        if (row := self._rows.get(number)) is not None:
            return row
        row = self._read(number)
        with self._lock:
            if (size := sum(array.nbytes for array in row.values())) <= self._room:
                self._room -= size
                self._rows[number] = {name: array.copy() for name, array in row.items()}  # views hold more
        return row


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
