"""Batch, layer and group norm. Statistics of half precision are float32."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from tapwise_lowering.dtypes import accumulator
from tapwise_lowering.rules.registry import aten
from tapwise_lowering.taps.algebra import Size

Maybe = Array | None


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    wide = x.astype(accumulator(x.dtype))
    mean = wide.mean(axes, keepdims=True)
    return mean, jnp.square(wide - mean).mean(axes, keepdims=True)


def _affine(y: Array, weight: Maybe, bias: Maybe) -> Array:
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _channels(values: Array, x: Array) -> Array:
    return values.astype(accumulator(x.dtype)).reshape(-1, *(1,) * (x.ndim - 2))


def _channel_affine(y: Array, x: Array, weight: Maybe, bias: Maybe) -> Array:
    return _affine(y, *(None if v is None else _channels(v, x) for v in (weight, bias))).astype(x.dtype)


@aten("native_layer_norm")
def layer_norm(x: Array, shape: Sequence[Size], weight: Maybe, bias: Maybe, eps: float) -> tuple[Array, ...]:
    mean, variance = _moments(x, range(x.ndim - len(shape), x.ndim))
    scale = lax.rsqrt(variance + eps)
    return _affine((x - mean) * scale, weight, bias).astype(x.dtype), mean, scale


@aten("native_group_norm")
def group_norm(
    x: Array, weight: Maybe, bias: Maybe, batch: Size, channels: int, area: Size, groups: int, eps: float
) -> tuple[Array, ...]:
    grouped = x.reshape(batch, groups, channels // groups * area)
    mean, variance = _moments(grouped, [2])
    scale = lax.rsqrt(variance + eps)
    y = ((grouped - mean) * scale).reshape(x.shape)
    return _channel_affine(y, x, weight, bias), mean[..., 0], scale[..., 0]


@aten("_native_batch_norm_legit_no_training")
def batch_norm_eval(
    x: Array, weight: Maybe, bias: Maybe, mean: Array, variance: Array, momentum: float, eps: float
) -> tuple[Array, ...]:
    y = (x - _channels(mean, x)) * lax.rsqrt(_channels(variance, x) + eps)
    return _channel_affine(y, x, weight, bias), jnp.zeros(0, x.dtype), jnp.zeros(0, x.dtype)


def _batch_norm(x: Array, weight: Maybe, bias: Maybe, eps: float) -> tuple[Array, Array, Array]:
    mean, variance = _moments(x, [0, *range(2, x.ndim)])
    y = _channel_affine((x - mean) * lax.rsqrt(variance + eps), x, weight, bias)
    return y, mean.ravel(), variance.ravel()


@aten("_native_batch_norm_legit.no_stats")
def batch_norm_no_stats(
    x: Array, weight: Maybe, bias: Maybe, training: bool, momentum: float, eps: float
) -> tuple[Array, ...]:
    y, mean, variance = _batch_norm(x, weight, bias, eps)
    return y, mean, lax.rsqrt(variance + eps)


@aten("_native_batch_norm_legit_functional")
def batch_norm_updating(
    x: Array,
    weight: Maybe,
    bias: Maybe,
    old_mean: Array,
    old_var: Array,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, ...]:
    if not training:
        return *batch_norm_eval(x, weight, bias, old_mean, old_var, momentum, eps), old_mean, old_var
    y, mean, variance = _batch_norm(x, weight, bias, eps)
    count = jnp.asarray(x.shape[0] * math.prod(x.shape[2:])).astype(variance.dtype)
    updated = (
        lax.stop_gradient(old * (1 - momentum) + new * momentum).astype(old.dtype)
        for old, new in ((old_mean, mean), (old_var, variance * count / (count - 1)))
    )
    return y, mean, lax.rsqrt(variance + eps), *updated


@aten("_batch_norm_with_update_functional")
def batch_norm_with_update(
    x: Array, weight: Maybe, bias: Maybe, old_mean: Array, old_var: Array, momentum: float, eps: float
) -> tuple[Array, ...]:
    *results, mean, variance = batch_norm_updating(x, weight, bias, old_mean, old_var, True, momentum, eps)
    return *results, jnp.zeros(0, jnp.uint8), mean, variance  # the empty one is cuDNN's workspace
