"""Vector norms of any order, with no gradient where they are 0."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from tapwise_lowering.kernels.derivatives import magnitude, root


def vector_norm(x: Array, order: float, axis: int | Sequence[int] | None, keepdims: bool = False) -> Array:
    sizes = magnitude(x) if order != 2 or x.dtype.kind == "c" else x
    if order == 0:
        return (sizes != 0).sum(axis, sizes.dtype, keepdims=keepdims)
    if order == 1:
        return sizes.sum(axis, keepdims=keepdims)
    if order == 2:
        return root(jnp.square(sizes).sum(axis, keepdims=keepdims))
    if order == math.inf:
        return sizes.max(axis, keepdims=keepdims, initial=0 if 0 in x.shape else None)
    if order == -math.inf:
        return sizes.min(axis, keepdims=keepdims)
    return _power(_power(sizes, order).sum(axis, keepdims=keepdims), 1 / order)


def _power(x: Array, exponent: float) -> Array:
    return jnp.where(x == 0, 0 if exponent > 0 else math.inf, jnp.where(x == 0, 1, x) ** float(exponent))
