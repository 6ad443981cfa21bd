"""Deformable convolution: each place in the window is read where its offset points, and then multiplied."""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.dtypes import accumulator
from tapwise_lowering.kernels.precision import multiply
from tapwise_lowering.kernels.taps.arrays import take, total
from tapwise_lowering.kernels.windows import Window
from tapwise_lowering.options import Options


def deform_conv(
    x: Array,
    weight: Array,
    offset: Array,
    mask: Array | None,
    bias: Array | None,
    window: Window,
    *,
    groups: int,
    offset_groups: int,
    options: Options,
) -> Array:
    """Over any number of axes. Samples are linear, with zeros around the input."""
    batch, channels, *sizes = x.shape
    rank, members, work = len(sizes), math.prod(window.kernel), accumulator(x.dtype)
    geometry = list(zip(sizes, window.padding(sizes), window.spans, window.strides, strict=True))
    out = [(size + sum(pads) - span) // stride + 1 for size, pads, span, stride in geometry]
    if min(groups, offset_groups) < 1 or channels != weight.shape[1] * groups or channels % offset_groups:
        raise InputError(
            f"deform_conv: {channels} channels do not fit a weight {list(weight.shape)} in {groups} groups, "
            f"with {offset_groups} of offsets"
        )
    for name, given, each in (("offset", offset, rank), ("mask", mask, 1)):
        if given is not None and (given.ndim, given.shape[1]) != (x.ndim, offset_groups * members * each):
            expected = [batch, offset_groups * members * each, *out]
            raise InputError(f"deform_conv: expected {name} of shape {expected}, got {list(given.shape)}")

    shape = (batch, offset_groups, members, *out)
    offsets = offset.astype(work).reshape(*shape[:3], rank, *out)
    within = np.indices(window.kernel).reshape(rank, members, *(1,) * rank)
    places = []
    for axis, (_, pads, _, stride) in enumerate(geometry):
        regular = lax.broadcasted_iota(work, out, axis) * stride - pads[0]
        places.append(regular + (within[axis] * window.dilations[axis]).astype(work) + offsets[:, :, :, axis])
    pixels = x.astype(work).reshape(batch, offset_groups, channels // offset_groups, math.prod(sizes))
    columns = jax.vmap(jax.vmap(partial(_sample, sizes=sizes)))(pixels.swapaxes(2, 3), places)
    if mask is not None:
        columns = columns * mask.astype(work).reshape(*shape, 1)

    grouped = (groups, channels // groups, members)
    columns = jnp.moveaxis(columns, -1, 2).reshape(batch, *grouped, *out).astype(x.dtype)
    filters = weight.reshape(groups, weight.shape[0] // groups, *grouped[1:])
    y = multiply(partial(jnp.einsum, "gock,ngck...->ngo..."), filters, columns, options)
    y = y.reshape(batch, weight.shape[0], *out)
    return (y if bias is None else y + bias.reshape(-1, *(1,) * rank)).astype(x.dtype)


def _sample(pixels: Array, places: list[Array], sizes: list[int]) -> Array:
    """From [pixels, channels]. On a pixel itself, the slope is that towards the next, as in torchvision."""
    terms = []
    for corner in itertools.product((0, 1), repeat=len(sizes)):
        index, weight, inside = jnp.zeros((), np.int32), jnp.ones((), pixels.dtype), jnp.array(True)
        for place, size, upper in zip(places, sizes, corner, strict=True):
            low = jnp.floor(place)
            inside &= (low + upper >= 0) & (low + upper < jnp.asarray(size))
            index = index * size + jnp.where(inside, low + upper, 0).astype(np.int32)
            weight *= place - low if upper else 1 - (place - low)
        terms.append(jnp.where(inside[..., None], take(pixels, index, 0) * weight[..., None], 0))
    return total(terms)
