"""Matrix products and attention."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from tapwise_lowering.dtypes import accumulator
from tapwise_lowering.errors import UnsupportedError
from tapwise_lowering.kernels.softmax import top_of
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
    def by_rows(x: Array, weight: Array, precision: lax.Precision) -> Array:
        """With no transposition, so that the weight's gradient needs none either."""
        return jnp.inner(x, weight, precision=precision, preferred_element_type=accumulator(x.dtype))

    y = multiply(by_rows, x, weight)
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
    if dropout_p and key is None:
        raise UnsupportedError("attention with dropout needs a random key")
    work = accumulator(query.dtype)
    factor = lax.rsqrt(jnp.asarray(query.shape[-1]).astype(work)) if scale is None else scale
    scores = _product(query.astype(work) * factor, keys.astype(work).mT)
    if is_causal:
        scores = jnp.where(jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool), scores, -jnp.inf)
    elif mask is not None:
        scores += jnp.where(mask, 0, -jnp.inf).astype(work) if mask.dtype.kind == "b" else mask
    top = top_of(scores, -1)
    blind = jnp.isneginf(top)  # PyTorch gives such a row zeros, not NaN
    terms = jnp.exp(scores - jnp.where(blind, 0, top))
    sums = jnp.where(blind, 1, terms.sum(-1, keepdims=True))
    if key is not None and dropout_p:
        terms = jnp.where(jax.random.bernoulli(key, dropout_p, terms.shape), 0, terms / (1 - dropout_p))
    # Dividing last touches a row of values, and not one of scores.
    return (_product(terms, values.astype(work)) * (1 / sums)).astype(query.dtype)
