"""An image cut into a window's blocks, as [batch, channels × places, blocks], and put together again."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from tapwise_lowering.ir.sizes import Size
from tapwise_lowering.kernels.convolution.layer import transpose
from tapwise_lowering.kernels.windows import Window, padded

MAX_SLICES = 32
"""Along one axis. A longer window is a gather, which runs more slowly but compiles sooner."""


def unfold(image: Array, window: Window) -> Array:
    (batch, channels), rank = image.shape[:2], len(window.kernel)
    x, counts = padded(image, window.whole(image.shape[2:])), window.counts(image.shape[2:])
    if _tiles(window):
        x = x.reshape(batch, channels, *(n for pair in zip(counts, window.kernel, strict=True) for n in pair))
        x = x.transpose(0, 1, *range(3, 2 * rank + 2, 2), *range(2, 2 * rank + 2, 2))
    else:
        for axis, along_one in enumerate(window.separated()):
            x = _stacked(x, along_one, axis, counts[axis])
    return x.reshape(batch, channels * math.prod(window.kernel), math.prod(counts))


def fold(blocks: Array, window: Window, sizes: Sequence[Size]) -> Array:
    """The transpose of `unfold`: where blocks overlap, they are added."""
    shape = (blocks.shape[0], blocks.shape[1] // math.prod(window.kernel), *sizes)
    return transpose(lambda image: unfold(image, window).reshape(blocks.shape), shape, blocks)


def _stacked(x: Array, window: Window, axis: int, count: Size) -> Array:
    """With a new axis before the spatial ones, for the window's places along one of them."""
    rank, places = len(window.kernel), window.kernel[axis]
    if places <= MAX_SLICES:
        return jnp.stack(list(window.members(x)), -rank - 1)
    index = jnp.arange(places)[:, None] * window.dilations[axis] + jnp.arange(count) * window.strides[axis]
    return jnp.moveaxis(jnp.take(x, index, axis - rank, mode="clip"), axis - rank - 1, -rank - 1)


def _tiles(window: Window) -> bool:
    return [*window.kernel] == [*window.strides] == window.spans
