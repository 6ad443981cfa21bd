"""What the CPU and a card have in common: whole arrays and stripes through tap tables."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tapwise_export.media.resampling import tables
from tapwise_lowering.kernels.taps.fixed_point import FRACTION_BITS
from tapwise_lowering.kernels.taps.table import Table

Planes = NDArray[np.float32]
"""[channels, *spatial]."""
Passes = Sequence[tuple[int, Table]]
"""Axes with their tables, in the order in which they apply."""

STRIPE = 1 << 21
"""Values. Small enough to stay in a cache."""
_UNSIGNED = (np.dtype(np.uint8), np.dtype(np.uint16))


class Resampler(ABC):
    def apply(self, x: NDArray[Any], passes: Passes, in_bytes: bool = False) -> NDArray[Any]:
        """As float32. `in_bytes` is Pillow's arithmetic on uint8: fixed point, rounded in each pass.

        A view that is turned or flipped is read as it lies in memory, and the result lies the same way.
        """
        flips, order, stored, back = _as_it_lies(x.strides, tuple(passes))
        if not stored:
            return x if in_bytes else x.astype(np.float32, copy=False)
        readable = x.dtype if x.dtype in _UNSIGNED else np.float32
        lying = np.ascontiguousarray(x[flips].transpose(order), readable)
        return self._apply(lying, stored, in_bytes).transpose(back)

    def stripes(self, y: Planes, axes: Sequence[Table]) -> Iterator[Planes]:
        """In order along the first spatial axis, so that the result need never be whole in memory."""
        for block, own in _blocks(y, axes, 4 * STRIPE // len(y)):
            yield self.apply(block, list(enumerate(own, 1))[::-1])

    def argmax(self, y: Planes, axes: Sequence[Table]) -> Iterator[NDArray[Any]]:
        """Stripes of the first largest channel, after linear tables have resized every channel."""
        dtype = np.uint8 if len(y) < 256 else np.uint16
        for block, own in _blocks(y, axes, STRIPE):
            yield self._argmax(block, own, dtype)

    @abstractmethod
    def _apply(self, x: NDArray[Any], passes: Passes, in_bytes: bool) -> NDArray[Any]:
        """For a contiguous array of uint8, uint16 or float32."""

    @abstractmethod
    def _argmax(self, y: Planes, axes: Sequence[Table], dtype: Any) -> NDArray[Any]: ...


def weights(table: Table, in_bytes: bool) -> NDArray[Any]:
    if not in_bytes:
        return table.weight.astype(np.float32)
    return np.asarray(np.trunc(table.weight * 2**FRACTION_BITS + np.copysign(0.5, table.weight)), np.int32)


@lru_cache(maxsize=8)
def _as_it_lies(
    strides: tuple[int, ...], passes: tuple[tuple[int, Table], ...]
) -> tuple[tuple[slice, ...], list[int], Passes, list[int]]:
    """The flips and the order of axes that give a view's memory, the passes over that, and the order back."""
    axes = range(len(strides))
    order = sorted(axes, key=lambda axis: -abs(strides[axis]))
    changing = {axis: table for axis, table in passes if not table.is_identity}
    steps = [-1 if axis in changing and strides[axis] < 0 else 1 for axis in axes]
    stored = [(order.index(a), _reversed(table) if steps[a] < 0 else table) for a, table in changing.items()]
    return tuple(slice(None, None, step) for step in steps), order, stored, [*map(order.index, axes)]


def _reversed(table: Table) -> Table:
    return Table(table.in_size, table.in_size - 1 - table.index, table.weight)


def _blocks(y: Planes, axes: Sequence[Table], pixels: int) -> Iterator[tuple[Planes, list[Table]]]:
    """Rows of `y` with their tables: each gives about `pixels` of the result, from two stripes at most."""
    first, *inner = axes
    by_result = pixels // math.prod(table.out_size for table in inner)
    by_source = 2 * STRIPE // y[:, :1].size * first.out_size // first.in_size
    count = max(1, min(by_result, by_source))
    for start in range(0, first.out_size, count):
        read, table = tables.rows(first, slice(start, start + count))
        yield y[:, read], [table, *inner]
