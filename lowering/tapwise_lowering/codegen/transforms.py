"""Winograd's minimal filtering for 3×3 (Lavin and Gray, 2016): 36 products for a tile of 4×4, not 144.

Two of input, filter and output are evaluated at six points along each axis, and multiplied there. The
third is interpolated from the products.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import add

import numpy as np

from tapwise_lowering.codegen.builder import Builder, Routine
from tapwise_lowering.codegen.formula import round_up
from tapwise_lowering.codegen.isa import InstructionSet
from tapwise_lowering.codegen.kernel import LINE, ceil_div, dot, pitches_of
from tapwise_lowering.codegen.patch import Axis, Block, Patch, pixel_pitch
from tapwise_lowering.codegen.values import Float, Int, Pointer

SIDE, POINTS = 4, 6
"""Outputs and points along one axis of a tile."""
P, Q = 5 / 8, 3 / 2
"""The points are 0, ±P, ±Q and infinity. They round a third as much as the usual ±1 and ±2."""


def tiled(axis: Axis) -> Axis:
    """From the axis of a direct convolution with 3 taps and a stride of 1."""
    return replace(axis, taps=POINTS, stride=SIDE * axis.dilation, slots=SIDE, interleave=axis.dilation)


def _of_input(d: Sequence[Float]) -> list[Float]:
    """For each point, the polynomial that is zero at all the other finite ones."""

    def pair(point: float, other: float) -> list[Float]:
        even, odd = d[2].fma(-other * other, d[4]), d[1].fma(-other * other, d[3])
        return [odd.fma(point, even), odd.fma(-point, even)]

    def end(low: Float, middle: Float, high: Float) -> Float:
        return low.fma((P * Q) ** 2, middle.fma(-P * P - Q * Q, high))

    return [end(*d[::2]), *pair(P, Q), *pair(Q, P), end(*d[1::2])]


_SCALES = (
    1 / (P * Q) ** 2,
    *[0.5 / (P * P * (P * P - Q * Q))] * 2,
    *[0.5 / (Q * Q * (Q * Q - P * P))] * 2,
    1,
)
"""One over each of those polynomials at its own point."""
_OF_FILTER = np.vstack([np.vander([0, P, -P, Q, -Q], 3, increasing=True), [0, 0, 1]]) * np.reshape(
    _SCALES, (-1, 1)
)


def _of_filter(g: Sequence[Float]) -> list[Float]:
    def pair(low: float, middle: float, high: float) -> list[Float]:
        even = g[2].fma(high, g[0] * low)
        return [g[1].fma(middle, even), g[1].fma(-middle, even)]

    return [g[0] * _SCALES[0], *pair(*_OF_FILTER[1]), *pair(*_OF_FILTER[3]), g[2]]


def _to_outputs(m: Sequence[Float]) -> list[Float]:
    p_even, p_odd, q_even, q_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + p_even + q_even,
        q_odd.fma(Q, p_odd * P),
        q_even.fma(Q**2, p_even * P**2),
        q_odd.fma(Q**3, p_odd.fma(P**3, m[5])),
    ]


def _of_outputs(g: Sequence[Float]) -> list[Float]:
    def pair(point: float) -> list[Float]:
        even, odd = g[2].fma(point**2, g[0]), g[3].fma(point**2, g[1])
        return [odd.fma(point, even), odd.fma(-point, even)]

    return [g[0], *pair(P), *pair(Q), g[3]]


def _to_filter(m: Sequence[Float]) -> list[Float]:
    p, q, p_even, q_even = _OF_FILTER[1], _OF_FILTER[3], m[1] + m[2], m[3] + m[4]
    return [
        q_even.fma(q[0], p_even.fma(p[0], m[0] * _SCALES[0])),
        (m[3] - m[4]).fma(q[1], (m[1] - m[2]) * p[1]),
        q_even.fma(q[2], p_even.fma(p[2], m[5])),
    ]


def _both_axes(
    transform: Callable[[Sequence[Float]], list[Float]], grid: Sequence[Sequence[Float]]
) -> list[Float]:
    """In row-major order."""
    columns = [transform(column) for column in zip(*map(transform, grid), strict=True)]
    return [value for row in zip(*columns, strict=True) for value in row]


@dataclass(frozen=True)
class ToPoints(Routine):
    """One tile of a patch, to the 36 points."""

    side: int
    """`POINTS` for an input, and `SIDE` for an output's gradient."""
    parameters = (Pointer, Int, Int, Int, Pointer, Int)

    def write(self, b: Builder) -> None:
        (tile, down, across, channels, target, pitch), places = b.arguments, range(self.side)
        with b.loop(0, channels, b.lanes) as channel:
            grid = [
                [(tile + channel + down * y + across * x).floats(b.lanes) for x in places] for y in places
            ]
            at = target + channel
            for value in _both_axes(_of_input if self.side == POINTS else _of_outputs, grid):
                at.store(value)
                at += pitch


