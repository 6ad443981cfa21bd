"""A window that is zoomed and rotated, as tap tables for the resampler that serves.

A rotation is one table over its plane's pixels in a row, with four taps. Any other axis has its own.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media.resampling import tables
from tapwise_export.media.resampling.host import HOST
from tapwise_export.media.resampling.tables import Span
from tapwise_lowering.kernels.taps.table import Table
from tapwise_server.datasets.options import Augment


class View(NamedTuple):
    """In the pixels of the row's first input, of which the first covers 0 to 1."""

    sides: Sequence[int]
    size: Sequence[int]
    centre: Sequence[float]
    scale: float
    degrees: float
    """Anticlockwise."""
    plane: tuple[int, ...]
    """The two axes that turn, or none."""

    @classmethod
    def random(
        cls,
        augment: Augment,
        sides: Sequence[int],
        size: Sequence[int],
        centre: NDArray[Any] | None,
        random: np.random.Generator,
    ) -> "View":
        """Before it turns, the window lies within the picture, or the picture within the window."""
        scale = math.exp(random.uniform(*np.log(augment.scale or (1, 1))))
        half = np.divide(size, 2 * scale)
        low, high = np.sort([half, sides - half], axis=0)
        centre = random.uniform(low, high) if centre is None else centre.clip(low, high)
        if scale == 1:  # whole pixels, so that an axis that does not turn is not blurred
            centre = (centre - half).round() + half
        plane = sorted(random.choice(len(size), 2, replace=False).tolist()) if augment.rotate else []
        degrees = random.uniform(-augment.rotate, augment.rotate)
        return cls(sides, size, centre.tolist(), scale, degrees, tuple(plane))


class Warp:
    """A view of arrays of some sides, which may be a multiple of the input's."""

    def __init__(self, view: View, sides: Sequence[int]) -> None:
        zoom = np.floor_divide(sides, view.sides)
        size, centre = (zoom * view.size).tolist(), (zoom * view.centre).tolist()
        half = [count / 2 / view.scale for count in size]
        spans = [
            Span(at - each, at + each, count) for at, each, count in zip(centre, half, size, strict=True)
        ]
        # Where each of the window's pixels lies, along each axis. They broadcast to the window.
        places = list(np.ix_(*(span.centres.astype(np.float32) for span in spans)))
        if view.plane:
            (i, j), angle = view.plane, math.radians(view.degrees)
            down, across, ratio = places[i] - centre[i], places[j] - centre[j], float(zoom[i] / zoom[j])
            places[i] = (centre[i] + down * math.cos(angle)) + across * (math.sin(angle) * ratio)
            places[j] = (centre[j] + across * math.cos(angle)) - down * (math.sin(angle) / ratio)
        self.inside = np.ones(size, bool)
        """Which of the window's pixels show the picture."""
        box = []
        for place, side in zip(places, sides, strict=True):
            self.inside &= (place >= 0) & (place < side)
            first, last = (
                min(max(math.floor(end), 0), side - 1) for end in (place.min() - 1, place.max() + 1)
            )
            box.append(slice(first, last + 1))
        # From here on, all is within the box that the window reads: a volume may be far larger.
        self._box, self._sides = tuple(box), [part.stop - part.start for part in box]
        self._plane, self._size = view.plane, size
        self._places = [(places[axis] - box[axis].start).ravel() for axis in view.plane]
        self._spans = {
            axis: Span(span.start - box[axis].start, span.stop - box[axis].start, span.samples)
            for axis, span in enumerate(spans)
            if axis not in view.plane
        }

    def linear(self, planes: NDArray[Any]) -> NDArray[Any]:
        """[channels, *spatial], as float32."""
        passes = [(1 + axis, tables.linear(span, self._sides[axis])) for axis, span in self._spans.items()]
        planes = HOST.apply(planes[:, *self._box], passes)
        if not self._plane:
            return planes
        return self._unflattened(HOST.apply(self._flattened(planes), [(1, self._four_taps)]))

    def nearest(self, planes: NDArray[Any]) -> NDArray[Any]:
        planes = planes[:, *self._box]
        for axis, span in self._spans.items():
            planes = planes.take(tables.nearest(span, self._sides[axis]).index[:, 0], 1 + axis)
        return self._unflattened(self._flattened(planes).take(self._one_tap, 1)) if self._plane else planes

    def _flattened(self, planes: NDArray[Any]) -> NDArray[Any]:
        """[channels, the plane's pixels, any other axis]."""
        moved = np.moveaxis(planes, [1 + axis for axis in self._plane], [1, 2])
        return np.ascontiguousarray(moved).reshape(len(moved), -1, *moved.shape[3:])

    def _unflattened(self, flat: NDArray[Any]) -> NDArray[Any]:
        whole = flat.reshape(len(flat), *(self._size[axis] for axis in self._plane), *flat.shape[2:])
        return np.moveaxis(whole, [1, 2], [1 + axis for axis in self._plane])

    @cached_property
    def _one_tap(self) -> NDArray[np.intp]:
        height, width = (self._sides[axis] for axis in self._plane)
        rows, columns = self._places
        return rows.clip(0, height - 1).astype(np.intp) * width + columns.clip(0, width - 1).astype(np.intp)

    @cached_property
    def _four_taps(self) -> Table:
        height, width = (self._sides[axis] for axis in self._plane)
        (row, down), (column, across) = map(_between, self._places, (height, width))
        first, right, below = row * width + column, int(width > 1), width * (height > 1)
        # In the widths that the resampler reads. This table is as large as the picture.
        index: NDArray[Any] = np.empty((len(first), 4), np.int32)
        weight: NDArray[Any] = np.empty((len(first), 4), np.float32)
        for tap, step in enumerate((0, right, below, below + right)):
            np.add(first, step, out=index[:, tap])
            np.multiply(down if tap > 1 else 1 - down, across if tap % 2 else 1 - across, out=weight[:, tap])
        return Table(height * width, index, weight)


def _between(places: NDArray[Any], side: int) -> tuple[NDArray[np.int32], NDArray[Any]]:
    """The first of the two pixels around each place, and the second one's weight."""
    positions = (places - 0.5).clip(0, side - 1)
    first = np.floor(positions).clip(None, max(side - 2, 0))
    return first.astype(np.int32), positions - first
