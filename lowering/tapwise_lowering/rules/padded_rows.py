"""The end of a graph with non-maximum suppression, whose outputs are padded to a fixed bound."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tapwise_lowering.rules.registry import rule

COUNT, FIRST_ROWS = "tapwise.count", "tapwise.first_rows"


def filler(dtype: Any) -> Any:
    """No index or label is -1, and no threshold admits a score of 0."""
    return np.array(-1 if np.dtype(dtype).kind == "i" else 0, dtype)


@rule(COUNT)
def count(kept: Array, longest: Array, axis: int) -> Array:
    """How many boxes were kept, up to the rows of the longest output."""
    is_kept = (kept if kept.ndim == 1 else kept[:, 0]) >= 0
    return jnp.minimum(is_kept.sum(), jnp.asarray(longest.shape[axis])).astype(np.int64)


@rule(FIRST_ROWS)
def first_rows(x: Array, count: Array, axis: int) -> Array:
    return jnp.where(lax.broadcasted_iota(np.int64, x.shape, axis) < count, x, filler(x.dtype))