@dataclass(frozen=True)
class FilterTransform(Routine):
    """Nine taps of `size` floats each, to the six points of one row. A negative pitch mirrors the filter."""

    parameters = (Pointer, Int, Int, Int, Pointer, Int)

    def write(self, b: Builder) -> None:
        taps, tap_pitch, size, row, target, pitch = b.arguments
        weights = b.table(_OF_FILTER.astype(np.float32).view(np.int32)) + row * 3
        down = [(weights + y).ints().as_float().splat(b.lanes) for y in range(3)]
        with b.loop(0, size, b.lanes) as at:
            grid = [
                [(taps + at + tap_pitch * (3 * y + x)).floats(b.lanes) for y in range(3)] for x in range(3)
            ]
            mixed = [bottom.fma(down[2], middle.fma(down[1], top * down[0])) for top, middle, bottom in grid]
            for point, value in enumerate(_of_filter(mixed)):
                (target + at + pitch * point).store(value)


@dataclass(frozen=True)
class FromPoints(Routine):
    """Sums at the 36 points, to a tile's pixels or a filter's places. Gives 0 if all of those are finite."""

    side: int
    """`SIDE` for outputs, and 3 for a filter's gradient."""
    parameters = (Pointer, Int, Int, Pointer, Int)
    result = Int

    def write(self, b: Builder) -> Int:
        (sums, pitch, columns, target, width), places = b.arguments, range(POINTS)
        zeros = b.variable(b.vector(0))
        with b.loop(0, columns, b.lanes) as column:
            grid = [
                [(sums + column + pitch * (POINTS * y + x)).floats(b.lanes) for x in places] for y in places
            ]
            results = _both_axes(_to_outputs if self.side == SIDE else _to_filter, grid)
            for place, value in enumerate(results):
                (target + column + width * place).store(value)
            corners = (results[n] for n in (0, self.side - 1, -self.side, -1))  # every point is in one
            zeros.value = reduce(add, corners).fma(0, zeros.value)
        return zeros.value.is_nan().any().select(b.index(1), 0)


def point_pitch(size: int) -> int:
    """Floats from one point to the next. An odd number of lines spreads the points over the cache."""
    return (ceil_div(size, LINE) | 1) * LINE


@dataclass(frozen=True)
class AtPoints:
    """A patch whose last two axes are in tiles, as [points, *other axes, *tiles, channels]."""

    isa: InstructionSet
    patch: Patch
    channels: int

    @cached_property
    def _shape(self) -> list[int]:
        return [*self.patch.extents[:-2], *(axis.block for axis in self.patch.axes[-2:])]

    @cached_property
    def _pitches(self) -> list[int]:
        return pitches_of(self._shape, pixel_pitch(round_up(self.channels, self.isa.lanes)))

    @property
    def point_pitch(self) -> int:
        return point_pitch(self._shape[0] * self._pitches[0])

    @property
    def size(self) -> int:
        return POINTS**2 * self.point_pitch

    @property
    def unit_pitches(self) -> list[int]:
        outer = zip(self.patch.axes[:-2], self._pitches, strict=False)
        return [*(axis.unit_step * pitch for axis, pitch in outer), *self._pitches[-2:]]

    @property
    def tap_pitches(self) -> list[int]:
        """Of the other axes."""
        return [
            axis.tap_step * pitch for axis, pitch in zip(self.patch.axes[:-2], self._pitches, strict=False)
        ]

    def transform(self, b: Builder, block: Block, staged: Pointer, target: Pointer) -> None:
        patch = self.patch
        extents = [*map(Axis.extent, patch.axes[:-2], block.counts), *block.counts[-2:]]
        with b.nest(extents) as places:
            tile = staged + dot(places, [*patch.pitches[:-2], *patch.unit_pitches[-2:]])
            routine, own = ToPoints(self.isa, patch.axes[-1].taps), target + dot(places, self._pitches)
            b.call(routine, tile, *patch.tap_pitches[-2:], self.channels, own, self.point_pitch)
