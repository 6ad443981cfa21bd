"""Elementwise ops, with PyTorch's type promotion. Half precision computes in float32."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from tapwise_lowering.dtypes import FLOAT32, DType, accumulator, result_type
from tapwise_lowering.rules.registry import aten


def cast(x: Any, dtype: DType) -> Array:
    """A tensor, a number or a size as an array of `dtype`."""
    return jnp.asarray(x).astype(dtype)


def _promoted(function: Callable[..., Array], *operands: Any, to_float: bool = False) -> Array:
    dtype = result_type(*operands)
    if to_float and dtype.kind in "biu":
        dtype = FLOAT32
    return function(*(cast(x, accumulator(dtype)) for x in operands)).astype(dtype)


def _register(functions: dict[str, Callable[..., Array]], *overloads: str, to_float: bool = False) -> None:
    for name, function in functions.items():
        aten(*(f"{name}.{overload}" for overload in overloads))(
            lambda *operands, function=function: _promoted(function, *operands, to_float=to_float)
        )


def _relu(x: Array) -> Array:
    return jnp.where(x <= 0, jnp.zeros_like(x), x)  # keeps NaN, and has no gradient at 0


_register(
    {
        **{name: getattr(jnp, name) for name in ("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt")},
        **{name: getattr(jnp, name) for name in ("sin", "cos", "tan", "tanh", "atan", "reciprocal")},
        "rsqrt": lax.rsqrt,
        "erf": lax.erf,
        "sigmoid": lax.logistic,
        "silu": jax.nn.silu,
    },
    "default",
    to_float=True,
)
_register(
    {
        **{name: getattr(jnp, name) for name in ("floor", "ceil", "round", "trunc", "maximum", "minimum")},
        "abs": lambda x: jnp.where(x == 0, jnp.zeros_like(x), jnp.abs(x)),
        "neg": jnp.negative,
        "relu": _relu,
        "bitwise_not": jnp.invert,
    },
    "default",
)
_register({"div": jnp.divide}, "Tensor", "Scalar", to_float=True)
_register(
    {
        "mul": jnp.multiply,
        "remainder": jnp.remainder,
        **{name: getattr(jnp, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    },
    "Tensor",
    "Scalar",
)
_register({"pow": jnp.power}, "Tensor_Tensor", "Scalar")
for _name in ("isnan", "isinf", "logical_not", "logical_and", "logical_or"):
    aten(_name)(getattr(jnp, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    aten(f"{_name}.Tensor", f"{_name}.Scalar")(
        lambda a, b, name=_name: getattr(lax, name)(
            *jnp.broadcast_arrays(cast(a, result_type(a, b)), cast(b, result_type(a, b)))
        )
    )


@aten("add.Tensor", "add.Scalar")
def add(a: Any, b: Any, alpha: float = 1) -> Array:
    return _promoted(lambda a, b: a + (b if alpha == 1 else b * alpha), a, b)


@aten("sub.Tensor", "sub.Scalar")
def sub(a: Any, b: Any, alpha: float = 1) -> Array:
    return _promoted(lambda a, b: a - (b if alpha == 1 else b * alpha), a, b)


@aten("div.Tensor_mode", "div.Scalar_mode")
def div(a: Any, b: Any, *, rounding_mode: str | None) -> Array:
    def truncated(a: Array, b: Array) -> Array:
        quotient = lax.div(*jnp.broadcast_arrays(a, b))
        return jnp.trunc(quotient)

    function: Any = {None: jnp.divide, "floor": jnp.floor_divide, "trunc": truncated}[rounding_mode]
    return _promoted(function, a, b, to_float=rounding_mode is None)


@aten("pow.Tensor_Scalar")
def power(x: Array, exponent: float) -> Array:
    if exponent in (2, 3):
        return _promoted(lambda x, _: lax.integer_pow(x, int(exponent)), x, exponent)
    return _promoted(jnp.power, x, exponent)


@aten("where.self")
def where(condition: Array, a: Any, b: Any) -> Array:
    dtype = result_type(a, b)
    return jnp.where(condition, cast(a, dtype), cast(b, dtype))


@aten("clamp", "clamp.Tensor")
def clamp(x: Array, low: Any = None, high: Any = None) -> Array:
    # Selections, since PyTorch passes the whole gradient at a bound and jnp.clip passes half.
    if low is not None:
        x = _promoted(lambda x, low: jnp.where(x < low, low, x), x, low)
    return x if high is None else _promoted(lambda x, high: jnp.where(x > high, high, x), x, high)


@aten("hardtanh")
def hardtanh(x: Array, low: float = -1, high: float = 1) -> Array:
    return jnp.where(x <= low, cast(low, x.dtype), jnp.where(x >= high, cast(high, x.dtype), x))


@aten("leaky_relu")
def leaky_relu(x: Array, slope: float = 0.01) -> Array:
    return _promoted(lambda x: jnp.where(x > 0, x, x * slope), x)


@aten("elu")
def elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    def activate(x: Array) -> Array:
        return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))

    return _promoted(activate, x)


@aten("gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    if approximate == "tanh":
        return _promoted(jax.nn.gelu, x)
    return _promoted(lambda x: x * 0.5 * (1 + lax.erf(x * math.sqrt(0.5))), x)


@aten("_to_copy")
def to_copy(x: Array, *, dtype: DType | None = None) -> Array:
    return x if dtype is None else x.astype(dtype)


@aten("copy")
def copy(x: Array, source: Array, non_blocking: bool = False) -> Array:
    return jnp.broadcast_to(cast(source, x.dtype), x.shape)
