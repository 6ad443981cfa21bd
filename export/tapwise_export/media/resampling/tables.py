"""The tap table of one axis, for each way of resizing that models are trained with."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise_lowering.kernels.taps.algebra import NUMPY
from tapwise_lowering.kernels.taps.resize_maps import Antialiased, Interpolated
from tapwise_lowering.kernels.taps.table import Table, from_taps

_FILTERS = {"bilinear": "linear", "bicubic": "cubic", "lanczos": "lanczos"}


class Span(NamedTuple):
    """Samples, evenly spread between two edges of an axis. Its first value covers 0 to 1."""

    start: float
    stop: float
    samples: int

    @property
    def centres(self) -> NDArray[np.float64]:
        return self.start + (np.arange(self.samples) + 0.5) * (self.stop - self.start) / self.samples


def stepping(step: float, samples: int) -> Span:
    """From the centre of the first value on, as MONAI's `Spacing` samples."""
    return Span(0.5 - step / 2, 0.5 - step / 2 + samples * step, samples)


def linear(span: Span, size: int) -> Table:
    """As `F.interpolate` without align_corners."""
    positions = (span.centres - 0.5).clip(0, size - 1)
    return _mixing(size, np.floor(positions), positions % 1)


def nearest(span: Span, size: int) -> Table:
    return _picking(size, span.centres)


@lru_cache(maxsize=64)
def pillow(size: int, count: int, resample: str) -> Table:
    if resample == "nearest":  # Pillow adds its step up, and the roundings decide the ties
        return _picking(size, np.cumsum([size / count / 2, *[size / count] * (count - 1)]))
    return from_taps(size, *Antialiased(size, count, filter=_FILTERS[resample], double=True).table(NUMPY))


@lru_cache(maxsize=64)
def opencv(size: int, count: int, resample: str, only_shrinks: bool) -> Table:
    """`cv2.resize`. Its nearest, bilinear and bicubic are also `F.interpolate`'s."""
    outputs, step = np.arange(count), 1 / (count / size)
    if resample == "nearest":
        return _picking(size, outputs * step)
    if resample == "lanczos":
        positions = ((outputs + 0.5) * step - 0.5)[:, None]
        index = np.floor(positions) + np.arange(-3, 5)
        weight = np.sinc(index - positions) * np.sinc((index - positions) / 4)
        return from_taps(size, index.clip(0, size - 1), weight / weight.sum(1, keepdims=True))
    if resample != "area":
        return from_taps(
            size, *Interpolated(size, count, filter=_FILTERS[resample], double=True).table(NUMPY)
        )
    below = np.floor(outputs * step)
    if not only_shrinks:  # then OpenCV takes two taps on every axis
        return _mixing(size, below, np.maximum(outputs + 1 - (below + 1) * (count / size), 0) % 1)
    starts, index = (outputs * step)[:, None], below[:, None] + np.arange(int(step) + 2)
    covered = (np.minimum(index + 1, starts + step) - np.maximum(index, starts)).clip(0)
    return from_taps(size, index.clip(0, size - 1), covered / step)


def rows(table: Table, part: slice) -> tuple[slice, Table]:
    """The inputs that some of the outputs read, and the table from just those."""
    index = table.index[part]
    first, stop = int(index.min()), int(index.max()) + 1
    return slice(first, stop), Table(stop - first, index - first, table.weight[part])


def _picking(size: int, positions: NDArray[Any]) -> Table:
    return Table(size, positions.astype(np.int64).clip(0, size - 1)[:, None], np.ones((len(positions), 1)))


def _mixing(size: int, below: NDArray[Any], share: NDArray[Any]) -> Table:
    return from_taps(size, np.stack([below, below + 1], 1).clip(0, size - 1), np.stack([1 - share, share], 1))
