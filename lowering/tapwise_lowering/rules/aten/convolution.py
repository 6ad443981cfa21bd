"""Convolutions, plain and transposed, in 1 to 3 dimensions."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from tapwise_lowering import tuning
from tapwise_lowering.dtypes import accumulator
from tapwise_lowering.kernels.product_convolution import by_patches, by_products
from tapwise_lowering.kernels.volume_convolution import by_slices
from tapwise_lowering.precision import multiply
from tapwise_lowering.rules.registry import aten

_PATCH_FROM = 16
"""Places in a window, from which windows that tile the input become one matrix product."""


def per_axis(values: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """ATen lets one value stand for every spatial axis."""
    listed = (values,) if isinstance(values, int) else tuple(values)
    return listed * rank if len(listed) == 1 else listed


@aten("convolution")
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    rank, work = weight.ndim - 2, accumulator(x.dtype)
    stride, padding, dilation, extra = (
        per_axis(v, rank) for v in (stride, padding, dilation, output_padding)
    )
    geometry: dict[str, Any] = {"window_strides": stride, "padding": [(p, p) for p in padding]}
    if transposed:
        # A plain convolution over the input spread out by the stride, with the filter mirrored.
        inputs, outputs, *window = weight.shape
        grouped = weight.reshape(groups, inputs // groups, outputs, *window).swapaxes(1, 2)
        weight = jnp.flip(grouped.reshape(groups * outputs, inputs // groups, *window), range(2, rank + 2))
        margins = [d * (k - 1) - p for d, k, p in zip(dilation, window, padding, strict=True)]
        pads = [(margin, margin + more) for margin, more in zip(margins, extra, strict=True)]
        geometry = {"window_strides": (1,) * rank, "padding": pads, "lhs_dilation": stride}
    plain = (groups, transposed, max(padding), max(dilation)) == (1, False, 0, 1)
    tiles = plain and stride == weight.shape[2:]

    def convolve(x: Array, weight: Array, precision: lax.Precision) -> Array:
        if tiles and math.prod(stride) >= _PATCH_FROM:
            return by_patches(x, weight, precision)
        if (work.name, tuning.platform()) == ("float64", "cpu"):
            return by_products(x, weight, rhs_dilation=dilation, feature_group_count=groups, **geometry)
        if (rank, groups, transposed, tuning.platform()) == (3, 1, False, "cpu"):
            return by_slices(x, weight, precision, stride=stride, padding=padding, dilation=dilation)
        return lax.conv_general_dilated(
            x, weight, rhs_dilation=dilation, feature_group_count=groups, precision=precision, **geometry
        )

    y = multiply(convolve, x.astype(work), weight.astype(work))
    return (y if bias is None else y + bias.reshape(-1, *(1,) * rank)).astype(x.dtype)
