"""Quantization. A fake one keeps floats, and its gradient passes straight through within the range."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tapwise_lowering.ir.dtypes import FLOAT32, DType, accumulator, is_float
from tapwise_lowering.kernels.derivatives import with_derivatives
from tapwise_lowering.rules.registry import rule

_PER_TENSOR = tuple(f"aten.fake_quantize_per_tensor_affine.{name}" for name in ("default", "tensor_qparams"))
_PER_CHANNEL = "aten.fake_quantize_per_channel_affine.default"
_TO_INTEGERS = "quantized_decomposed.quantize_per_"
_TO_FLOATS = "quantized_decomposed.dequantize_per_"
QUANTIZERS = (
    *_PER_TENSOR,
    _PER_CHANNEL,
    *(_TO_INTEGERS + name for name in ("tensor.default", "tensor.tensor", "channel.default")),
)

_straight_through = with_derivatives(
    lambda x, rounded, inside: rounded, lambda result, x, rounded, inside: inside, *[lambda *_: 0] * 2
)


def _fake_quantize(x: Array, scale: Array, zero: Array, low: int, high: int) -> Array:
    """As in PyTorch, the scale is a float32 whatever `x` is, and its reciprocal multiplies."""
    work, scale = accumulator(x.dtype), lax.stop_gradient(scale.astype(FLOAT32))
    steps = lax.stop_gradient(x).astype(work) * lax.optimization_barrier(np.float32(1) / scale)
    offset = lax.stop_gradient(zero.astype(work))
    level = jnp.rint(steps + offset) if is_float(zero.dtype) else jnp.rint(steps) + offset
    rounded = (jnp.fmin(jnp.fmax(level, low), high) - offset).astype(FLOAT32) * scale
    return _straight_through(x, rounded.astype(x.dtype), ((level >= low) & (level <= high)).astype(x.dtype))


def _spread(x: Array, axis: int | None, *settings: Any) -> list[Array]:
    shape = () if axis is None else (-1, *(1,) * (x.ndim - 1 - axis % x.ndim))
    return [jnp.reshape(0 if values is None else values, shape) for values in settings]


@rule(*_PER_TENSOR)
def fake_quantize_per_tensor(x: Array, scale: Any, zero: Any, low: int, high: int) -> Array:
    return fake_quantize_per_channel(x, scale, zero, None, low, high)


@rule(_PER_CHANNEL)
def fake_quantize_per_channel(
    x: Array, scale: Any, zero: Any, axis: int | None, low: int, high: int
) -> Array:
    scale, zero = _spread(x, axis, scale, zero)
    return _fake_quantize(x, scale, zero, low, high)


@rule(f"{_TO_INTEGERS}channel.default")
def quantize_per_channel(
    x: Array, scale: Any, zero: Any, axis: int | None, low: int, high: int, dtype: DType
) -> Array:
    (scale, zero), work = _spread(x, axis, scale, zero), accumulator(x.dtype)
    steps = x.astype(work) * lax.optimization_barrier((1 / scale).astype(work))
    return jnp.clip(jnp.rint(steps) + zero.astype(work), low, high).astype(dtype)


@rule(f"{_TO_FLOATS}channel.default")
def dequantize_per_channel(
    x: Array, scale: Any, zero: Any, axis: int | None, *_: Any, out_dtype: DType = FLOAT32
) -> Array:
    scale, zero = _spread(x, axis, scale, zero)
    return lax.convert_element_type(
        (x.astype(FLOAT32) - zero.astype(FLOAT32)) * scale.astype(FLOAT32), out_dtype
    )


@rule(f"{_TO_INTEGERS}tensor.default", f"{_TO_INTEGERS}tensor.tensor")
def quantize_per_tensor(x: Array, scale: Any, zero: Any, low: int, high: int, dtype: DType) -> Array:
    return quantize_per_channel(x, scale, zero, None, low, high, dtype)


@rule(f"{_TO_FLOATS}tensor.default", f"{_TO_FLOATS}tensor.tensor")
def dequantize_per_tensor(x: Array, scale: Any, zero: Any, *_: Any, out_dtype: DType = FLOAT32) -> Array:
    return dequantize_per_channel(x, scale, zero, None, out_dtype=out_dtype)
