"""Reductions and softmax. Half precision is summed in float32."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from tapwise_lowering.dtypes import DTYPES, FLOAT32, DType, accumulator
from tapwise_lowering.rules.registry import aten

Dims = int | Sequence[int] | None


def _reduce(
    function: Callable[..., Array],
    x: Array,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Array:
    dtype = x.dtype if dtype is None else dtype
    axes = None if dim is None or dim == () or x.ndim == 0 else dim
    return function(x.astype(dtype).astype(accumulator(dtype)), axis=axes, keepdims=keepdim).astype(dtype)


aten("mean", "mean.dim")(partial(_reduce, jnp.mean))
aten("amax", "max")(partial(_reduce, jnp.max))
aten("amin", "min")(partial(_reduce, jnp.min))
aten("any", "any.dim", "any.dims")(partial(_reduce, jnp.any, dtype=DTYPES["bool"]))


@aten("sum", "sum.dim_IntList")
def sum_(x: Array, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Array:
    if dtype is None and x.dtype.kind in "biu":
        dtype = DTYPES["int64"]
    return _reduce(jnp.sum, x, dim, keepdim, dtype=dtype)


@aten("var.correction")
def var(x: Array, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Array:
    ddof: Any = 1 if correction is None else correction
    return _reduce(partial(jnp.var, ddof=ddof), x, dim, keepdim)


def _arg(function: Callable[..., Array], x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return function(x, dim, keepdims=keepdim).astype(DTYPES["int64"])


def _extreme(
    function: Callable[..., Array], x: Array, dim: int, keepdim: bool = False
) -> tuple[Array, Array]:
    index = _arg(function, x, dim, True)
    values = jnp.take_along_axis(x, index, dim)
    return (values, index) if keepdim else (values.squeeze(dim), index.squeeze(dim))


for _name, _function in (("max", jnp.argmax), ("min", jnp.argmin)):
    aten(f"arg{_name}")(partial(_arg, _function))
    aten(f"{_name}.dim")(partial(_extreme, _function))


def _softmax(function: Any, x: Array, dim: int, half_to_float: bool) -> Array:
    y: Array = function(x.astype(accumulator(x.dtype)), axis=dim)
    return y.astype(FLOAT32 if half_to_float else x.dtype)


aten("_softmax")(partial(_softmax, jax.nn.softmax))
aten("_log_softmax")(partial(_softmax, jax.nn.log_softmax))
