"""roi_align and roi_pool: each box of a picture, divided into bins.

How many taps a bin has depends on its box, so the taps are a loop and not a table. Each turn reads one pixel
for every bin of every box. The loop leaves out what lies beyond the picture, so no box can make it long.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import accumulator, is_float
from tapwise_lowering.ir.sizes import below
from tapwise_lowering.kernels.taps.arrays import take


class Bins(NamedTuple):
    """Along one axis, the places `start + step × k` for k below `length`. Each field is [boxes, bins]."""

    start: Array
    step: Array
    length: Array


class Tap(NamedTuple):
    pixel: Array
    weight: Array
    inside: Array
    """Whether it reads the picture."""
    exists: Array
    """Whether its bin has that many taps."""


class Regions(NamedTuple):
    pictures: Array
    """Which of the batch each box is in."""
    rows: Bins
    columns: Bins


def roi_align(
    x: Array,
    pictures: Array,
    boxes: Array,
    bins: Sequence[int],
    *,
    scale: float,
    samples: int,
    aligned: bool,
    maximum: bool = False,
) -> Array:
    """`boxes` are x0, y0, x1, y1. With no `samples`, each side of a bin has one for each pixel.

    The `maximum` is ONNX's: over the weighted corners of each sample, and not over the samples.
    """
    _check("roi_align", x, pictures, boxes, bins)
    corners = boxes.astype(accumulator(x.dtype)) * scale - (0.5 if aligned else 0.0)

    def along(axis: int) -> tuple[Bins, Array]:
        low, high = corners[:, 1 - axis, None], corners[:, 3 - axis, None]
        side = (high - low if aligned else jnp.maximum(high - low, 1)) / bins[axis]
        count = jnp.full_like(side, samples) if samples > 0 else jnp.maximum(jnp.ceil(side), 0)
        step = side / jnp.maximum(count, 1)
        start = low + jnp.arange(bins[axis], dtype=side.dtype) * side + step / 2
        whole = Bins(*jnp.broadcast_arrays(start, step, count))
        return whole if samples > 0 else _near_picture(whole, x.shape[2 + axis]), count

    (rows, height), (columns, width) = along(0), along(1)
    regions = Regions(pictures.astype(np.int32), rows, columns)
    taps = _Taps(x.shape, _bilinear, corners=2, samples=max(samples, 0))
    if maximum:
        pooled = _largest(_pixels(x), regions, taps)[0]
    else:
        pooled = _sum(_pixels(x), regions, taps) / jnp.maximum(height * width, 1)[..., None, None]
    return _finish(pooled, x, regions)


def roi_pool(
    x: Array, pictures: Array, boxes: Array, bins: Sequence[int], scale: float
) -> tuple[Array, Array]:
    """Each bin's maximum, and its place in its picture. An empty bin gives 0, and -1."""
    _check("roi_pool", x, pictures, boxes, bins)
    scaled = lax.stop_gradient(boxes).astype(accumulator(x.dtype)) * scale
    corners = lax.round(scaled, lax.RoundingMethod.AWAY_FROM_ZERO)

    def along(axis: int) -> Bins:
        low, high = corners[:, 1 - axis, None], corners[:, 3 - axis, None]
        # XLA would multiply by a constant's reciprocal, which moves the edges that fall on a pixel's.
        divisor = lax.optimization_barrier(jnp.full_like(low, bins[axis]))
        side = lax.optimization_barrier(jnp.maximum(high - low + 1, 1) / divisor)
        edges, size = jnp.arange(bins[axis] + 1, dtype=side.dtype) * side, _number(x.shape[2 + axis], side)
        start = jnp.clip(jnp.floor(edges[:, :-1]) + low, 0, size)
        return Bins(start, jnp.ones_like(start), jnp.clip(jnp.ceil(edges[:, 1:]) + low, 0, size) - start)

    regions = Regions(pictures.astype(np.int32), along(0), along(1))
    pooled, index = _largest(_pixels(x), regions, _Taps(x.shape, _whole_pixel))
    places = jnp.where(index < 0, -1, index % (x.shape[2] * x.shape[3])).astype(np.int32)
    return _finish(pooled, x, regions), jnp.moveaxis(places, -1, 1)


def _check(op: str, x: Array, pictures: Array, boxes: Array, bins: Sequence[int]) -> None:
    if x.ndim != 4 or not is_float(x.dtype) or any(below(size, 1) for size in x.shape[2:]):
        raise InputError(f"{op}: expected floats of shape [N, C, H, W], got {x.dtype}{list(x.shape)}")
    if boxes.shape[1:] != (4,) or pictures.shape != boxes.shape[:1]:
        raise InputError(
            f"{op}: expected four corners and one picture's number for each box, got {list(boxes.shape)} "
            f"and {list(pictures.shape)}"
        )
    if len(bins) != 2 or any(below(count, 1) for count in bins):
        raise InputError(f"{op}: the output needs a height and a width above 0, got {list(bins)}")


def _number(size: Any, like: Array) -> Array:
    return jnp.asarray(size).astype(like.dtype)


def _near_picture(bins: Bins, size: Any) -> Bins:
    """Without the samples that are more than a pixel outside, which add nothing."""
    start, step, count = lax.stop_gradient(bins)
    step, size = jnp.where(step > 0, step, 1), _number(size, step)
    first = jnp.clip(jnp.floor((-1 - start) / step), 0, count)
    # Several samples are over half a pixel apart. The second limit holds even where floats run out.
    count = jnp.minimum(jnp.clip(jnp.ceil((size - start) / step) + 1, first, count) - first, 2 * size + 6)
    return Bins(bins.start + first * bins.step, bins.step, jnp.nan_to_num(count))


