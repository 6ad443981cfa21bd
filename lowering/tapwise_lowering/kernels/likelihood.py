"""The log-probability of each place's class, from logits that may be smaller than the labels.

The full-size logits are made a stripe at a time, and again in the backward pass, so they are never stored.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tapwise_lowering.kernels.resize import resize_passes
from tapwise_lowering.kernels.softmax import top_of
from tapwise_lowering.kernels.taps.arrays import total
from tapwise_lowering.kernels.taps.axis_map import Pass
from tapwise_lowering.kernels.taps.primitive import apply_taps
from tapwise_lowering.kernels.taps.stripe import Stripe

MAX_STRIPES = 8
MIN_STRIPE = 1 << 22
"""Logits. Fewer are not worth compiling kernels for."""


class _Part(NamedTuple):
    """Its rows of the small logits and of the labels, and the resize between them."""

    small: slice
    large: slice
    passes: list[Pass]


def log_likelihood(logits: Array, ids: Array) -> Array:
    """From [N, *sizes, C] and [N, *larger sizes]. The resize is linear, as `interpolate` does it."""
    result: Array = _striped(logits, ids.astype(logits.dtype)[..., None])
    return result[..., 0]


def _parts(x: Array, ids: Array) -> list[_Part]:
    sizes, sides = x.shape[1:-1], ids.shape[1:-1]
    if sizes == sides:
        return [_Part(slice(None), slice(None), [])]
    passes = resize_passes(x.dtype, sizes, sides, [None] * len(sizes), "linear")
    *inner, rows = (Pass(axis - 1, each) for axis, each in passes)
    count = max(min(math.ceil(ids.size * x.shape[-1] / MIN_STRIPE), MAX_STRIPES, sides[0]), 1)
    parts = []
    for start, stop in pairwise(np.linspace(0, sides[0], count + 1, dtype=int).tolist()):
        stripe = Stripe.of(rows.map, start, stop)
        small = slice(stripe.first_input, stripe.first_input + stripe.in_size)
        parts.append(_Part(small, slice(start, stop), [*inner, Pass(rows.axis, stripe)]))
    return parts


def _is_labelled(x: Array, ids: Array) -> Array:
    """By comparison, so that the backward pass holds no scatter."""
    return ids == np.arange(x.shape[-1], dtype=x.dtype).reshape(*[1] * (x.ndim - 1), -1)


def _forward(x: Array, ids: Array) -> tuple[Array, tuple[Array, ...]]:
    stripes = []
    for small, large, passes in _parts(x, ids):
        logits = apply_taps(x[:, small], passes)
        shifted = logits - (top := top_of(logits, -1))
        own = jnp.where(_is_labelled(x, ids[:, large]), shifted, 0).sum(-1, keepdims=True)
        stripes.append((own, top, jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))))
    own, top, log = (jnp.concatenate(each, 1) for each in zip(*stripes, strict=True))
    return own - log, (x, ids, top, log)


def _backward(kept: tuple[Array, ...], gradient: Array) -> tuple[Array, None]:
    x, ids, top, log = kept
    if len(parts := _parts(x, ids)) > 1:  # or XLA would keep the forward pass's stripes to use them again
        x, gradient = lax.optimization_barrier((x, gradient))
    stripes = []
    for small, large, passes in parts:
        shares = jnp.exp(apply_taps(x[:, small], passes) - top[:, large] - log[:, large])
        errors = gradient[:, large] * jnp.where(_is_labelled(x, ids[:, large]), 1 - shares, -shares)
        start, stop, _ = small.indices(x.shape[1])
        margins = [(0, 0), (start, x.shape[1] - stop), *[(0, 0)] * (x.ndim - 2)]
        stripes.append(jnp.pad(apply_taps(errors, passes, transposed=True), margins))
    return total(stripes), None


_striped = jax.custom_vjp(lambda x, ids: _forward(x, ids)[0])
_striped.defvjp(_forward, _backward)
