"""Scaled dot-product attention, as PyTorch defines it: in cuDNN's one kernel, or as two products."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tapwise_lowering.ir.dtypes import accumulator
from tapwise_lowering.kernels.precision import HALVES, as_operand, multiply, operand_type
from tapwise_lowering.kernels.softmax import top_of
from tapwise_lowering.options import Options

_MAX_HEAD, _HEAD_MULTIPLE = 128, 8
"""cuDNN's limits on an Ampere card."""


def can_fuse(query: Array, keys: Array, values: Array, mask: Array | None, options: Options) -> bool:
    """A mask of floats stays out: cuDNN would round it to half precision, where its `min` overflows."""
    if not options.fuses_attention or operand_type(query.dtype, options) not in HALVES.values():
        return False
    head, lengths = query.shape[-1], (query.shape[-2], keys.shape[-2])
    alike = query.ndim == 4 and keys.shape == values.shape and query.shape[:2] == keys.shape[:2]
    # cuDNN's backward pass takes a mask only at even lengths.
    takes_mask = mask is None or (mask.dtype.kind == "b" and not any(n % 2 for n in lengths))
    fits = head <= _MAX_HEAD and head % _HEAD_MULTIPLE == 0 and min(lengths) > 1 and query.size > 0
    return alike and takes_mask and fits


def fused(
    query: Array,
    keys: Array,
    values: Array,
    mask: Array | None,
    is_causal: bool,
    scale: float | None,
    options: Options,
) -> Array:
    """For operands that `can_fuse` accepts. The scores never reach memory."""
    half = operand_type(query.dtype, options)
    if mask is not None:
        leading = (*(1,) * (4 - mask.ndim), *mask.shape)[:2]
        mask = jnp.broadcast_to(mask, (*leading, query.shape[2], keys.shape[2]))
    q, k, v = (x.astype(half).swapaxes(1, 2) for x in (query, keys, values))
    y = jax.nn.dot_product_attention(
        q,
        k,
        v,
        mask=mask,
        scale=1 / math.sqrt(query.shape[-1]) if scale is None else float(scale),
        is_causal=is_causal,
        implementation="cudnn",
    ).swapaxes(1, 2)
    # PyTorch gives zeros to a row that may see nothing.
    return (y if mask is None else jnp.where(mask.any(-1, keepdims=True), y, 0)).astype(query.dtype)


def by_products(
    query: Array,
    keys: Array,
    values: Array,
    mask: Array | None,
    is_causal: bool,
    scale: float | None,
    dropout: tuple[float, Array] | None,
    options: Options,
) -> Array:
    """`dropout` is its probability and its random key."""
    dtype, work = query.dtype, accumulator(query.dtype)
    query, keys, values = (as_operand(x, options) for x in (query, keys, values))
    factor = lax.rsqrt(jnp.asarray(query.shape[-1]).astype(work)) if scale is None else scale
    if query.dtype == work:
        scores = multiply(jnp.matmul, query * factor, keys.mT, options)
    else:  # scaling a half-precision query would round it again
        scores = multiply(jnp.matmul, query, keys.mT, options) * factor
    if is_causal:
        scores = jnp.where(jnp.tri(scores.shape[-2], scores.shape[-1], dtype=bool), scores, -jnp.inf)
    elif mask is not None:
        scores += jnp.where(mask, work.type(0), work.type(-np.inf)) if mask.dtype.kind == "b" else mask
    top = top_of(scores, -1)
    blind = jnp.isneginf(top)  # PyTorch gives such a row zeros, not NaN
    terms = jnp.exp(scores - jnp.where(blind, 0, top))
    sums = jnp.where(blind, 1, terms.sum(-1, keepdims=True))
    if dropout:
        share, key = dropout
        # The draws of `bernoulli` in 64-bit mode, without its float64.
        is_dropped = (jax.random.bits(key, terms.shape, np.uint64) >> 12) < math.ceil(share * 2**52)
        terms = jnp.where(is_dropped, 0, terms / (1 - share))
    if options.on_cpu:  # one kernel has a row of scores from the first product to the second
        return multiply(jnp.matmul, terms * (1 / sums), values, options).astype(dtype)
    # Dividing last touches a row of values, and not one of scores.
    return (multiply(jnp.matmul, terms.astype(values.dtype), values, options) * (1 / sums)).astype(dtype)