def _bilinear(bins: Bins, turn: Array, size: Array) -> Tap:
    sample, is_upper = _number(turn // 2, size), turn % 2 == 1
    place = bins.start + sample * bins.step
    inside = (sample < bins.length) & (place >= -1) & (place <= size)
    place = jnp.clip(jnp.where(inside, place, 0), 0, size - 1)
    low = jnp.floor(place)
    index = jnp.where(is_upper, jnp.minimum(low + 1, size - 1), low)
    return Tap(index, jnp.where(is_upper, place - low, 1 - (place - low)), inside, sample < bins.length)


def _whole_pixel(bins: Bins, turn: Array, size: Array) -> Tap:
    inside = _number(turn, size) < bins.length
    return Tap(jnp.where(inside, bins.start + _number(turn, size), 0), bins.step, inside, inside)


class _Taps(NamedTuple):
    shape: Sequence[Any]
    along: Callable[[Bins, Array, Array], Tap]
    corners: int = 1
    """How many taps a sample has on each axis."""
    samples: int = 0
    """On each axis, if every bin has as many."""

    def loop(self, regions: Regions, body: Callable[[Array, Any], Any], state: Any) -> Any:
        return lax.fori_loop(
            np.int32(0), self._turns(regions.rows) * self._turns(regions.columns), body, state
        )

    def at(self, regions: Regions, turn: Array) -> Tap:
        """As [boxes, rows, columns, 1], or with the channels too if each has its own turn."""
        batch, _, height, width = self.shape
        rows = Bins(*(field[:, :, None, None] for field in regions.rows))
        columns = Bins(*(field[:, None, :, None] for field in regions.columns))
        down, across = jnp.divmod(turn, jnp.maximum(self._turns(columns), 1))
        y = self.along(rows, down, _number(height, rows.start))
        x = self.along(columns, across, _number(width, rows.start))
        picture = jnp.clip(regions.pictures, 0, batch - 1)[:, None, None, None]
        index = (picture * height + y.pixel.astype(np.int32)) * width + x.pixel.astype(np.int32)
        return Tap(index, y.weight * x.weight, y.inside & x.inside, y.exists & x.exists)

    def _turns(self, bins: Bins) -> Any:
        most = self.samples or lax.stop_gradient(bins.length).max(initial=0).astype(np.int32)
        return np.int32(self.corners) * most


def _pixels(x: Array) -> Array:
    """[pixels, channels], so that a tap reads one run of memory."""
    batch, channels, height, width = x.shape
    return jnp.moveaxis(x, 1, -1).reshape(batch * height * width, channels).astype(accumulator(x.dtype))


def _result_shape(pixels: Array, regions: Regions) -> tuple[Any, ...]:
    return (*regions.rows.start.shape, regions.columns.start.shape[1], pixels.shape[1])


def _weighted(pixels: Array, tap: Tap) -> Array:
    return jnp.where(tap.inside, take(pixels, tap.pixel[..., 0], 0) * tap.weight, 0)


def _sum(pixels: Array, regions: Regions, taps: _Taps) -> Array:
    """Its backward pass is the same loop, since JAX cannot reverse one whose length depends on the data."""

    def forward(pixels: Array, regions: Regions) -> Any:
        zeros = jnp.zeros(_result_shape(pixels, regions), pixels.dtype)
        return taps.loop(
            regions, lambda turn, total: total + _weighted(pixels, taps.at(regions, turn)), zeros
        )

    def backward(operands: tuple[Array, Regions], grad: Array) -> Any:
        pixels, regions = operands

        def add(turn: Array, totals: Any) -> Any:
            def term(*bins: Bins) -> Array:
                return _weighted(pixels, taps.at(Regions(regions.pictures, *bins), turn))

            tap, of_bins = taps.at(regions, turn), jax.vjp(term, *regions[1:])[1](grad)
            of_pixels = totals[0].at[tap.pixel[..., 0]].add(jnp.where(tap.inside, grad * tap.weight, 0))
            return of_pixels, jax.tree.map(jnp.add, totals[1], of_bins)

        of_pixels, of_bins = taps.loop(regions, add, jax.tree.map(jnp.zeros_like, (pixels, regions[1:])))
        return of_pixels, Regions(None, *of_bins)  # type: ignore[arg-type]

    summed = jax.custom_vjp(forward)
    summed.defvjp(lambda *operands: (forward(*operands), operands), backward)
    result: Array = summed(pixels, regions)
    return result


def _largest(pixels: Array, regions: Regions, taps: _Taps) -> tuple[Array, Array]:
    """The loop finds the first largest tap, which is then read again for the gradient's sake."""
    shape, (fixed, where) = _result_shape(pixels, regions), lax.stop_gradient((pixels, regions))

    def keep(turn: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        value = _weighted(fixed, tap := taps.at(where, turn))
        is_better = tap.exists & (value > best[0])
        return jnp.where(is_better, value, best[0]), jnp.where(is_better, turn, best[1])

    _, turns = taps.loop(where, keep, (jnp.full(shape, -np.inf, pixels.dtype), jnp.zeros(shape, np.int32)))
    tap = taps.at(regions, turns)
    values = pixels[tap.pixel, jnp.arange(pixels.shape[1])] * tap.weight
    return jnp.where(tap.inside, values, 0), jnp.where(tap.inside, tap.pixel, -1)


def _finish(pooled: Array, x: Array, regions: Regions) -> Array:
    """XLA cannot raise, so a box in a picture that the batch lacks gives NaN."""
    exists = (regions.pictures >= 0) & (regions.pictures < x.shape[0])
    return jnp.moveaxis(jnp.where(exists[:, None, None, None], pooled, np.nan), -1, 1).astype(x.dtype)
