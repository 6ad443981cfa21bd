"""Greedy non-maximum suppression. Its result has a fixed length: the boxes that are kept, and then -1."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from tapwise_lowering.ir.sizes import Size, below


def suppress(corners: Array, scores: Array, candidates: Array, threshold: Any, length: Size) -> Array:
    """The numbers of the boxes that are kept, best first. `corners` is [boxes, 4], the lower two first.

    Each turn keeps one box, so the time grows with the boxes that are kept, and the memory with no square.
    """
    if below(length, 1):
        return jnp.zeros(0, np.int64)
    corners, scores, threshold = lax.stop_gradient((corners, scores, threshold))
    low, high = corners[:, :2], corners[:, 2:]
    areas = (high - low).prod(axis=1)

    def is_open(state: tuple[Array, Array, Array]) -> Array:
        count, alive, _ = state
        return jnp.logical_and(count < length, alive.any())

    def keep_best(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, alive, kept = state
        best = jnp.where(alive, jnp.maximum(scores, jnp.finfo(scores.dtype).min), -np.inf).argmax()
        shared = jnp.maximum(jnp.minimum(high, high[best]) - jnp.maximum(low, low[best]), 0).prod(axis=1)
        overlap = shared / (areas[best] + areas - shared)
        alive = (alive & ~(overlap > threshold)).at[best].set(False)
        return count + 1, alive, kept.at[count].set(best.astype(np.int64))

    start = jnp.zeros((), np.int64), candidates, jnp.full((length,), -1, np.int64)
    kept: Array = lax.while_loop(is_open, keep_best, start)[2]
    return kept
