"""Winograd's minimal filtering for 3×3: a tile of m × m outputs takes (m + 2)² products, not 9m².

Input and filter are evaluated at a few points, multiplied there, and interpolated back (Lavin and Gray,
2016). The values at the points take 2.25 times the input's memory or more, so they are kept in the cache:
a large input goes by strips, and each row of points has a lane of its own from the input to the sums.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from tapwise_lowering.convolution import direct
from tapwise_lowering.convolution.layer import Ints, Layer, Role
from tapwise_lowering.taps.arrays import held, pad_axis, total

POINTS = {2: (0, 1, -1), 4: (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)}
"""For each tile size, besides infinity. A tile of 6 rounds five times as much, and is no faster."""

Matrix = NDArray[np.float32]


class Transforms(NamedTuple):
    input: Matrix
    """[points, tile + 2], for one axis."""
    output: Matrix
    """[points, tile]."""
    filter: Matrix
    """[points down, points across, 9]."""


@cache
def transforms(tile: int) -> Transforms:
    def powers(count: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(POINTS[tile], count, increasing=True), np.eye(count)[-1]])

    interpolation = np.linalg.inv(powers(tile + 2)).T
    # Monic rows are exact in binary. Their factors go to the filter.
    factors = np.append(interpolation[:-1, -2], 1)[:, None]
    both_axes = np.kron(powers(3) * factors, powers(3) * factors).reshape(tile + 2, tile + 2, 9)
    matrices = np.round(interpolation / factors, 12), powers(tile), both_axes
    return Transforms(*(matrix.astype(np.float32) for matrix in matrices))


def tiles(layer: Layer, tile: int) -> Ints:
    return tuple(-(-count // tile) for count in layer.counts)


def _mixed(x: Array, matrix: Matrix, tile: int, axis: int) -> Array:
    """The tiles along one axis at each of the matrix's points, which come first."""
    reach = x.shape[axis] - matrix.shape[1] + 1
    parts = (lax.slice_in_dim(x, at, at + reach, tile, axis) for at in range(matrix.shape[1]))
    columns = matrix.T.reshape(*matrix.T.shape, *(1,) * x.ndim)
    return held(total(part[None] * column for part, column in zip(parts, columns, strict=True)))


def _lanes(x: Array, matrix: Matrix, tile: int) -> list[Array]:
    """[batch, height, width, channels] → [points across, tiles, channels] for each point down."""
    rows = (_mixed(x, row[None], tile, 1) for row in matrix)
    return [_mixed(row, matrix, tile, 3).reshape(len(matrix), -1, x.shape[-1]) for row in rows]


def _interpolated(values: Array | list[Array], tile: int) -> Array:
    """[points, n, 1, m] → [n, tile, m]."""
    return held(total(part * row[:, None] for part, row in zip(values, transforms(tile).output, strict=True)))


def _output(layer: Layer, x: Array, weight: Array, filters: list[Array], tile: int) -> Array:
    """A NaN or an inf would spread over its tile, so a strip that has one takes XLA's own convolution.

    Each point's value takes in its whole tile, if only times zero, so one sum of each tile shows it.
    """
    lanes = zip(_lanes(x, transforms(tile).input, tile), filters, strict=True)
    rows = [_interpolated(held(jnp.matmul(*lane, precision="highest"))[:, :, None], tile) for lane in lanes]
    width = layer.counts[1] * layer.outputs
    y: Array = lax.cond(
        jnp.isfinite(rows[0][:, 0, 0]).all(),
        lambda: _interpolated([row.reshape(-1, 1, width) for row in rows], tile).reshape(
            layer.shape(Role.OUTPUT)
        ),
        lambda: direct.apply(layer, Role.OUTPUT, x, weight),
    )
    return y


