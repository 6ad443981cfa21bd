"""Sliding-window inference, with the tiles and weights of MONAI's `sliding_window_inference`.

The result comes in stripes along the first axis. Only one row of tiles is ever being summed.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce

import numpy as np

from tapwise_export.media import fitting
from tapwise_export.media.processing import Input
from tapwise_export.media.resampling import Planes

Corner = tuple[int, ...]
_SIGMA = 0.125
"""Of a tile's side."""
_LEAST_WEIGHT = 1e-3


def starts(side: int, tile: int, overlap: float) -> list[int]:
    """The last tile moves back to end at the edge."""
    return [*range(0, side - tile, max(1, int(tile * (1 - overlap)))), side - tile]


def _weights(tile: Sequence[int], result: Sequence[int], blend: str) -> Planes:
    if blend == "constant":
        return np.ones(result, np.float32)
    bells = [np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (n * _SIGMA)) ** 2) for n in tile]
    nearest = [
        bell[(2 * np.arange(m) + 1) * len(bell) // (2 * m)] for bell, m in zip(bells, result, strict=True)
    ]
    return np.asarray(np.maximum(reduce(np.multiply.outer, nearest), _LEAST_WEIGHT), np.float32)


def _results(
    x: Planes, corners: Sequence[Corner], tile: Sequence[int], batch: int, run: Callable[[Planes], Planes]
) -> Iterator[Planes]:
    """Each tile's. The next batch runs while these are summed."""

    def one_batch(first: int) -> Planes:
        some = corners[first : first + batch]
        full = [*some, *[some[-1]] * (batch - len(some))]  # so that one executable serves
        return run(np.stack([x[:, *fitting.box(corner, tile)] for corner in full]))[: len(some)]

    with ThreadPoolExecutor(1) as thread:
        pending = thread.submit(one_batch, 0)
        for first in range(batch, len(corners), batch):
            done = pending.result()
            pending = thread.submit(one_batch, first)
            yield from done
        yield from pending.result()


def result_sides(sides: Sequence[int], tile: Sequence[int], result: Sequence[int]) -> list[int]:
    return [max(1, side * out // size) for side, size, out in zip(sides, tile, result, strict=True)]


def _add(sums: Planes, values: Planes, shared: Sequence[int]) -> None:
    """Earlier tiles cover the first `shared` of each axis. The rest is set, so it needs no clearing."""
    new: tuple[slice, ...] = (slice(None),)
    for count in shared:
        sums[*new, :count] += values[*new, :count]
        new = (*new, slice(count, None))
    sums[new] = values[new]


def blended(
    x: Planes,
    spec: Input,
    result: Sequence[int],
    run: Callable[[Planes], Planes],
    progress: Callable[[int, int], None] = lambda done, total: None,
    into: Planes | None = None,
) -> Iterator[Planes]:
    """`run` takes `spec.batch` tiles of `spec.size`, and gives each a result of that shape: [K, ...].

    With `into`, the stripes are parts of that array.
    """
    tile, (planes, *out) = spec.size or (), result

    def scaled(lengths: Sequence[int]) -> list[int]:
        return [length * m // n for length, n, m in zip(lengths, tile, out, strict=True)]

    sides = result_sides(x.shape[1:], tile, out)
    x, inner = fitting.padded(x, tile, spec, centred=True)
    rows, *kept = fitting.box(scaled([part.start for part in inner]), sides)
    overlaps = spec.overlap * (len(tile) // len(spec.overlap))
    grid = list(map(starts, x.shape[1:], tile, overlaps))
    corners = list(itertools.product(*grid))
    weights, slab = _weights(tile, out, spec.blend), (out[0], *scaled(x.shape[1:])[1:])
    sums, totals, top = np.empty((planes, *slab), np.float32), np.empty((1, *slab), np.float32), 0

    def finished(count: int) -> Planes:
        first, last = max(rows.start - top, 0), min(rows.stop - top, count)
        part, shift = (slice(None), slice(first, last), *kept), top - rows.start
        stripe = None if into is None else into[:, first + shift : last + shift]
        return np.asarray(np.divide(sums[part], totals[part], out=stripe))

    results = _results(x, corners, tile, spec.batch or 1, run)
    for number, (corner, y) in enumerate(zip(corners, results, strict=True), 1):
        row, *at = scaled(corner)
        if row > top:
            yield finished(row - top)
            for plane in (*sums, *totals):
                plane[: top - row] = plane[row - top :]
            top = row
        place = (slice(None), slice(None), *fitting.box(at, out[1:]))
        before = scaled(
            [max((s for s in axis if s < own), default=0) for axis, own in zip(grid, corner, strict=True)]
        )
        shared = [
            (b + m - a) * (own > 0) for own, a, b, m in zip(corner, (row, *at), before, out, strict=True)
        ]
        _add(sums[place], y if spec.blend == "constant" else y * weights, shared)
        _add(totals[place], weights[None], shared)
        progress(number, len(corners))
    yield finished(out[0])
