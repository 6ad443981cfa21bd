"""One matrix product, of the filter and a row for each window. For 1×1, the input is those rows."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from tapwise_lowering.convolution.layer import Layer, Role, in_role
from tapwise_lowering.taps.arrays import along, held, take, total


def _tiles(layer: Layer) -> bool:
    return layer.strides == layer.window == layer.spans


def _windows(layer: Layer, x: Array) -> Array:
    """[batch, *counts, *window, channels]."""
    x, rank = layer.padded(x), layer.rank
    if layer.taps == 1:
        return layer.under(x, (0,) * rank)
    if _tiles(layer):
        split = (size for pair in zip(layer.counts, layer.window, strict=True) for size in pair)
        inner = range(2, 2 * rank + 1, 2)
        return jnp.moveaxis(x.reshape(layer.batch, *split, -1), inner, range(rank + 1, 2 * rank + 1))
    return held(take(held(x).reshape(-1, layer.channels), layer.places(x), 0))


def _overlapped(layer: Layer, windows: Array) -> Array:
    """The transpose of `_windows`, as gathers: one axis at a time, each sample sums the windows over it."""
    y = windows.reshape(layer.batch, *layer.counts, *layer.window, layer.channels)
    for axis in range(layer.rank):
        size, count, step = layer.sizes[axis], layer.counts[axis], layer.strides[axis]
        y = jnp.moveaxis(y, layer.rank + 1, axis + 2)
        y = y.reshape(*y.shape[: axis + 1], -1, *y.shape[axis + 3 :])
        starts = (
            np.arange(size)[:, None]
            + layer.padding[axis][0]
            - np.arange(layer.window[axis]) * layer.dilation[axis]
        )
        used = (starts % step == 0) & (starts >= 0) & (starts < count * step)
        index = np.where(used, starts // step * layer.window[axis] + np.arange(layer.window[axis]), 0)
        order = np.argsort(~used, axis=1, kind="stable")[:, : max(used.sum(1).max(), 1)]
        taps = zip(*(np.take_along_axis(table, order, 1).T for table in (index, used)), strict=True)
        y = total(jnp.where(along(on, y, axis + 1), take(y, at, axis + 1), 0) for at, on in taps)
    return y


def apply(layer: Layer, role: Role, a: Array, b: Array) -> Array:
    def matrix(weight: Array) -> Array:
        return jnp.moveaxis(weight, 1, -1).reshape(layer.outputs, -1)

    def convolve(x: Array, weight: Array) -> Array:
        rows = held(_windows(layer, x).reshape(layer.pixels, -1))
        return held(jnp.einsum("pk,ok->po", rows, matrix(weight), precision="highest")).reshape(
            layer.shape(Role.OUTPUT)
        )

    if role == Role.INPUT and layer.taps > 1 and not _tiles(layer):
        return _overlapped(layer, jnp.matmul(a.reshape(layer.pixels, -1), matrix(b), precision="highest"))
    return in_role(convolve, layer, role, a, b)
