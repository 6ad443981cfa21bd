"""Matrix products and attention."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from tapwise_lowering.dtypes import accumulator
from tapwise_lowering.errors import UnsupportedError
from tapwise_lowering.kernels.softmax import softmax
from tapwise_lowering.precision import multiply
from tapwise_lowering.rules.aten.elementwise import cast
from tapwise_lowering.rules.registry import aten


def _product(a: Array, b: Array) -> Array:
    """a @ b, left in the accumulator's type."""

    def matmul(a: Array, b: Array, precision: lax.Precision) -> Array:
        return jnp.matmul(a, b, precision=precision, preferred_element_type=accumulator(a.dtype))

    return multiply(matmul, a, b)


@aten("mm", "bmm")
def mm(a: Array, b: Array) -> Array:
    return _product(a, b).astype(a.dtype)


@aten("addmm")
def addmm(bias: Array, a: Array, b: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    y = _product(a, b)
    y = y if alpha == 1 else y * cast(alpha, y.dtype)
    return (y + bias.astype(y.dtype) * cast(beta, y.dtype) if beta else y).astype(a.dtype)


@aten("addmv")
def addmv(bias: Array, a: Array, b: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    return addmm(bias, a, b, beta=beta, alpha=alpha)


@aten("addbmm")
def addbmm(bias: Array, a: Array, b: Array, *, beta: float = 1, alpha: float = 1) -> Array:
    inner = a.shape[0] * a.shape[2]
    a, b = a.swapaxes(0, 1).reshape(a.shape[1], inner), b.reshape(inner, b.shape[2])
    return addmm(bias, a, b, beta=beta, alpha=alpha)


@aten("bilinear")
def bilinear(a: Array, b: Array, weight: Array, bias: Array | None = None) -> Array:
    outputs, left, right = weight.shape
    half = _product(b, weight.reshape(outputs * left, right).T).reshape(*b.shape[:-1], outputs, left)
    y = (half * a[..., None, :]).sum(-1)
    return (y if bias is None else y + bias).astype(a.dtype)


@aten("linear")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    y = _product(x, weight.T)
    return (y if bias is None else y + bias).astype(x.dtype)


@aten("scaled_dot_product_attention", random=True)
def attention(
    query: Array,
    keys: Array,
    values: Array,
    mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    key: Array | None = None,
) -> Array:
    if enable_gqa:
        keys, values = (jnp.repeat(x, query.shape[-3] // x.shape[-3], axis=-3) for x in (keys, values))
    scores = _product(query, keys.mT)
    scores *= lax.rsqrt(jnp.asarray(query.shape[-1]).astype(scores.dtype)) if scale is None else scale
    if is_causal:
        mask = jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool)
    if mask is None:
        shares = softmax(scores)
    else:
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype.kind == "b" else scores + mask
        blind = jnp.isneginf(scores).all(-1, keepdims=True)  # PyTorch gives such a row zeros, not NaN
        shares = jnp.where(blind, 0, softmax(jnp.where(blind, 0, scores)))
    if dropout_p:
        if key is None:
            raise UnsupportedError("attention with dropout needs a random key")
        shares = jnp.where(jax.random.bernoulli(key, dropout_p, shares.shape), 0, shares / (1 - dropout_p))
    return _product(shares, values.astype(shares.dtype)).astype(query.dtype)
