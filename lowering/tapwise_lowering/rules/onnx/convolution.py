"""Convolutions: ATen's kernel, with ONNX's padding around it. `geometry` is what `Window.of` takes."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from tapwise_lowering.errors import InputError
from tapwise_lowering.ir.sizes import is_symbolic
from tapwise_lowering.kernels import blocks
from tapwise_lowering.kernels.pointwise import WithOrigin, array_of
from tapwise_lowering.kernels.precision import as_operand
from tapwise_lowering.kernels.product_convolution import by_products
from tapwise_lowering.kernels.windows import Pads, Window, halves, padded
from tapwise_lowering.options import Options
from tapwise_lowering.rules.aten.convolution import convolution
from tapwise_lowering.rules.onnx.known import Ints, numbers
from tapwise_lowering.rules.onnx.registry import onnx


def _split(pads: Pads) -> tuple[list[int], Pads]:
    """What both sides of each axis share, which the kernel does itself, and the rest."""
    shared = [0 if any(map(is_symbolic, pair)) else max(min(pair), 0) for pair in pads]
    return shared, [(before - both, after - both) for (before, after), both in zip(pads, shared, strict=True)]


def _window(weight: Array, kernel_shape: Sequence[int] = (), **geometry: Any) -> Window:
    if kernel_shape and tuple(kernel_shape) != weight.shape[2:]:
        raise InputError(f"kernel_shape is {list(kernel_shape)}, but the weight is {list(weight.shape)}")
    return Window.of(weight.shape[2:], **geometry)


@onnx("Conv", options=True, origins=True)
def conv(
    given: WithOrigin,
    weight: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    options: Options,
    **geometry: Any,
) -> Array:
    x, window = array_of(given), _window(weight, **geometry)
    window.whole(x.shape[2:])  # refuses an input that is too small
    shared, rest = _split(window.padding(x.shape[2:]))
    if any(pair != (0, 0) for pair in rest):
        given = padded(x, rest)
    return convolution(
        given, weight, bias, window.strides, shared, window.dilations, False, [0], group, options=options
    )


def whole_conv(x: Array, weight: Array, *, group: int = 1, **geometry: Any) -> Array:
    """Of integers, exactly. As matrix products, since a GPU has no convolution in int32."""
    window = _window(weight, **geometry)
    window.whole(x.shape[2:])  # refuses an input that is too small
    padding = window.padding(x.shape[2:])
    return by_products(
        x, weight, window.strides, padding, rhs_dilation=window.dilations, feature_group_count=group
    )


@onnx("ConvTranspose", options=True)
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    options: Options,
    **geometry: Any,
) -> Array:
    window = _window(weight, **geometry)
    rank, crops = len(window.kernel), []
    for axis, (size, step, span) in enumerate(zip(x.shape[2:], window.strides, window.spans, strict=True)):
        extra, (before, after) = output_padding[axis] if output_padding else 0, window.pads[axis]
        if output_shape or window.auto_pad.startswith("SAME"):
            wanted = output_shape[axis - rank] if output_shape else size * step
            total = step * (size - 1) + extra + span - wanted
            before = halves(jax.core.max_dim(total, 0), window.auto_pad)[0]
            after = total - before
        crops.append((before, after - extra))
    shared, rest = _split(crops)
    operands = as_operand(x, options), as_operand(weight, options)
    y = convolution(
        *operands, None, window.strides, shared, window.dilations, True, [0], group, options=options
    )
    y = padded(y, [(-before, -after) for before, after in rest])
    return (y if bias is None else y + bias.reshape(-1, *(1,) * rank)).astype(x.dtype)


@onnx("Col2Im", constants=[1, 2])
def col2im(x: Array, image_shape: Ints, block_shape: Ints, **geometry: Any) -> Array:
    return blocks.fold(x, Window.of(numbers(block_shape), **geometry), numbers(image_shape))
