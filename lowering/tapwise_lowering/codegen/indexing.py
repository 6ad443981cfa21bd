"""Where each element of a view lies in its array. Kernels read through this, so a view is never stored."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapwise_lowering.codegen.builder import Builder
from tapwise_lowering.codegen.values import Index

MAX_TABLE = 1 << 16
"""Entries of a table, which is a constant in the kernel's code."""


class NotIndexableError(Exception):
    """No `Indexing` describes the view, so its operand has to be stored first."""


class Factor(NamedTuple):
    """One digit of an element's number."""

    size: int
    stride: int
    table: tuple[int, ...] = ()
    """The offsets, where they have no even stride. The first is 0."""

    @classmethod
    def of(cls, offsets: NDArray[Any]) -> "Factor":
        offsets = offsets - offsets[0]
        stride = int(offsets[1]) if len(offsets) > 1 else 0
        if np.array_equal(offsets, np.arange(len(offsets)) * stride):
            return cls(len(offsets), stride)
        if len(offsets) > MAX_TABLE:
            raise NotIndexableError
        return cls(len(offsets), 0, tuple(offsets.tolist()))

    def split(self, inner: int) -> tuple["Factor", "Factor"]:
        if self.size % inner:
            raise NotIndexableError
        if not self.table:
            return Factor(self.size // inner, self.stride * inner), Factor(inner, self.stride)
        grid = np.reshape(self.table, (-1, inner))
        if not np.array_equal(grid, grid[:, :1] + grid[0]):
            raise NotIndexableError
        return Factor.of(grid[:, 0]), Factor.of(grid[0])


Factors = tuple[Factor, ...]
"""Of one axis, the outermost first."""


def offsets(factors: Factors) -> NDArray[np.int64]:
    result = np.zeros(1, np.int64)
    for size, stride, table in factors:
        result = np.add.outer(result, table or np.arange(size) * stride).ravel()
    return result


def offset_at(b: Builder, factors: Factors, index: Index) -> Index:
    """Emits the offset of one element of an axis."""
    total: Index = 0
    for number, (size, stride, table) in reversed([*enumerate(factors)]):
        if stride or table:
            digit = index % size if number else index
            total += (b.table(table) + digit).index() if table else digit * stride
        index //= size
    return total


class Indexing(NamedTuple):
    """It has no shape of its own, so a reshape leaves it as it is."""

    start: int
    factors: Factors

    @classmethod
    def of(cls, start: int, axes: Iterable[Iterable[Factor]]) -> "Indexing":
        merged: list[Factor] = []
        for factor in (factor for axis in axes for factor in axis if factor.size > 1):
            outer = merged[-1] if merged else None
            if outer and not (outer.table or factor.table) and outer.stride == factor.size * factor.stride:
                merged[-1] = Factor(outer.size * factor.size, factor.stride)
            else:
                merged.append(factor)
        return cls(start, tuple(merged))

    @classmethod
    def dense(cls, size: int) -> "Indexing":
        return cls.of(0, [[Factor(size, 1)]])

    @property
    def size(self) -> int:
        return math.prod(factor.size for factor in self.factors)

    def axes(self, shape: Sequence[int]) -> list[Factors]:
        left, axes = list(self.factors), []
        for size in reversed(shape):
            own: Factors = ()
            while size > 1:
                if size % (factor := left.pop()).size:
                    outer, factor = factor.split(size)
                    left.append(outer)
                own, size = (factor, *own), size // factor.size
            axes.append(own)
        return axes[::-1]

    def transposed(self, shape: Sequence[int], permutation: Sequence[int]) -> "Indexing":
        return self.of(self.start, map(self.axes(shape).__getitem__, permutation))

    def broadcast(self, shape: Sequence[int], to: Sequence[int]) -> "Indexing":
        """Between shapes of one rank."""
        axes = zip(self.axes(shape), to, strict=True)
        return self.of(self.start, (own or [Factor(size, 0)] for own, size in axes))

    def taken(self, shape: Sequence[int], axis: int, index: Sequence[int]) -> "Indexing":
        axes = self.axes(shape)
        first = (own := axes[axis] or (Factor(1, 0),))[0]
        if isinstance(index, range) and not first.table:
            inner = shape[axis] // first.size
            if inner == 1 or (index.step == 1 and index.start % inner == len(index) % inner == 0):
                axes[axis] = (Factor(len(index) // inner, first.stride * index.step), *own[1:])
                return self.of(self.start + index.start // inner * first.stride, axes)
        chosen = offsets(own)[np.asarray(index)]
        axes[axis] = (Factor.of(chosen),)
        return self.of(self.start + int(chosen[0]), axes)

    def at(self, b: Builder, shape: Sequence[int], place: Sequence[Index]) -> Index:
        """Emits the offset of an element. `place` may leave out the last axes."""
        total: Index = self.start
        for factors, index in zip(self.axes(shape), place, strict=False):
            total += offset_at(b, factors, index)
        return total
