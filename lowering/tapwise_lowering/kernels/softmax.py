"""Softmax and its kin, which stay finite however large their input is."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _less_the_top(x: Array, top: Array) -> Array:
    """The selection changes nothing, but keeps XLA from fusing the subtraction with a product before it.

    Fused, the largest value would leave the product's rounding error, whose exponential can overflow.
    """
    return jnp.where(x > top, top, x) - top


def top_of(x: Array, axis: Any) -> Array:
    """What to subtract before an exponential."""
    return lax.stop_gradient(x.max(axis, keepdims=True, initial=-np.inf))


def log_sum_exp(x: Array, *, axis: tuple[int, ...], keepdims: bool) -> Array:
    top = top_of(x, axis)
    shifted = jnp.where(jnp.isfinite(top), _less_the_top(x, top), x)
    y = jnp.log(jnp.exp(shifted).sum(axis, keepdims=True)) + jnp.where(jnp.isfinite(top), top, 0)
    return y if keepdims else y.squeeze(axis)


def softmax(x: Array, axis: int | None = -1) -> Array:
    terms = jnp.exp(_less_the_top(x, top_of(x, axis)))
    return terms / terms.sum(axis, keepdims=True)


def log_softmax(x: Array, axis: int | None = -1) -> Array:
    """The largest term's 1 is kept out of the sum, where it would swallow all that is below 1e-7."""
    shifted = _less_the_top(x, top_of(x, axis))
    top = shifted == 0
    rest = jnp.where(top, jnp.expm1(shifted), jnp.exp(shifted)).sum(axis, keepdims=True)
    return shifted - jnp.log1p(rest + (top.sum(axis, x.dtype, keepdims=True) - 1))
