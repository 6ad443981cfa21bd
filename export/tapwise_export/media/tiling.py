"""Sliding-window inference, with the tiles and weights of MONAI's `sliding_window_inference`.

The result comes in stripes along the first axis. Only one row of tiles is ever being summed.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

import numpy as np

from tapwise_export.media import fitting
from tapwise_export.media.processing import Input
from tapwise_export.media.resampling.resampler import Planes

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


def _add(sums: Planes, values: Planes, shared: Sequence[int]) -> None:
    """Earlier tiles cover the first `shared` of each axis. The rest is set, so it needs no clearing."""
    new: tuple[slice, ...] = (slice(None),)
    for count in shared:
        sums[*new, :count] += values[*new, :count]
        new = (*new, slice(count, None))
    sums[new] = values[new]


def _pick(picked: Planes, best: Planes, values: Planes, weights: Planes, shared: Sequence[int]) -> None:
    best[:, *(slice(count, None) for count in shared)] = 0  # no earlier tile has been there
    np.copyto(picked, values, where=weights > best)
    np.maximum(best, weights, out=best)


class Tiles:
    """A picture as batches of `options.batch` tiles. A picture smaller than a tile is padded."""

    def __init__(self, x: Planes, options: Input) -> None:
        self.size, self.blend, self.sides = options.size or (), options.blend, x.shape[1:]
        self.x, self.inner = fitting.padded(x, self.size, options, centred=True)
        overlaps = options.overlap * (len(self.size) // len(options.overlap))
        self.grid = list(map(starts, self.x.shape[1:], self.size, overlaps))
        self.corners = list(itertools.product(*self.grid))
        self._batch_size = options.batch or 1
        self.batches = -(-len(self.corners) // self._batch_size)

    def batch(self, number: int) -> Planes:
        some = self.corners[number * self._batch_size : (number + 1) * self._batch_size]
        full = [*some, *[some[-1]] * (self._batch_size - len(some))]  # so that one executable serves
        return np.stack([self.x[:, *fitting.box(corner, self.size)] for corner in full])


class Blender:
    """The weighted mean of the tiles' results, each of the shape `result`: [K, *spatial].

    Class ids have no mean. With `picks`, a pixel takes the result of the tile in which it is most central.
    """

    def __init__(
        self, tiles: Tiles, result: Sequence[int], progress: Callable[[int, int], None], picks: bool = False
    ) -> None:
        self._tiles, self._size, self._progress, self._picks = tiles, result[1:], progress, picks
        self.shape = (result[0], *(max(1, side) for side in self._scaled(tiles.sides)))
        self._kept = fitting.box(self._scaled([part.start for part in tiles.inner]), self.shape[1:])
        self._weights = _weights(tiles.size, self._size, "gaussian" if picks else tiles.blend)
        slab = (self._size[0], *self._scaled(tiles.x.shape[1:])[1:])
        self._sums, self._totals = np.empty((result[0], *slab), np.float32), np.empty((1, *slab), np.float32)
        self._top = self._done = 0

    def add(self, batch: Planes, into: Planes | None = None) -> Iterator[Planes]:
        """The stripes that the next batch completes. With `into`, they are parts of that array."""
        corners, weights = self._tiles.corners, self._weights
        for corner, y in zip(corners[self._done : self._done + len(batch)], batch, strict=False):
            row, *at = self._scaled(corner)
            if (rows := row - self._top) > 0:
                yield self._stripe(rows, into)
                for plane in (*self._sums, *self._totals):
                    plane[:-rows] = plane[rows:]
                self._top = row
            place, shared = (slice(None), slice(None), *fitting.box(at, self._size[1:])), self._shared(corner)
            if self._picks:
                _pick(self._sums[place], self._totals[place], y, weights, shared)
            else:
                _add(self._sums[place], y if self._tiles.blend == "constant" else y * weights, shared)
                _add(self._totals[place], weights[None], shared)
            self._done += 1
            self._progress(self._done, len(corners))
        if self._done == len(corners):
            yield self._stripe(self._size[0], into)

    def _scaled(self, lengths: Sequence[int]) -> list[int]:
        """From the input's pixels to the result's."""
        return [length * m // n for length, n, m in zip(lengths, self._tiles.size, self._size, strict=True)]

    def _shared(self, corner: Sequence[int]) -> list[int]:
        """On each axis, how much of this tile's result the tile before it covers."""
        before = [
            max((start for start in axis if start < own), default=0)
            for axis, own in zip(self._tiles.grid, corner, strict=True)
        ]
        places = zip(corner, self._scaled(corner), self._scaled(before), self._size, strict=True)
        return [(earlier + size - start) * (own > 0) for own, start, earlier, size in places]

    def _stripe(self, count: int, into: Planes | None) -> Planes:
        """The first `count` rows of the sums, as means and without the padding."""
        (rows, *kept), top = self._kept, self._top
        first, last = max(rows.start - top, 0), min(rows.stop - top, count)
        part, shift = (slice(None), slice(first, last), *kept), top - rows.start
        stripe = None if into is None else into[:, first + shift : last + shift]
        return np.asarray(np.divide(self._sums[part], 1 if self._picks else self._totals[part], out=stripe))