def _filter_sums(x: Array, g: Array, tile: int) -> list[Array]:
    """[points across, outputs, channels] for each point down.

    The sum is over the tiles, which a fast product needs last. They are moved there while `g` is small.
    """
    matrices, (batch, height, width, outputs) = transforms(tile), g.shape
    split = g.reshape(batch * height // tile, tile, width // tile, tile, outputs).transpose(1, 3, 4, 0, 2)
    turned = held(split.reshape(tile, tile, outputs, -1))

    def lane(row: Matrix, values: Array) -> Array:
        down = held(total(part * weight for part, weight in zip(turned, row, strict=True) if weight))
        both = total(
            part * column[:, None, None] for part, column in zip(down, matrices.output.T, strict=True)
        )
        return held(jnp.matmul(held(both), values, precision="highest"))

    return [*map(lane, matrices.output, _lanes(x, matrices.input, tile))]


@dataclass(frozen=True)
class _Strips:
    pictures: int
    height: int
    """Of one strip's output."""
    each: int
    """Strips to a picture."""
    count: int

    @classmethod
    def of(cls, layer: Layer, tile: int, values: int) -> "_Strips":
        (down, across), widest = tiles(layer, tile), max(layer.channels, layer.outputs)
        # With fewer tiles than this, reading the filters again would cost more than the cache saves.
        rows = max(values // ((tile + 2) ** 2 * widest), 2 * widest) // across or 1
        if 2 * rows >= layer.batch * down:
            return cls(layer.batch, down * tile, 1, 1)
        pictures = max(n for n in range(1, max(rows // down, 1) + 1) if layer.batch % n == 0)
        each = -(-down // rows)
        return cls(pictures, -(-down // each) * tile, each, layer.batch // pictures * each)

    def cut(self, x: Array, number: Array, margin: int) -> Array:
        picture, row = lax.div(number, np.int32(self.each)), lax.rem(number, np.int32(self.each))
        start = picture * self.pictures, row * self.height, np.int32(0), np.int32(0)
        return held(lax.dynamic_slice(x, start, (self.pictures, self.height + margin, *x.shape[2:])))


def apply(layer: Layer, role: Role, a: Array, b: Array, *, tile: int, strip: int) -> Array:
    """For the output and the filter. `strip` is about how many values at the points are made at once."""
    strips, at_points = _Strips.of(layer, tile, strip), transforms(tile).filter
    height, width = strips.each * strips.height, tiles(layer, tile)[1] * tile
    x, numbers = held(layer.padded(a, (height, width))), lax.iota(np.int32, strips.count)
    if role == Role.FILTER:
        g = held(pad_axis(pad_axis(b, 1, 0, height - b.shape[1]), 2, 0, width - b.shape[2]))

        def add(sums: list[Array], number: Array) -> tuple[list[Array], None]:
            more = _filter_sums(strips.cut(x, number, 2), strips.cut(g, number, 0), tile)
            return [*map(jnp.add, sums, more)], None

        zeros = [jnp.zeros((tile + 2, layer.outputs, layer.channels), a.dtype)] * (tile + 2)
        sums = _filter_sums(x, g, tile) if strips.count == 1 else lax.scan(add, zeros, numbers)[0]
        gradient = jnp.einsum("dak,daoc->koc", at_points, jnp.stack(sums), precision="highest")
        return jnp.moveaxis(gradient, 0, -1).reshape(layer.shape(role))
    places = held(b.reshape(*b.shape[:2], 9).T.reshape(9, -1))
    filters = [
        jnp.matmul(lane, places, precision="highest").reshape(-1, layer.channels, layer.outputs)
        for lane in at_points
    ]
    part = replace(layer, batch=strips.pictures, sizes=(strips.height + 2, width + 2), padding=((0, 0),) * 2)
    if strips.count == 1:
        y = _output(part, x, b, filters, tile)
    else:
        y = lax.map(lambda number: _output(part, strips.cut(x, number, 2), b, filters, tile), numbers)
    return y.reshape(layer.batch, height, width, -1)[:, : layer.counts[0], : layer.counts[1]]
