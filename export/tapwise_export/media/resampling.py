"""Linear resampling on the host, a stripe at a time, so that the result need never be whole in memory."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Planes = NDArray[np.float32]
"""[channels, *spatial]."""

STRIPE = 1 << 21
"""Values. Small enough to stay in a cache."""


class Span(NamedTuple):
    """Samples, evenly spread between two edges of an axis. Its first value covers 0 to 1."""

    start: float
    stop: float
    samples: int


def _taps(span: Span, size: int) -> tuple[NDArray[np.intp], NDArray[np.intp], Planes]:
    centres = span.start + (np.arange(span.samples) + 0.5) * (span.stop - span.start) / span.samples - 0.5
    centres = centres.clip(0, size - 1)
    below = centres.astype(np.intp)
    return below, np.minimum(below + 1, size - 1), (centres - below).astype(np.float32)


def _along(x: Planes, axis: int, below: NDArray[np.intp], above: NDArray[np.intp], share: Planes) -> Planes:
    result = x.take(below, axis)
    if share.any():
        step = x.take(above, axis)
        step -= result
        step *= share.reshape(-1, *[1] * (x.ndim - axis - 1))
        result += step
    return result


def stripes(x: Planes, spans: Sequence[Span]) -> Iterator[Planes]:
    """As `F.interpolate` without align_corners, in order along the first spatial axis."""
    (below, above, share), *inner = map(_taps, spans, x.shape[1:])
    row = len(x) * math.prod(span.samples for span in spans[1:])
    # Rows that share their sources are taken together, within four times the usual size.
    rows = max(1, STRIPE // row, min(math.ceil(spans[0].samples / x.shape[1]) * 2, 4 * STRIPE // row))
    for start in range(0, spans[0].samples, rows):
        part = slice(start, start + rows)
        needed, where = np.unique([below[part], above[part]], return_inverse=True)
        block = x[:, needed]
        for axis, taps in reversed(list(enumerate(inner, 2))):
            block = _along(block, axis, *taps)
        first, second = where.reshape(2, -1)
        yield _along(block, 1, first, second, share[part])


def whole(sides: Sequence[int], counts: Sequence[int]) -> list[Span]:
    return [Span(0, side, count) for side, count in zip(sides, counts, strict=True)]
