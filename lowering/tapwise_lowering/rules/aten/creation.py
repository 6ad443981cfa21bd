"""Ops that make a tensor from sizes and numbers, random ones included."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tapwise_lowering.dtypes import DTYPES, FLOAT32, DType, accumulator, is_float, result_type
from tapwise_lowering.rules.aten.elementwise import cast
from tapwise_lowering.rules.registry import aten
from tapwise_lowering.sizes import is_symbolic
from tapwise_lowering.taps.algebra import Size


@aten("full")
def full(size: Sequence[Size], value: Any, *, dtype: DType | None = None) -> Array:
    return jnp.broadcast_to(cast(value, result_type(value) if dtype is None else dtype), size)


@aten("full_like", "fill.Scalar")
def full_like(x: Array, value: Any, *, dtype: DType | None = None) -> Array:
    return full(x.shape, value, dtype=x.dtype if dtype is None else dtype)


@aten("empty.memory_format", "empty_strided", "empty_permuted")
def empty(size: Sequence[Size], *_: Any, dtype: DType = FLOAT32) -> Array:
    return jnp.zeros(size, dtype)


@aten("scalar_tensor")
def scalar_tensor(value: Any, *, dtype: DType = FLOAT32) -> Array:
    return cast(value, dtype)


@aten("arange.start_step")
def arange(start: Any, end: Any, step: Any = 1, *, dtype: DType | None = None) -> Array:
    dtype = result_type(start, end, step) if dtype is None else dtype
    span = end - start
    count = -(-span // step) if is_symbolic(span) else math.ceil(span / step)
    wide = DTYPES["float64" if is_float(dtype) else "int64"]
    return (cast(start, wide) + lax.iota(wide, count) * cast(step, wide)).astype(dtype)


@aten("rand", random=True)
def rand(size: Sequence[Size], *, dtype: DType = FLOAT32, key: Array) -> Array:
    return jax.random.uniform(key, size, dtype)


@aten("bernoulli.p", random=True)
def bernoulli(x: Array, p: float, *, key: Array) -> Array:
    return (rand(x.shape, key=key) < p).astype(x.dtype)


@aten("native_dropout", random=True)
def native_dropout(x: Array, p: float, train: bool | None, *, key: Array) -> tuple[Array, Array]:
    if train is False:
        return x, jnp.ones(x.shape, bool)
    kept = rand(x.shape, key=key) >= p
    return (x.astype(accumulator(x.dtype)) * kept * (0 if p == 1 else 1 / (1 - p))).astype(x.dtype), kept
